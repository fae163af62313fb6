"""Scatters that combine what lands on one position, as a graph network sums its messages."""

from __future__ import annotations

import numpy as np

from ...ir import Array, Op
from ..tracer import Tracer
from . import pointwise
from .indexing import element_key, flat_positions, one_hot
from .movement import align, broadcast_to, concatenate, splice, take, take_range, unsqueeze
from .reductions import any_true, reduce, total

# Each way to combine, by torch's names: as a reduction, and as a function of two tensors.
COMBINERS: dict[str, tuple[Op, pointwise.Pointwise]] = {
    "sum": (Op.SUM, pointwise.add),
    "mean": (Op.SUM, pointwise.add),
    "prod": (Op.PRODUCT, pointwise.multiply),
    "amax": (Op.LARGEST, pointwise.maximum),
    "amin": (Op.SMALLEST, pointwise.minimum),
}


def scatter_reduce(
    x: Tracer,
    axis: int,
    positions: Tracer,
    updates: Tracer,
    how: str = "sum",
    include_self: bool = True,
) -> Tracer:
    """Combine each of the `updates` into `x`, at its position along an axis.

    `positions` has the rank of `updates` and broadcasts to it, and `updates` matches `x` on the
    other axes. Without `include_self`, an element of `x` stands only where no update lands.
    """
    axis, (op, combine) = x.axis(axis), COMBINERS[how]
    if not updates.size:
        return x
    if not positions.is_constant:
        combined, counts = _by_comparison(op, updates, positions, axis, x.shape[axis])
    else:
        targets = np.asarray(positions.value)
        if targets.min() < -x.shape[axis] or targets.max() >= x.shape[axis]:
            raise ValueError(f"a position lies outside an axis of length {x.shape[axis]}")
        rows = np.moveaxis(targets % x.shape[axis], axis, -1).reshape(-1, targets.shape[axis])
        if np.any(rows != rows[0]):  # the positions differ across the other axes, so flatten
            key = element_key(np.broadcast_to(targets, updates.shape), axis)
            flat = x.reshape(-1), 0, Tracer.constant(flat_positions(x)[key].ravel())
            return scatter_reduce(*flat, updates.reshape(-1), how, include_self).reshape(x.shape)
        degrees = np.bincount(rows[0], minlength=x.shape[axis])
        combined = _by_degree(op, updates, rows[0], degrees, axis)
        counts = align(Tracer.constant(degrees), axis, x.ndim)
    if include_self:
        combined = combine(x, combined)
    if how == "mean":
        divide = pointwise.divide if x.dtype.kind == "f" else pointwise.floor_divide
        terms = pointwise.add(counts, 1) if include_self else pointwise.maximum(counts, 1)
        combined = divide(combined, terms)
    if op is Op.SUM and (include_self or (x.is_constant and not np.any(x.value))):
        return combined  # an empty sum is 0, which already leaves `x` as it is
    return pointwise.where(pointwise.greater(counts, 0), combined, x)


def _by_degree(op: Op, updates: Tracer, targets: Array, degrees: Array, axis: int) -> Tracer:
    """Reduce the updates that share a constant target. A target that has none gives 0.

    A stage reduces equally many terms for each result, so the targets are grouped by their degree,
    which is their number of updates. Nothing is padded, so each update is combined just once.
    """
    by_target, starts = np.argsort(targets, kind="stable"), np.cumsum(degrees) - degrees
    groups = []
    for degree in np.unique(degrees):
        members = by_target[starts[degrees == degree, None] + np.arange(degree)]
        if degree:
            groups.append(reduce(op, take(updates, members, axis), axis + 1))
        else:
            shape = splice(updates.shape, axis, len(members))
            groups.append(broadcast_to(Tracer.constant(updates.dtype.type(0)), shape))
    place_in_groups = np.argsort(np.argsort(degrees, kind="stable"))
    return take(concatenate(groups, axis), place_in_groups, axis)


def _by_comparison(
    op: Op, updates: Tracer, positions: Tracer, axis: int, length: int
) -> tuple[Tracer, Tracer]:
    """Reduce the updates that share a computed position, and count them.

    The IR has no index that depends on data, so each position is compared with every candidate.
    """
    lands = _landings(positions, axis, length)
    updates = unsqueeze(updates, [axis])
    if op in (Op.SUM, Op.PRODUCT):
        neutral = Tracer.constant(int(op is Op.PRODUCT))
    else:  # integers have no infinity, and the opposite extreme serves as well
        neutral = reduce(Op.SMALLEST if op is Op.LARGEST else Op.LARGEST, updates, axis + 1, True)
    return reduce(op, pointwise.where(lands, updates, neutral), axis + 1), total(lands, axis + 1)


def _landings(positions: Tracer, axis: int, length: int) -> Tracer:
    """Return whether each update, along `axis + 1`, lands on each position, along `axis`."""
    from_start = pointwise.where(
        pointwise.less(positions, 0), pointwise.add(positions, length), positions
    )
    return one_hot(unsqueeze(from_start, [axis]), length, axis)


def scatter_computed(x: Tracer, axis: int, positions: Tracer, updates: Tracer) -> Tracer:
    """Overwrite elements of `x` at computed positions along an axis. The last update wins.

    The shapes are as for `scatter_reduce`.
    """
    axis = x.axis(axis)
    for k in range(positions.shape[axis]):
        position, update = (take_range(y, axis, range(k, k + 1)) for y in (positions, updates))
        lands = any_true(_landings(position, axis, x.shape[axis]), axis + 1)
        x = pointwise.where(lands, update, x)
    return x
