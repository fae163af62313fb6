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
    exact_product,
    fit,
    less,
    mp,
    multiply_pairs,
    nearest,
    nearest_integer,
    nearest_pair,
    odd,
    ordered_sum,
    pieces,
    polynomial,
    power_of_two,
    rounded,
    split_exponent,
)

_LN2 = math.log(2)
_LARGEST_RATIO = 0.0295  # the square of (m - 1)/(m + 1), for m up to the root of 2


def largest_angle(type: Type) -> float:
    """Beyond this, sin, cos and tan give NaN."""
    return 1e5 if type is Type.FLOAT32 else 1e9


def exp(x: Expr, correction: Expr | None = None) -> Expr:
    format = x.type.format
    k, growth = _reduce_exponential(
        x, -format.max_exponent - format.precision - 1, format.max_exponent + 2, correction
    )
    # Two factors reach the subnormals and infinity, and only the second one rounds.
    return (growth + 1) * power_of_two(k >> 1, x.type) * power_of_two((k + 1) >> 1, x.type)


def expm1(x: Expr) -> Expr:
    format = x.type.format
    k, growth = _reduce_exponential(x, -format.precision - 2, format.max_exponent + 1.25)
    half = power_of_two(apply(Op.MIN, k - 1, format.max_exponent), x.type)
    tiny = less(apply(Op.ABS, x), 2.0**-format.precision)
    return select(tiny, x, (half * growth + (half - 0.5)) * 2)


def tanh(x: Expr) -> Expr:
    k, growth = _reduce_exponential(apply(Op.ABS, x) * 2, 0, x.type.format.precision + 3)
    scale = power_of_two(k, x.type)
    excess = scale * growth + (scale - 1)
    return odd(x, excess / (excess + 2))


def sigmoid(x: Expr) -> Expr:
    small = exp(-apply(Op.ABS, x))
    return select(less(x, 0), small, 1) / (small + 1)


def log(x: Expr, correction: Expr | None = None) -> Expr:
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
    total = x + 1
    return select(equal(x, 0), x, log(total, (x - (total - 1)) / total))


def power(x: Expr, y: Expr) -> Expr:
    """With the special cases of C's `pow`."""
    size, type = apply(Op.ABS, x), x.type
    most = 2.0 ** (type.format.precision + 20)  # from here on, only a base of 1 stays in range
    high, low = _precise_log(size)
    bounded = clamp(y, -most, most)
    product, error = exact_product(high, bounded)
    result = exp(product, clamp(error + low * bounded, -0.25, 0.25))

    limit = select(equal(less(size, 1), less(y, 0)), const(math.inf, type), 0)
    result = select(equal(size, 0) | equal(size, math.inf), limit, result)
    is_whole = equal(apply(Op.FLOOR, y), y)
    is_odd = is_whole & less(apply(Op.FLOOR, y * 0.5) * 2, y)
    result = select(is_odd & (less(x, 0) | less(1 / x, 0)), -result, result)
    undefined = less(x, 0) & less(size, math.inf) & (1 - is_whole)
    undefined |= apply(Op.NE, x, x) | apply(Op.NE, y, y)
    return select(equal(y, 0) | equal(x, 1), 1, select(undefined, math.nan, result))


def erf(x: Expr) -> Expr:
    bits = x.type.format.precision
    end = math.ceil(4 * math.sqrt(bits * _LN2)) / 4  # where it rounds to 1
    size = apply(Op.MIN, apply(Op.ABS, x), end)
    near = fit(lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, 0, 1, bits)
    far = fit(lambda t: mp.log(mp.erfc(t + 1)), 0, end - 1, bits - 2)
    below = size + size * polynomial(size * size, near)
    return odd(x, select(less(size, 1), below, 1 - exp(polynomial(size - 1, far))))


def sin(x: Expr) -> Expr:
    return select(equal(x, 0), x, _sinusoid(x, 0))


def cos(x: Expr) -> Expr:
    return _sinusoid(x, 1)


def tan(x: Expr) -> Expr:
    quadrant, sine, cosine = _reduce_angle(x)
    ratio = select(quadrant & 1, -cosine, sine) / select(quadrant & 1, sine, cosine)
    return select(equal(x, 0), x, ratio)


