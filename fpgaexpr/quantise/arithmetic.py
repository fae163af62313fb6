"""From the real program to one in its final arithmetic, which keeps the promise or is refused."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..accuracy.checks import Clause
from ..accuracy.evaluator import Evaluator
from ..accuracy.record import Accuracy
from ..accuracy.result import Result
from ..accuracy.rows import Kind
from ..accuracy.screening import Calibration, common_outliers, without_outliers
from ..accuracy.streams import LONGEST_MEMORY
from ..accuracy.wording import miss
from ..errors import GoalError, Notice
from ..ir import Program
from ..ir.check import check_lowered
from ..lowered import Lowered
from ..mode import Mode
from ..request import Requirements
from .allocate.problem import Problem
from .allocate.search import Bits, search, uniform_bits, weakest, widened
from .float_formats import judged_floats, least_accurate_layer

_BITS = {"int8": 8, "int16": 16}


def quantise(
    program: Program, calibration: Calibration, requirements: Requirements, mode: Mode
) -> Lowered:
    calibration, on_outliers = without_outliers(program, requirements, calibration)
    if requirements.number.startswith("float"):
        lowered, evaluator, result = judged_floats(program, requirements, mode, calibration)
        if not result.passes:
            raise GoalError(
                f"{requirements.number} cannot meet the goal: {_miss(result)}; "
                f"{least_accurate_layer(program, lowered, evaluator)} loses the most",
                help="choose a wider format, centre and scale the values, or state a looser goal",
            )
        return _recorded(lowered, evaluator, result, {}, on_outliers)

    problem = Problem(program, requirements, mode, calibration)
    uniform = (
        uniform_bits(problem, _BITS[requirements.number]) if requirements.number in _BITS else None
    )
    bits, found = search(problem) if uniform is None else widened(problem, uniform)
    if not found.result.passes:
        raise _unmet(problem, found.result, bits)
    if uniform is None and mode.is_unrolled and not requirements.keep_weights:
        from .retune import tune  # it brings in SciPy

        found = tune(problem, found)
    check_lowered(found.lowered.program)
    if markers := common_outliers(calibration):
        on_outliers.append(
            f"{markers} hold a gross outlier, which the design spends bits to cover. If those mark "
            "missing values, remove or fill in their rows."
        )
    wider = {problem.describe(k): n for k, n in bits.items() if uniform and n > uniform[k]}
    lowered = replace(found.lowered, notes=(*found.choices.notes, *problem.inputs.notes))
    _require_room_for_threshold(lowered, requirements)
    doubts = [*on_outliers, *problem.inputs.warnings]
    return _recorded(lowered, problem.evaluator, found.result, wider, doubts)


def _recorded(
    lowered: Lowered,
    evaluator: Evaluator,
    result: Result,
    wider: Mapping[str, int],
    doubts: Sequence[str],
) -> Lowered:
    doubts = [*doubts, *evaluator.doubts()]
    for doubt in doubts:
        warnings.warn(doubt, Notice, stacklevel=3)
    samples = 0 if evaluator.made_up else evaluator.judged_samples
    metrics = {kind.value: measured for kind, measured in result.metrics.items()}
    accuracy = Accuracy(evaluator.goal, samples, metrics, wider)
    return replace(lowered, accuracy=accuracy, warnings=tuple(doubts))


def _miss(result: Result) -> str:
    worst = result.worst
    return miss(worst.check, worst.check.worst, worst.kind.value)


def _unmet(problem: Problem, result: Result, bits: Bits) -> GoalError:
    number, knob, worst = problem.requirements.number, weakest(problem, bits), result.worst
    culprit = problem.structure.layer(problem.program.outputs[0].source)
    cause = f"{culprit} loses the most"
    if knob is not None:
        cause = f"most is lost by rounding {problem.describe(knob)}"
    way_out = "state a looser goal, or choose a float format"
    if worst.kind is Kind.SAMPLES and problem.inputs.clamped:
        cause = f"`input_range` clamps {problem.inputs.clamped} before {culprit} sees them"
        way_out = "widen `input_range` or leave it out; if the clamp is meant, clip the samples"
    elif markers := common_outliers(problem.calibration):
        cause += f", whose format must cover the gross outliers in {markers}"
        way_out = "if those mark missing values, remove or fill in their rows; or " + way_out
    elif problem.goal.rare_classes and worst.check.clause is Clause.DEFAULT:
        way_out = (
            f"{problem.goal.rare_classes[0]} is too rare to judge, so the scores must stay close; "
            "add samples of it or, if this model is a regression, leave out the decision goal"
        )
    elif problem.goal.memory >= LONGEST_MEMORY:
        way_out = "the state never fades, so its errors add up; let it decay, or use a float format"
    elif worst.kind is Kind.STRETCHED:
        way_out = (
            "a lone score must stay right on inputs four times as far out as the samples, in "
            "case it marks anomalies; say how far they go with `input_range`, or use a float format"
        )
    elif worst.kind is Kind.RANGE or problem.evaluator.made_up:
        way_out = f"narrow `input_range`, {way_out}"
    elif number != "fixed" and worst.check.clause is Clause.TOLERANCE:
        way_out = f"let `fixed` choose the widths, {way_out}"
    return GoalError(f"{number} cannot meet the goal: {_miss(result)}; {cause}", help=way_out)


def _require_room_for_threshold(lowered: Lowered, requirements: Requirements) -> None:
    """A threshold beyond the output's ceiling would give an alarm that can never go off."""
    if requirements.threshold is None:
        return
    low, high = (np.asarray(end) for end in lowered.real_limits(0))
    if not np.all((low <= requirements.threshold) & (requirements.threshold < high)):
        output = lowered.program.outputs[0]
        writer = next((n.layer for n in lowered.program.nodes if output.source in n.writes), "it")
        raise GoalError(
            f"the threshold {requirements.threshold:g} can never be crossed: {writer} gives "
            f"{low.max():.4g} to {high.min():.4g} in this design",
            help="add samples from its other side, or give an `input_range` that reaches there",
        )
