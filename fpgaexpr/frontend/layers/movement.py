"""Operators that only move elements. They use affine loads wherever those can do the job."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...ir import Affine, Array, Axis, Indirect, Op, Table, Type
from ...ir.expr import apply, index, select, select_by_position
from ..tracer import Tracer, TracerLike, as_tracer, axes_for, check_shape, compute
from ..values import Unsupported, current_layer
from .loops import roll_up
from .pointwise import promote, where

_MOST_RUNS = 5  # of evenly spaced positions; a gather with more reads an index table


def splice(items: Sequence[Any], position: int, *new: Any) -> list[Any]:
    """Return a list of the items, with the one at `position` replaced by any number of new ones."""
    return [*items[:position], *new, *items[position + 1 :]]


def full(shape: Iterable[int], value: TracerLike) -> Tracer:
    """Return a tensor of this shape that holds one value everywhere."""
    return broadcast_to(as_tracer(value).reshape(()), shape)


def broadcast_to(x: Tracer, shape: Iterable[int]) -> Tracer:
    sizes = check_shape(shape)
    if np.broadcast_shapes(x.shape, sizes) != sizes:
        raise ValueError(f"cannot broadcast {x.shape} to {sizes}")
    axes = axes_for(sizes)
    return x if sizes == x.shape else compute(axes, x.broadcast_at(axes), dtype=x.dtype)


def squeeze(x: Tracer, dimensions: Iterable[int] | None = None) -> Tracer:
    """Drop those of the dimensions that have length 1. By default all are considered."""
    chosen = range(x.ndim) if dimensions is None else [x.axis(d) for d in dimensions if x.ndim]
    return x.reshape([size for d, size in enumerate(x.shape) if size != 1 or d not in chosen])


def unsqueeze(x: Tracer, dimensions: Iterable[int]) -> Tracer:
    """Insert axes of length 1, at positions that count in the result."""
    shaped = np.expand_dims(np.broadcast_to(0, x.shape), tuple(dimensions))
    return x.reshape(shaped.shape)


def moveaxis(x: Tracer, source: int, destination: int) -> Tracer:
    order = [d for d in range(x.ndim) if d != x.axis(source)]
    order.insert(x.axis(destination), x.axis(source))
    return x.transpose(order)


def swapaxes(x: Tracer, first: int, second: int) -> Tracer:
    swap = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)}
    return x.transpose([swap.get(d, d) for d in range(x.ndim)])


def align(x: Tracer, axis: int, rank: int) -> Tracer:
    """Reshape a vector so that it broadcasts along one axis of a tensor of the given rank."""
    return x.reshape([x.size] + [1] * (rank - 1 - axis % rank)) if x.size > 1 else x.reshape(())


def take_range(x: Tracer, axis: int, positions: range, fill: float = 0) -> Tracer:
    """Take evenly spaced positions along one axis. Those that lie outside it give `fill`."""
    axis = x.axis(axis)
    if positions == range(x.shape[axis]):
        return x
    axes = axes_for(splice(x.shape, axis, len(positions)))
    position = Affine.of(axes[axis]) * positions.step + positions.start
    return compute(axes, x.at(*splice(axes, axis, position), fill=fill), dtype=x.dtype)


def take_slice(x: Tracer, axis: int, part: slice) -> Tracer:
    """Apply a Python slice to one axis."""
    return take_range(x, axis, range(x.shape[axis])[part])


def flip(x: Tracer, dimensions: Iterable[int]) -> Tracer:
    """Reverse the order of the elements along each of the dimensions."""
    for axis in dimensions:
        x = take_slice(x, axis, slice(None, None, -1))
    return x


def split(x: Tracer, sizes: Sequence[int], axis: int) -> list[Tracer]:
    """Cut an axis into consecutive parts of the given sizes."""
    if sum(sizes) != x.shape[axis] or min(sizes) < 0:
        raise ValueError(f"cannot split {x.shape[axis]} elements into {list(sizes)}")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [take_range(x, axis, range(start, stop)) for start, stop in edges]


def concatenate(parts: Sequence[TracerLike], axis: int) -> Tracer:
    """Join tensors along an existing axis. Empty ones are left out, whatever their shape."""
    tensors = promote(*parts)
    tensors = [tensor for tensor in tensors if tensor.size] or tensors[:1]
    axis = tensors[0].axis(axis)
    if len({tuple(splice(tensor.shape, axis)) for tensor in tensors}) > 1:
        raise ValueError(f"cannot join {[tensor.shape for tensor in tensors]} along axis {axis}")
    if len(tensors) == 1:
        return tensors[0]
    return _join_runs([(tensor, 0, 1, tensor.shape[axis]) for tensor in tensors], axis)


def stack(parts: Sequence[TracerLike], axis: int) -> Tracer:
    """Join tensors of one shape along a new axis."""
    if (rolled := roll_up([*map(as_tracer, parts)])) is not None:
        return moveaxis(rolled, 0, axis)
    return concatenate([unsqueeze(as_tracer(part), [axis]) for part in parts], axis)


def unstack(x: Tracer) -> list[Tracer]:
    """Return the rows of `x` along its first axis."""
    return [take(x, row, 0) for row in range(len(x))]


def _join_runs(runs: Sequence[tuple[Tracer, int, int, int]], axis: int) -> Tracer:
    """Lay runs of `(tensor, start, step, length)` end to end along an axis, in one stage."""
    ends = list(itertools.accumulate(length for *_, length in runs))
    axes = axes_for(splice(runs[0][0].shape, axis, ends[-1]))

    parts = []
    for (tensor, start, step, length), end in zip(runs, ends, strict=True):
        position = (Affine.of(axes[axis]) - (end - length)) * step + start
        parts.append(tensor.at(*splice(axes, axis, position)))
    dtype = np.result_type(*(tensor.dtype for tensor, *_ in runs))
    return compute(axes, select_by_position(axes[axis], ends, parts), dtype=dtype)


def take(x: Tracer, positions: ArrayLike, axis: int) -> Tracer:
    """Return NumPy's `take` at constant positions, in the cheapest form that they allow.

    That is one affine load if the positions form a lattice, a choice among a few affine loads if
    they form a few evenly spaced runs, and otherwise a load through a table of positions.
    """
    axis, wanted = x.axis(axis), np.asarray(positions, np.int64)
    length = x.shape[axis]
    shape = check_shape(splice(x.shape, axis, *wanted.shape))
    if not wanted.size:
        return Tracer.constant(np.zeros(shape, x.dtype))
    if wanted.min() < -length or wanted.max() >= length:
        raise ValueError(f"a position lies outside an axis of length {length}")
    flat = wanted.ravel() % length
    axes = axes_for(splice(x.shape, axis, len(flat)))
    position: Affine | Indirect
    if lattice := _find_lattice(flat, axes[axis].name):
        digits, position = lattice
    elif len(runs := _split_into_runs(flat)) <= _MOST_RUNS:
        return _join_runs([(x, *run) for run in runs], axis).reshape(shape)
    else:
        table = Table(f"{current_layer().name}.positions", flat, Type.INT)
        digits, position = [axes[axis]], Indirect(table, Affine.of(axes[axis]))
    value = x.at(*splice(axes, axis, position))
    return compute(splice(axes, axis, *digits), value, dtype=x.dtype).reshape(shape)


def _first_run(positions: Array) -> tuple[int, int]:
    """Return the step and the length of the evenly spaced run at the start of the positions."""
    steps = np.diff(positions)
    if not len(steps):
        return 0, 1
    changes = np.flatnonzero(steps != steps[0])
    return int(steps[0]), int(changes[0]) + 1 if len(changes) else len(positions)


def _split_into_runs(positions: Array) -> list[tuple[int, int, int]]:
    """Split positions into runs of `(start, step, length)`. Stop once there are too many to use."""
    runs: list[tuple[int, int, int]] = []
    while len(positions) and len(runs) <= _MOST_RUNS:
        step, length = _first_run(positions)
        runs.append((int(positions[0]), step, length))
        positions = positions[length:]
    return runs


def _find_lattice(positions: Array, name: str) -> tuple[list[Axis], Affine] | None:
    """Return axes and an affine index over them that visits just these positions, or None.

    For example, 0 1 4 5 8 9 is `4*i + si` with i < 3 and si < 2. The first run gives the innermost
    axis; if every block repeats it, the blocks' starts are analysed in the same way.
    """
    digits: list[Axis] = []
    position = Affine.of(int(positions[0]))
    while len(positions) > 1:
        step, length = _first_run(positions)
        if len(positions) % length or np.any(np.diff(positions.reshape(-1, length)) != step):
            return None
        positions = positions[::length]
        digit = Axis(name if len(positions) == 1 else "s" * (len(digits) + 1) + name, length)
        digits.insert(0, digit)
        position += Affine.of(digit) * step
    return digits, position


def tile(x: Tracer, repeats: Sequence[int]) -> Tracer:
    """Repeat the whole tensor a number of times along each axis, as NumPy's `tile` does."""
    counts = [1] * (x.ndim - len(repeats)) + list(repeats)
    x = x.reshape([1] * (len(counts) - x.ndim) + list(x.shape))
    check_shape(size * count for size, count in zip(x.shape, counts, strict=True))
    for axis, count in enumerate(counts):
        if count != 1:
            x = take(x, np.tile(np.arange(x.shape[axis]), count), axis)
    return x


