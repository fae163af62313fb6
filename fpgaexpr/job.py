"""A job is what gets compiled: a model, and the validated data that goes with it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from . import ir
from .accuracy.screening import Calibration
from .errors import Error
from .frontend.traced import TracedModel
from .passes.pipeline import record
from .passes.simplify import simplify
from .passes.stateful import extract_step
from .progress import step
from .request import Requirements
from .samples import ReadOptions, read_labels, read_samples
from .samples.batch import as_steps, input_shapes
from .samples.calibration import each_input, make_calibration, typical_rows, validate_samples
from .verify.trace import TraceCheck, check_trace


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
        reading = ReadOptions.of(self.columns, self.label_column, self.header, self.pixel_range)
        if labels is not None and self.label_column is not None:
            raise Error("labels and label_column were both given", help="give one of the two")
        if isinstance(samples, str | os.PathLike):
            if self.label_column is not None:
                labels = read_labels(samples, reading)
            samples = read_samples(samples, input_shapes(program), reading)
        elif reading != ReadOptions():
            raise Error(
                "columns, label_column, header and pixel_range say how to read a file of samples",
                help="give `samples` as a path, or leave them out",
            )
        return samples, read_labels(labels) if isinstance(labels, str | os.PathLike) else labels


@dataclass(frozen=True, eq=False)
class Job:
    """A model ready to compile. One job can serve many requests, as it does for `explore`."""

    model: ir.Program  # with `stateful`, one step of the traced model
    data: Calibration
    typical: tuple[ir.Array, ...]  # a few inputs of the model
    trace: TraceCheck = field(default_factory=TraceCheck)

    @staticmethod
    def of(
        traced: TracedModel, simplified: ir.Program, requirements: Requirements, given: Data
    ) -> Job:
        """Read and validate the data, and hold the trace to its source model."""
        wide = requirements.number in ("float80", "float128")  # folding would round constants
        full = model = simplify(traced.program, exact=True) if wide else simplified
        samples, labels = given.read(full)
        if requirements.stateful and not full.states:
            model, samples = _stepwise(full, samples)
        elif full.states and samples is not None:
            samples = _as_calls(full, samples)
        data = make_calibration(model, requirements, samples, given.input_range, labels)
        typical = typical_rows(model, data, traced.example if model is full else None)
        is_guessed = data.samples is None and data.input_range is None
        data = replace(data, guessed_rows=typical if is_guessed else None, epsilon=traced.epsilon)
        if traced.reference is None:
            return Job(model, data, typical)
        rows = typical if model is full else typical_rows(full, Calibration(), traced.example)
        with step("Checking the trace against the source model"):
            if traced.reset_reference is not None:
                traced.reset_reference()
            check = check_trace(
                full, traced.reference, rows, traced.rounds_its_own_way, traced.tolerance
            )
            return Job(model, data, typical, check)


def _stepwise(full: ir.Program, samples: Any) -> tuple[ir.Program, Any]:
    """Return one step of a recurrent model, and the samples as consecutive steps. They may be given
    as sequences, as the model was traced, or as steps already."""
    found = extract_step(full)
    if samples is not None:
        try:
            samples = found.rows(validate_samples(full, samples))
        except Error:
            samples = _as_calls(found.program, samples)
    return simplify(record("one_step", found.program)), samples


def _as_calls(program: ir.Program, samples: Any) -> tuple[object, ...]:
    """Return the samples of a program with states as rows, with any streams joined end to end."""
    return as_steps(program.inputs, each_input(program, samples), several_sequences=True)
