"""IEEE arithmetic as integer expressions on the encodings, for any binary format.

Every result is rounded to nearest even, with subnormals, signed zeros and infinities. An
operation that computes a NaN gives the one positive quiet NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...ir import Expr, Op, Type
from ...ir.expr import COMPARISONS
from . import arithmetic, conversions
from .encoding import BitFields, Float

_OPERATIONS: dict[Op, Callable[..., Expr]] = {
    Op.ADD: arithmetic.add,
    Op.SUB: arithmetic.subtract,
    Op.MUL: arithmetic.multiply,
    Op.DIV: arithmetic.divide,
    Op.MIN: arithmetic.minimum,
    Op.MAX: arithmetic.maximum,
    Op.SQRT: arithmetic.square_root,
    Op.FLOOR: conversions.floor,
    Op.ROUND: conversions.nearest,
}


def operate_on_encodings(node: Expr, operands: Sequence[Expr], integer_bits: int = 0) -> Expr:
    """Return an integer expression for the float operation `node`, applied to `operands`.

    Each float among the operands and the result is held as its IEEE encoding. `integer_bits` bounds
    the magnitude of an integer operand.
    """
    if node.args[0].type is Type.INT:
        return conversions.from_integer(BitFields.of(node.type), operands[0], integer_bits)
    values = [Float(BitFields.of(node.args[0].type), operand) for operand in operands]
    if node.op in COMPARISONS:
        return arithmetic.compare(node.op, values[0], values[1])
    if node.op is Op.TO_INT:
        return conversions.to_integer(values[0], *node.limits)
    if node.op is Op.TO_FLOAT:
        return conversions.convert(BitFields.of(node.type), values[0])
    return _OPERATIONS[node.op](*values)
