"""Streams the arithmetic that was chosen for a whole window, so that both give the same bits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..errors import Error
from ..ir import Array, Program
from ..ir.check import check_lowered
from ..lowered import Encoding, Lowered
from ..passes.pipeline import record
from ..passes.streaming import Step, extract_step
from .analysis.expressions import compact


def stream_lowered(lowered: Lowered, real: Step, typical: Sequence[Array]) -> Lowered | None:
    """Return the design of a window as that of the step `real`, given a few typical windows.

    Return None if its arithmetic is not the same at every position, as when each has its own scale.
    """

    def restrict(name: str, encoding: Encoding) -> Encoding:
        scale, zero_point = (step.restrict(name, x) for x in (encoding.scale, encoding.zero_point))
        return replace(encoding, scale=compact(scale), zero_point=compact(zero_point))

    try:
        step = extract_step(lowered.program, real.time, lowered.encode(typical))
        names = (source.name for source in lowered.program.inputs)
        inputs = tuple(map(restrict, names, lowered.inputs))
        shared = step.program.values.keys() & real.program.values.keys()
        values = {name: restrict(name, x) for name, x in lowered.values.items() if name in shared}
    except Error:
        return None
    if _port_shapes(step.program) != _port_shapes(real.program) or not step.slides_window:
        return None
    accuracy = lowered.accuracy
    if accuracy is not None:  # results that share samples are no independent trials
        accuracy = replace(accuracy, goal=replace(accuracy.goal, memory=real.warm_up))
    program = record("one_step", step.program, check_lowered)
    return replace(lowered, program=program, inputs=inputs, values=values, accuracy=accuracy)


def _port_shapes(program: Program) -> list[tuple[int, ...]]:
    return [source.shape for source in program.inputs] + [o.shape for o in program.outputs]
