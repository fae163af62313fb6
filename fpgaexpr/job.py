"""A job is what gets compiled: a model, and the validated data that goes with it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from . import ir
from .accuracy.screening import Calibration
from .errors import Error
from .frontend.traced import TracedModel
from .passes.pipeline import record
from .passes.simplify import simplify
from .passes.streaming import Step, extract_step, find_time_dimensions
from .progress import step
from .request import Requirements
from .samples import ReadOptions, read_labels, read_samples
from .samples.batch import as_steps, input_features, input_shapes
from .samples.calibration import each_input, make_calibration, typical_rows
from .samples.signals import as_windows, cut_windows, join_as_steps, widen_range
from .verify.trace import TraceCheck, check_trace

TYPICAL_WINDOWS = 8  # whose mean a streamed design starts from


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
            samples = read_samples(samples, input_shapes(program), reading, input_features(program))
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
    step: Step | None = None  # how `model` was streamed, if it was
    # The traced model, if `model` slides it along the signal. Its arithmetic then serves for both.
    window: Job | None = None

    @staticmethod
    def of(
        traced: TracedModel, simplified: ir.Program, requirements: Requirements, given: Data
    ) -> Job:
        """Read and validate the data, and hold the trace to its source model."""
        wide = requirements.number in ("float80", "float128")  # folding would round constants
        streams = requirements.streams and not simplified.states
        full = simplify(traced.program, wide, streams) if wide or streams else simplified
        samples, labels = given.read(full)
        if full.states and requirements.time_axis is not None:
            raise Error(
                "the model keeps its own state, so time_axis does not apply", "leave it out"
            )
        if full.states and samples is not None:
            samples = as_steps(full.inputs, each_input(full, samples), several_sequences=True)
        given = replace(given, samples=samples, labels=labels)
        if streams:
            job, whole = _stream(full, traced, requirements, given)
        else:
            job = whole = _with_data(full, traced, requirements, given)
        if traced.reference is None:
            return job
        with step("Checking the trace against the source model"):
            if traced.reset_reference is not None:
                traced.reset_reference()
            check = check_trace(
                full, traced.reference, whole.typical, traced.rounds_its_own_way, traced.tolerance
            )
            return replace(job, trace=check)


def _with_data(
    model: ir.Program, traced: TracedModel, requirements: Requirements, given: Data
) -> Job:
    """Return the job for a model, whose data has been read and has the shapes of its inputs."""
    data = make_calibration(model, requirements, given.samples, given.input_range, given.labels)
    typical = typical_rows(model, data, traced.example)
    is_guessed = data.samples is None and data.input_range is None
    data = replace(data, guessed_rows=typical if is_guessed else None, epsilon=traced.epsilon)
    return Job(model, data, typical)


def _stream(
    full: ir.Program, traced: TracedModel, requirements: Requirements, given: Data
) -> tuple[Job, Job]:
    """Return the jobs for one step of a model and for the whole of it, from the same samples.

    Labels go to the whole model if there is one for each window, and otherwise to the steps.
    """
    time = find_time_dimensions(full, requirements.time_axis)
    guessed = typical_rows(full, Calibration(), traced.example)
    outline = extract_step(full, time, [x[:1] for x in guessed])  # which gives the ports' shapes
    steps = windows = None
    labels_windows = False
    if given.samples is not None:
        arrays = each_input(full, given.samples)
        steps, windows = join_as_steps(outline, arrays), as_windows(full, arrays)
        if windows is not None and given.labels is not None and outline.slides_window:
            labels_windows = np.shape(given.labels)[:1] == (len(windows[0]),)
        windows = windows or cut_windows(outline, steps)

    unlabelled = replace(requirements, max_drop=None), replace(given, labels=None)
    goal, data = unlabelled if labels_windows else (requirements, given)
    job = _with_data(
        outline.program, replace(traced, example=None), goal, replace(data, samples=steps)
    )
    ranges = job.data.input_range and [
        [widen_range(outline, position, end) for end in ends]
        for position, ends in enumerate(job.data.input_range)
    ]
    goal, data = (requirements, given) if labels_windows else unlabelled
    data = replace(data, samples=windows, input_range=ranges)
    whole = _with_data(outline.model, traced, goal, data)

    found = extract_step(full, time, [x[:TYPICAL_WINDOWS] for x in whole.typical])
    window = whole if found.slides_window and job.data.labels is None else None
    return replace(job, model=record("one_step", found.program), step=found, window=window), whole
