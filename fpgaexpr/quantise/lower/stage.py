"""One real stage on integers.

Precision flows from the result to the leaves: each node is asked for a step, and asks its
arguments for the steps that this takes, given their ranges.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from ...ir import Array, Expr, Op, Shape, Stage, Table, Type
from ...ir.affine import extent
from ...ir.arithmetic import operate
from ...ir.expr import COMPARISONS, apply, load, lookup, select, walk
from ...ir.intervals import Intervals
from ..analysis.expressions import (
    compact,
    constant_value,
    function_values,
    is_constant,
    is_curved,
    is_integral,
    moves_only,
    peel_once,
    ranked,
    sole_variable,
    through,
    varying,
)
from ..analysis.weighted import WeightedSum
from ..calibrate.observed import Observed
from ..choices import FixedFormat, Weights
from .functions import approximate, leading, survey
from .linear import WORD, Integers, Rounding, ScaledSum
from .products import Widths, given_sum, rounded_sum, total_over

FACTOR_BITS = 30  # two such factors and their sign still fit a word
WIDEST_VALUE = 36  # bits, for such as a power spectrum; its weights then get what a word has left
_COMPARED_BITS = 20
_FAR_APART = 16  # the ratio between the steps of channels that are sized one by one
_LARGEST_RATIO = 1 << 16  # between the steps of terms that are added without rounding
_POSITION_BITS = 46  # of a function's variable, such as a variance that spans many decades
_WHOLE = FixedFormat.of(1, 0, -(2**52), 2**52)


@dataclass(frozen=True, eq=False)
class Surroundings:
    """What is settled before a stage is lowered."""

    shapes: Mapping[str, Shape]
    formats: Mapping[str, FixedFormat]
    intervals: Intervals
    observed: Observed


class StageLowering:
    def __init__(
        self,
        stage: Stage,
        around: Surroundings,
        sums: tuple[WeightedSum, ...],
        widths: Widths,
        weights: Weights | None,
    ) -> None:
        self._stage, self._around, self._widths, self._weights = stage, around, widths, weights
        self._sums = {product.node: product for product in sums}
        self.integers = Integers(stage, around.shapes, around.intervals)
        self._built: dict[Expr, tuple[Array, ScaledSum]] = {}
        self._whole: dict[Expr, Expr] = {}

    def whole(self, node: Expr) -> Expr:
        """An integer node of the real program."""
        if node not in self._whole:
            if is_constant(node) and any(inner.type is Type.REAL for inner in walk(node)):
                result = self.integers.constant(constant_value(self._stage, node), "mask")
            elif node.op is Op.TO_INT:
                result = self._truncated(node.args[0], FixedFormat.of(1, 0, *node.limits))
            elif node.op in COMPARISONS and node.args[0].type is Type.REAL:
                result = self._compared(node)
            else:
                result = node.with_args(map(self.whole, node.args))
            self._whole[node] = result
        return self._whole[node]

    def stored(self, node: Expr, target: FixedFormat, rounding: Rounding = Rounding.NEAR) -> Expr:
        """A real node in a format whose arrays are over the domain."""
        integers, op = self.integers, node.op

        def inner(arg: Expr, format: FixedFormat = target) -> Expr:
            return self.stored(arg, format, rounding)

        if not is_constant(node):
            uniform = all(x.size == 1 for x in (target.step, target.zero, target.low, target.high))
            if uniform and rounding is Rounding.NEAR and (curve := self._curve(node, target)):
                return curve
            if (peeled := peel_once(self._stage, node)) and np.all(peeled[1] > 0):
                arg, gain, offset = peeled
                zero = target.zero + offset / target.step
                return inner(arg, replace(target, step=target.step / gain, zero=zero))
            if op in (Op.MAX, Op.MIN):
                for arg, limit in (node.args, node.args[::-1]):
                    if is_constant(limit):
                        level = integers.range(inner(limit)).lows
                        side = {"low" if op is Op.MAX else "high": level}
                        return inner(arg, replace(target, **side))
                return apply(op, *map(inner, node.args))
            if op is Op.SELECT:
                chosen, otherwise = map(inner, node.args[1:])
                return select(self.whole(node.args[0]), chosen, otherwise)
            if op in (Op.LARGEST, Op.SMALLEST):
                return apply(op, inner(node.args[0]))
            if op is Op.ROUND and np.all(target.step == 1) and not np.any(target.zero % 2):
                return self.stored(node.args[0], target, Rounding.EVEN)
        step = target.step if rounding is Rounding.NEAR else target.step * 2.0**-12
        value = self.linear(node, step)
        return integers.rescale(value, target, rounding)

    def linear(self, node: Expr, step: Array) -> ScaledSum:
        """A real node, with an error of less than about `step`."""
        if is_constant(node):
            return ScaledSum({}, constant_value(self._stage, node))
        step = ranked(step, len(self._stage.domain))
        unused = tuple(d for d, axis in enumerate(self._stage.domain) if axis not in node.axes)
        step = step.min(unused, keepdims=True)
        known = self._built.get(node)
        if known is None or (node not in self._sums and np.any(known[0] > 2 * step)):
            known = self._built[node] = step, self._linear(node, step)
        return known[1]

    def format_of(self, node: Expr) -> FixedFormat:
        """The format of what a load reads, over the domain."""
        name = str(node.load.source)
        format, shape = self._around.formats[name], self._around.shapes[name]
        step, zero = (
            through(node.load, shape, x, self._stage.domain) for x in (format.step, format.zero)
        )
        return FixedFormat.of(step, zero, format.low.min(), format.high.max())

    def _linear(self, node: Expr, step: Array) -> ScaledSum:
        op, args = node.op, node.args
        zero = np.zeros(())
        if op is Op.LOAD:
            format = self.format_of(node)
            fill = format.encode(node.load.fill).flat[0] if node.load.overhangs else 0
            return ScaledSum.of(load(replace(node.load, fill=int(fill)), Type.INT), format)
        if op is Op.TO_FLOAT:
            return self._converted(args[0])
        if op in (Op.ROUND, Op.FLOOR):
            rounding = Rounding.EVEN if op is Op.ROUND else Rounding.DOWN
            return ScaledSum.of(self.stored(args[0], _WHOLE, rounding), _WHOLE)
        if peeled := peel_once(self._stage, node):
            inner, gain, offset = peeled
            size = np.abs(gain)
            if not size.any():
                return ScaledSum({}, offset)
            return self.linear(inner, step / np.where(size, size, size.max())).scaled(gain, offset)
        if moves_only(node):
            loads = [inner for inner in walk(node) if inner.reads_value]
            format = self.format_of(loads[0])
            if format.step.size == format.zero.size == 1:
                return ScaledSum.of(self.stored(node, format), format)
        if sole_variable(node) is not None:
            format = self._covering(node, np.asarray(step.min() / 2))
            if curve := self._curve(node, format):
                return ScaledSum.of(curve, format)
        if op in (Op.ADD, Op.SUB):
            sign = 1.0 if op is Op.ADD else -1.0
            return self.linear(args[0], step) + self.linear(args[1], step).scaled(sign)
        if op is Op.MUL:
            # Each factor's error is multiplied by the other. No step need exceed its own factor.
            left, right = (self._sizes(arg, step) for arg in args)
            a, a_unit = self._centred(args[0], np.minimum(step / (2 * right), left))
            b, b_unit = self._centred(args[1], np.minimum(step / (2 * left), right))
            return ScaledSum({a * b: a_unit * b_unit}, zero)
        if op is Op.ABS:
            value, unit = self._centred(args[0], step)
            return ScaledSum({apply(Op.ABS, value): np.abs(unit)}, zero)
        if op is Op.DIV:
            return self._quotient(node, step)
        if op is Op.SUM:
            return self._sum(node, step)
        if op is Op.LOOKUP:
            data = node.table.data
            unit = max(step.min() / 2, np.abs(data).max() * 2.0**-FACTOR_BITS)
            table = Table(node.table.name, np.rint(data / unit), Type.INT)
            return ScaledSum({lookup(table, self.whole(args[0])): np.asarray(unit)}, zero)
        assert op in (Op.MAX, Op.MIN, Op.SELECT, Op.LARGEST, Op.SMALLEST), op
        format = self._covering(node, step / 2)
        return ScaledSum.of(self.stored(node, format), format)

    def _converted(self, node: Expr) -> ScaledSum:
        """An integer node, with its zero points moved out of the arithmetic."""
        if node.op in (Op.ADD, Op.SUB) and is_constant(node.args[1]):
            offset = constant_value(self._stage, node.args[1])
            return self._converted(node.args[0]).scaled(
                1.0, offset if node.op is Op.ADD else -offset
            )
        if node.op is Op.SUM and node.args[0].op is Op.MUL and is_constant(node.args[0].args[0]):
            weight, operand = node.args[0].args[0], self._converted(node.args[0].args[1])
            offset = total_over(self.integers, constant_value(self._stage, weight) * operand.offset)
            total = apply(Op.SUM, self.whole(weight) * next(iter(operand.terms)))
            return ScaledSum({total: np.ones(())}, offset)
        return ScaledSum({self.whole(node): np.ones(())}, np.zeros(()))

    def _size(self, node: Expr) -> float:
        low, high = self._around.observed.bounds(self._stage, node)
        return max(-low, high) or 1.0

    def _sizes(self, node: Expr, step: Array) -> Array:
        """Return the node's magnitude in each channel, if their steps are far apart. A tiny channel
        that was given the size of the others would need more bits than any word has."""
        if step.max() < _FAR_APART * step.min():
            return np.asarray(self._size(node))
        channels = varying(ranked(step, len(self._stage.domain)))
        return self._around.observed.sizes(self._stage, node, channels)

    def _covering(self, node: Expr, step: Array, most: int = FACTOR_BITS) -> FixedFormat:
        """A format without a zero point for the node's range, as fine as `step` if that fits."""
        low, high = self._around.observed.bounds(self._stage, node)
        sizes = self._sizes(node, step) if low or high else np.asarray(1e-300)
        excess = np.ceil(np.log2(sizes / step) - most).clip(0)
        step = compact(step * np.exp2(excess))
        bits = math.ceil(math.log2(np.max(sizes / step) + 1))
        top = (1 << max(bits, 1)) - 1
        return FixedFormat.of(step, 0, -top - 1 if low < 0 else 0, top)

    def _centred(self, node: Expr, step: Array, most: int = FACTOR_BITS) -> tuple[Expr, Array]:
        """`(integer, unit)` with `node = unit * integer`, not much wider than `step` needs."""
        integers = self.integers
        value = self.linear(node, step)
        gains = [np.abs(gain) for gain in value.terms.values()]
        unit = compact(reduce(np.minimum, gains)) if gains else step
        fitted = any(integer.op is Op.SUM for integer in value.terms) and unit.size > 1
        if fitted or not unit.all():
            unit = step
        ratios = [x / unit for x in (*value.terms.values(), value.offset)]
        exact = all(map(_is_whole, ratios))
        coarser = np.floor(np.log2(step / unit).min())
        if exact and coarser < 3:
            integer = integers.rescale(value, replace(_WHOLE, step=unit))
            size = integers.size(integer)
            if size.max() < 2**most and np.max(size * unit) <= 8 * self._size(node):
                return integer, unit
        format = self._covering(node, unit * 2.0 ** (max(coarser, 0) if exact else coarser), most)
        return integers.rescale(value, format), format.step

    def _sum(self, node: Expr, step: Array) -> ScaledSum:
        integers, product = self.integers, self._sums.get(node)
        count = extent(self._stage.reduce_axes)
        most = FACTOR_BITS if product else min(WORD - 4 - count.bit_length(), 52)
        if product is None:
            weights, term, each = np.ones(()), node.args[0], step / (2 * math.sqrt(count))
        else:
            weights, term = product.weights, product.operand
            each = step / np.maximum(np.sqrt(total_over(integers, weights**2)), 1e-300)
            if not product.trained_integers:  # no finer than the weights can make use of
                each = np.maximum(each, self._size(term) * 2.0 ** -(self._widths.weight + 1))
        operand = self.linear(term, each)
        sizes = [integers.size(integer).max() for integer in operand.terms]
        widest = WIDEST_VALUE if product is not None and not product.trained_integers else most
        if (
            len(sizes) != 1
            or (product is not None and not term.reads_value)
            or sizes[0] > 2**widest
        ):
            integer, unit = self._centred(term, np.asarray(each.min()), most)
            operand = ScaledSum({integer: unit}, np.zeros(()))
        ((integer, unit),) = operand.terms.items()
        unit = compact(ranked(unit, len(self._stage.domain)))
        ratios = unit / np.abs(unit).min() if unit.all() else np.asarray(np.inf)
        if product is None and np.abs(ratios).max() <= _LARGEST_RATIO and _is_whole(ratios):
            integer, unit = (
                integers.times(integer, np.rint(ratios)),
                np.abs(unit).min(keepdims=True),
            )
        steady = all(d < len(self._stage.axes) for d in varying(unit))
        if steady and (product is None or product.trained_integers):
            if product is not None:
                integer = self.whole(product.weight.args[0]) * integer
            offset = total_over(integers, weights * operand.offset)
            return ScaledSum({apply(Op.SUM, integer): unit}, offset)
        if product is None:
            return rounded_sum(integers, weights, operand, step, Widths(24, 1, None))
        if self._weights is not None:
            return given_sum(integers, product, integer, self._weights)
        moments = self._around.observed.moments.get(node)
        statistics = None if moments is None else (product, moments)
        return rounded_sum(integers, weights, operand, step, self._widths, statistics)

    def _curve(self, node: Expr, target: FixedFormat) -> Expr | None:
        """A function of one variable, as a whole. None if it is better taken apart."""
        variable = sole_variable(node)
        if variable is None:
            return None
        # A single operation on the variable has no parts to fall back on.
        operands = [arg for arg in node.args if arg.op is not Op.CONST]
        if is_curved(node) and node.op is not Op.DIV and operands != [variable]:
            return self._tabulated(node, variable, target, False) or self._tabulated(
                node, operands[0], target, True
            )
        return self._tabulated(node, variable, target, is_curved(node) and node.op is not Op.DIV)

    def _tabulated(
        self, node: Expr, variable: Expr, target: FixedFormat, insist: bool
    ) -> Expr | None:
        unit, zero = target.step.item(), target.zero.item()
        low, high = int(target.low.item()), int(target.high.item())

        def function(points: Array) -> Array:
            return np.asarray(function_values(node, variable, points) / unit + zero)

        first, last = self._around.observed.bounds(self._stage, variable)
        first, last, step = survey(lambda x: np.clip(function(x), low, high), first, last)
        if first == last:  # it never moves by a step
            level = np.nan_to_num(function(np.asarray(first)), nan=low)
            return self.integers.constant(np.clip(np.rint(level), low, high), "value")
        step = max(step, (last - first) * 2.0**-_POSITION_BITS)
        # On the variable's own grid, a position takes no multiply and adds no error.
        value, phase = self.linear(variable, np.asarray(step)), 0.0
        gains = [compact(np.abs(gain)) for gain in value.terms.values()]
        if gains and all(gain.size == 1 for gain in gains):
            native = min(gain.item() for gain in gains)
            step = native * 2.0 ** max(math.floor(math.log2(step / native) + 1e-9), 0)
            phase = value.offset.item() % native if value.offset.size == 1 else 0.0
        first = math.floor((first - phase) / step) * step + phase
        count = math.ceil((last - first) / step) + 1
        build = approximate(
            self.integers, lambda at: function(first + at * step), count, low, high, insist
        )
        position = FixedFormat.of(step, -first / step, 0, count - 1)
        return build and build(self.stored(variable, position))

    def _quotient(self, node: Expr, step: Array) -> ScaledSum:
        """The dividend times the reciprocal of the divisor's leading bits, then a shift."""
        integers, size, finest = self.integers, self._size(node), float(step.min())
        low, high = self._around.observed.bounds(self._stage, node.args[1])
        least = max(low, -high, self._size(node.args[1]) * 2.0**-12 * (low <= 0 <= high))
        a, a_unit = self._centred(node.args[0], np.asarray(finest * least / 2))
        b, b_unit = self._centred(node.args[1], np.asarray(finest * least / (2 * size)))
        if integers.range(b).low < 0 and low < 0:
            a, b = select(apply(Op.LT, b, 0), -a, a), apply(Op.ABS, b)
        bits = int(np.clip(math.ceil(math.log2(size / finest)) + 1, 4, FACTOR_BITS))
        b = integers.clamp(b, 1, _WHOLE.high)
        length = apply(Op.BIT_LENGTH, b)
        fraction = leading(integers, b, length - 1, bits - 1)
        half = 1 << bits - 1
        dropped = 0.5 * (integers.range(length).high > bits)

        def reciprocal(at: Array) -> Array:
            return np.asarray(2.0 * half * half / (half + at + dropped))

        build = approximate(integers, reciprocal, half, half, 2 * half - 1, True)
        assert build is not None
        unit = a_unit / b_unit / half
        finer = math.ceil(math.log2(np.abs(unit).max() / finest) + 1)
        amount = integers.clamp(integers.plus(length, -finer), 0, 62)
        format = self._covering(node, np.abs(unit) * 2.0**-finer)
        top = np.ceil(format.high * format.step / np.abs(unit) * 2.0**finer).max()
        lowest = -top - 1 if format.low < 0 or unit.min() < 0 else 0
        quotient = integers.clamp((a * build(fraction)) >> amount, lowest, top)
        unit = unit * 2.0**-finer
        return ScaledSum({quotient: unit}, unit / 2)

    def _compared(self, node: Expr) -> Expr:
        """One integer against a constant threshold: exact if both sides share a grid."""
        integers = self.integers
        size = max(self._size(arg) for arg in node.args if not is_constant(arg))
        step = np.asarray(2.0 ** (math.ceil(math.log2(size)) - _COMPARED_BITS))
        left, right = (self.linear(arg, step) for arg in node.args)
        difference = left + right.scaled(-1.0)
        if not difference.terms:
            truth = operate(node.op, Type.INT, difference.offset, np.zeros(()))
            return integers.constant(truth, "truth")
        gains = [np.where(gain != 0, np.abs(gain), step) for gain in difference.terms.values()]
        unit = reduce(np.minimum, gains)
        if not all(_is_whole(gain / unit) for gain in gains):
            unit = reduce(np.maximum, gains) / 16
        bare = replace(difference, offset=np.zeros(()))
        integer = integers.rescale(bare, replace(_WHOLE, step=unit))
        reach = integers.size(integer).max() + 1
        level = np.clip(np.nan_to_num(-difference.offset / unit), -reach, reach)
        rounded: dict[Op, Callable[[Array], Array]] = {Op.LT: np.ceil, Op.LE: np.floor}
        level = rounded.get(node.op, np.rint)(np.round(level, 6))
        return apply(node.op, integer, integers.constant(level, "threshold"))

    def _truncated(self, node: Expr, target: FixedFormat) -> Expr:
        if is_integral(node):
            return self.stored(node, target)
        down = self.stored(node, target, Rounding.DOWN)
        if target.low >= 0:
            return down
        up = -self.stored(-node, FixedFormat.of(1, 0, -target.high, -target.low), Rounding.DOWN)
        return select(apply(Op.LT, down, 0), up, down)


def _is_whole(array: Array) -> bool:
    return bool(np.abs(array - np.rint(array)).max() < 1e-6)
