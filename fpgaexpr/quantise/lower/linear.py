"""Real values as sums of scaled integers, and the multiplies and shift that put one on a grid."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np
from numpy.typing import ArrayLike

from ...ir import Array, Expr, Op, Shape, Stage, Type
from ...ir.expr import apply, is_reduction, spread, walk
from ...ir.intervals import Interval, Intervals, add_stage, result_interval
from ...ir.names import stem
from ..analysis.expressions import compact, ranked
from ..choices import FixedFormat

WORD = 62  # bits of magnitude that any node may have
_SHORT_MULTIPLIER = 255


class Rounding(Enum):
    NEAR = "near"  # to within about a step
    EVEN = "even"  # as ROUND would, for a model's own quantiser
    DOWN = "down"  # as FLOOR would


@dataclass(frozen=True, eq=False)
class ScaledSum:
    """`offset + sum(gain * integer)`, with arrays over a stage's domain."""

    terms: Mapping[Expr, Array]
    offset: Array

    @staticmethod
    def of(integer: Expr, format: FixedFormat) -> ScaledSum:
        return ScaledSum({integer: format.step}, np.asarray(-format.step * format.zero))

    def __add__(self, other: ScaledSum) -> ScaledSum:
        terms = dict(self.terms)
        for integer, gain in other.terms.items():
            terms[integer] = terms.get(integer, 0) + gain
        return ScaledSum({e: g for e, g in terms.items() if g.any()}, self.offset + other.offset)

    def scaled(self, gain: Array | float, offset: Array | float = 0.0) -> ScaledSum:
        terms = {integer: np.asarray(own * gain) for integer, own in self.terms.items()}
        return ScaledSum(terms, np.asarray(self.offset * gain + offset))


