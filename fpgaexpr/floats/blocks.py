"""The building blocks of the elementary functions, for any IEEE format.

They are polynomial fits, exact operations on exponents, and double-word arithmetic on pairs.
"""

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
mp.prec = 320  # bits; enough for a pair of float128 values, with some to spare

Pair = tuple[Expr, Expr]  # a value as the sum of two floats, the larger first


def less(a: Operand, b: Operand) -> Expr:
    return apply(Op.LT, a, b)


def equal(a: Operand, b: Operand) -> Expr:
    return apply(Op.EQ, a, b)


def round_to_bits(value: Real, bits: int) -> Real:
    """Round an mpmath number to this many significant bits."""
    return mp.fadd(value, 0, prec=bits)


def split_constant(value: Real, widths: Sequence[int]) -> list[Real]:
    """Return numbers of the given widths in bits, largest first, whose sum approaches `value`."""
    found: list[Real] = []
    for bits in widths:
        found.append(round_to_bits(value - sum(found), bits))
    return found


def nearest(value: Real, type: Type) -> Expr:
    """Return the constant of `type` nearest to `value`. A wide one is an exact sum of float64s."""
    first, *rest = split_constant(round_to_bits(value, type.format.precision), [53] * 3)
    return sum((const(float(part), type) for part in rest if part), const(float(first), type))


def nearest_pair(value: Real, type: Type) -> Pair:
    """Return two constants whose sum gives `value` to twice the precision of `type`."""
    high, low = split_constant(value, [type.format.precision] * 2)
    return nearest(high, type), nearest(low, type)


def fit_polynomial(
    function: Callable[[Real], Real], low: Real, high: Real, bits: float
) -> list[Real]:
    """Approximate a function on `low..high` to within `2**-bits`, by a truncated Chebyshev series.

    Return the coefficients of 1, x, x^2 and so on, as few as suffice.
    """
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
    """Evaluate a polynomial by Horner's rule. The constant coefficient comes first."""
    total = nearest(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + nearest(coefficient, x.type)
    return total


def nearest_integer(x: Expr, low: int, high: int) -> tuple[Expr, Expr]:
    """Round `x`, which must round into `low..high`. Return it as a float and as an integer.

    Adding 1.5 * 2**(precision - 1) pushes the fraction out of the significand, which rounds it, and
    leaves the integer in the last bits of the encoding.
    """
    shift = 1.5 * 2.0 ** (x.type.format.precision - 1)
    if x.type.is_wide:
        k = (x + shift) - shift
        return k, to_int(k, low, high)
    shifted, mask = x + (shift - low), (1 << (high - low).bit_length()) - 1
    return shifted - (shift - low), (Expr(Op.TO_BITS, Type.INT, (shifted,)) & mask) + low


def extend_odd(x: Expr, of_magnitude: Expr) -> Expr:
    """Extend `f(abs(x))` to an odd function of `x`. Zeros and NaN pass through."""
    return select(less(0, x), of_magnitude, select(less(x, 0), -of_magnitude, x))


def power_of_two(k: Expr, type: Type) -> Expr:
    """Return `2**k` exactly, for an integer `k` in the range of the normal exponents."""
    if not type.is_wide:
        encoding = (k + type.format.max_exponent) << type.format.precision - 1
        return Expr(Op.FROM_BITS, type, (encoding,))
    # The exponent is too large for float64, so take 2**k as (2**(k // 32))**32 * 2**(k % 32).
    coarse, fine = (to_float(power_of_two(n, Type.FLOAT64), type) for n in (k >> 5, k & 31))
    return _squared(coarse, 5) * fine


def split_exponent(x: Expr) -> tuple[Expr, Expr]:
    """Return `m` and the integer `e` with `x = m * 2**e` and `sqrt(1/2) <= m < sqrt(2)`.

    `x` must be positive and finite.
    """
    if x.type.is_wide:
        return _split_wide(x)
    format, dtype = x.type.format, x.type.dtype
    fraction = format.precision - 1
    subnormal = less(x, 2.0 ** (1 - format.max_exponent))
    bits = Expr(Op.TO_BITS, Type.INT, (select(subnormal, x * 2.0**fraction, x),))
    root = int(dtype.type(math.sqrt(0.5)).view(f"u{dtype.itemsize}"))
    # Subtracting the encoding of sqrt(1/2) makes the exponent field step at sqrt(2), and not at 2.
    above = (bits & (1 << 8 * dtype.itemsize - 1) - 1) - root
    mantissa = Expr(Op.FROM_BITS, x.type, ((above & (1 << fraction) - 1) + root,))
    return mantissa, (above >> fraction) - select(subnormal, fraction, 0)


def _split_wide(x: Expr) -> tuple[Expr, Expr]:
    """Split a wide float by scaling it into the range of float64, whose encoding gives the rest."""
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


def fast_two_sum(large: Expr, small: Expr) -> Pair:
    """Return the rounded sum and its exact error, by Dekker's Fast2Sum.

    `large` must be 0, or have an exponent no lower than that of `small`.
    """
    total = large + small
    return total, small - (total - large)


def two_product(a: Expr, b: Expr) -> Pair:
    """Return the rounded product and its exact error, by Dekker's product with Veltkamp's split."""
    splitter = nearest(2 ** ((a.type.format.precision + 1) // 2) + 1, a.type)
    a_high, b_high = (x * splitter - (x * splitter - x) for x in (a, b))
    a_low, b_low = a - a_high, b - b_high
    return a * b, a_high * b_high - a * b + a_high * b_low + a_low * b_high + a_low * b_low


def add_pairs(large: Pair, small: Pair) -> Pair:
    """Add two double-word numbers, the larger first."""
    total, error = fast_two_sum(large[0], small[0])
    return fast_two_sum(total, error + (large[1] + small[1]))


def multiply_pairs(a: Pair, b: Pair) -> Pair:
    """Multiply two double-word numbers, neglecting the product of their low words."""
    product, error = two_product(a[0], b[0])
    return product, error + (a[0] * b[1] + a[1] * b[0])
