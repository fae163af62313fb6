"""A float format has no widths to choose, but it is held to the same promise as the others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..accuracy.checks import Clause
from ..accuracy.evaluator import Evaluator
from ..accuracy.metrics import absolute_errors
from ..accuracy.result import Result
from ..accuracy.rows import RowSource, spread_over
from ..accuracy.screening import Calibration, masks_in
from ..accuracy.streams import run_streams
from ..floats.lower import lower_floats
from ..ir import Array, Layer, Program, Type
from ..lowered import Lowered
from ..mode import Mode
from ..passes.interleave import split_sums
from ..progress import step
from ..request import Requirements
from .analysis.structure import evaluation_work

_MADE_UP_ROWS, _MADE_UP_WORK = 512, 2e8
_TRACED_ROWS = 16
# The model is evaluated in float64, so it cannot show errors below this share of its outputs.
_REFERENCE_ERROR = 2.0**-40


def judged_floats(
    program: Program, requirements: Requirements, mode: Mode, data: Calibration
) -> tuple[Lowered, Evaluator, Result]:
    """Return the program in its float format, with the verdict on it.

    The formats that are wider than float64 are judged in float64. They are at least as accurate,
    and emulating them takes thousands of times as long.
    """
    is_split = mode.is_hardware and mode.interval and mode.interval > 1
    arranged = split_sums(program, mode.interval or 1) if is_split else program
    lowered = lower_floats(arranged, requirements.number)
    is_wide = Type(requirements.number).is_wide
    judged = lower_floats(arranged, "float64") if is_wide else lowered
    work, masks = evaluation_work(program), masks_in(program, data)
    evaluator = Evaluator(program, requirements, data, _sources(program, data, work), masks, work)
    with step(f"Judging {requirements.number} on {len(evaluator.inputs[0]):,} rows"):
        result = evaluator.judge(
            judged.run(evaluator.inputs, evaluator.steps, evaluator.program.outputs)
        )
    if data.samples is None and data.input_range is None:
        result = result.without(Clause.FLOOR)  # the rows are a guess, and prove nothing against it
    size = max(np.abs([c.low, c.high]).max() for c in evaluator.goal.columns)
    if is_wide and (requirements.tolerance or np.inf) < _REFERENCE_ERROR * size:
        result = result.without(Clause.TOLERANCE)
    return lowered, evaluator, result


def _sources(program: Program, data: Calibration, work: int) -> list[RowSource]:
    rows, sources = int(np.clip(_MADE_UP_WORK / work, 2, _MADE_UP_ROWS)), []
    for index, source in enumerate(program.inputs):
        given = data.samples or (None if data.input_range else data.stand_ins)
        if data.input_range is not None:
            low, high = data.input_range[index]
        elif source.low is not None and source.high is not None:
            low, high = source.low, source.high
        else:
            low, high = np.array(-1.0), np.array(1.0)
        if given is None:
            samples = spread_over(low, high, (rows, *source.shape), np.random.default_rng(index))
        else:
            samples = given[index]
        has_range, is_integer = data.input_range is not None, source.type is Type.INT
        samples = np.rint(samples) if is_integer else samples
        sources.append(
            RowSource(samples, low, high, has_range or is_integer, has_range, None, is_integer)
        )
    return sources


def least_accurate_layer(program: Program, lowered: Lowered, evaluator: Evaluator) -> Layer:
    """Return the layer at which the error grows the most, against the values' own variation."""
    rows = [x[: max(_TRACED_ROWS, evaluator.steps)] for x in evaluator.inputs]
    exact = _values(program, rows, evaluator.steps)
    rounded = _values(lowered.program, lowered.encode(rows), evaluator.steps)
    layers = {source.name: Layer(source.label or source.name) for source in program.inputs}
    layers |= {stage.name: stage.layer for stage in program.stages()}
    growths, before = {}, 0.0
    for name in (name for name in layers if name in rounded):
        with np.errstate(all="ignore"):
            errors = absolute_errors(rounded[name].reshape(exact[name].shape), exact[name])
            error = float(np.nan_to_num(errors.mean(0) / exact[name].std(0), posinf=1e300).max())
        growths[name], before = error - before, max(error, before)
    return layers[max(growths, key=growths.__getitem__)]


def _values(program: Program, inputs: Sequence[Array], steps: int) -> dict[str, Array]:
    parts = defaultdict(list)
    run_streams(program, inputs, steps, lambda name, part: parts[name].append(part))
    return {name: np.concatenate(found) for name, found in parts.items()}
