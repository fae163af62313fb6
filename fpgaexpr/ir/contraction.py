"""Sums of products as matrix multiplications, exact for integers and in order for IEEE floats."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from .arithmetic import FLOAT64_EXACT, integer_array, magnitude, widen_for
from .types import Array, Shape, Type

# Floats hold every integer up to a limit, so BLAS multiplies and adds such integers exactly.
_FLOAT32_EXACT = 1 << 24
_FEWEST_FLOAT32_TERMS = 256  # in one product; with fewer, a single float64 product is quicker


def contract(left: Array, right: Array, summed: Mapping[int, int], type: Type) -> Array:
    """Return the sum of `left * right` over the dimensions in `summed`, which gives their sizes.

    The result keeps those dimensions with a length of 1.
    """
    form = _matrix_form(left.shape, right.shape, tuple(summed.items()))
    if type is Type.INT:
        return _integer_product(form, left, right)
    first, second = form.matrices(left, right, type.dtype)
    with np.errstate(all="ignore"):
        if type is Type.REAL:
            return form.restore(first @ second)
        from .ordered_product import ordered_product  # it brings in Numba

        return form.restore(ordered_product(first, second))


@dataclass(frozen=True)
class _MatrixForm:
    """The way that two arrays become batches of matrices, and their product an array again."""

    full_shapes: tuple[Shape, Shape]  # each operand, with every summed dimension at its full size
    orders: tuple[Shape, Shape]  # the transposition of each operand
    batches: tuple[Shape, Shape]  # (matrices, rows, terms) and (matrices, terms, columns)
    product_shape: Shape  # the product, with its matrices, rows and columns as dimensions again
    product_order: Shape  # the transposition back to the operands' order

    @property
    def terms(self) -> int:
        return self.batches[0][2]

    def matrices(self, left: Array, right: Array, dtype: np.dtype[np.generic]) -> list[Array]:
        """Return both operands as contiguous batches of matrices of `dtype`."""
        found = []
        for side, array in enumerate((left, right)):
            if array.shape != self.full_shapes[side]:  # a needless broadcast is slow
                array = np.broadcast_to(array, self.full_shapes[side])
            moved = array.transpose(self.orders[side]).astype(dtype, order="C", copy=False)
            found.append(moved.reshape(self.batches[side]))
        return found

    def restore(self, product: Array) -> Array:
        """Give a batch of matrix products the dimensions of the operands."""
        return product.reshape(self.product_shape).transpose(self.product_order)


@lru_cache(1024)
def _matrix_form(left: Shape, right: Shape, summed: tuple[tuple[int, int], ...]) -> _MatrixForm:
    """Sort the dimensions of two shapes into those of a batched matrix product.

    A kept dimension numbers the matrices if both operands have it, the rows if only the left one
    does, and the columns if only the right one does. `summed` pairs each other dimension with its
    size.
    """
    sizes = dict(summed)
    kept = [d for d in range(len(left)) if d not in sizes]
    shared = [d for d in kept if left[d] == right[d]]
    rows, columns = ([d for d in kept if d not in shared and x[d] != 1] for x in (left, right))
    shape = np.broadcast_shapes(left, right)
    count, height, width = (math.prod(shape[d] for d in part) for part in (shared, rows, columns))
    terms, order = math.prod(sizes.values()), shared + rows + columns
    first, second = (tuple(sizes.get(d, n) for d, n in enumerate(x)) for x in (left, right))
    return _MatrixForm(
        (first, second),
        ((*order, *sizes), (*shared, *rows, *sizes, *columns)),
        ((count, height, terms), (count, terms, width)),
        tuple(shape[d] for d in order) + (1,) * len(sizes),
        tuple(np.argsort([*order, *sizes]).tolist()),
    )


def _integer_product(form: _MatrixForm, left: Array, right: Array) -> Array:
    """Multiply integer matrices exactly, in the narrowest float that holds every partial sum."""
    sizes = _magnitude_bound(left), _magnitude_bound(right)
    term = sizes[0] * sizes[1]
    if term * form.terms > FLOAT64_EXACT:
        return _product_by_halves(form, left, right, sizes)
    at_once = _FLOAT32_EXACT // max(term, 1)
    if at_once < min(form.terms, _FEWEST_FLOAT32_TERMS):
        first, second = form.matrices(left, right, np.dtype(np.float64))
        return form.restore((first @ second).astype(np.int64))
    # Float32 is twice as fast, and is exact for this many terms at a time.
    first, second = form.matrices(left, right, np.dtype(np.float32))
    total = (first[..., :at_once] @ second[:, :at_once]).astype(np.int64)
    for start in range(at_once, form.terms, at_once):
        part = slice(start, start + at_once)
        total += (first[..., part] @ second[:, part]).astype(np.int64)
    return form.restore(total)


def _product_by_halves(
    form: _MatrixForm, left: Array, right: Array, sizes: tuple[int, int]
) -> Array:
    """Split the wider operand into its high and low bits, until float64 holds each partial sum."""
    shift = max(sizes).bit_length() // 2
    wider = left if sizes[0] >= sizes[1] else right
    high, low = (
        _integer_product(form, *((half, right) if wider is left else (left, half)))
        for half in (integer_array(wider >> shift), integer_array(wider & (1 << shift) - 1))
    )
    largest = (magnitude(high) << shift) + magnitude(low)
    return integer_array((widen_for(high, largest) << shift) + low)


def _magnitude_bound(array: Array) -> int:
    """Bound the magnitudes in a view of windows, by searching the smaller array behind it."""
    base: object = array
    while getattr(base, "base", None) is not None:
        base = base.base  # type: ignore[attr-defined]
    if isinstance(base, np.ndarray) and base.dtype == array.dtype and base.size < array.size:
        return magnitude(base)
    return magnitude(array)
