"""NumPy's subscripts, gathers and scatters."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...ir import Array, Axis, Expr, Op
from ...ir.expr import apply, index, select
from ..tracer import Tracer, as_tracer, axes_for, check_shape, compute
from .movement import align, broadcast_to, overwrite, splice, take, take_slice, unsqueeze
from .pointwise import cast, equal, where


def flat_positions(x: Tracer) -> Array:
    """Return an array in the shape of `x` that holds each element's row-major position."""
    return np.arange(x.size).reshape(x.shape)


def diagonal(x: Tracer, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    """Return NumPy's `diagonal` of two axes, which becomes the last axis."""
    return take(x.reshape(-1), np.diagonal(flat_positions(x), offset, axis1, axis2), 0)


def one_hot(positions: Tracer, depth: int, axis: int) -> Tracer:
    """Return booleans that mark each position along `axis`, on which `positions` has length 1."""
    classes = Tracer.constant(np.arange(*check_shape([depth])))
    return equal(positions, align(classes, axis, positions.ndim))


def gather(x: Tracer, positions: Tracer, axis: int) -> Tracer:
    """Return NumPy's `take`, for positions that are constant or computed at run time.

    The IR has no index that depends on data, so a computed position is compared with every
    candidate and the match is summed. One that is out of range therefore gives 0.
    """
    if positions.is_constant:
        return take(x, positions.value, axis)
    axis = x.axis(axis)
    axes = axes_for(splice(x.shape, axis, *positions.shape))
    wanted = cast(positions, np.int64).at(*axes[axis : axis + positions.ndim])
    return _choose(x, wanted, axes, axis)


def gather_elements(x: Tracer, positions: Tracer, axis: int) -> Tracer:
    """Return torch's `gather` and ONNX's GatherElements, for constant or computed positions."""
    axis = x.axis(axis)
    if positions.is_constant:
        return subscript(x, element_key(positions.value, axis))
    pairs = zip(splice(positions.shape, axis), splice(x.shape, axis), strict=True)
    if any(wanted > size for wanted, size in pairs):
        raise ValueError(f"positions of shape {positions.shape} do not fit shape {x.shape}")
    axes = axes_for(positions.shape)
    return _choose(x, cast(positions, np.int64).at(*axes), axes, axis)


def _choose(x: Tracer, wanted: Expr, axes: list[Axis], axis: int) -> Tracer:
    """Record the stage over `axes` that reads `x` at the computed position `wanted` of one axis."""
    k = Axis("k", x.shape[axis])
    wanted = select(apply(Op.LT, wanted, 0), wanted + k.size, wanted)
    later = x.ndim - axis - 1
    candidate = x.at(*axes[:axis], k, *axes[len(axes) - later :])
    term = select(apply(Op.EQ, wanted, index(k)), candidate, 0)
    return compute(axes, Expr(Op.SUM, term.type, (term,)), [k], dtype=x.dtype)


def element_key(positions: Array, axis: int) -> tuple[Array, ...]:
    """Return the subscript that torch's `gather` and ONNX's GatherElements stand for."""
    return tuple(splice(np.indices(positions.shape, sparse=True), axis, positions))


def subscript(x: Tracer, key: object) -> Tracer:
    """Return `x[key]`, by NumPy's rules."""
    parts = _expand_key(x, key)
    arrays = [d for d, part in enumerate(parts) if isinstance(part, Tracer)]
    integers = [d for d, part in enumerate(parts) if isinstance(part, int)]
    # NumPy's rules for masks and for several advanced indices are intricate, so let it apply them
    # to the elements' positions. Any other subscript is taken one axis at a time.
    if arrays and (len(arrays + integers) > 1 or parts[arrays[0]].dtype == bool):
        return take(x.reshape(-1), flat_positions(x)[_numpy_key(parts)], 0)
    axis = 0
    for part in parts:
        later = x.ndim - axis if part is None else x.ndim - axis - 1  # axes that are still to come
        if part is None:
            x = unsqueeze(x, [axis])
        elif isinstance(part, slice):
            x = take_slice(x, axis, part)
        else:
            x = gather(x, as_tracer(part), axis)
        axis = x.ndim - later
    return x


def scatter(x: Tracer, key: object, update: Tracer) -> Tracer:
    """Return a copy of `x` as it would be after `x[key] = update`."""
    parts = _expand_key(x, key)
    update = cast(update, x.dtype)
    masks = [part for part in parts if isinstance(part, Tracer) and part.dtype == bool]
    # `x[mask] = number` is a choice, and so allows a mask that is computed at run time.
    if masks and masks[0] is parts[0] and update.size == 1 and _are_full_slices(parts[1:]):
        mask = masks[0].reshape(masks[0].shape + (1,) * (x.ndim - masks[0].ndim))
        return where(mask, update.reshape(()), x)
    target = np.broadcast_to(0, x.shape)[_numpy_key(parts)].shape
    update = broadcast_to(update.reshape(update.shape[max(update.ndim - len(target), 0) :]), target)
    if all(isinstance(part, int | slice) for part in parts):
        ranges = [range(size)[part] for size, part in zip(x.shape, parts, strict=True)]
        ranges = [range(r, r + 1) if isinstance(r, int) else r for r in ranges]
        return _overwrite_block(x, ranges, update.reshape([len(r) for r in ranges]), 0)
    # For each element, find the position in `update` that is written there, or -1 for none.
    source = np.full(x.shape, -1)
    source[_numpy_key(parts)] = flat_positions(update)
    return where(source >= 0, take(update.reshape(-1), np.maximum(source, 0), 0), x)


def _overwrite_block(x: Tracer, ranges: list[range], update: Tracer, axis: int) -> Tracer:
    """Return a copy of `x` with `update` in the block that `ranges` select, from `axis` on."""
    if axis == x.ndim:
        return update
    part = take(x, ranges[axis], axis)
    return overwrite(x, axis, ranges[axis], _overwrite_block(part, ranges, update, axis + 1))


def _expand_key(x: Tracer, key: object) -> list[Any]:
    """Return a subscript's parts as None, integers, slices and tracers, with no axis left out."""
    parts: list[Any] = []
    for part in key if isinstance(key, tuple) else (key,):
        if isinstance(part, int | np.integer):
            parts.append(int(part))
        elif part is None or part is Ellipsis or isinstance(part, slice):
            parts.append(part)
        else:
            parts.append(as_tracer(part))
    used = sum(
        part.ndim if isinstance(part, Tracer) and part.dtype == bool else 1
        for part in parts
        if part is not None and part is not Ellipsis
    )
    if used > x.ndim:
        raise ValueError(f"{used} indices are too many for shape {x.shape}")
    gap = next((d for d, part in enumerate(parts) if part is Ellipsis), len(parts))
    return splice(parts, gap, *[slice(None)] * (x.ndim - used))


def _are_full_slices(parts: list[Any]) -> bool:
    return all(isinstance(part, slice) and part == slice(None) for part in parts)


def _numpy_key(parts: list[Any]) -> tuple[Any, ...]:
    """Return a subscript's parts as a key for a NumPy array. Its tracers must be constant."""
    return tuple(np.asarray(p.value, p.dtype) if isinstance(p, Tracer) else p for p in parts)