def roll(x: Tracer, shifts: Sequence[int], dimensions: Sequence[int] | None) -> Tracer:
    """Shift elements cyclically along the dimensions, or along the flattened tensor if none."""
    rolled = x if dimensions else x.reshape(-1)
    for shift, axis in np.broadcast(shifts, dimensions or [0]):
        rolled = take(rolled, np.roll(np.arange(rolled.shape[axis]), shift), axis)
    return rolled.reshape(x.shape)


def unfold(x: Tracer, axis: int, size: int, step: int) -> Tracer:
    """Return the sliding windows along an axis. Each window's elements form a new last axis."""
    axis = x.axis(axis)
    starts = np.arange(0, x.shape[axis] - size + 1, step)
    return moveaxis(take(x, starts[:, None] + np.arange(size), axis), axis + 1, -1)


def pad(
    x: Tracer, by_axis: Mapping[int, tuple[int, int]], mode: str = "constant", fill: float = 0
) -> Tracer:
    """Add `(before, after)` elements to some axes, numbered from 0, in one of NumPy's modes.

    A negative amount crops.
    """
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise Unsupported(f"pads in mode {mode!r}", "use constant, edge, reflect or wrap padding")
    margins = [by_axis.get(axis, (0, 0)) for axis in range(x.ndim)]
    pairs = list(zip(x.shape, margins, strict=True))
    axes = axes_for(check_shape(size + before + after for size, (before, after) in pairs))
    if mode == "constant":
        inner = [Affine.of(axis) - before for axis, (before, _) in zip(axes, margins, strict=True)]
        return compute(axes, x.at(*inner, fill=fill), dtype=x.dtype)
    for axis, (size, (before, after)) in enumerate(pairs):
        if before or after:
            kept = np.arange(max(-before, 0), size + min(after, 0))
            x = take(x, np.pad(kept, (max(before, 0), max(after, 0)), mode), axis)  # type: ignore[call-overload]
    return x


