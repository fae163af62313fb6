"""A real program, its data and its goal: everything that a search works with."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...accuracy.evaluator import Evaluator
from ...accuracy.goal import Goal
from ...accuracy.result import Result
from ...accuracy.screening import Calibration, masks_in
from ...ir import Array, Program
from ...lowered import Lowered
from ...mode import Mode
from ...request import Requirements
from ..analysis.expressions import compact, varying
from ..analysis.prepare import prepare, unsigned_codes
from ..analysis.structure import Structure
from ..calibrate.inputs import Inputs
from ..calibrate.observed import SAFE_REACH, Observed
from ..choices import Choices
from ..lower.apply import apply_choices
from .formats import Formats

_TIGHT_REACH = 2.0  # where a rare saturation does less harm than a coarser step
_WIDEST_SHARED = 1 << 14  # an output's range over its narrowest column's, which takes 14 more bits
# Made-up rows excite a trained model less than real ones do.
_WIDENING = {"int8": 2.5, "int16": 8.0, "fixed": 8.0}


class Knob(NamedTuple):
    """A width to choose: that of a value, or of a stage's weights."""

    name: str
    weights: bool = False


class Problem:
    def __init__(
        self, program: Program, requirements: Requirements, mode: Mode, calibration: Calibration
    ) -> None:
        self.requirements, self.mode, self.calibration = requirements, mode, calibration
        masks = masks_in(program, calibration)
        self.program, self._offsets = unsigned_codes(prepare(masks.program or program))
        only_decisions = requirements.decides and len(program.outputs) == 1
        tight = requirements.tolerance is None and (only_decisions or requirements.number == "int8")
        reach = _TIGHT_REACH if tight else SAFE_REACH
        plain = Structure(self.program)
        self.inputs = Inputs(plain, calibration, reach, masks.flags)
        sources = list(self.inputs.sources.values())
        self.evaluator = Evaluator(program, requirements, calibration, sources, masks, plain.work)
        self.inputs.require_ranges(program, self.evaluator)
        self.structure = structure = Structure(self.program, _own_scales(program, self.goal))
        widening = _WIDENING["fixed" if structure.is_quantised else requirements.number]
        self.observed = Observed(
            structure, self.evaluator, reach, widening if self.evaluator.made_up else 1
        )
        self.formats = Formats(structure, requirements, mode, self.inputs, self.observed)
        self.knobs = [Knob(name) for name in structure.free] + [
            Knob(name, weights=True)
            for name, sums in structure.sums.items()
            if not all(product.trained_integers for product in sums)
        ]

    @property
    def goal(self) -> Goal:
        return self.evaluator.goal

    def choose(self, bits: Mapping[Knob, int]) -> Choices:
        return Choices(
            {k.name: self.formats.choose(k.name, bits[k]) for k in self.knobs if not k.weights},
            {k.name: bits[k] for k in self.knobs if k.weights},
        )

    def apply(self, choices: Choices) -> Lowered:
        lowered = apply_choices(
            self.structure, self.requirements, self.mode, self.observed, choices
        )
        moved = {
            name: replace(lowered.values[name], zero_point=np.array(offset))
            for name, offset in self._offsets.items()
        }
        return replace(lowered, values={**lowered.values, **moved})

    def on_fewer_rows(self, count: int) -> Problem:
        """Return the same problem, judged on at most `count` rows of each kind."""
        fewer = copy(self)
        fewer.evaluator = self.evaluator.on_fewer_rows(count)
        return fewer

    def outputs(self, lowered: Lowered) -> list[Array]:
        """Return a design's real outputs on the rows that it is judged by."""
        evaluator = self.evaluator
        return lowered.run(evaluator.inputs, evaluator.steps, evaluator.program.outputs)

    def judge(self, lowered: Lowered) -> Result:
        return self.evaluator.judge(self.outputs(lowered))

    def describe(self, knob: Knob) -> str:
        """Name what a width belongs to, as in "the weights of layer 'head'"."""
        structure = self.structure
        if knob.name in structure.inputs:
            reads = structure.reads(knob.name)
            reader = f" of {reads[0][0].layer}" if reads else ""
            return f"the input {structure.layer(knob.name).name!r}{reader}"
        return f"the {'weights' if knob.weights else 'values'} of {structure.layer(knob.name)}"


def _own_scales(program: Program, goal: Goal) -> dict[str, tuple[int, ...]]:
    """Return the dimensions along which each output's value may have a scale for each column.

    Firmware compares stored scores with each other, so they share one scale wherever a word can
    hold them all. Probabilities always do, since their spread is 1 whatever the samples show.
    """
    found = {}
    for index, (output, columns) in enumerate(zip(program.outputs, goal.columns, strict=False)):
        layout = columns.layout
        is_compared = index == 0 and goal.decides and goal.decisions[0].threshold is None
        is_too_wide = np.ptp([columns.low, columns.high]) > _WIDEST_SHARED * columns.spread.min()
        if is_too_wide and not (is_compared or columns.is_masked):
            numbers = layout.by_element(np.arange(len(columns.spread)))
            shape = program.values[output.source].shape
            found[output.source] = varying(compact(numbers.reshape(shape)))
    return found
