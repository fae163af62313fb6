"""The limits that a formula must keep to, checked before anything is allocated or proved."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...ir import Expr, Input, Load, Op, Stage, Table, Type
from ...ir.affine import extent
from ...ir.expr import REDUCTIONS, walk
from ...ir.intervals import Interval, result_interval
from ..tracer import MOST_ELEMENTS
from .source import Fault

MOST_TERMS = 1 << 36  # of one formula, over all its elements
MOST_AXES = 24  # of one stage, counting those that it reduces
MOST_BITS = 1 << 13  # of any integer


def require_size(sizes: Sequence[int], most: int = MOST_ELEMENTS) -> None:
    """Refuse a shape that is empty, has too many axes, or has more than `most` elements."""
    if len(sizes) > MOST_AXES:
        raise Fault(f"{len(sizes)} axes are more than the limit of {MOST_AXES}")
    if min(sizes, default=1) < 1:
        raise Fault("a size must be at least 1")
    if math.prod(sizes) > most:
        raise Fault(f"this is larger than the limit of {most:,} elements")


def require_padded_size(read: Load) -> None:
    """Refuse a load whose array would be too large once padded to all that it indexes."""
    pairs = zip(read.index, read.view, strict=True)
    require_size([max(index.high + 1, size) - min(index.low, 0) for index, size in pairs])


class IntegerSizes:
    """One coarse interval for each integer value, to refuse huge ones before the exact proof."""

    def __init__(self) -> None:
        self.values: dict[str, Interval] = {}

    def add_input(self, source: Input) -> None:
        if source.low is not None and source.high is not None:
            self.values[source.name] = Interval.of(source.low.min(), source.high.max())

    def add_stage(self, stage: Stage) -> None:
        """Propagate intervals through a stage's integers, and refuse one that has too many bits."""
        found: dict[Expr, Interval] = {}
        count = extent(stage.reduce_axes)
        for node in walk(stage.value):
            if node.type is Type.INT:
                args = [found[arg] for arg in node.args if arg in found]
                found[node] = self._interval(node, args, count)
                _require_bits(found[node].bits)
        if stage.type is Type.INT:
            self.values[stage.name] = found[stage.value]

    def _interval(self, node: Expr, args: list[Interval], count: int) -> Interval:
        """Bound an integer node from its arguments' intervals. A reduction has `count` terms."""
        if node.op is Op.LOOKUP:
            return _table_interval(node.table)
        if node.op is Op.LOAD:
            source, fill = node.load.source, node.load.fill
            inside = _table_interval(source) if isinstance(source, Table) else self.values[source]
            return inside.hull(Interval.of(fill, fill)) if node.load.padded_dimensions else inside
        if node.op is Op.SUM:
            return Interval.of(args[0].low * count, args[0].high * count)
        if node.op is Op.PRODUCT:
            largest = max(-args[0].low, args[0].high, 1)
            _require_bits((largest - 1).bit_length() * count)
            return Interval.of(-(largest**count) if args[0].low < 0 else 0, largest**count)
        if node.op in (Op.SHL, Op.SHR):
            if args[1].low < 0:
                raise Fault("a shift count here can be negative", "clamp it with max(count, 0)")
            _require_bits(args[1].high)
        return args[0] if node.op in REDUCTIONS else result_interval(node, args)


def _table_interval(table: Table) -> Interval:
    return Interval.of(table.data.min(), table.data.max())


def _require_bits(bits: int) -> None:
    if bits > MOST_BITS:
        raise Fault(f"an integer here can pass the limit of {MOST_BITS} bits", "clamp it")
