"""Floats that NumPy lacks, computed with mpmath.

An array of them holds objects: floats, which every zero, infinity and NaN is, and mpmath numbers.
An array of float64 serves wherever one is expected.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import mpmath
import numpy as np
from mpmath import libmp

from .expr import Op
from .types import Array, FloatFormat, Type

Wide = Any  # a float or an mpmath number
Raw = tuple[int, int, int, int]  # mpmath's sign, mantissa, exponent and mantissa length

_STORED_BYTES = 16


def operate(op: Op, format: FloatFormat, *args: Array) -> Array:
    """Apply one of `OPERATIONS` element by element, correctly rounded to `format`."""
    with np.errstate(all="ignore"):
        return np.asarray(
            np.frompyfunc(partial(_operate_on_scalars, op, format), len(args), 1)(*args), object
        )


def to_bytes(values: Array, type: Type) -> bytes:
    """Encode values as little-endian C holds them, in 16 bytes each. float80 is the x87 format."""
    codes = (_encode(value, type) for value in values.ravel().tolist())
    return b"".join(code.to_bytes(_STORED_BYTES, "little") for code in codes)


def from_bytes(data: bytes, type: Type) -> Array:
    """Decode what `to_bytes` wrote into a flat array, ignoring the padding of a float80."""
    starts = range(0, len(data), _STORED_BYTES)
    codes = (int.from_bytes(data[at : at + _STORED_BYTES], "little") for at in starts)
    return np.array([_decode(code, type) for code in codes], object)


def to_decimal(value: Wide, type: Type) -> str:
    """Return a value in decimal, with enough digits to tell it from its neighbours in `type`."""
    if _is_special(value):
        return repr(float(value))
    return str(libmp.to_str(_raw(value), math.ceil(type.format.precision * math.log10(2)) + 1))


def _is_special(value: Wide) -> bool:
    """Return whether the value is a zero, an infinity or a NaN."""
    return isinstance(value, float | int) and not 0 < abs(value) < math.inf


def _raw(value: Wide) -> Raw:
    if isinstance(value, float | int):
        value = mpmath.mp.convert(value)
    raw: Raw = value._mpf_
    return raw


def _operate_on_scalars(op: Op, format: FloatFormat, *args: Wide) -> Wide:
    """Apply one operation with IEEE's overflow, subnormals and signed zeros, which mpmath lacks."""
    precise, plain = OPERATIONS[op]
    special = [_is_special(arg) for arg in args]
    # A sum with one special operand may be the other operand, so its proxy would not do.
    if all(special) or (any(special) and op not in (Op.ADD, Op.SUB)):
        return float(plain(*map(_float64_proxy, args)))
    raws = [_raw(arg) for arg in args]
    try:
        result = precise(*raws, format.precision, "n")
    except ValueError:  # the result is complex
        return math.nan
    sign, mantissa, exponent, length = result
    if not mantissa:
        negative = not exponent and op is Op.ROUND and args[0] < 0
        return -0.0 if negative else libmp.to_float(result)
    if exponent + length > format.max_exponent + 1:
        return -math.inf if sign else math.inf
    if exponent + length < 3 - format.max_exponent:
        # A subnormal is a multiple of 2**step. Round to that from a much finer result, since
        # rounding twice could move a tie.
        step = 2 - format.max_exponent - format.precision
        finer = libmp.mpf_shift(precise(*raws, 3 * format.precision, "n"), -step)
        result = libmp.mpf_shift(libmp.mpf_nint(finer), step)
        if not result[1]:
            return -0.0 if sign else 0.0
    return mpmath.mp.make_mpf(result)


def _float64_proxy(value: Wide) -> float:
    """Return a float64 that behaves as `value` does beside a zero, an infinity or a NaN."""
    return float(value if _is_special(value) else mpmath.sign(value))


def _field_bits(type: Type) -> int:
    """Return the width of the mantissa's field. Only float80 stores the leading bit."""
    return type.format.precision if type is Type.FLOAT80 else type.format.precision - 1


def _encode(value: Wide, type: Type) -> int:
    """Return the IEEE encoding of a value: the sign, the biased exponent, then the mantissa."""
    format, field = type.format, _field_bits(type)
    leading, all_ones = 1 << format.precision - 1, 2 * format.max_exponent + 1
    if _is_special(value):
        sign = math.copysign(1, value) < 0
        quiet_bit = leading >> 1 if math.isnan(value) else 0
        biased, mantissa = (all_ones, leading | quiet_bit) if value else (0, 0)
    else:
        negative, mantissa, exponent, length = _raw(value)
        sign, biased = bool(negative), max(exponent + length - 1 + format.max_exponent, 0)
        mantissa <<= exponent - (max(biased, 1) - format.max_exponent - format.precision + 1)
    return (sign * (all_ones + 1) + biased) << field | int(mantissa) & (1 << field) - 1


def _decode(code: int, type: Type) -> Wide:
    """Return the value of an IEEE encoding."""
    format, field = type.format, _field_bits(type)
    leading, all_ones = 1 << format.precision - 1, 2 * format.max_exponent + 1
    sign = -1 if code >> field & all_ones + 1 else 1
    biased, fraction = code >> field & all_ones, code & leading - 1
    if biased == all_ones:
        return math.nan if fraction else sign * math.inf
    if not biased and not fraction:
        return sign * 0.0
    exponent = max(biased, 1) - format.max_exponent - format.precision + 1
    mantissa = sign * (fraction | leading if biased else fraction)
    return mpmath.mp.make_mpf(libmp.from_man_exp(mantissa, exponent))


# Each on mpmath's raw numbers, and on float64 for zeros, infinities and NaN.
OPERATIONS: dict[Op, tuple[Callable[..., Raw], Callable[..., Any]]] = {
    Op.ADD: (libmp.mpf_add, np.add),
    Op.SUB: (libmp.mpf_sub, np.subtract),
    Op.MUL: (libmp.mpf_mul, np.multiply),
    Op.DIV: (libmp.mpf_div, np.divide),
    Op.NEG: (libmp.mpf_neg, np.negative),
    Op.ABS: (libmp.mpf_abs, np.abs),
    Op.SQRT: (libmp.mpf_sqrt, np.sqrt),
    Op.FLOOR: (libmp.mpf_floor, np.floor),
    Op.ROUND: (libmp.mpf_nint, np.rint),
    Op.TO_FLOAT: (libmp.mpf_pos, np.positive),
}
