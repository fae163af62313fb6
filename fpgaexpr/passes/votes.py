"""Finds the winner of a forest's vote in one sweep, where an argmax otherwise takes two stages."""

from __future__ import annotations

import math
from dataclasses import replace

from ..ir import Expr, Op, Program, Stage, Type
from ..ir.expr import apply, const, index, select, substitute
from .simplify import remove_dead_code

_MOST_CLASSES = 16  # since the sweep is written out
_LONGEST_INTEGER_CHAIN = 3  # classes; compilers spill registers on a longer chain of selects


def sweep_votes(program: Program) -> Program:
    """Rewrite each argmax of a forest's columns as a single stage, which changes no bits."""
    stages = {node.name: node for node in program.nodes if isinstance(node, Stage)}

    def rewrite(stage: Stage) -> Stage:
        scores = _find_scores(stage, stages)
        if scores is None:
            return stage
        (axis,) = stage.reduce_axes
        if scores.type is Type.INT and axis.size > _LONGEST_INTEGER_CHAIN:
            # The low bits of each key count down, so the first of equal scores has the greatest.
            last = (1 << (axis.size - 1).bit_length()) - 1
            greatest = Expr(Op.LARGEST, Type.INT, (scores * (last + 1) + (last - index(axis)),))
            winner = apply(Op.MIN, last - (greatest & last), axis.size - 1)  # to prove its range
            return stage.replace_nodes({stage.reductions[0]: winner})
        best, position = substitute(scores, {axis: 0}), const(0, Type.INT)
        for number in range(1, axis.size):
            score = substitute(scores, {axis: number})
            wins = apply(Op.LT, best, score)
            best, position = select(wins, score, best), select(wins, number, position)
        return replace(stage.replace_nodes({stage.reductions[0]: position}), reduce_axes=())

    if not any(stage.forests for stage in stages.values()):
        return program
    return remove_dead_code(program.map_outer_stages(rewrite))


def _find_scores(stage: Stage, stages: dict[str, Stage]) -> Expr | None:
    """Return the load of a forest's columns, if a stage finds the first that is their greatest."""
    if stage.axes or len(stage.reduce_axes) != 1 or len(stage.reductions) != 1:
        return None
    (axis,), (found,) = stage.reduce_axes, stage.reductions
    loads = sorted(stage.loads, key=lambda node: len(node.axes))
    if len(loads) != 2 or axis.size > _MOST_CLASSES or any(x.load.padded_dimensions for x in loads):
        return None
    best, scores = loads
    greatest, votes = (stages.get(str(node.load.source)) for node in loads)
    if not greatest or greatest.domain != (axis,) or greatest.axes:
        return None
    if greatest.value is not Expr(Op.LARGEST, scores.type, (scores,)):
        return None
    if not votes or not votes.forests or not _is_never_nan(votes.value):
        return None
    reached = (
        apply(Op.LE, best - scores, 0) if best.type is Type.INT else apply(Op.LE, best, scores)
    )
    term = select(reached, index(axis), axis.size - 1)
    return scores if found.op is Op.SMALLEST and found.args[0] is term else None


def _is_never_nan(value: Expr) -> bool:
    """Return whether a value is an integer, or a sum of leaves times a constant."""
    if value.op is Op.MUL and value.args[1].op is Op.CONST and value.type is not Type.INT:
        return 0 < abs(value.args[1].number) < math.inf and _is_never_nan(value.args[0])
    if value.op is Op.TO_FLOAT:
        return _is_never_nan(value.args[0])
    return value.type is Type.INT or value.op is Op.FOREST
