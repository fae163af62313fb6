"""ONNX's operators that make constants, work out shapes or move elements."""

from __future__ import annotations

import math

import numpy as np

from ..layers import indexing
from ..layers import movement as move
from ..layers import pointwise as pw
from ..tensor import Tensor, checked
from ..values import Unsupported
from .node import Items, OnnxNode, Operator, dtype_of


def _constant(node: OnnxNode) -> Tensor:
    ((kind, value),) = node.attributes.items()
    if kind == "sparse_value":
        raise Unsupported("holds a sparse tensor", "export the weights dense")
    return Tensor.constant(value)


def _range(node: OnnxNode) -> Tensor:
    start, limit, delta = (node[i].value.item() for i in range(3))
    (count,) = checked([max(math.ceil((limit - start) / delta), 0)])
    return Tensor.constant(start + np.arange(count) * delta)


def _eye(node: OnnxNode) -> Tensor:
    dtype = dtype_of(node.get("dtype")) if node.get("dtype") else node[0].dtype
    rows, columns = node[0].shape
    return Tensor.constant(np.eye(rows, columns, node.get("k", 0), dtype))


def _one_hot(node: OnnxNode) -> Tensor:
    depth, axis = int(node[1]), node.get("axis", -1)
    wanted = move.unsqueeze(pw.cast(node[0], np.int64), [axis])
    wanted = pw.where(pw.less(wanted, 0), pw.add(wanted, depth), wanted)
    places = move.along(Tensor.constant(np.arange(*checked([depth]))), axis, wanted.ndim)
    return pw.where(pw.equal(wanted, places), node[2][1], node[2][0])


def _reshape(node: OnnxNode) -> Tensor:
    x, copies = node[0], not node.get("allowzero")
    sizes = node.listed("shape", 1)
    return x.reshape([x.shape[d] if copies and not size else size for d, size in enumerate(sizes)])


def _flatten(node: OnnxNode) -> Tensor:
    shape, axis = node[0].shape, node.get("axis", 1)
    return node[0].reshape(math.prod(shape[:axis]), math.prod(shape[axis:]))


def _slice(node: OnnxNode) -> Tensor:
    x, starts, ends = node[0], node.listed("starts", 1), node.listed("ends", 2)
    axes, steps = node.listed("axes", 3, range(len(starts))), node.listed("", 4, [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = move.sliced(x, axis, slice(max(start, -x.shape[axis]), end, step))
    return x


def _split(node: OnnxNode) -> list[Tensor]:
    axis = node.get("axis", 0)
    length = node[0].shape[axis]
    each = -(-length // node.outputs)
    even = [each] * (node.outputs - 1) + [length - each * (node.outputs - 1)]
    return move.split(node[0], node.listed("split", 1) or even, axis)


def _split_to_sequence(node: OnnxNode) -> Items:
    x, axis, given = node[0], node.get("axis", 0), node.optional(1)
    sizes = node.listed("", 1, [1])
    if given is None or not given.ndim:
        sizes = [min(sizes[0], left) for left in range(x.shape[axis], 0, -sizes[0])]
    parts = move.split(x, sizes, axis)
    drops = given is None and not node.get("keepdims", 1)
    return Items([move.squeeze(part, [axis]) for part in parts] if drops else parts)


def _insert(node: OnnxNode) -> Items:
    items = node.items
    items.insert(node.listed("", 2, [len(items)])[0], node[1])
    return Items(items)


def _join(node: OnnxNode) -> Tensor:
    join = move.stack if node.get("new_axis") else move.concatenate
    return join(node.items, node.need("axis"))


def _pad(node: OnnxNode) -> Tensor:
    x, pads = node[0], node.listed("pads", 1)
    axes = node.listed("", 3, range(x.ndim))
    margins = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        margins[axis] = (before, after)
    (fill,) = node.listed("", 2) or [node.get("value", 0)]
    return move.pad(x, margins, node.get("mode", "constant"), fill)


def _point_key(node: OnnxNode, batch: int = 0) -> tuple[object, ...]:
    """The subscript that GatherND and ScatterND stand for."""
    points = node[1].value
    return (*np.indices(points.shape[:-1], sparse=True)[:batch], *np.moveaxis(points, -1, 0))


def _element_key(node: OnnxNode) -> tuple[object, ...]:
    return indexing.element_key(node[1].value, node[0].axis(node.get("axis", 0)))


def _scatter(node: OnnxNode, key: tuple[object, ...]) -> Tensor:
    node.choice("reduction", "none", {"none": None})
    return indexing.written(node[0], key, node[2])


def _channels_first(node: OnnxNode) -> bool:
    return bool(node.choice("mode", "DCR", {"DCR": False, "CRD": True}))


MOVEMENT: dict[str, Operator] = {
    "Concat": lambda n: move.concatenate(n.tensors, n.need("axis")),
    "ConcatFromSequence": _join,
    "Constant": _constant,
    "ConstantOfShape": lambda n: move.full(n.listed("", 0), n.get("value", 0.0)),
    "DepthToSpace": lambda n: move.depth_to_space(n[0], n.need("blocksize"), _channels_first(n)),
    "Expand": lambda n: move.broadcast_to(n[0], np.broadcast_shapes(n[0].shape, n.listed("", 1))),
    "EyeLike": _eye,
    "Flatten": _flatten,
    "Gather": lambda n: indexing.gather(n[0], n[1], n.get("axis", 0)),
    "GatherElements": lambda n: n[0][_element_key(n)],
    "GatherND": lambda n: n[0][_point_key(n, n.get("batch_dims", 0))],
    "NonZero": lambda n: Tensor.constant(np.argwhere(n[0].value).T),
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Scatter": lambda n: _scatter(n, _element_key(n)),
    "ScatterElements": lambda n: _scatter(n, _element_key(n)),
    "ScatterND": lambda n: _scatter(n, _point_key(n)),
    "SequenceAt": lambda n: n.items[int(n[1])],
    "SequenceConstruct": lambda n: Items(n.tensors),
    "SequenceEmpty": lambda n: Items([]),
    "SequenceInsert": _insert,
    "Shape": lambda n: Tensor.constant(np.array(n[0].shape[n.get("start") : n.get("end")], int)),
    "Size": lambda n: Tensor.constant(n[0].size),
    "Slice": _slice,
    "SpaceToDepth": lambda n: move.space_to_depth(n[0], n.need("blocksize"), _channels_first(n)),
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "Squeeze": lambda n: move.squeeze(n[0], n.listed("axes", 1) or None),
    "Tile": lambda n: move.tile(n[0], n.listed("", 1)),
    "Transpose": lambda n: n[0].transpose(n.get("perm", [])),
    "Trilu": lambda n: move.triangle(n[0], n.listed("", 1, [0])[0], bool(n.get("upper", 1))),
    "Unsqueeze": lambda n: move.unsqueeze(n[0], n.listed("axes", 1)),
}
