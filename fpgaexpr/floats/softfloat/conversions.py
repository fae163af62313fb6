"""Conversions between formats and to and from integers, and rounding to integral floats."""

from __future__ import annotations

from ...ir import Expr, Op, Type
from ...ir.expr import apply, clamp, const, select
from .encoding import BitFields, Float, is_zero, logical_not, ones


def convert(layout: BitFields, a: Float) -> Expr:
    """Return the encoding of the float nearest to `a` in another format."""
    exponent = a.exponent + (layout.bias - a.layout.bias)
    magnitude = layout.round(a.significand, a.layout.precision, exponent)
    return layout.encode(a.sign, magnitude, a.is_nan, a.is_infinite, a.is_zero)


def from_integer(layout: BitFields, value: Expr, bits: int) -> Expr:
    """Return the encoding of the float nearest to an integer whose magnitude has `bits` bits."""
    size = apply(Op.ABS, value)
    exponent = const(layout.bias + bits - 1, Type.INT)
    magnitude = layout.round(size, bits, exponent, underflows=False)
    return layout.encode(apply(Op.LT, value, 0), magnitude, zero=is_zero(size))


def to_integer(a: Float, low: int, high: int) -> Expr:
    """Round towards zero to an integer, saturating to `low..high`. A NaN gives `low`."""
    layout, bits = a.layout, max(-low, high, 1).bit_length()
    places = layout.bias + bits - 1 - a.exponent  # of the first digit, below the highest that fits
    digits = a.significand << bits >> layout.precision
    size = digits >> clamp(places, 0, ones(bits.bit_length()))
    size = select(apply(Op.LT, places, 0) | a.is_infinite, 1 << bits, size)
    return select(a.is_nan, low, clamp(select(a.sign, -size, size), low, high))


def floor(a: Float) -> Expr:
    """Return the encoding of the largest integral float that is not above `a`."""
    below = _fraction_mask(a)
    integral = _clear_bits(a.magnitude + select(a.sign, below, 0), below)
    return _encode_integral(a, integral, a.sign & logical_not(a.is_zero))


def nearest(a: Float) -> Expr:
    """Return the encoding of the integral float nearest to `a`. Ties go to even."""
    below = _fraction_mask(a)
    odd = logical_not(is_zero(a.significand & (below + 1))) & below & 1
    integral = _clear_bits(a.magnitude + (below >> 1) + odd, below)
    half = a.layout.bias - 1 << a.layout.fraction_bits
    return _encode_integral(a, integral, apply(Op.LT, half, a.magnitude))


def _fraction_mask(a: Float) -> Expr:
    """Return a mask of the bits that are worth less than 1, in a number that is at least 1."""
    width = a.layout.fraction_bits
    integer_bits = clamp(a.field - a.layout.bias, 0, ones(width.bit_length()))
    return const(ones(width), Type.INT) >> integer_bits


def _clear_bits(value: Expr, mask: Expr) -> Expr:
    return apply(Op.XOR, value, value & mask)


def _encode_integral(a: Float, integral: Expr, small_is_one: Expr) -> Expr:
    """Encode the magnitude `integral` with the sign of `a`.

    If `a` is below 1 in magnitude, the result is instead 1 where `small_is_one`, and 0 elsewhere.
    """
    one = a.layout.bias << a.layout.fraction_bits
    magnitude = select(apply(Op.LT, a.magnitude, one), select(small_is_one, one, 0), integral)
    return a.layout.encode(a.sign, magnitude, a.is_nan)
