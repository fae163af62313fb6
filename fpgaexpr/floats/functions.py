"""The elementary functions, each a range reduction and a polynomial fitted to the format."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

from ..ir import Expr, Op, Type
from ..ir.expr import apply, clamp, const, select, to_float
from .blocks import (
    Pair,
    Real,
    add_pairs,
    equal,
    extend_odd,
    fast_two_sum,
    fit_polynomial,
    less,
    mp,
    multiply_pairs,
    nearest,
    nearest_integer,
    nearest_pair,
    polynomial,
    power_of_two,
    round_to_bits,
    split_constant,
    split_exponent,
    two_product,
)

_LN2 = math.log(2)
_LARGEST_RATIO = 0.0295  # the square of (m - 1)/(m + 1), for m up to the root of 2
_LARGEST_REMAINDER = 0.35  # of the exponential's reduction: just above ln(2) / 2
_LARGEST_SQUARED_ANGLE = 0.65  # after reduction: just above (pi / 4)**2
_ANGLE_GUARD_BITS = 8  # of pi/2, beyond those that cancel where an angle is near a multiple of it


def largest_angle(type: Type) -> float:
    """Return the largest magnitude that sin, cos and tan accept. Beyond it they give NaN."""
    return 1e5 if type is Type.FLOAT32 else 1e9


def exp(x: Expr, correction: Expr | None = None) -> Expr:
    """Return `exp(x + correction)`, where the correction is far smaller than `x`."""
    format = x.type.format
    lowest, highest = -format.max_exponent - format.precision - 1, format.max_exponent + 2
    k, growth = _reduce_exponential(x, lowest, highest, correction)
    # Two factors reach the subnormals and infinity, and only the second one rounds.
    return (growth + 1) * power_of_two(k >> 1, x.type) * power_of_two((k + 1) >> 1, x.type)


def expm1(x: Expr) -> Expr:
    """Return `exp(x) - 1`, as `2 * (h * growth + (h - 1/2))` with `h = 2**(k - 1)`.

    Halving keeps the power of two finite for the largest arguments whose result is.
    """
    format = x.type.format
    k, growth = _reduce_exponential(x, -format.precision - 2, format.max_exponent + 1.25)
    half = power_of_two(apply(Op.MIN, k - 1, format.max_exponent), x.type)
    tiny = less(apply(Op.ABS, x), 2.0**-format.precision)
    return select(tiny, x, (half * growth + (half - 0.5)) * 2)


def tanh(x: Expr) -> Expr:
    """Return `tanh(x)`, as `e / (e + 2)` with `e = expm1(2 * abs(x))`, which does not cancel."""
    k, growth = _reduce_exponential(apply(Op.ABS, x) * 2, 0, x.type.format.precision + 3)
    scale = power_of_two(k, x.type)
    excess = scale * growth + (scale - 1)
    return extend_odd(x, excess / (excess + 2))


def sigmoid(x: Expr) -> Expr:
    """Return `1 / (1 + exp(-x))`, in a form whose exponential never overflows."""
    small = exp(-apply(Op.ABS, x))
    return select(less(x, 0), small, 1) / (small + 1)


def log(x: Expr, correction: Expr | None = None) -> Expr:
    """Return `log(x) + correction`, where the correction is far smaller than the logarithm.

    With `x = 2**k * (1 + f)` and `s = f / (f + 2)`, the logarithm is `k * ln(2) + 2 * atanh(s)`.
    The second term is taken as `f - s * (f - tail)`, so that its leading part, `f`, is exact.
    """
    mantissa, exponent = split_exponent(x)
    f, k = mantissa - 1, to_float(exponent, x.type)
    s = f / (f + 2)
    square = s * s
    tail = square * polynomial(square, _atanh_series(1, x.type.format.precision - 5))
    high, low = _ln2(x.type)
    small = k * low if correction is None else k * low + correction
    result = k * high + (f - (s * (f - tail) - small))
    outside = select(equal(x, 0), const(-math.inf, x.type), math.nan)
    return select(less(0, x), select(less(x, math.inf), result, x), outside)


def log1p(x: Expr) -> Expr:
    """Return `log(1 + x)`, corrected to first order for the rounding of `1 + x`."""
    total = x + 1
    return select(equal(x, 0), x, log(total, (x - (total - 1)) / total))


def power(x: Expr, y: Expr) -> Expr:
    """Return `x ** y` as `exp(y * log(abs(x)))`, with the special cases of C's `pow`."""
    size, type = apply(Op.ABS, x), x.type
    most = 2.0 ** (type.format.precision + 20)  # from here on, only a base of 1 stays in range
    high, low = _precise_log(size)
    bounded = clamp(y, -most, most)
    product, error = two_product(high, bounded)
    # The correction is tiny unless the result overflows or underflows, where it must not undo that.
    result = exp(product, clamp(error + low * bounded, -0.25, 0.25))

    limit = select(equal(less(size, 1), less(y, 0)), const(math.inf, type), 0)
    result = select(equal(size, 0) | equal(size, math.inf), limit, result)
    is_integer = equal(apply(Op.FLOOR, y), y)
    is_odd = is_integer & less(apply(Op.FLOOR, y * 0.5) * 2, y)
    result = select(is_odd & (less(x, 0) | less(1 / x, 0)), -result, result)
    undefined = less(x, 0) & less(size, math.inf) & (1 - is_integer)
    undefined |= apply(Op.NE, x, x) | apply(Op.NE, y, y)
    return select(equal(y, 0) | equal(x, 1), 1, select(undefined, math.nan, result))


