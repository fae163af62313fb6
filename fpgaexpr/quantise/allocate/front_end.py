"""Gives a spectral front end the widths that it needs, while `int8` keeps its network narrow."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...accuracy.metrics import absolute_errors
from ...accuracy.rows import Batches
from ...accuracy.streams import run_streams
from ...ir import Array, Output, Program
from ...passes.simplify import remove_dead_code
from .context import QuantisationContext, Widths, WidthVariable
from .search import word_widths
from .sensitivity import round_one

_WORK, _FEWEST_ROWS, _MOST_ROWS = 1e9, 16, 256  # multiply-accumulates and rows, in each trial
_MOST_STEPS = 200
_LEAST_BITS = 16  # a byte is no quicker beside wide values, and its errors are spurs in a spectrum
_FINEST_BITS = 12  # of the features; a 16-bit recording holds no more


def widen_front_end(context: QuantisationContext, uniform: Widths, bits: int) -> Widths:
    """Return `uniform`, with each width of the front end raised until it no longer matters.

    That is when rounding it alone disturbs the features less than rounding them to `bits` does.
    The accuracy floor would allow far more, and a network can hang on its quietest band.
    """
    structure, evaluator = context.structure, context.evaluator
    front_end, values = structure.front_end, context.program.values
    outputs = tuple(Output(n, values[n].shape) for n in values if n in front_end.features)
    if not outputs or structure.is_quantised:
        return uniform
    steps = min(evaluator.steps, _MOST_STEPS)
    streams = np.arange(evaluator.typical.stop).reshape(-1, evaluator.steps)[:, :steps]
    count = max(int(np.clip(_WORK / structure.work, _FEWEST_ROWS, _MOST_ROWS)) // steps, 1)
    picked = streams[:: max(len(streams) // count, 1)].ravel()
    rows = tuple(x[picked] for x in evaluator.inputs)

    def features(program: Program, inputs: Batches) -> list[Array]:
        with np.errstate(all="ignore"):
            found = run_streams(remove_dead_code(replace(program, outputs=outputs)), inputs, steps)
        return list(found)

    expected = features(context.program, rows)
    # A format spans about 7 deviations, and its RMS error is 1 / sqrt(12) of a step.
    share = 2.0 ** (1 - min(bits, _FINEST_BITS))
    limits = [share * np.std(y, where=np.isfinite(y)) for y in expected]
    coarse = context.apply(context.choose(uniform))

    def is_enough(variable: WidthVariable, width: int) -> bool:
        got = features(*round_one(context, coarse, variable, width, rows))
        errors = (
            np.mean(np.square(absolute_errors(y, e))) for y, e in zip(got, expected, strict=True)
        )
        return all(error <= limit**2 for error, limit in zip(errors, limits, strict=True))

    widths = dict(uniform)
    for variable, least in uniform.items():
        if context.is_in_front_end(variable):
            *narrower, widest = (
                n for n in word_widths(context, variable) if n >= max(least, _LEAST_BITS)
            )
            widths[variable] = next((n for n in narrower if is_enough(variable, n)), widest)
    return widths
