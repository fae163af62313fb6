"""A model that ends in an argmax is tuned as far as its scores, which have derivatives."""

from __future__ import annotations

from dataclasses import replace

from ...accuracy.goal import WITHIN
from ...accuracy.outputs import argmax_scores
from ...errors import GoalError
from ...ir import Op, Program, Type
from ...ir.expr import apply, load, replace_nodes
from ...lowered import Lowered
from ..allocate.problem import Problem


def for_scores(problem: Problem) -> Problem | None:
    """The same problem without the argmax of one vector, if that is its only output."""
    program, scores = problem.program, argmax_scores(problem.program)
    if scores is None or len(scores.shape) > 1 or len(program.outputs) > 1:
        return None
    *body, best, position = program.nodes
    if not body or set(position.reads) != {best.name, scores.source}:
        return None
    # Under a tolerance, integer outputs must be equal.
    goal = problem.goal
    must_be_equal = goal.tolerance is not None or goal.has_default[0]
    agreement = max(goal.agreement or 0, WITHIN) if must_be_equal else goal.agreement
    requirements = replace(problem.requirements, agreement=agreement, tolerance=None)
    try:
        without = Program(program.inputs, tuple(body), (scores,), program.states)
        return Problem(without, requirements, problem.mode, problem.calibration)
    except GoalError:  # the samples show one class only, which leaves nothing to steer by
        return None


def with_argmax(scores: Lowered, problem: Problem, plain: Lowered) -> Lowered:
    """A design for the scores, finished as the model is. `plain` is any design for the whole."""
    *_, best, position = problem.program.stages()
    whole = {node: load(node.load, Type.INT) for node in (*best.loads, *position.loads)}
    best = replace(best, value=apply(Op.LARGEST, whole[best.loads[0]]))
    position = replace(position, value=replace_nodes(position.value, whole))
    nodes = (*scores.program.nodes, best, position)
    values = {best.name: scores.outputs[0], position.name: plain.values[position.name]}
    return replace(
        scores,
        program=replace(scores.program, nodes=nodes, outputs=plain.program.outputs),
        outputs=plain.outputs,
        values={**scores.values, **values},
    )
