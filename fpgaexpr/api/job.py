"""What is to be compiled: a model, and the checked data that goes with it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from .. import ir
from ..accuracy.screening import Calibration
from ..errors import Error
from ..frontend.traced import Traced
from ..options import Request
from ..passes.simplify import simplify
from ..passes.stateful import one_step
from ..progress import step
from ..samples import Reading, read_labels, read_samples
from ..samples.batch import as_steps, shapes
from ..samples.calibration import calibration, checked_samples, typical_rows
from ..verify.trace import TraceCheck, check_trace
from .program import Program


@dataclass(frozen=True, eq=False)
class Data:
    """The options of `compile` that give it data, as the user gave them."""

    samples: Any = None
    input_range: Any = None
    labels: Any = None
    columns: Sequence[str] | None = None
    label_column: str | None = None
    header: bool | None = None
    pixel_range: tuple[float, float] | None = None

    def read(self, program: ir.Program) -> tuple[Any, Any]:
        """Return the samples and the labels, with any that are paths read from their files."""
        samples, labels = self.samples, self.labels
        reading = Reading.of(self.columns, self.label_column, self.header, self.pixel_range)
        if labels is not None and self.label_column is not None:
            raise Error("labels and label_column were both given", help="give one of the two")
        if isinstance(samples, str | os.PathLike):
            if self.label_column is not None:
                labels = read_labels(samples, reading)
            samples = read_samples(samples, shapes(program), reading)
        elif reading != Reading():
            raise Error(
                "columns, label_column, header and pixel_range say how to read a file of samples",
                help="give `samples` as a path, or leave them out",
            )
        return samples, read_labels(labels) if isinstance(labels, str | os.PathLike) else labels


@dataclass(frozen=True, eq=False)
class Job:
    traced: Traced
    whole: ir.Program
    model: ir.Program  # the whole, or with `stateful` one step of it
    data: Calibration
    typical: tuple[ir.Array, ...]  # a few inputs of the model

    @staticmethod
    def of(program: Program, options: Request, given: Data) -> Job:
        if not isinstance(program, Program):
            raise Error(
                f"cannot compile a {type(program).__name__}",
                help="pass it through fpgaexpr.trace or fpgaexpr.load first",
            )
        traced = program.traced
        wide = options.number in ("float80", "float128")  # folding would round constants
        whole = model = simplify(traced.program, exact=True) if wide else program.ir
        samples, labels = given.read(whole)
        if options.stateful:
            model, samples = _stepwise(whole, samples)
        data = calibration(model, options, samples, given.input_range, labels)
        typical = typical_rows(model, data, None if options.stateful else traced.example)
        is_guessed = data.samples is None and data.input_range is None
        data = replace(data, stand_ins=typical if is_guessed else None, epsilon=traced.epsilon)
        return Job(traced, whole, model, data, typical)

    def check_trace(self) -> TraceCheck:
        """Hold the trace to the source model, if there is one."""
        reference, rows = self.traced.reference, self.typical
        if reference is None:
            return TraceCheck()
        if self.model is not self.whole:
            rows = typical_rows(self.whole, Calibration(), self.traced.example)
        with step("Checking the trace against the source model"):
            return check_trace(self.whole, reference, rows)


def _stepwise(whole: ir.Program, samples: Any) -> tuple[ir.Program, Any]:
    """Samples may be sequences as the model was traced on, or else steps in order."""
    found = one_step(whole)
    if samples is not None:
        try:
            samples = found.rows(checked_samples(whole, samples))
        except Error:
            given = samples if isinstance(samples, tuple) else [samples]
            samples = as_steps(found.program.inputs, given, several_sequences=True)
    return simplify(found.program), samples
