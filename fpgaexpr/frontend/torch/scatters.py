"""ATen's operators that write at indices, or that rank elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from ..layers import indexing, pointwise, ranking, segments
from ..layers.movement import broadcast_to, splice
from ..tracer import Tracer, as_tracer
from ..values import Unsupported
from .call import Call, Operator, each

_REDUCTIONS = {"add": "sum", "multiply": "prod"}  # `scatter` has names of its own for these


def subscript_of(call: Call) -> tuple[object, ...]:
    """Return the subscript for the call's `indices`, in which None stands for a full slice."""
    return tuple(slice(None) if part is None else part for part in call.indices)


def _along(axis: int, index: Tracer, rank: int) -> Tracer:
    """Return a list of positions as a tensor of this rank that extends along one axis."""
    return index.reshape(splice([1] * rank, axis, index.size))


def _index_put(call: Call) -> Tracer:
    """Build `x[indices] = values`, or with `accumulate`, the sum of all that lands on a place."""
    x, key = call.x, subscript_of(call)
    given = [(axis, index) for axis, index in enumerate(call.indices) if index is not None]
    (axis, index), *others = given
    is_list = not others and index.dtype != bool
    if is_list and (call.accumulate or not index.is_constant):
        updates = broadcast_to(call.values, splice(x.shape, axis, *index.shape))
        updates = updates.reshape(splice(x.shape, axis, index.size))
        write = segments.scatter_reduce if call.accumulate else segments.scatter_computed
        return write(x, axis, _along(axis, index, x.ndim), updates)
    if not call.accumulate:
        return indexing.scatter(x, key, call.values)
    if not all(index.is_constant for _, index in given):
        raise Unsupported(
            "accumulates at a mask, or at several indices, that depend on the input",
            "fix them with constants={...} or --constant, or use index_add along one axis",
        )
    targets = indexing.subscript(Tracer.constant(indexing.flat_positions(x)), key)
    updates = broadcast_to(call.values, targets.shape).reshape(-1)
    return segments.scatter_reduce(x.reshape(-1), 0, targets.reshape(-1), updates).reshape(x.shape)


def _index_reduce(call: Call) -> Tracer:
    """Build `index_add` or `index_reduce`, whose index lists a position for each slice."""
    axis, updates = call.x.axis(call.dim), call.source
    if call.get("alpha", 1) != 1:
        updates = pointwise.multiply(updates, call.alpha)
    how, include_self = call.get("reduce", "sum"), call.get("include_self", True)
    positions = _along(axis, call.index, call.x.ndim)
    return segments.scatter_reduce(call.x, axis, positions, updates, how, include_self)


def _scatter(how: str | None, call: Call) -> Tracer:
    """Build `scatter` or a form of it that combines, whose index has a position for each element.

    The source is a number, or a tensor that is cut to the shape of the index.
    """
    x, axis, index = call.x, call.x.axis(call.dim), call.index
    source, how = as_tracer(call.get("src", call.get("value"))), call.get("reduce", how)
    updates = indexing.subscript(source, tuple(map(slice, index.shape[: source.ndim])))
    if how is None and index.is_constant:
        return indexing.scatter(x, indexing.element_key(index.value, axis), updates)
    updates = broadcast_to(updates, index.shape)
    corner = tuple(splice([slice(size) for size in index.shape], axis, slice(None)))
    block = indexing.subscript(x, corner)  # the index may be smaller than `x` on the other axes
    if how is None:
        block = segments.scatter_computed(block, axis, index, updates)
    else:
        how, include_self = _REDUCTIONS.get(how, how), call.get("include_self", True)
        block = segments.scatter_reduce(block, axis, index, updates, how, include_self)
    return block if block.shape == x.shape else indexing.scatter(x, corner, block)


def _ranking(build: Callable[[Call, Tracer, int], Sequence[Tracer]]) -> Operator:
    """Return an operator that ranks along the call's axis. A single number counts as a vector."""

    def operator(call: Call) -> list[Tracer]:
        x = call.x if call.x.ndim else call.x.reshape(1)
        return [y.reshape(call.shape) for y in build(call, x, call.dim)]

    return operator


SCATTERS: dict[str, Operator] = {
    **each("index_add index_reduce", _index_reduce),
    **each("scatter scatter_reduce", partial(_scatter, None)),
    "index_put": _index_put,
    "scatter_add": partial(_scatter, "sum"),
}

RANKING: dict[str, Operator] = {
    "kthvalue": _ranking(lambda c, x, axis: ranking.kth_smallest(x, c.k - 1, axis)),
    "sort": _ranking(lambda c, x, axis: ranking.sort(x, axis, c.descending)),
    "topk": _ranking(lambda c, x, axis: ranking.top_k(x, c.k, axis, c.largest)),
}
