"""Rolls a Python loop over frames back up, when its results are stacked.

`np.stack([f(x[i : i + n]) for i in starts])` records a copy of `f` for each frame. If the copies
differ only in where they read `x`, and that moves evenly, one copy with one more axis does it all.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from ...ir import Affine, Axis, Expr, Load, Op, Stage
from ...ir.expr import load
from ...ir.names import Namer
from ..tracer import Tracer, compute
from ..values import Value, in_layer

_FEWEST_TURNS = 3  # any two positions are evenly spaced
_LONGEST_CHAIN = 48  # of stages in one turn; a longer one is likely a recurrence


class _Unlike(Exception):
    """The turns of the loop differ in more than an even step."""


def roll_up(parts: Sequence[Tracer]) -> Tracer | None:
    """Return the parts stacked along a first axis by one copy of their stages, if they allow it."""
    sources = tuple(part.source for part in parts)
    is_uniform = len({(part.shape, part.dtype) for part in parts}) == 1
    if len(parts) < _FEWEST_TURNS or not is_uniform or any(part.is_constant for part in parts):
        return None
    try:
        rolled = _Roller().roll(sources, 0)
    except (_Unlike, RecursionError):
        return None
    if rolled is None:
        return None
    return Tracer(rolled, (len(parts), *parts[0].shape), parts[0].dtype)


class _Roller:
    """Merges the values of all turns, and remembers those that it has merged."""

    def __init__(self) -> None:
        self._rolled: dict[tuple[object, ...], Value | None] = {}

    def roll(self, sources: tuple[object, ...], depth: int) -> Value | None:
        """Return a value that holds each source in turn, or None if they are all equal."""
        if len(set(sources)) > 1 and sources not in self._rolled:
            origins = [source.origin for source in sources if isinstance(source, Value)]
            stages = [origin for origin in origins if isinstance(origin, Stage)]
            is_alike = len({(stage.axes, stage.reduce_axes) for stage in stages}) == 1
            if len(stages) < len(sources) or not is_alike or depth > _LONGEST_CHAIN:
                raise _Unlike
            self._rolled[sources] = self._roll_stages(stages, depth)
        return self._rolled.get(sources)

    def _roll_stages(self, stages: Sequence[Stage], depth: int) -> Value | None:
        first = stages[0]
        turn = Axis(Namer(axis.name for axis in first.domain).fresh("f"), len(stages))

        @cache
        def merge(*nodes: Expr) -> Expr:
            node = nodes[0]
            if len(set(nodes)) == 1:
                return node
            if len({(n.op, n.type, None if n.op is Op.LOAD else n.detail) for n in nodes}) > 1:
                raise _Unlike
            if node.op is Op.LOAD:
                return load(self._merge_loads([n.load for n in nodes], turn, depth), node.type)
            return node.with_args(map(merge, *(n.args for n in nodes)))

        value = merge(*(stage.value for stage in stages))
        if turn not in value.axes:
            return None
        assert isinstance(first.name, Value)
        with in_layer(first.layer):
            axes = [turn, *first.axes]
            return compute(axes, value, first.reduce_axes, role=first.name.role).as_value()

    def _merge_loads(self, loads: Sequence[Load], turn: Axis, depth: int) -> Load:
        """Return the load that does what each of these does, at its position along `turn`."""
        first, second = loads[:2]
        if len({(read.view, read.fill) for read in loads}) > 1:
            raise _Unlike
        index = tuple(
            a + Affine.of(turn) * (b.offset - a.offset)
            if isinstance(a, Affine) and isinstance(b, Affine)
            else a
            for a, b in zip(first.index, second.index, strict=True)
        )
        merged = replace(first, index=index)
        if any(merged.substitute({turn: i}).index != read.index for i, read in enumerate(loads)):
            raise _Unlike
        rolled = self.roll(tuple(read.source for read in loads), depth + 1)
        if rolled is None:
            return merged
        return Load.of(rolled, (turn.size, *first.view), (turn, *index), first.fill)
