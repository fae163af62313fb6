"""The scalar types of C, and which of them holds a proved range."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ....errors import Error
from ....ir import Expr, Op, Table, Type
from ....ir.expr import COMPARISONS

Range = tuple[int, int]  # the lowest and the highest value, both included


@dataclass(frozen=True)
class Scalar:
    """One of C's integer or floating-point types."""

    dtype: str  # its name in the manifest
    size: int  # in bytes
    limits: Range | None = None  # None for a float

    @property
    def signed(self) -> bool:
        return self.limits is None or self.limits[0] < 0

    def holds(self, *ranges: Range) -> bool:
        """Return whether this integer type can represent all the ranges."""
        assert self.limits is not None
        return all(self.limits[0] <= low and high <= self.limits[1] for low, high in ranges)


def _integers(bits: int) -> tuple[Scalar, Scalar]:
    """Return the signed and the unsigned type of a width."""
    half = 1 << (bits - 1)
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


def narrowest_type(*ranges: Range, least: int = 1) -> Scalar:
    """Return the first integer type of at least `least` bytes that holds all the ranges."""
    for scalar in INTEGERS:
        if scalar.size >= least and scalar.holds(*ranges):
            return scalar
    raise Error(
        "the design needs integers of more than 128 bits, which C does not have",
        help="loosen the accuracy goal, or use a float format",
    )


def table_type(table: Table) -> Scalar:
    """Return the type in which a table is stored. The wide float formats store doubles."""
    if table.type is Type.INT:
        return narrowest_type((int(table.data.min()), int(table.data.max())))
    return FLOAT32 if table.type is Type.FLOAT32 else FLOAT64


def known_value(node: Expr, ranges: Mapping[Expr, Range]) -> int | float | None:
    """Return the node's value if it is a constant or is proved to be one, and None otherwise."""
    if node.op is Op.CONST:
        return node.number
    if node.type is not Type.INT:
        return None
    if node.op in COMPARISONS and node.args[0] is node.args[1] and node.args[0] in ranges:
        return int(node.op in (Op.LE, Op.EQ))  # compilers warn of comparing an integer with itself
    low, high = ranges[node]
    return low if low == high else None


def shift_range(shift: Expr, ranges: Mapping[Expr, Range], word_bytes: int) -> Range:
    """Return what the type of a shift must hold besides its operand and its result.

    A left shift is printed as a product, so its type holds the largest factor. A right shift by the
    type's full width is undefined, so its count is capped one short of that. The result is the same
    only if the top bit is a sign, so the type must then hold -1.
    """
    value, longest = ranges[shift.args[0]], ranges[shift.args[1]][1]
    if shift.op is Op.SHL:
        return 0, 1 << longest
    return (-1, 0) if longest >= 8 * narrowest_type(value, least=word_bytes).size else (0, 0)