def erf(x: Expr) -> Expr:
    """Return the error function: an odd polynomial below 1, and `1 - exp(polynomial)` above."""
    bits = x.type.format.precision
    end = math.ceil(4 * math.sqrt(bits * _LN2)) / 4  # where it rounds to 1
    size = apply(Op.MIN, apply(Op.ABS, x), end)
    near = fit_polynomial(lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, 0, 1, bits)
    far = fit_polynomial(lambda t: mp.log(mp.erfc(t + 1)), 0, end - 1, bits - 2)
    below = size + size * polynomial(size * size, near)
    return extend_odd(x, select(less(size, 1), below, 1 - exp(polynomial(size - 1, far))))


def sin(x: Expr) -> Expr:
    return select(equal(x, 0), x, _sinusoid(x, 0))


def cos(x: Expr) -> Expr:
    return _sinusoid(x, 1)


def tan(x: Expr) -> Expr:
    quadrant, sine, cosine = _reduce_angle(x)
    ratio = select(quadrant & 1, -cosine, sine) / select(quadrant & 1, sine, cosine)
    return select(equal(x, 0), x, ratio)


def atan(x: Expr) -> Expr:
    """Return the arctangent, as 0, pi/4 or pi/2 plus `atan(t)` with `abs(t) <= 1/2`.

    For a magnitude `m` below 1/2, up to 2 and beyond, `t` is `m`, `(m - 1) / (m + 1)` and `-1 / m`.
    """
    size = apply(Op.ABS, x)
    near, far = less(size, 0.5), less(2, size)

    def by_range(below: Expr | int, between: Expr, above: Expr | int) -> Expr:
        return select(near, below, select(far, above, between))

    t = by_range(size, size - 1, -1) / by_range(1, size + 1, size)
    bits = x.type.format.precision - 1
    series = fit_polynomial(lambda z: (mp.atan(mp.sqrt(z)) / mp.sqrt(z) - 1) / z, 0, 0.25, bits)
    high, low = (by_range(0, part, part * 2) for part in nearest_pair(mp.pi / 4, x.type))
    return extend_odd(x, high + (t + (t * (t * t) * polynomial(t * t, series) + low)))


DEFINITIONS: dict[Op, Callable[..., Expr]] = {
    Op.EXP: exp,
    Op.EXPM1: expm1,
    Op.LOG: log,
    Op.LOG1P: log1p,
    Op.POW: power,
    Op.TANH: tanh,
    Op.SIGMOID: sigmoid,
    Op.ERF: erf,
    Op.SIN: sin,
    Op.COS: cos,
    Op.TAN: tan,
    Op.ATAN: atan,
}


def _ln2(type: Type) -> Pair:
    """Return ln(2) in two parts, the first so short that its product with any exponent is exact."""
    format = type.format
    high = round_to_bits(mp.ln2, format.precision - format.max_exponent.bit_length() - 1)
    return nearest(high, type), nearest(mp.ln2 - high, type)


@cache
def _exp_series(bits: int) -> list[Real]:
    """Return the coefficients of a polynomial for `(exp(r) - 1 - r) / r**2`."""
    return fit_polynomial(
        lambda r: (mp.expm1(r) - r) / r**2, -_LARGEST_REMAINDER, _LARGEST_REMAINDER, bits
    )