def overwrite(x: Tracer, axis: int, positions: range, update: Tracer) -> Tracer:
    """Return a copy of `x` with `update` at evenly spaced positions along one axis."""
    axis = x.axis(axis)
    update = broadcast_to(update, splice(x.shape, axis, len(positions)))
    length = x.shape[axis]
    if not positions:
        return x
    if positions.step == 1:
        before, after = range(positions.start), range(positions[-1] + 1, length)
        return concatenate([take_range(x, axis, before), update, take_range(x, axis, after)], axis)
    written = align(Tracer.constant(np.isin(np.arange(length), positions)), axis, x.ndim)
    nearest = (np.arange(length) - positions.start) // positions.step
    return where(written, take(update, nearest.clip(0, len(positions) - 1), axis), x)


def triangle(x: Tracer, diagonal: int, upper: bool) -> Tracer:
    """Keep the upper or lower triangle of the last two axes, as `triu` and `tril` do."""
    axes = axes_for(x.shape)
    distance = index(Affine.of(axes[-1]) - axes[-2])
    kept = apply(Op.LE, diagonal, distance) if upper else apply(Op.LE, distance, diagonal)
    return compute(axes, select(kept, x.at(*axes), 0), dtype=x.dtype)


def depth_to_space(x: Tracer, block: int, channels_first: bool) -> Tracer:
    """Move channels into `block` by `block` squares of pixels.

    With `channels_first`, the new channel is the slowest part of the old one, as in torch's pixel
    shuffle and ONNX's mode CRD. Otherwise it is the fastest.
    """
    *batch, depth, height, width = x.shape
    n, c = Axis("n", math.prod(batch)), Axis("c", depth // block**2)
    y, sy, x_, sx = Axis("y", height), Axis("sy", block), Axis("x", width), Axis("sx", block)
    source = (n, c, sy, sx, y, x_) if channels_first else (n, sy, sx, c, y, x_)
    moved = _permute(x, source, (n, c, y, sy, x_, sx))
    return moved.reshape(*batch, c.size, height * block, width * block)


def space_to_depth(x: Tracer, block: int, channels_first: bool) -> Tracer:
    """Move `block` by `block` squares of pixels into channels, undoing `depth_to_space`."""
    *batch, depth, height, width = x.shape
    n, c = Axis("n", math.prod(batch)), Axis("c", depth)
    y, sy = Axis("y", height // block), Axis("sy", block)
    x_, sx = Axis("x", width // block), Axis("sx", block)
    result = (n, c, sy, sx, y, x_) if channels_first else (n, sy, sx, c, y, x_)
    moved = _permute(x, (n, c, y, sy, x_, sx), result)
    return moved.reshape(*batch, depth * block**2, y.size, x_.size)


def _permute(x: Tracer, source: Sequence[Axis], result: Sequence[Axis]) -> Tracer:
    """View `x` as having the axes `source`, and transpose them into the order `result`."""
    return compute(result, x.reshape([axis.size for axis in source]).at(*source), dtype=x.dtype)