class Integers:
    """Builds the integer nodes of one stage, and knows the proved range of each."""

    def __init__(self, stage: Stage, shapes: Mapping[str, Shape], found: Intervals) -> None:
        self.stage, self._shapes = stage, shapes
        self._scratch = Intervals(dict(found.values))
        self._known: dict[Expr, Interval] = {}

    def range(self, root: Expr) -> Interval:
        known, stage = self._known, self.stage
        for node in walk(root, stop=lambda node: node in known or is_reduction(node)):
            if node in known:
                continue
            if node.op is Op.LOAD or is_reduction(node):
                whole = replace(stage, axes=stage.domain, reduce_axes=())
                probe = replace(stage if is_reduction(node) else whole, value=node)
                add_stage(probe, self._shapes, self._scratch)
                known[node] = self._scratch.nodes[stage.name][node]
            else:
                found = result_interval(node, [known[arg] for arg in node.args])
                known[node] = found.ranked(len(stage.domain))
        return known[root]

    def size(self, node: Expr) -> Array:
        """The largest magnitude at each point."""
        found = self.range(node)
        return np.asarray(np.maximum(-found.lows, found.highs), np.float64)

    def constant(self, values: ArrayLike, role: str) -> Expr:
        """Whole numbers over the domain, as a number or as a table along the axes they vary on."""
        array = compact(ranked(values, len(self.stage.domain))).astype(np.int64)
        return spread(self.name(role), array, self.stage.domain, Type.INT)

    def name(self, role: str) -> str:
        return f"{stem(self.stage.name)}_{role}"

    def plus(self, node: Expr, values: ArrayLike, role: str = "bias") -> Expr:
        return node + self.constant(values, role) if np.any(values) else node

    def times(self, node: Expr, values: ArrayLike) -> Expr:
        factor = self.constant(values, "scale")
        if factor.op is Op.CONST and factor.number > 0 and int(factor.number).bit_count() == 1:
            return shifted(node, 1 - int(factor.number).bit_length())
        return node * factor

    def clamp(self, node: Expr, low: ArrayLike, high: ArrayLike) -> Expr:
        """Without the sides that can never act."""
        found = self.range(node)
        if np.any(found.lows < low):
            node = apply(Op.MAX, node, self.constant(low, "low"))
        if np.any(found.highs > high):
            node = apply(Op.MIN, node, self.constant(high, "high"))
        return node

    def rescale(
        self, value: ScaledSum, target: FixedFormat, rounding: Rounding = Rounding.NEAR
    ) -> Expr:
        """`clamp((sum(integer * multiplier) + bias) >> shift)`. The target's zero may be real."""
        value = value.scaled(1 / target.step, target.zero)
        limit = np.maximum(np.abs(target.low), np.abs(target.high)).astype(np.float64)
        terms = {integer: gain for integer, gain in value.terms.items() if gain.any()}
        reach = sum((np.abs(gain) * self.size(e) for e, gain in terms.items()), np.zeros(()))
        offset = np.clip(np.nan_to_num(value.offset), -limit - reach - 1, limit + reach + 1)
        offset = offset + (rounding is not Rounding.DOWN) / 2
        if not terms:
            return self.constant(np.clip(np.floor(offset + 1e-9), target.low, target.high), "value")

        slack = (0.25 if rounding is Rounding.NEAR else 2.0**-16) / len(terms)
        # A lone term need not be accurate where it saturates.
        useful = limit + np.abs(offset) if len(terms) == 1 else np.asarray(np.inf)
        room = WORD - int(np.ceil(np.log2(np.max(reach + np.abs(offset)) + 1)))
        parts = [self._multiplier(e, gain, slack, useful, room) for e, gain in terms.items()]
        shift = max(own for _, _, own in parts)
        total = self._combined([(e, m * 2.0 ** (shift - own)) for e, m, own in parts])

        pairs = zip(parts, terms.items(), strict=True)
        exact = all(
            used is e and np.allclose(m * 2.0**-own, gain, 1e-12, 0)
            for (used, m, own), (e, gain) in pairs
        )
        if rounding is Rounding.DOWN and not exact:
            offset = offset + slack * len(terms)  # whole results must not fall just short
        bias = np.floor(offset * 2.0**shift + 1e-5)
        ties = np.abs(offset * 2.0**shift - bias) < 1e-5
        if rounding is Rounding.EVEN and exact and ties.any():
            # A tie has just reached the next level, and goes back if that one is odd.
            total = self.plus(total, bias)
            total = total - (shifted(total, shift) & self.constant(ties, "ties"))
        else:
            total = self.plus(total, bias)
        return self.clamp(shifted(total, shift), target.low, target.high)

    def _combined(self, terms: list[tuple[Expr, Array]]) -> Expr:
        total = self.times(*terms[0])
        for integer, factor in terms[1:]:
            if np.all(factor < 0):
                total = total - self.times(integer, -factor)
            else:
                total = total + self.times(integer, factor)
        return total

    def _multiplier(
        self, integer: Expr, gain: Array, slack: float, useful: Array, room: int
    ) -> tuple[Expr, Array, int]:
        """The integer, with any bits dropped that do not matter, and `gain` as `m / 2**shift`."""
        with np.errstate(divide="ignore"):
            size = np.minimum(self.size(integer), useful / np.abs(gain))
        shift = 0
        while shift < room and np.max(_misfit(gain, shift) * np.maximum(size, 1)) > slack:
            shift += 1
        multiplier = np.rint(gain * 2.0**shift)
        largest = np.abs(multiplier).max()
        spare = int(np.floor(np.log2(slack / np.abs(gain).max())))
        fits = largest * self.size(integer).max() < 2**31 or largest <= _SHORT_MULTIPLIER
        if spare > 0 and (shift >= room or (not fits and slack > 2.0**-10)):
            return self._multiplier(shifted(integer, spare), gain * 2.0**spare, slack, useful, room)
        return integer, multiplier, shift


def shifted(node: Expr, right: int) -> Expr:
    return node >> right if right > 0 else node << -right if right else node


def _misfit(gain: Array, shift: int) -> Array:
    scaled = gain * 2.0**shift
    error = np.abs(scaled - np.rint(scaled))
    return np.asarray(np.where(error < 1e-12 * np.abs(scaled), 0, error) * 2.0**-shift)
