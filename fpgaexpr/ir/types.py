"""The types of scalar values."""

from __future__ import annotations

from enum import Enum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]


class FloatFormat(NamedTuple):
    """A binary floating-point format."""

    precision: int  # bits, the leading one included
    max_exponent: int


class Type(Enum):
    """`REAL` is mathematics, evaluated in float64 in any order. `INT` is an integer of any size,
    with a proved interval; truth values are 0 and 1. The rest are IEEE formats that round every
    operation to nearest even."""

    REAL = "real"
    INT = "int"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    FLOAT80 = "float80"
    FLOAT128 = "float128"

    @property
    def dtype(self) -> np.dtype[Any]:
        """How NumPy holds constants of this type."""
        return np.dtype({Type.INT: np.int64, Type.FLOAT32: np.float32}.get(self, np.float64))

    @property
    def format(self) -> FloatFormat:
        return FORMATS[self.value]

    @property
    def is_wide(self) -> bool:
        """Whether values are held as `ir.wide` says. Constants are float64 even so."""
        return self is Type.FLOAT80 or self is Type.FLOAT128


FORMATS = {
    "bfloat16": FloatFormat(8, 127),
    "float16": FloatFormat(11, 15),
    "float32": FloatFormat(24, 127),
    "float64": FloatFormat(53, 1023),
    "float80": FloatFormat(64, 16383),
    "float128": FloatFormat(113, 16383),
}


def bit_width(low: int, high: int) -> int:
    """Bits that hold `low..high`: two's complement if `low` is negative, else unsigned."""
    if low < 0:
        return max((~low).bit_length(), max(high, 0).bit_length()) + 1
    return max(high.bit_length(), 1)


def strides(shape: Shape) -> Shape:
    """Row-major distances between neighbours along each dimension."""
    result = [1] * len(shape)
    for dimension in range(len(shape) - 1, 0, -1):
        result[dimension - 1] = result[dimension] * shape[dimension]
    return tuple(result)
