"""Weighted sums on integers."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ...ir import Array, Expr, Op
from ...ir.affine import extent
from ...ir.expr import apply
from ...mode import Mode
from ...request import Requirements
from ..analysis.expressions import ranked
from ..analysis.structure import Structure
from ..analysis.weighted import WeightedSum
from ..choices import Weights
from .linear import WORD, Integers, ScaledSum
from .rounding import Statistics, round_weights

_MANY_WEIGHTS = 4096  # a bit saved on each pays for the LUTs of a short multiplier


@dataclass(frozen=True)
class Widths:
    weight: int
    multiplier: int  # of the factor that rescales each output; 1 leaves a pure shift
    word: int | None  # that the rescaled sum should fit

    @staticmethod
    def of(
        structure: Structure, requirements: Requirements, mode: Mode, name: str, bits: int
    ) -> Widths:
        """For a stage whose weights have `bits`."""
        if not mode.is_hardware:
            return Widths(bits, 8, 32) if bits <= 8 else Widths(bits, 1, None)
        most = 10
        if requirements.number == "fixed" and mode.is_unrolled:
            most = 0
        elif sum(s.weights.size for s in structure.sums.get(name, ())) >= _MANY_WEIGHTS:
            most = 15
        return Widths(bits, 5 if bits <= most else 1, None)


def given_sum(
    integers: Integers, product: WeightedSum, operand: Expr, weights: Weights
) -> ScaledSum:
    total = _total(integers, product.from_matrix(weights.integers), operand)
    offset = weights.scale * weights.bias - product.bias
    return ScaledSum({total: product.from_matrix(weights.scale)}, product.from_matrix(offset))


def rounded_sum(
    integers: Integers,
    weights: Array,
    operand: ScaledSum,
    step: Array,
    widths: Widths,
    statistics: Statistics | None = None,
) -> ScaledSum:
    """`SUM(weights * operand)` for an operand of one term. Each output's weights get the finest
    scale that is a short whole number of steps over one shared power of two."""
    stage = integers.stage
    ((integer, unit),) = operand.terms.items()
    unit = ranked(unit, len(stage.domain))
    summed = tuple(range(len(stage.axes), len(stage.domain)))
    terms = extent(stage.reduce_axes)
    gains = weights * unit
    if np.broadcast_shapes(gains.shape, step.shape) != gains.shape:
        shared = tuple(d for d, size in enumerate(gains.shape) if size == 1)
        step = ranked(step, gains.ndim).min(shared, keepdims=True)

    room = WORD - 1 - math.ceil(math.log2(terms * integers.size(integer).max() + 1))
    largest = (1 << min(widths.weight, room - widths.multiplier) - 1) - 1
    finest = np.abs(gains).max(summed, keepdims=True) / largest / step
    if not finest.any():
        return ScaledSum({}, total_over(integers, weights * operand.offset))
    shift = math.floor(math.log2(((1 << widths.multiplier) - 1) / finest.max()))
    if widths.word is not None:
        # Twice the worst sum leaves room for the bias and for another term.
        worst = 2 * np.max(total_over(integers, np.abs(gains) * integers.size(integer)) / step)
        fitting = math.floor(widths.word - 1 - math.log2(worst + 512))
        if fitting >= math.floor(math.log2(1 / finest.max())):
            shift = min(shift, fitting)
    scale = np.maximum(np.ceil(finest * 2.0**shift - 1e-9), 1) * 2.0**-shift * step

    whole, correction = round_weights(gains, scale, unit, largest, statistics)
    with np.errstate(all="ignore"):
        used = np.where(unit != 0, whole * scale / unit, weights)
    offset = total_over(integers, used * operand.offset) + correction
    return ScaledSum({_total(integers, whole, integer): scale}, offset)


def total_over(integers: Integers, array: Array) -> Array:
    """The sum of a real array over the stage's reduction axes."""
    stage = integers.stage
    array = ranked(array, len(stage.domain))
    summed = tuple(range(len(stage.axes), len(stage.domain)))
    repeats = math.prod(stage.domain[d].size // array.shape[d] for d in summed)
    return np.asarray(array.sum(summed, keepdims=True) * repeats)


def _total(integers: Integers, weights: Array, operand: Expr) -> Expr:
    return apply(Op.SUM, integers.constant(weights, "weight") * operand)
