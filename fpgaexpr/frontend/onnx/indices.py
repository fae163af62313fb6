"""ONNX's gathers and scatters, at positions that are constant or computed."""

from __future__ import annotations

import math

import numpy as np

from ..layers import indexing, pointwise, segments
from ..layers.movement import splice, take
from ..tracer import Tracer
from ..values import Unsupported
from .node import OnnxNode, Operator

_REDUCTIONS = {
    "none": None,
    "add": "sum",
    "mul": "prod",
    "max": "amax",
    "min": "amin",
    "mean": "mean",
}


def _point_key(node: OnnxNode, batch: int = 0) -> tuple[object, ...]:
    """Return the subscript that constant points stand for, after `batch` shared axes."""
    points = node[1].value
    return (*np.indices(points.shape[:-1], sparse=True)[:batch], *np.moveaxis(points, -1, 0))


def _as_rows(x: Tracer, points: Tracer, batch: int = 0) -> tuple[Tracer, Tracer]:
    """Merge the axes of `x` that points address into one. Return it, and each point's row."""
    depth, leading = batch + points.shape[-1], points.shape[:batch]
    row = Tracer.constant(np.arange(math.prod(leading)))
    row = row.reshape(leading, [1] * (points.ndim - 1 - batch))
    for d, size in enumerate(x.shape[batch:depth]):
        position = take(points, d, -1)
        wrapped = pointwise.add(position, pointwise.where(pointwise.less(position, 0), size, 0))
        row = pointwise.add(pointwise.multiply(row, size), wrapped)
    return x.reshape(-1, x.shape[depth:]), row


def _gather_points(node: OnnxNode) -> Tracer:
    """Build GatherND."""
    batch = node.get("batch_dims", 0)
    if node[1].is_constant:
        return indexing.subscript(node[0], _point_key(node, batch))
    return indexing.gather(*_as_rows(node[0], node[1], batch), 0)


def _scatter(x: Tracer, axis: int, positions: Tracer, updates: Tracer, how: str | None) -> Tracer:
    """Combine updates into `x` along an axis, or overwrite it at computed positions."""
    if splice(updates.shape, axis) != splice(x.shape, axis):
        raise Unsupported("updates only a part of the other axes", "pad the updates to their size")
    if how is None:
        return segments.scatter_computed(x, axis, positions, updates)
    return segments.scatter_reduce(x, axis, positions, updates, how)


def _scatter_elements(node: OnnxNode) -> Tracer:
    x, axis = node[0], node[0].axis(node.get("axis", 0))
    how = node.choice("reduction", "none", _REDUCTIONS)
    if how is None and node[1].is_constant:
        return indexing.scatter(x, indexing.element_key(node[1].value, axis), node[2])
    return _scatter(x, axis, node[1], node[2], how)


def _scatter_points(node: OnnxNode) -> Tracer:
    """Build ScatterND."""
    x, how = node[0], node.choice("reduction", "none", _REDUCTIONS)
    if how is None and node[1].is_constant:
        return indexing.scatter(x, _point_key(node), node[2])
    rows, row = _as_rows(x, node[1])
    positions, updates = row.reshape(-1, 1), node[2].reshape(row.size, -1)
    return _scatter(rows.reshape(len(rows), -1), 0, positions, updates, how).reshape(x.shape)


INDICES: dict[str, Operator] = {
    "Gather": lambda n: indexing.gather(n[0], n[1], n.get("axis", 0)),
    "GatherElements": lambda n: indexing.gather_elements(n[0], n[1], n.get("axis", 0)),
    "GatherND": _gather_points,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_points,
}
