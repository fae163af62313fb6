"""Sums of products as matrix multiplications, exact for integers and in order for IEEE floats."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from .arithmetic import integers, magnitude, roomy
from .types import Array, Shape, Type

# Floats hold every integer up to these, so BLAS multiplies such integers exactly.
_FLOAT32_EXACT, _FLOAT64_EXACT = 1 << 24, 1 << 53


def contract(left: Array, right: Array, summed: Mapping[int, int], type: Type) -> Array:
    """Return the sum of `left * right` over the dimensions in `summed`, which gives their sizes.

    The result keeps those dimensions with a length of 1.
    """
    layout = _layout(left.shape, right.shape, tuple(summed.items()))
    if type is Type.INT:
        return _integer_product(layout, left, right)
    first, second = layout.matrices(left, right, type.dtype)
    with np.errstate(all="ignore"):
        if type is Type.REAL:
            return layout.restore(first @ second)
        from .ordered_product import ordered_product  # it brings in Numba

        return layout.restore(ordered_product(first, second))


@dataclass(frozen=True)
class _Layout:
    """How two arrays become batches of matrices, and how their product gets its shape back."""

    spread: tuple[Shape, Shape]  # each operand, with every summed dimension at its full size
    orders: tuple[Shape, Shape]
    batches: tuple[Shape, Shape]  # (matrices, rows, terms) and (matrices, terms, columns)
    product_shape: Shape
    product_order: Shape

    @property
    def terms(self) -> int:
        return self.batches[0][2]

    def matrices(self, left: Array, right: Array, dtype: np.dtype[np.generic]) -> list[Array]:
        found = []
        for side, array in enumerate((left, right)):
            if array.shape != self.spread[side]:
                array = np.broadcast_to(array, self.spread[side])
            moved = array.transpose(self.orders[side]).astype(dtype, order="C", copy=False)
            found.append(moved.reshape(self.batches[side]))
        return found

    def restore(self, product: Array) -> Array:
        return product.reshape(self.product_shape).transpose(self.product_order)


@lru_cache(1024)
def _layout(left: Shape, right: Shape, summed: tuple[tuple[int, int], ...]) -> _Layout:
    sizes = dict(summed)
    kept = [d for d in range(len(left)) if d not in sizes]
    shared = [d for d in kept if left[d] == right[d]]
    rows, columns = ([d for d in kept if d not in shared and x[d] != 1] for x in (left, right))
    shape = np.broadcast_shapes(left, right)
    count, height, width = (math.prod(shape[d] for d in part) for part in (shared, rows, columns))
    terms, order = math.prod(sizes.values()), shared + rows + columns
    first, second = (tuple(sizes.get(d, n) for d, n in enumerate(x)) for x in (left, right))
    return _Layout(
        (first, second),
        ((*order, *sizes), (*shared, *rows, *sizes, *columns)),
        ((count, height, terms), (count, terms, width)),
        tuple(shape[d] for d in order) + (1,) * len(sizes),
        tuple(np.argsort([*order, *sizes]).tolist()),
    )


def _integer_product(layout: _Layout, left: Array, right: Array) -> Array:
    sizes = _largest(left), _largest(right)
    term = sizes[0] * sizes[1]
    if term * layout.terms > _FLOAT64_EXACT:
        return _product_by_halves(layout, left, right, sizes)
    at_once = _FLOAT32_EXACT // max(term, 1)
    if at_once < min(layout.terms, 256):
        first, second = layout.matrices(left, right, np.dtype(np.float64))
        return layout.restore((first @ second).astype(np.int64))
    # Float32 is twice as fast, and is exact for this many terms at a time.
    first, second = layout.matrices(left, right, np.dtype(np.float32))
    total = (first[..., :at_once] @ second[:, :at_once]).astype(np.int64)
    for start in range(at_once, layout.terms, at_once):
        part = slice(start, start + at_once)
        total += (first[..., part] @ second[:, part]).astype(np.int64)
    return layout.restore(total)


def _product_by_halves(layout: _Layout, left: Array, right: Array, sizes: tuple[int, int]) -> Array:
    """Split the wider operand into its high and low bits, until float64 holds each partial sum."""
    shift = max(sizes).bit_length() // 2
    wide = left if sizes[0] >= sizes[1] else right
    high, low = (
        _integer_product(layout, *((half, right) if wide is left else (left, half)))
        for half in (integers(wide >> shift), integers(wide & (1 << shift) - 1))
    )
    largest = (magnitude(high) << shift) + magnitude(low)
    return integers((roomy(high, largest) << shift) + low)


def _largest(array: Array) -> int:
    """Return the largest magnitude in a view of windows, found on the smaller array behind it."""
    base: object = array
    while getattr(base, "base", None) is not None:
        base = base.base  # type: ignore[attr-defined]
    if isinstance(base, np.ndarray) and base.dtype == array.dtype and base.size < array.size:
        return magnitude(base)
    return magnitude(array)
