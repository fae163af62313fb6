"""The scalar types of a processor, and which of them holds a proved range."""

from __future__ import annotations

from dataclasses import dataclass

from ....errors import Error
from ....ir import Type

Range = tuple[int, int]


@dataclass(frozen=True)
class Scalar:
    """`dtype` is the manifest's name for it. An integer type has `limits`."""

    dtype: str
    size: int
    limits: Range | None = None

    @property
    def signed(self) -> bool:
        return self.limits is None or self.limits[0] < 0

    def holds(self, *ranges: Range) -> bool:
        assert self.limits is not None
        return all(self.limits[0] <= low and high <= self.limits[1] for low, high in ranges)


def _integers(bits: int) -> tuple[Scalar, Scalar]:
    half = 1 << bits - 1
    return (
        Scalar(f"int{bits}", bits // 8, (-half, half - 1)),
        Scalar(f"uint{bits}", bits // 8, (0, 2 * half - 1)),
    )


INT8, UINT8 = _integers(8)
INT16, UINT16 = _integers(16)
INT32, UINT32 = _integers(32)
INT64, UINT64 = _integers(64)
INT128, _ = _integers(128)
INTEGERS = (UINT8, INT8, INT16, UINT16, INT32, UINT32, INT64, UINT64, INT128)

FLOAT32, FLOAT64 = Scalar("float32", 4), Scalar("float64", 8)
FLOAT80, FLOAT128 = Scalar("longdouble", 16), Scalar("binary128", 16)
FLOATS = {
    Type.FLOAT32: FLOAT32,
    Type.FLOAT64: FLOAT64,
    Type.FLOAT80: FLOAT80,
    Type.FLOAT128: FLOAT128,
}
BY_DTYPE = {scalar.dtype: scalar for scalar in (*INTEGERS, *FLOATS.values())}


def narrowest(*ranges: Range, least: int = 1) -> Scalar:
    """The first integer type of at least `least` bytes that holds all the ranges."""
    for scalar in INTEGERS:
        if scalar.size >= least and scalar.holds(*ranges):
            return scalar
    raise Error(
        "the design needs integers of more than 128 bits, which C does not have",
        help="loosen the accuracy goal, or use a float format",
    )
