"""Makes each scalar formula show by itself that its integers stay where they must.

A reader gathers like formulas into one stage, and so forgets the ranges of single elements. The
clamps that are added here never act: the design's own proof has shown that.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ...ir import Expr, Op, Program, Stage
from ...ir.expr import apply, rewrite
from ...ir.intervals import Interval, result_interval

_NEVER_NEGATIVE = (Op.SHL, Op.SHR, Op.BIT_LENGTH, Op.FROM_BITS)  # in their last argument
_UNKNOWN = Interval.of(-(1 << 256), 1 << 256)  # wider than any integer of a design


def add_range_guards(program: Program) -> Program:
    """Clamp table indices, shift counts and states, where their range is not plain to see."""
    states = {state.next: state.input for state in program.states}

    def guard_node(node: Expr) -> Expr:
        if node.op is Op.LOOKUP:
            return node.with_args([_clamp(node.args[0], 0, len(node.table.data) - 1)])
        if node.op in _NEVER_NEGATIVE:
            return node.with_args([*node.args[:-1], _clamp(node.args[-1], 0, math.inf)])
        return node

    def guard_stage(stage: Stage) -> Stage:
        value, state = rewrite(stage.value, guard_node), states.get(stage.name)
        if state and state.low is not None and state.high is not None:
            value = _clamp(value, int(state.low.min()), int(state.high.max()))
        return replace(stage, value=value)

    return program.map_stages(guard_stage)


def _clamp(node: Expr, low: int, high: float) -> Expr:
    """Clamp a node to a range, on each side that its outermost operations do not bound."""
    visible = _visible_range(node)
    node = node if visible.low >= low else apply(Op.MAX, node, low)
    return node if visible.high <= high else apply(Op.MIN, node, int(high))


def _visible_range(node: Expr) -> Interval:
    """Return the range that follows from a node's outermost clamps and masks alone."""
    if node.op is Op.CONST or node.op is Op.TO_INT:
        return result_interval(node, [])
    if node.op in (Op.MIN, Op.MAX, Op.AND):
        return result_interval(node, list(map(_visible_range, node.args)))
    return _UNKNOWN
