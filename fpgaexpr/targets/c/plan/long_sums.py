"""Cuts long integer sums into parts, so that each stays within what a packed dot product holds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ....ir import Affine, Axis, Expr, Op, Program, Stage, Type
from ....ir.expr import replace_nodes, substitute
from ....ir.intervals import Interval, intervals

_MOST_PARTS = 16


def with_short_sums(program: Program, limit: int) -> Program:
    """Where a few equal parts would do, aim for sums below `limit` in size. No value changes."""
    found = intervals(program)

    def shortened(node: Stage) -> Stage:
        ranges = found.nodes[node.name]
        if not node.reductions or not all(_has_byte_weights(r, ranges) for r in node.reductions):
            return node
        largest = max(max(-i.low, i.high) for i in found.partials[node.name].values())
        if largest < limit:
            return node
        fewest = largest * 9 // (limit * 8) + 1  # parts are not quite alike
        ways = [
            (parts, axis)
            for parts in range(fewest, _MOST_PARTS + 1)
            for axis in node.reduce_axes
            if axis.size % parts == 0
        ]
        return _cut(node, *ways[0]) if ways else node

    return program.map_stages(shortened)


def _has_byte_weights(total: Expr, ranges: Mapping[Expr, Interval]) -> bool:
    term = total.args[0]
    if (total.op, term.op, total.type) != (Op.SUM, Op.MUL, Type.INT):
        return False
    return any(f.reads_table and ranges[f].bits <= 8 for f in term.args)


def _cut(stage: Stage, parts: int, axis: Axis) -> Stage:
    part = Axis(axis.name, axis.size // parts)
    totals = {}
    for node in stage.reductions:
        first, *others = (
            substitute(node, {axis: Affine.of(part) + i * part.size}) for i in range(parts)
        )
        totals[node] = sum(others, first)
    reduce_axes = tuple(part if other == axis else other for other in stage.reduce_axes)
    return replace(stage, reduce_axes=reduce_axes, value=replace_nodes(stage.value, totals))
