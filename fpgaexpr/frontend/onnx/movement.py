"""ONNX's operators that make constants, work out shapes or move elements."""

from __future__ import annotations

import math

import numpy as np

from ..layers import indexing, pointwise
from ..layers import movement as move
from ..tracer import Tracer, check_shape
from ..values import Unsupported
from .node import Items, OnnxNode, Operator, dtype_of


def _constant(node: OnnxNode) -> Tracer:
    """Build Constant, whose one attribute holds the value."""
    ((kind, value),) = node.attributes.items()
    if kind == "sparse_value":
        raise Unsupported("holds a sparse tensor", "export the weights dense")
    return Tracer.constant(value)


def _range(node: OnnxNode) -> Tracer:
    start, limit, delta = (node[i].value.item() for i in range(3))
    (count,) = check_shape([max(math.ceil((limit - start) / delta), 0)])
    return Tracer.constant(start + np.arange(count) * delta)


def _eye(node: OnnxNode) -> Tracer:
    dtype = dtype_of(node.get("dtype")) if node.get("dtype") else node[0].dtype
    rows, columns = node[0].shape
    return Tracer.constant(np.eye(rows, columns, node.get("k", 0), dtype))


def _one_hot(node: OnnxNode) -> Tracer:
    """Build OneHot, whose inputs are the positions, the depth, and the values for off and on."""
    depth, axis = int(node[1]), node.get("axis", -1)
    wanted = move.unsqueeze(pointwise.cast(node[0], np.int64), [axis])
    wanted = pointwise.where(pointwise.less(wanted, 0), pointwise.add(wanted, depth), wanted)
    is_on = indexing.one_hot(wanted, depth, axis)
    return pointwise.where(is_on, move.take(node[2], 1, 0), move.take(node[2], 0, 0))


def _reshape(node: OnnxNode) -> Tracer:
    """Build Reshape, in which a size of 0 copies the input's, unless `allowzero` is set."""
    x, copies = node[0], not node.get("allowzero")
    sizes = node.values("shape", 1)
    return x.reshape([x.shape[d] if copies and not size else size for d, size in enumerate(sizes)])


def _flatten(node: OnnxNode) -> Tracer:
    shape, axis = node[0].shape, node.get("axis", 1)
    return node[0].reshape(math.prod(shape[:axis]), math.prod(shape[axis:]))


def slice_ranges(node: OnnxNode) -> list[range]:
    """Return the positions that Slice keeps on each axis of its input.

    A start before the axis is clamped to it, even for a negative step.
    """
    x, starts, ends = node[0], node.values("starts", 1), node.values("ends", 2)
    axes, steps = node.values("axes", 3, range(len(starts))), node.values("", 4, [1] * len(starts))
    kept = [range(size) for size in x.shape]
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        kept[axis] = kept[axis][max(start, -x.shape[axis]) : end : step]
    return kept


def _slice(node: OnnxNode) -> Tracer:
    x = node[0]
    for axis, positions in enumerate(slice_ranges(node)):
        x = move.take_range(x, axis, positions)
    return x


def _reverse_sequence(node: OnnxNode) -> Tracer:
    """Build ReverseSequence, which reverses as many leading steps of each row as it is told."""
    x, time, batch = node[0], node.get("time_axis", 0), node.get("batch_axis", 1)
    lengths, steps = node[1].value[:, None], np.arange(x.shape[time])
    orders = np.where(steps < lengths, lengths - 1 - steps, steps)
    if np.all(orders == orders[0]):
        return move.take(x, orders[0], time)
    rows = move.split(x, [1] * len(orders), batch)
    pairs = zip(rows, orders, strict=True)
    return move.concatenate([move.take(row, order, time) for row, order in pairs], batch)


def _compress(node: OnnxNode) -> Tracer:
    """Build Compress, whose condition must be constant, since it decides the result's shape."""
    x, axis, kept = node[0], node.get("axis"), np.flatnonzero(node[1].value)
    return move.take(x.reshape(-1), kept, 0) if axis is None else move.take(x, kept, axis)


