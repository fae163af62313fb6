"""What the elementary functions are made of, for any IEEE format."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import mpmath
import numpy as np

from ..ir import Expr, Op, Type
from ..ir.expr import Operand, apply, const, select, to_float, to_int

Real = Any  # a number of the context below
mp = mpmath.mp.clone()
mp.prec = 320

Pair = tuple[Expr, Expr]  # a value as the sum of two floats, the larger first


def less(a: Operand, b: Operand) -> Expr:
    return apply(Op.LT, a, b)


def equal(a: Operand, b: Operand) -> Expr:
    return apply(Op.EQ, a, b)


def rounded(value: Real, bits: int) -> Real:
    return mp.fadd(value, 0, prec=bits)


def pieces(value: Real, widths: Sequence[int]) -> list[Real]:
    """Numbers of the given widths in bits, whose sum approaches `value`."""
    found: list[Real] = []
    for bits in widths:
        found.append(rounded(value - sum(found), bits))
    return found


def nearest(value: Real, type: Type) -> Expr:
    """The closest constant. A wide one is an exact sum of float64 constants."""
    first, *rest = pieces(rounded(value, type.format.precision), [53] * 3)
    return sum((const(float(part), type) for part in rest if part), const(float(first), type))


def nearest_pair(value: Real, type: Type) -> Pair:
    high, low = pieces(value, [type.format.precision] * 2)
    return nearest(high, type), nearest(low, type)


def fit(function: Callable[[Real], Real], low: Real, high: Real, bits: float) -> list[Real]:
    """The shortest Chebyshev expansion within `2**-bits`, as coefficients of 1, x, x^2, ..."""
    count = 2 * int(bits / 3) + 4  # even, so that no node falls on the middle
    middle, radius = (mp.mpf(high) + low) / 2, (mp.mpf(high) - low) / 2
    cosines = [mp.cospi(mp.mpf(k) / (2 * count)) for k in range(4 * count)]
    nodes = range(1, 2 * count, 2)
    values = [function(middle + radius * cosines[k]) for k in nodes]
    weights = [
        mp.fdot(values, [cosines[k * n % (4 * count)] for k in nodes]) * (2 if n else 1) / count
        for n in range(count)
    ]
    kept = next(n for n in range(2, count) if sum(map(abs, weights[n:])) < 2.0**-bits)
    series = np.polynomial.Chebyshev(np.array(weights[:kept], dtype=object))
    return list(series(np.polynomial.Polynomial([-middle / radius, 1 / radius])).coef)


def polynomial(x: Expr, coefficients: Sequence[Real]) -> Expr:
    total = nearest(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + nearest(coefficient, x.type)
    return total


def nearest_integer(x: Expr, low: int, high: int) -> tuple[Expr, Expr]:
    """As a float and as an integer, for a value that rounds into `low..high`.

    Adding a large constant rounds, and leaves the integer in the last bits of the encoding.
    """
    shift = 1.5 * 2.0 ** (x.type.format.precision - 1)
    if x.type.is_wide:
        k = (x + shift) - shift
        return k, to_int(k, low, high)
    shifted, mask = x + (shift - low), (1 << (high - low).bit_length()) - 1
    return shifted - (shift - low), (Expr(Op.TO_BITS, Type.INT, (shifted,)) & mask) + low


def odd(x: Expr, of_magnitude: Expr) -> Expr:
    """Extend a function of `abs(x)` to both signs. Zeros and NaN pass through."""
    return select(less(0, x), of_magnitude, select(less(x, 0), -of_magnitude, x))


def power_of_two(k: Expr, type: Type) -> Expr:
    """For an integer in the range of the normal exponents."""
    if not type.is_wide:
        encoding = (k + type.format.max_exponent) << type.format.precision - 1
        return Expr(Op.FROM_BITS, type, (encoding,))
    coarse, fine = (to_float(power_of_two(n, Type.FLOAT64), type) for n in (k >> 5, k & 31))
    return _squared(coarse, 5) * fine


def split_exponent(x: Expr) -> tuple[Expr, Expr]:
    """A positive, finite `x` as a float between the roots of 1/2 and 2, and a power of two."""
    if x.type.is_wide:
        return _split_wide(x)
    format, dtype = x.type.format, x.type.dtype
    fraction = format.precision - 1
    subnormal = less(x, 2.0 ** (1 - format.max_exponent))
    bits = Expr(Op.TO_BITS, Type.INT, (select(subnormal, x * 2.0**fraction, x),))
    root = int(dtype.type(math.sqrt(0.5)).view(f"u{dtype.itemsize}"))
    above = (bits & (1 << 8 * dtype.itemsize - 1) - 1) - root
    mantissa = Expr(Op.FROM_BITS, x.type, ((above & (1 << fraction) - 1) + root,))
    return mantissa, (above >> fraction) - select(subnormal, fraction, 0)


def _split_wide(x: Expr) -> tuple[Expr, Expr]:
    """Scale into the range of float64, whose encoding then gives the rest of the exponent."""
    removed = const(0, Type.INT)
    for squarings in range(4, -1, -1):
        up, down = (_squared(const(2.0**n, x.type), squarings) for n in (512, -512))
        large, small, step = less(up, x), less(x, down), 512 << squarings
        x = select(large, x * down, select(small, x * up, x))
        removed += select(large, step, select(small, -step, 0))
    rest = split_exponent(to_float(x, Type.FLOAT64))[1]
    return x * power_of_two(-rest, x.type), removed + rest


def _squared(x: Expr, times: int) -> Expr:
    for _ in range(times):
        x = x * x
    return x


def ordered_sum(large: Expr, small: Expr) -> Pair:
    """The rounded sum and its exact error."""
    total = large + small
    return total, small - (total - large)


def exact_product(a: Expr, b: Expr) -> Pair:
    """The rounded product and its exact error, by Dekker's splitting."""
    splitter = nearest(2 ** ((a.type.format.precision + 1) // 2) + 1, a.type)
    a_high, b_high = (x * splitter - (x * splitter - x) for x in (a, b))
    a_low, b_low = a - a_high, b - b_high
    return a * b, a_high * b_high - a * b + a_high * b_low + a_low * b_high + a_low * b_low


def add_pairs(large: Pair, small: Pair) -> Pair:
    total, error = ordered_sum(large[0], small[0])
    return ordered_sum(total, error + (large[1] + small[1]))


def multiply_pairs(a: Pair, b: Pair) -> Pair:
    product, error = exact_product(a[0], b[0])
    return product, error + (a[0] * b[1] + a[1] * b[0])
