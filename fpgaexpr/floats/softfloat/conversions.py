"""Between formats, to and from integers, and to whole numbers."""

from __future__ import annotations

from ...ir import Expr, Op, Type
from ...ir.expr import apply, clamp, const, select
from .encoding import BitFields, Float, is_zero, no, ones


def convert(layout: BitFields, a: Float) -> Expr:
    exponent = a.exponent + (layout.bias - a.layout.bias)
    magnitude = layout.rounded(a.significand, a.layout.precision, exponent)
    return layout.encoded(a.sign, magnitude, a.is_nan, a.is_infinite, a.is_zero)


def from_integer(layout: BitFields, value: Expr, bits: int) -> Expr:
    size = apply(Op.ABS, value)
    magnitude = layout.rounded(
        size, bits, const(layout.bias + bits - 1, Type.INT), underflows=False
    )
    return layout.encoded(apply(Op.LT, value, 0), magnitude, zero=is_zero(size))


def to_integer(a: Float, low: int, high: int) -> Expr:
    """Towards zero, saturating. A NaN gives the lower limit."""
    layout, bits = a.layout, max(-low, high, 1).bit_length()
    places = layout.bias + bits - 1 - a.exponent  # of the first digit, below the highest that fits
    digits = a.significand << bits >> layout.precision
    size = digits >> clamp(places, 0, ones(bits.bit_length()))
    size = select(apply(Op.LT, places, 0) | a.is_infinite, 1 << bits, size)
    return select(a.is_nan, low, clamp(select(a.sign, -size, size), low, high))


def floor(a: Float) -> Expr:
    below = _below_the_point(a)
    whole = _cleared(a.magnitude + select(a.sign, below, 0), below)
    return _whole(a, whole, a.sign & no(a.is_zero))


def nearest(a: Float) -> Expr:
    """Ties go to even."""
    below = _below_the_point(a)
    odd = no(is_zero(a.significand & (below + 1))) & below & 1
    whole = _cleared(a.magnitude + (below >> 1) + odd, below)
    half = a.layout.bias - 1 << a.layout.fraction_bits
    return _whole(a, whole, apply(Op.LT, half, a.magnitude))


def _below_the_point(a: Float) -> Expr:
    """A mask of the bits that are worth less than 1, in a number that is at least 1."""
    width = a.layout.fraction_bits
    return const(ones(width), Type.INT) >> clamp(
        a.field - a.layout.bias, 0, ones(width.bit_length())
    )


def _cleared(value: Expr, mask: Expr) -> Expr:
    return apply(Op.XOR, value, value & mask)


def _whole(a: Float, whole: Expr, small_is_one: Expr) -> Expr:
    one = a.layout.bias << a.layout.fraction_bits
    magnitude = select(apply(Op.LT, a.magnitude, one), select(small_is_one, one, 0), whole)
    return a.layout.encoded(a.sign, magnitude, a.is_nan)