def _split(node: OnnxNode) -> list[Tracer]:
    """Build Split. Without sizes, the parts are equal except for a shorter last one."""
    axis = node.get("axis", 0)
    length = node[0].shape[axis]
    each = -(-length // node.outputs)
    even = [each] * (node.outputs - 1) + [length - each * (node.outputs - 1)]
    return move.split(node[0], node.values("split", 1) or even, axis)


def _split_to_sequence(node: OnnxNode) -> Items:
    """Build SplitToSequence, whose sizes are a list, one size for all parts, or 1."""
    x, axis, given = node[0], node.get("axis", 0), node.optional(1)
    sizes = node.values("", 1, [1])
    if given is None or not given.ndim:
        sizes = [min(sizes[0], left) for left in range(x.shape[axis], 0, -sizes[0])]
    parts = move.split(x, sizes, axis)
    drops = given is None and not node.get("keepdims", 1)
    return Items([]).extended(move.moveaxis(x, axis, 0)) if drops else Items(parts)


def _sequence_insert(node: OnnxNode) -> Items:
    items = node.items
    items.insert(node.values("", 2, [len(items)])[0], node[1])
    return Items(items)


def _sequence_erase(node: OnnxNode) -> Items:
    items = node.items
    del items[node.values("", 1, [-1])[0]]
    return Items(items)


def _pad(node: OnnxNode) -> Tracer:
    """Build Pad, whose `pads` lists the amounts before each axis and then those after."""
    x, pads = node[0], node.values("pads", 1)
    axes = node.values("", 3, range(x.ndim))
    pairs = zip(pads[: len(axes)], pads[len(axes) :], strict=True)
    margins = dict(zip(map(x.axis, axes), pairs, strict=True))
    (fill,) = node.values("", 2) or [node.get("value", 0)]
    return move.pad(x, margins, node.get("mode", "constant"), fill)


def _channels_first(node: OnnxNode) -> bool:
    """Return whether DepthToSpace or SpaceToDepth is in mode CRD."""
    return bool(node.choice("mode", "DCR", {"DCR": False, "CRD": True}))


MOVEMENT: dict[str, Operator] = {
    "Compress": _compress,
    "Concat": lambda n: move.concatenate(n.tensors, n.need("axis")),
    "ConcatFromSequence": lambda n: n.sequence.join(n.need("axis"), bool(n.get("new_axis"))),
    "Constant": _constant,
    "ConstantOfShape": lambda n: move.full(n.values("", 0), n.get("value", 0.0)),
    "DepthToSpace": lambda n: move.depth_to_space(n[0], n.need("blocksize"), _channels_first(n)),
    "Expand": lambda n: move.broadcast_to(n[0], np.broadcast_shapes(n[0].shape, n.values("", 1))),
    "EyeLike": _eye,
    "Flatten": _flatten,
    "NonZero": lambda n: Tracer.constant(np.argwhere(n[0].value).T),
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "ReverseSequence": _reverse_sequence,
    "SequenceAt": lambda n: n.items[int(n[1])],
    "SequenceConstruct": lambda n: Items(n.tensors),
    "SequenceEmpty": lambda n: Items([]),
    "SequenceErase": _sequence_erase,
    "SequenceInsert": _sequence_insert,
    "SequenceLength": lambda n: Tracer.constant(len(n.items)),
    "Shape": lambda n: Tracer.constant(np.array(n[0].shape[n.get("start") : n.get("end")], int)),
    "Size": lambda n: Tracer.constant(n[0].size),
    "Slice": _slice,
    "SpaceToDepth": lambda n: move.space_to_depth(n[0], n.need("blocksize"), _channels_first(n)),
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "Squeeze": lambda n: move.squeeze(n[0], n.values("axes", 1) or None),
    "Tile": lambda n: move.tile(n[0], n.values("", 1)),
    "Transpose": lambda n: n[0].transpose(n.get("perm", [])),
    "Trilu": lambda n: move.triangle(n[0], n.values("", 1, [0])[0], bool(n.get("upper", 1))),
    "Unsqueeze": lambda n: move.unsqueeze(n[0], n.values("axes", 1)),
}