def atan(x: Expr) -> Expr:
    size = apply(Op.ABS, x)
    near, far = less(size, 0.5), less(2, size)

    def by_range(below: Expr | int, between: Expr, above: Expr | int) -> Expr:
        return select(near, below, select(far, above, between))

    t = by_range(size, size - 1, -1) / by_range(1, size + 1, size)
    series = fit(
        lambda z: (mp.atan(mp.sqrt(z)) / mp.sqrt(z) - 1) / z, 0, 0.25, x.type.format.precision - 1
    )
    high, low = (by_range(0, part, part * 2) for part in nearest_pair(mp.pi / 4, x.type))
    return odd(x, high + (t + (t * (t * t) * polynomial(t * t, series) + low)))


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
    """In two parts, the first so short that its product with any exponent is exact."""
    format = type.format
    high = rounded(mp.ln2, format.precision - format.max_exponent.bit_length() - 1)
    return nearest(high, type), nearest(mp.ln2 - high, type)


@cache
def _exp_series(bits: int) -> list[Real]:
    return fit(lambda r: (mp.expm1(r) - r) / r**2, -0.35, 0.35, bits)


@cache
def _atanh_series(skipped: int, bits: int) -> list[Real]:
    """`2*atanh(s)/s` in powers of `s*s`, after its first terms."""

    def tail(z: Real) -> Real:
        first = sum(2 * z**n / (2 * n + 1) for n in range(skipped))
        return (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - first) / z**skipped

    return fit(tail, 0, _LARGEST_RATIO, bits)


def _reduce_exponential(
    x: Expr, lowest: int, highest: float, correction: Expr | None = None
) -> Pair:
    """`k` and `growth` with `exp(x) = 2**k * (1 + growth)`, saturating at two powers of two."""
    # One comparison each, where MIN and MAX would also test for NaN. A limit of 0 is never passed.
    x = select(less(highest * _LN2, x), highest * _LN2, x)
    x = select(less(x, lowest * _LN2), lowest * _LN2, x) if lowest else x
    k, count = nearest_integer(x * (1 / _LN2), lowest, math.ceil(highest))
    high, low = _ln2(x.type)
    r = (x - k * high) - (k * low if correction is None else k * low - correction)
    series = polynomial(r, _exp_series(x.type.format.precision - 1))
    return count, r + r * r * series


def _precise_log(x: Expr) -> Pair:
    """With enough further bits to be multiplied by any exponent that does not overflow."""
    type, zero = x.type, const(0, x.type)
    mantissa, exponent = split_exponent(x)
    f, k = mantissa - 1, to_float(exponent, type)
    divisor, lost = ordered_sum(const(2, type), f)
    quotient = f / divisor
    product, error = exact_product(quotient, divisor)
    s = quotient, (f - product - error - quotient * lost) / divisor
    square = multiply_pairs(s, s)
    leading = 3 if type.is_wide else 2
    total = polynomial(square[0], _atanh_series(leading, type.format.precision + 2)), zero
    for n in reversed(range(leading)):
        total = add_pairs(
            nearest_pair(mp.mpf(2) / (2 * n + 1), type), multiply_pairs(total, square)
        )
    octaves = multiply_pairs((k, zero), nearest_pair(mp.ln2, type))
    return add_pairs(octaves, multiply_pairs(total, s))


def _reduce_angle(x: Expr) -> tuple[Expr, Expr, Expr]:
    """The nearest number of quarter turns, and the sine and cosine of what is left."""
    type, bits, most = x.type, x.type.format.precision, largest_angle(x.type)
    r = select(less(most, apply(Op.ABS, x)), math.nan, x)
    turns = int(most * 2 / math.pi) + 2
    k, quadrant = nearest_integer(r * nearest(2 / mp.pi, type), -turns, turns)
    # Products of k with short pieces of pi/2 are exact, and there are enough pieces to leave
    # full precision where x is closest to a multiple.
    short = bits - turns.bit_length()
    count = math.ceil((bits + turns.bit_length() + 8) / short)
    lost = const(0, type)
    for n, piece in enumerate(pieces(mp.pi / 2, [short] * count + [bits])):
        r, error = ordered_sum(r, k * nearest(-piece, type))
        if (n + 1) * short > bits:
            lost += error
    z = r * r
    sine = fit(lambda z: (mp.sinc(mp.sqrt(z)) - 1) / z, 0, 0.65, bits + 1)
    cosine = fit(lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, 0, 0.65, bits + 1)
    return (
        quadrant,
        r + (r * z * polynomial(z, sine) + lost),
        1 + (z * polynomial(z, cosine) - r * lost),
    )


def _sinusoid(x: Expr, quarter_turns: int) -> Expr:
    quadrant, sine, cosine = _reduce_angle(x)
    if quarter_turns:
        quadrant += quarter_turns
    size = select(quadrant & 1, cosine, sine)
    return select(quadrant & 2, -size, size)
