"""Finds the sums of products in which two lanes can share one multiplier."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ...hardware.netlist.graph import Range, hull
from ...hardware.netlist.products import packed_terms, packing_shift
from ...hardware.schedule.loops import Schedule
from ...ir import Axis, Expr, Op, Type


@dataclass(frozen=True)
class Pairing:
    """Neighbouring lanes along `axis` multiply the same `shared` factor by their `own`. Those two
    go into one port, `shift` bits apart, and `terms` such products are added before they part."""

    own: Expr
    shared: Expr
    axis: Axis
    shift: int
    terms: int

    @staticmethod
    def of(
        reduction: Expr, plan: Schedule, ranges: Mapping[Expr, Range], dsp: tuple[int, int]
    ) -> Pairing | None:
        """Return the pairing that saves the most multipliers, if any saves one."""
        term = reduction.args[0]
        if not (reduction.op is Op.SUM and reduction.type is Type.INT and term.op is Op.MUL):
            return None
        found = []
        for own, shared in (term.args, term.args[::-1]):
            limits = [with_zero(ranges[factor]) for factor in (own, shared)]
            shift = packing_shift(limits[0], limits[1], dsp)
            if shift is None or not own.axes or not shared.axes:
                continue
            terms = packed_terms(limits[0], limits[1], shift)
            axes = (a for a in plan.stage.axes if a not in shared.axes and plan.lane(a).size > 1)
            found += [Pairing(own, shared, axis, shift, terms) for axis in axes]
        return min(found, key=lambda pairing: pairing.multipliers(plan), default=None)

    def multipliers(self, plan: Schedule) -> int:
        lanes = plan.lane(self.axis).size
        return plan.all_lanes // lanes * -(-lanes // 2)

    def packed_range(self, ranges: Mapping[Expr, Range]) -> Range:
        low, high = with_zero(ranges[self.own])
        return (low << self.shift) + low, (high << self.shift) + high


def with_zero(limits: Range) -> Range:
    """An idle lane multiplies zeros."""
    return hull([limits, (0, 0)])
