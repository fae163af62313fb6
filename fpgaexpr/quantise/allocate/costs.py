"""What widths cost: cycles on a processor, adder bits when unrolled, and memory bits, DSPs and LUTs
when folded. Only the differences matter."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

from ...mode import DEFAULT_LANES
from .problem import Knob, Problem

# As many memory bits as FPGAs tend to have for each DSP, and for the LUTs of one bit of a lane.
_DSP_BITS, _LANE_BITS = 16_384, 48


class Costs:
    def __init__(self, problem: Problem) -> None:
        structure, mode = problem.structure, problem.mode
        self._mode, macs = mode, problem.program.multiply_accumulates
        self.folded = mode.is_hardware and not mode.is_unrolled
        self._interval = mode.interval or max(macs / DEFAULT_LANES, 1)
        self._products: dict[Knob, int] = {}
        self._stored: dict[Knob, int] = {}
        # For each knob, those that it is multiplied with, and how often.
        self._factors: dict[Knob, list[tuple[Knob, int]]] = defaultdict(list)
        for knob in problem.knobs:
            if knob.weights:
                stages = [structure.stages[knob.name]]
                self._stored[knob] = sum(s.weights.size for s in structure.sums[knob.name])
            else:
                stages = [stage for stage, _ in structure.reads(knob.name)]
                self._stored[knob] = structure.values[knob.name].size
            self._products[knob] = sum(stage.multiply_accumulates for stage in stages)
            for stage in (s.stage for s in structure.sums_over(knob.name) if not knob.weights):
                if (weights := Knob(stage.name, weights=True)) in problem.knobs:
                    self._factors[knob].append((weights, stage.multiply_accumulates))
                    self._factors[weights].append((knob, stage.multiply_accumulates))

    def partners(self, knob: Knob) -> list[Knob]:
        """The knobs whose costs depend on this one."""
        return [other for other, _ in self._factors[knob]]

    def of(self, knob: Knob, widths: Mapping[Knob, int]) -> float:
        bits, products, stored = widths[knob], self._products[knob], self._stored[knob]
        if not self._mode.is_hardware:
            return (products + stored + 1) * bits * (1 if bits <= 16 else 2)
        if not self.folded:
            return (products + 4 * stored + 1) * bits
        each_clock = _LANE_BITS * products * bits
        for other, count in self._factors[knob]:
            value, weight = (other, knob) if knob.weights else (knob, other)
            each_clock += _DSP_BITS * count * self._half_dsps(widths[value], widths[weight]) // 2
        # Values stream through line buffers, which hold a small part of a large one.
        held = stored if knob.weights else min(stored, 32 * math.sqrt(stored))
        return (held + 1) * bits + each_clock / self._interval

    def _half_dsps(self, value: int, weight: int) -> int:
        """For one product. Two weights share a multiplier if a product fits between them."""
        wide, narrow = self._mode.dsp
        if 2 * weight + value <= wide and value < narrow:
            return 1
        short, long = sorted((value + 1, weight))
        return 2 * math.ceil(long / wide) * math.ceil(short / narrow)
