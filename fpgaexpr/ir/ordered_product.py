"""A matrix product that rounds as generated float code does, which BLAS does not."""

from __future__ import annotations

import numba
import numpy as np

from .types import Array

_COLUMNS = 256  # of a block: four rows of totals then stay in the first-level cache
_TERMS = 64  # rows of the right block that are used together, while they are in the cache


def ordered_product(left: Array, right: Array) -> Array:
    """Return `left @ right` for batches of matrices, rounded as a plain loop would round it.

    Each sum is taken from +0 term by term, and every product and every addition is rounded to the
    operands' format.
    """
    total = np.zeros((*left.shape[:2], right.shape[2]), left.dtype)
    for first, second, result in zip(left, right, total, strict=True):
        writable = np.require(first, None, "W")  # Numba would compile again for a read-only array
        for start in range(0, second.shape[1], _COLUMNS):
            block = np.array(second[:, start : start + _COLUMNS], order="C")
            result[:, start : start + _COLUMNS] = _block_product(writable, block)
    return total


@numba.njit(cache=True, nogil=True)
def _block_product(left: Array, right: Array) -> Array:
    """Return the ordered product of one matrix with a block of another's columns."""
    rows, terms = left.shape
    total = np.zeros((rows, right.shape[1]), left.dtype)
    # Four terms a pass save three quarters of the loads and stores of the totals.
    unrolled = terms - terms % 4
    for first in range(0, unrolled, _TERMS):
        for i in range(rows):
            row = total[i]
            for k in range(first, min(first + _TERMS, unrolled), 4):
                a, b, c, d = left[i, k], left[i, k + 1], left[i, k + 2], left[i, k + 3]
                p, q, r, s = right[k], right[k + 1], right[k + 2], right[k + 3]
                for j in range(len(row)):
                    row[j] = row[j] + a * p[j] + b * q[j] + c * r[j] + d * s[j]
    for i in range(rows):
        for k in range(unrolled, terms):
            for j in range(right.shape[1]):
                total[i, j] += left[i, k] * right[k, j]
    return total