@cache
def _atanh_series(skipped: int, bits: int) -> list[Real]:
    """Fit `2 * atanh(s) / s` in powers of `s * s`, without its first `skipped` terms."""

    def tail(z: Real) -> Real:
        first = sum(2 * z**n / (2 * n + 1) for n in range(skipped))
        return (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - first) / z**skipped

    return fit_polynomial(tail, 0, _LARGEST_RATIO, bits)


def _reduce_exponential(
    x: Expr, lowest: int, highest: float, correction: Expr | None = None
) -> Pair:
    """Return the integer `k` and `growth` such that `exp(x) = 2**k * (1 + growth)`.

    This is Cody-Waite reduction: `r = x - k * ln(2)` is taken with ln(2) in two parts, and `growth`
    is a polynomial in `r`. The result saturates at `2**lowest` and `2**highest`.
    """
    # One comparison each, where MIN and MAX would also test for NaN. A limit of 0 is never passed.
    x = select(less(highest * _LN2, x), highest * _LN2, x)
    x = select(less(x, lowest * _LN2), lowest * _LN2, x) if lowest else x
    k, count = nearest_integer(x * (1 / _LN2), lowest, math.ceil(highest))
    high, low = _ln2(x.type)
    r = (x - k * high) - (k * low if correction is None else k * low - correction)
    series = polynomial(r, _exp_series(x.type.format.precision - 1))
    return count, r + r * r * series


def _precise_log(x: Expr) -> Pair:
    """Return `log(x)` as a pair, precise enough to multiply by any power that does not overflow.

    It is the series of `log`, with its leading terms in double-word arithmetic.
    """
    type, zero = x.type, const(0, x.type)
    mantissa, exponent = split_exponent(x)
    f, k = mantissa - 1, to_float(exponent, type)
    divisor, lost = fast_two_sum(const(2, type), f)
    quotient = f / divisor
    product, error = two_product(quotient, divisor)
    s = quotient, (f - product - error - quotient * lost) / divisor
    square = multiply_pairs(s, s)
    leading = 3 if type.is_wide else 2
    total = polynomial(square[0], _atanh_series(leading, type.format.precision + 2)), zero
    for n in reversed(range(leading)):
        coefficient = nearest_pair(mp.mpf(2) / (2 * n + 1), type)
        total = add_pairs(coefficient, multiply_pairs(total, square))
    octaves = multiply_pairs((k, zero), nearest_pair(mp.ln2, type))
    return add_pairs(octaves, multiply_pairs(total, s))


def _reduce_angle(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Return the nearest number of quarter turns in `x`, and the sine and cosine of the rest.

    This is Cody-Waite reduction, with pi/2 in several pieces.
    """
    type, bits, most = x.type, x.type.format.precision, largest_angle(x.type)
    r = select(less(most, apply(Op.ABS, x)), math.nan, x)
    turns = int(most * 2 / math.pi) + 2
    k, quadrant = nearest_integer(r * nearest(2 / mp.pi, type), -turns, turns)
    # Products of k with short pieces of pi/2 are exact, and there are enough pieces to leave
    # full precision where x is closest to a multiple.
    short = bits - turns.bit_length()
    count = math.ceil((bits + turns.bit_length() + _ANGLE_GUARD_BITS) / short)
    lost = const(0, type)
    for n, piece in enumerate(split_constant(mp.pi / 2, [short] * count + [bits])):
        r, error = fast_two_sum(r, k * nearest(-piece, type))
        if (n + 1) * short > bits:
            lost += error
    z = r * r
    sine = fit_polynomial(
        lambda z: (mp.sinc(mp.sqrt(z)) - 1) / z, 0, _LARGEST_SQUARED_ANGLE, bits + 1
    )
    cosine = fit_polynomial(
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, 0, _LARGEST_SQUARED_ANGLE, bits + 1
    )
    sin_r = r + (r * z * polynomial(z, sine) + lost)
    return quadrant, sin_r, 1 + (z * polynomial(z, cosine) - r * lost)


def _sinusoid(x: Expr, quarter_turns: int) -> Expr:
    """Return `sin(x + quarter_turns * pi / 2)`."""
    quadrant, sine, cosine = _reduce_angle(x)
    if quarter_turns:
        quadrant += quarter_turns
    size = select(quadrant & 1, cosine, sine)
    return select(quadrant & 2, -size, size)
