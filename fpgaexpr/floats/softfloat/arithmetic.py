"""Addition, multiplication, division, square root and comparison, on IEEE encodings."""

from __future__ import annotations

from ...ir import Expr, Op, Type
from ...ir.expr import apply, const, select
from .encoding import Float, bit, is_zero, logical_not, ones, sticky_barrel_shift

_GUARD_BITS = 3  # guard, round and sticky


def add(a: Float, b: Float) -> Expr:
    """Return the encoding of `a + b`: align the smaller to the larger, add, and round."""
    layout, swap = a.layout, apply(Op.LT, a.magnitude, b.magnitude)
    large, small = (Float(layout, select(swap, y.bits, x.bits)) for x, y in ((a, b), (b, a)))
    width, opposed = layout.precision + _GUARD_BITS, _differ(a.sign, b.sign)
    distance = (large.exponent - small.exponent) & ones(layout.exponent_bits)
    distance = apply(Op.MIN, distance, ones(width.bit_length()))
    aligned = sticky_barrel_shift(small.significand << _GUARD_BITS, distance, width)
    # One adder does both: subtracting is inverting, with a carry in from an extra low bit.
    addend = select(opposed, apply(Op.XOR, aligned << 1, ones(width + 2)), aligned << 1)
    augend = large.significand << _GUARD_BITS + 1 | opposed
    total = (augend + addend) >> 1 & ones(width + 1)
    magnitude = layout.round(total, width + 1, large.exponent + 1, underflows=False)
    cancelled = is_zero(total)
    nan = large.is_nan | (small.is_infinite & opposed)
    sign = large.sign & logical_not(cancelled & opposed)
    return layout.encode(sign, magnitude, nan, large.is_infinite, cancelled)


def subtract(a: Float, b: Float) -> Expr:
    return add(a, Float(b.layout, apply(Op.XOR, b.bits, 1 << b.layout.sign_position)))


def multiply(a: Float, b: Float) -> Expr:
    layout = a.layout
    exponent = a.exponent + b.exponent - (layout.bias - 1)
    magnitude = layout.round(a.significand * b.significand, 2 * layout.precision, exponent)
    infinite, zero = a.is_infinite | b.is_infinite, a.is_zero | b.is_zero
    nan = a.is_nan | b.is_nan | (infinite & zero)
    return layout.encode(_differ(a.sign, b.sign), magnitude, nan, infinite, zero)


def divide(a: Float, b: Float) -> Expr:
    """Return the encoding of `a / b`, by restoring division. The remainder is the sticky bit."""
    layout, width = a.layout, a.layout.precision + 2
    (remainder, above), (divisor, below) = a.normalise(), b.normalise()
    quotient = const(0, Type.INT)
    for _ in range(width):
        fits, remainder = _restoring_step(remainder, divisor, layout.precision)
        quotient, remainder = quotient << 1 | fits, remainder << 1
    digits = quotient << 1 | logical_not(is_zero(remainder))
    magnitude = layout.round(digits, width + 1, above - below + layout.bias)
    nan = a.is_nan | b.is_nan | (a.is_infinite & b.is_infinite) | (a.is_zero & b.is_zero)
    infinite, zero = a.is_infinite | b.is_zero, a.is_zero | b.is_infinite
    return layout.encode(_differ(a.sign, b.sign), magnitude, nan, infinite, zero)


def square_root(a: Float) -> Expr:
    """Return the encoding of the square root, by the restoring method, a digit a step."""
    layout, width = a.layout, a.layout.precision + 1
    significand, exponent = a.normalise()
    exponent += layout.bias
    radicand = select(exponent & 1, significand << 1, significand) << width
    root = remainder = const(0, Type.INT)
    for step in range(width):
        pair = radicand >> 2 * (width - 1 - step) & 3
        fits, remainder = _restoring_step(remainder << 2 | pair, root << 2 | 1, step + 2)
        root = root << 1 | fits
    # The first digit is 1 and the result is normal, so only the last digit needs rounding. A
    # square root is never a tie.
    field = exponent >> 1 & ones(layout.exponent_bits)
    fraction = root >> 1 & ones(layout.fraction_bits)
    magnitude = (field << layout.fraction_bits | fraction) + bit(root, 0)
    nan = a.is_nan | (a.sign & logical_not(a.is_zero))
    return layout.encode(a.sign, magnitude, nan, a.is_infinite, a.is_zero)


def compare(op: Op, a: Float, b: Float) -> Expr:
    """Return the flag for LT, LE, EQ or NE. The two zeros are equal, and NaN is unordered."""
    ordered, zeros = logical_not(a.is_nan | b.is_nan), a.is_zero & b.is_zero
    opposed, same = _differ(a.sign, b.sign), apply(Op.EQ, a.magnitude, b.magnitude)
    equal = ordered & (zeros | (same & logical_not(opposed)))
    if op in (Op.EQ, Op.NE):
        return equal if op is Op.EQ else logical_not(equal)
    # Unless the two are equal, this says whether the first is less.
    less = select(opposed, a.sign, _differ(apply(Op.LT, a.magnitude, b.magnitude), a.sign))
    return (ordered & less) | equal if op is Op.LE else ordered & less & logical_not(equal)


def minimum(a: Float, b: Float) -> Expr:
    return select(compare(Op.LT, b, a) | b.is_nan, b.bits, a.bits)


def maximum(a: Float, b: Float) -> Expr:
    return select(compare(Op.LT, a, b) | b.is_nan, b.bits, a.bits)


def _differ(a: Expr, b: Expr) -> Expr:
    return apply(Op.XOR, a, b)


def _restoring_step(remainder: Expr, amount: Expr, width: int) -> tuple[Expr, Expr]:
    """Subtract `amount` if it fits. Return whether it did, and the `width` bits that are left."""
    difference = remainder - amount
    fits = apply(Op.LE, 0, difference)
    return fits, select(fits, difference, remainder) & ones(width)
