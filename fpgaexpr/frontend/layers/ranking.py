"""Top-k and sorting, built from comparisons so that no address depends on the data."""

from __future__ import annotations

import numpy as np

from ...ir import Axis, Op
from ...ir.expr import apply, index, select
from ..tracer import Tracer, axes_for, compute
from . import pointwise
from .indexing import gather_elements, one_hot
from .movement import concatenate, splice, take_range
from .reductions import arg_extreme, reduce, reduction

# One round of selection passes over the axis about this many times, whereas ranking passes over it
# once for each element.
_PASSES_PER_ROUND = 4


def top_k(x: Tracer, k: int, axis: int = -1, largest: bool = True) -> tuple[Tracer, Tracer]:
    """Return the `k` largest or smallest elements along an axis, best first, and their positions.

    Of equal elements, the earlier comes first, as in ONNX and in a stable sort.
    """
    axis, op = x.axis(axis), Op.LARGEST if largest else Op.SMALLEST
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"cannot take the top {k} of {x.shape[axis]} elements")
    if k == 0:
        nothing = take_range(x, axis, range(0))
        return nothing, pointwise.cast(nothing, np.int64)
    if k == 1:
        return reduce(op, x, [axis], True), arg_extreme(op, x, axis, True)
    if k * _PASSES_PER_ROUND < x.shape[axis]:
        positions = _select_in_rounds(op, x, k, axis)
    else:
        positions = _positions_of_ranks(ranks(x, axis, largest), k, axis)
    return gather_elements(x, positions, axis), positions


def sort(x: Tracer, axis: int = -1, descending: bool = False) -> tuple[Tracer, Tracer]:
    """Return the elements in stable order along an axis, and the positions that they came from."""
    return top_k(x, x.shape[x.axis(axis)], axis, descending)


def kth_smallest(x: Tracer, k: int, axis: int = -1) -> tuple[Tracer, Tracer]:
    """Return the element that a stable sort puts at position `k`, and where it came from.

    The axis keeps a length of 1. With `k` in the middle, this is the median.
    """
    axis = x.axis(axis)
    if not 0 <= k < x.shape[axis]:
        raise ValueError(f"{x.shape[axis]} elements have no position {k}")
    position = _positions_of_ranks(pointwise.subtract(ranks(x, axis), k), 1, axis)
    return gather_elements(x, position, axis), position


def ranks(x: Tracer, axis: int, descending: bool = False) -> Tracer:
    """Return the position at which a stable sort puts each element, by comparing every pair."""
    axis, axes = x.axis(axis), axes_for(x.shape)
    k = Axis("k", x.shape[axis])
    own, other = x.at(*axes), x.at(*splice(axes, axis, k))
    pair = (own, other) if descending else (other, own)
    is_earlier = apply(Op.LT, index(k), index(axes[axis]))
    precedes = select(is_earlier, apply(Op.LE, *pair), apply(Op.LT, *pair))
    return compute(axes, reduction(Op.SUM, precedes), [k], role="rank")


def _positions_of_ranks(rank: Tracer, count: int, axis: int) -> Tracer:
    """Return where along the axis each of the ranks from 0 to `count - 1` stands."""
    axes, k = axes_for(splice(rank.shape, axis, count)), Axis("k", rank.shape[axis])
    matches = apply(Op.EQ, rank.at(*splice(axes, axis, k)), index(axes[axis]))
    return compute(axes, reduction(Op.LARGEST, select(matches, index(k), 0)), [k], role="position")


def _select_in_rounds(op: Op, x: Tracer, count: int, axis: int) -> Tracer:
    """Return the positions of the `count` most extreme elements, by one argmax or argmin each.

    An element that was taken is replaced by the opposite extreme, since integers have no infinity.
    It may then tie with an element that is still to be taken, so it is also marked.
    """
    length, axes = x.shape[axis], axes_for(x.shape)
    kept = splice(axes, axis)
    worst = reduce(Op.SMALLEST if op is Op.LARGEST else Op.LARGEST, x, [axis], True, "worst")
    found = [arg_extreme(op, x, axis, True)]
    taken = one_hot(found[0], length, axis)
    while len(found) < count:
        left = pointwise.where(taken, worst, x)
        best, element = reduce(op, left, [axis], role="best").at(*kept), left.at(*axes)
        reached = apply(Op.LE, *((best, element) if op is Op.LARGEST else (element, best)))
        term = select(reached & (1 - taken.at(*axes)), index(axes[axis]), length - 1)
        position = compute(kept, reduction(Op.SMALLEST, term), [axes[axis]], role="position")
        found.append(position.reshape(worst.shape))
        taken = pointwise.logical_or(taken, one_hot(found[-1], length, axis))
    return concatenate(found, axis)
