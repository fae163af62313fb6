"""Finds the sums of products in which two lanes can share one multiplier."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ...hardware.netlist.graph import Range, hull
from ...hardware.netlist.products import DspPacking
from ...hardware.schedule.loops import Schedule
from ...ir import Axis, Expr, Type
from ...ir.match import sum_of_products


@dataclass(frozen=True)
class Pairing:
    """Neighbouring lanes along `axis`, which multiply one `shared` factor by their `own`."""

    own: Expr
    shared: Expr
    axis: Axis
    packing: DspPacking

    @staticmethod
    def of(
        reduction: Expr, schedule: Schedule, ranges: Mapping[Expr, Range], dsp: tuple[int, int]
    ) -> Pairing | None:
        """Return the pairing that saves the most multipliers, if any saves one."""
        factors = sum_of_products(reduction, Type.INT)
        if factors is None or not all(factor.axes for factor in factors):
            return None
        found, wide = [], [axis for axis in schedule.stage.axes if schedule.lane(axis).size > 1]
        for own, shared in (factors, factors[::-1]):
            if packing := DspPacking.of(with_zero(ranges[own]), with_zero(ranges[shared]), dsp):
                found += [Pairing(own, shared, a, packing) for a in wide if a not in shared.axes]
        return min(found, key=lambda pairing: pairing.multipliers(schedule), default=None)

    def multipliers(self, schedule: Schedule) -> int:
        """Return the multipliers of the whole sum. An odd lane has one to itself."""
        lanes = schedule.lane(self.axis).size
        return schedule.all_lanes // lanes * -(-lanes // 2)

    def packed_range(self, ranges: Mapping[Expr, Range]) -> Range:
        """Return the range of two lanes' own factors, packed into the multiplier's wide port."""
        (low, high), shift = with_zero(ranges[self.own]), self.packing.shift
        return (low << shift) + low, (high << shift) + high


def with_zero(limits: Range) -> Range:
    """Widen a range to hold 0, which is what an idle lane multiplies."""
    return hull([limits, (0, 0)])
