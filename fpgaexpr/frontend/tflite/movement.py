"""The operators that only move elements. They work on a quantised tensor's codes."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

import numpy as np
import tflite

from ..layers import indexing, movement, pointwise
from ..tracer import Tracer, check_shape
from ..values import Unsupported
from .call import Kernel, KernelCall
from .tensors import encode, port_format, zero_code


def _reshape(call: KernelCall) -> Tracer:
    """Build RESHAPE, whose shape is a vector input, or else an option."""
    x = call.stored(0)
    if call.has(1) and call.stored(1).ndim == 1:
        shape = call.integers(1)
    else:
        shape = call.option("NewShape") or []
        shape = [] if shape == [0] else shape  # how early converters wrote a scalar
    if call.batch and shape:
        # If the old batch size was baked in, it leads the shape, perhaps merged with the next axis.
        old, new = call.batch
        is_stale = shape[0] == old if -1 in shape else math.prod(shape) != x.size
        shape = [shape[0] * new // old, *shape[1:]] if is_stale else shape
    return x.reshape(shape)


def _concatenate(call: KernelCall) -> Tracer:
    """Build CONCATENATION, which first brings every part to the output's scale."""
    if call.activation != "NONE":
        raise Unsupported(f"fuses the activation {call.activation}")
    wanted = port_format(call.output)
    parts = [
        call.stored(i) if port_format(call.input(i)) == wanted else encode(call[i], call.output)
        for i in range(len(call))
    ]
    return movement.concatenate(parts, call.option("Axis"))


def _margins(call: KernelCall, position: int, first_axis: int = 0) -> dict[int, tuple[int, int]]:
    """Return the padding before and after each axis, from an input of shape `(axes, 2)`."""
    pairs = call.array(position).reshape(-1, 2).tolist()
    if np.any(np.less(pairs, 0)):
        raise ValueError("the padding is negative")
    return {axis: (before, after) for axis, (before, after) in enumerate(pairs, first_axis)}


def _pad(call: KernelCall) -> Tracer:
    """Build PAD and PADV2, which may be given the value to pad with."""
    fill = call.array(2).item() if call.has(2) else zero_code(call.output)
    return movement.pad(call.stored(0), _margins(call, 1), fill=fill)


def _mirror_pad(call: KernelCall) -> Tracer:
    mode = "reflect" if call.option("Mode") == tflite.MirrorPadMode.REFLECT else "symmetric"
    return movement.pad(call.stored(0), _margins(call, 1), mode)


def _slice(call: KernelCall) -> Tracer:
    """Build SLICE, in which a size of -1 reaches to the end of its axis."""
    x = call.stored(0)
    for axis, (begin, size) in enumerate(zip(call.integers(1), call.integers(2), strict=True)):
        end = x.shape[axis] if size == -1 else begin + size
        if not 0 <= begin <= end <= x.shape[axis]:
            raise ValueError(f"{begin} to {end} lies outside an axis of length {x.shape[axis]}")
        x = movement.take_range(x, axis, range(begin, end))
    return x


def _strided_slice(call: KernelCall) -> Tracer:
    """Build STRIDED_SLICE, which is a NumPy subscript with its special parts marked in masks."""
    key: list[Any] = []
    for bit, (begin, end, stride) in enumerate(zip(*map(call.integers, (1, 2, 3)), strict=True)):
        masks = ("Begin", "End", "Ellipsis", "NewAxis", "ShrinkAxis")
        marked = {mask for mask in masks if call.option(f"{mask}Mask") >> bit & 1}
        if "Ellipsis" in marked:
            key.append(...)
        elif "NewAxis" in marked:
            key.append(None)
        elif "ShrinkAxis" in marked:
            key.append(0 if "Begin" in marked else begin)
        else:
            stop = begin + end if call.option("Offset") else end
            start = None if "Begin" in marked else begin
            key.append(slice(start, None if "End" in marked else stop, stride))
    return indexing.subscript(call.stored(0), tuple(key))


def _update_slice(call: KernelCall) -> Tracer:
    """Build DYNAMIC_UPDATE_SLICE, which moves a block that would stick out back inside."""
    x, update = call.stored(0), call.stored(1)
    starts = np.clip(call.integers(2), 0, np.subtract(x.shape, update.shape))
    key = tuple(slice(int(s), int(s) + n) for s, n in zip(starts, update.shape, strict=True))
    return indexing.scatter(x, key, update)


def _split(call: KernelCall) -> list[Tracer]:
    x, (axis,), count = call.stored(1), call.integers(0), len(call.operator.outputs)
    return movement.split(x, [x.shape[axis] // count] * count, axis)


def _split_unevenly(call: KernelCall) -> list[Tracer]:
    """Build SPLIT_V, in which one size may be -1, for all that the others leave."""
    x, sizes, (axis,) = call.stored(0), call.integers(1), call.integers(2)
    rest = x.shape[axis] - sum(size for size in sizes if size != -1)
    return movement.split(x, [rest if size == -1 else size for size in sizes], axis)


def _unpack(call: KernelCall) -> list[Tracer]:
    x = movement.moveaxis(call.stored(0), call.option("Axis"), 0)
    if len(x) != len(call.operator.outputs):
        raise ValueError(f"an axis of length {len(x)} has {len(call.operator.outputs)} outputs")
    return movement.unstack(x)


def _take(x: Tracer, positions: Tracer, axis: int) -> Tracer:
    """Gather along an axis. Kernels refuse a negative position, where NumPy counts from the end."""
    if positions.is_constant and np.any(positions.value < 0):
        raise ValueError("a position is negative")
    return indexing.gather(x, positions, axis)


def _gather(call: KernelCall) -> Tracer:
    """Build GATHER, whose first `BatchDims` axes pair the rows of the data and of the positions."""
    x, positions = call.stored(0), call.stored(1)
    axis, shared = x.axis(call.option("Axis")), call.option("BatchDims")
    shared += positions.ndim if shared < 0 else 0
    if not shared:
        return _take(x, positions, axis)
    rows = (movement.unstack(each.reshape(-1, each.shape[shared:])) for each in (x, positions))
    taken = [_take(row, wanted, axis - shared) for row, wanted in zip(*rows, strict=True)]
    return movement.stack(taken, 0).reshape(x.shape[:shared], taken[0].shape)


def _gather_nd(call: KernelCall) -> Tracer:
    """Build GATHER_ND, whose positions have a coordinate for each leading axis of the data."""
    x, coordinates = call.stored(0), movement.unstack(movement.moveaxis(call.stored(1), -1, 0))
    flat = coordinates[0]
    for size, coordinate in zip(x.shape[1 : len(coordinates)], coordinates[1:], strict=True):
        flat = pointwise.add(pointwise.multiply(flat, size), coordinate)
    return _take(x.reshape(-1, x.shape[len(coordinates) :]), flat, 0)


def _embedding_lookup(call: KernelCall) -> Tracer:
    """Build EMBEDDING_LOOKUP, which decodes a quantised table if its output is a float."""
    table = call.stored(1) if call.is_quantised else call[1]
    return _take(table, call.stored(0), 0)


def _space_to_batch(call: KernelCall) -> Tracer:
    """Build SPACE_TO_BATCH_ND, which gives each phase of a block its own rows of the batch."""
    blocks = call.integers(1)
    x = movement.pad(call.stored(0), _margins(call, 2, 1), fill=zero_code(call.output))
    count, rest = len(blocks), x.shape[len(blocks) + 1 :]
    space = [size // block for size, block in zip(x.shape[1:], blocks, strict=False)]
    x = x.reshape(len(x), *zip(space, blocks, strict=True), rest)
    phases, places = range(2, 2 * count + 1, 2), range(1, 2 * count, 2)
    return x.transpose(phases, 0, places, range(2 * count + 1, x.ndim)).reshape(-1, space, rest)


def _batch_to_space(call: KernelCall) -> Tracer:
    """Build BATCH_TO_SPACE_ND, which undoes SPACE_TO_BATCH_ND and then crops."""
    x, blocks = call.stored(0), call.integers(1)
    count, rest = len(blocks), x.shape[len(blocks) + 1 :]
    space = [size * block for size, block in zip(x.shape[1:], blocks, strict=False)]
    x = x.reshape(blocks, -1, x.shape[1:])
    pairs = [(count + 1 + axis, axis) for axis in range(count)]
    x = x.transpose(count, *pairs, range(2 * count + 1, x.ndim)).reshape(-1, space, rest)
    crops = {axis: (-before, -after) for axis, (before, after) in _margins(call, 2, 1).items()}
    return movement.pad(x, crops)


def _range(call: KernelCall) -> Tracer:
    start, limit, step = (call.array(position).item() for position in range(3))
    check_shape([math.ceil((limit - start) / step)])
    return Tracer.constant(np.arange(start, limit, step))


def _one_hot(call: KernelCall) -> Tracer:
    positions, (depth,) = call.stored(0), call.integers(1)
    axis = call.option("Axis") % (positions.ndim + 1)
    marks = indexing.one_hot(movement.unsqueeze(positions, [axis]), depth, axis)
    return pointwise.where(marks, call.stored(2), call.stored(3))


def _select(call: KernelCall) -> Tracer:
    """Build SELECT, whose condition may be a vector that chooses whole rows."""
    condition, chosen = call.stored(0), call.stored(1)
    if condition.ndim == 1:
        condition = movement.align(condition, 0, max(chosen.ndim, 1))
    return pointwise.where(condition, chosen, call.stored(2))


def _broadcast_shapes(call: KernelCall) -> Tracer:
    shapes = (check_shape(call.integers(position)) for position in (0, 1))
    return Tracer.constant(np.array(reduce(np.broadcast_shapes, shapes), np.int64))


SHAPES: dict[str, Kernel] = {
    "BROADCAST_ARGS": _broadcast_shapes,
    "BROADCAST_TO": lambda c: movement.broadcast_to(c.stored(0), c.integers(1)),
    "EXPAND_DIMS": lambda c: movement.unsqueeze(c.stored(0), c.integers(1)),
    "FILL": lambda c: movement.full(c.integers(0), c.stored(1)),
    "RANGE": _range,
    "RANK": lambda c: Tracer.constant(c.stored(0).ndim),
    "RESHAPE": _reshape,
    "SHAPE": lambda c: Tracer.constant(np.array(c.stored(0).shape, np.int64)),
    "SQUEEZE": lambda c: movement.squeeze(c.stored(0), c.option("SqueezeDims") or None),
    "ZEROS_LIKE": lambda c: movement.full(c.stored(0).shape, 0.0),
}

MOVEMENT: dict[str, Kernel] = {
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "CONCATENATION": _concatenate,
    "DYNAMIC_UPDATE_SLICE": _update_slice,
    "EMBEDDING_LOOKUP": _embedding_lookup,
    "GATHER": _gather,
    "GATHER_ND": _gather_nd,
    "MIRROR_PAD": _mirror_pad,
    "ONE_HOT": _one_hot,
    "PACK": lambda c: movement.stack([c.stored(i) for i in range(len(c))], c.option("Axis")),
    "PAD": _pad,
    "PADV2": _pad,
    "REVERSE_V2": lambda c: movement.flip(c.stored(0), c.integers(1)),
    "SELECT": _select,
    "SELECT_V2": lambda c: pointwise.where(c.stored(0), c.stored(1), c.stored(2)),
    "SLICE": _slice,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "SPLIT": _split,
    "SPLIT_V": _split_unevenly,
    "STRIDED_SLICE": _strided_slice,
    "TILE": lambda c: movement.tile(c.stored(0), c.integers(1)),
    "TRANSPOSE": lambda c: c.stored(0).transpose(c.integers(1)),
    "UNPACK": _unpack,
}
