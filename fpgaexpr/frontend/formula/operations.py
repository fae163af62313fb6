"""The meaning of numbers, operators and functions. An integer that meets a float becomes one."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from ...ir import Affine, Array, Expr, Op, Table, Type, expr
from ...ir.expr import apply, const, index, select, to_float, to_int
from .source import Fault
from .syntax import NUMBER

CONSTANTS = {"pi": math.pi, "inf": math.inf, "nan": math.nan, "Inf": math.inf, "NaN": math.nan}

_SIGNED = re.compile(rf"([-+]?)(?:(\d++)|{NUMBER}|(?P<constant>[A-Za-z]+))", re.ASCII)
_LONGEST_INTEGER = 1000  # digits; a longer number is read as a float
_LARGEST_INDEX = 1 << 40  # beyond this, arithmetic on axes is not folded into an affine index
_UNARY = {
    **{op.value: op for op in expr.FUNCTIONS - {Op.POW}},
    **{op.value: op for op in (Op.NEG, Op.ABS, Op.SQRT, Op.FLOOR, Op.ROUND, Op.BIT_LENGTH)},
    "ln": Op.LOG,
}
_BINARY = {
    "+": Op.ADD,
    "-": Op.SUB,
    "*": Op.MUL,
    "/": Op.DIV,
    "<<": Op.SHL,
    ">>": Op.SHR,
    "&": Op.AND,
    "|": Op.OR,
    **{op.value: op for op in (Op.XOR, Op.MIN, Op.MAX)},
    **dict.fromkeys(["^", "**"], Op.POW),
    **dict.fromkeys(["=", "=="], Op.EQ),
    **dict.fromkeys(["<>", "!="], Op.NE),
    **dict.fromkeys(["<", ">"], Op.LT),  # `call` swaps the operands of > and >=
    **dict.fromkeys(["<=", ">="], Op.LE),
}
_ARITIES = {
    **dict.fromkeys([*_UNARY, "float", "to_bits", "from_bits"], 1),
    **dict.fromkeys(_BINARY, 2),
    **dict.fromkeys(["if", "int"], 3),
}


@dataclass(frozen=True)
class Arithmetic:
    """Builds the expressions for a file's numbers and calls, in its number format."""

    literal_type: Type  # the format that numbers are rounded to as they are read
    type: Type  # of the float expressions built from them

    def parse_number(self, text: str) -> int | float:
        """Return the value of a literal or a named constant, with an optional sign."""
        match = _SIGNED.fullmatch(text)
        if not match or match["constant"] not in (None, *CONSTANTS):
            raise Fault(f"{text[:20]!a} is not a number")
        if match[2] and len(text) <= _LONGEST_INTEGER:
            return int(text)
        if match["constant"]:
            return self._round(CONSTANTS[match["constant"]]) * (-1 if match[1] == "-" else 1)
        return self.as_float(text)

    def as_float(self, number: str | int) -> float:
        """Round a finite number to the literals' format, and refuse one that overflows it."""
        value = self._round(float(str(number)))
        if math.isinf(value):
            name = "float64" if self.literal_type is not Type.FLOAT32 else "float32"
            raise Fault(f"{str(number)[:30]} is too large for {name}")
        return value

    def _round(self, value: float) -> float:
        """Round a float to the literals' format."""
        if self.literal_type is not Type.FLOAT32:
            return value
        with np.errstate(over="ignore"):
            return float(np.float32(value))

    def constant(self, value: int | float) -> Expr:
        return const(value, Type.INT if isinstance(value, int) else self.type)

    def table(self, name: str, numbers: Array) -> Table:
        """Return a table for an array of Python numbers, of integers only if they all are."""
        all_integers = all(isinstance(number, int) for number in numbers.flat)
        try:
            if all_integers:
                return Table(name, numbers, Type.INT)
            with np.errstate(over="raise"):
                return Table(name, numbers.astype(float).astype(self.literal_type.dtype), self.type)
        except (OverflowError, FloatingPointError) as error:
            raise Fault("an integer is too large for a table", "write it with a point") from error

    def to_float(self, value: Expr) -> Expr:
        """Convert an expression to the float type. An integer constant is rounded as a literal."""
        if value.type is Type.INT and value.op is Op.CONST:
            return const(self.as_float(int(value.number)), self.type)
        return to_float(value, self.type)

    def promote(self, values: Sequence[Expr]) -> list[Expr]:
        """Return expressions of one type: unchanged if all are integers, and else as floats."""
        all_integers = all(value.type is Type.INT for value in values)
        return list(values if all_integers else map(self.to_float, values))

    def call(self, name: str, args: Sequence[Expr]) -> Expr:
        """Return the expression for a call of an operator or a function, by its spelling."""
        if name in ("min", "max") and len(args) > 2:
            return reduce(lambda a, b: self.call(name, (a, b)), args)
        if name not in _ARITIES:
            known = " ".join(sorted(n for n in _ARITIES if n.isidentifier() and n != "neg"))
            raise Fault(f"there is no function {name!r} here", f"the functions are: {known}")
        if len(args) != _ARITIES[name]:
            raise Fault(f"{name!r} takes {_ARITIES[name]} argument(s), not {len(args)}")
        if op := _UNARY.get(name) or _BINARY.get(name):
            return self._operation(name, op, args[::-1] if name in (">", ">=") else args)
        if name == "if":
            condition = args[0] if args[0].type is Type.INT else apply(Op.NE, args[0], 0)
            return select(condition, *self.promote(args[1:]))
        if name == "float":
            return to_float(args[0], self.type)
        if name == "int":
            low, high = map(as_integer, args[1:])
            if low > high:
                raise Fault(f"the limits {low} and {high} are the wrong way round")
            return to_int(self.to_float(args[0]), low, high)
        return self._bit_cast(name, args[0])

    def _operation(self, name: str, op: Op, args: Sequence[Expr]) -> Expr:
        """Apply an opcode to promoted operands, folding signs and arithmetic on axes."""
        if op in expr.INTEGER_ONLY and any(arg.type is not Type.INT for arg in args):
            raise Fault(f"{name!r} needs integers", "convert with int(value, low, high)")
        args = list(map(self.to_float, args)) if op in expr.NEVER_INTEGER else self.promote(args)
        if op is Op.NEG and args[0].op is Op.CONST:
            return const(-args[0].number, args[0].type)
        return _fold_affine(op, [as_affine(arg) for arg in args]) or apply(op, *args)

    def _bit_cast(self, name: str, value: Expr) -> Expr:
        """Return `to_bits` or `from_bits` of a value, in the file's float format."""
        if self.literal_type not in (Type.FLOAT32, Type.FLOAT64):
            raise Fault(f"{name!r} needs 'number float32' or 'number float64'")
        if name == "to_bits":
            return Expr(Op.TO_BITS, Type.INT, (to_float(value, self.literal_type),))
        if value.type is not Type.INT:
            raise Fault(f"{name!r} needs an integer")
        return to_float(Expr(Op.FROM_BITS, self.literal_type, (value,)), self.type)


class PacevalArithmetic(Arithmetic):
    """Every number is a float, and the spellings of functions that paceval lacks are recognised."""

    def parse_number(self, text: str) -> float:
        value = super().parse_number(text)
        return self.as_float(text) if isinstance(value, int) else value

    def call(self, name: str, args: Sequence[Expr]) -> Expr:
        """Build a call, and recognise the idioms for the functions that paceval lacks.

        `1 / (1 + exp(-x))` is a sigmoid, `log(1 + x)` is log1p, `exp(x) - 1` is expm1, and `c*a +
        (1 - c)*b` is a select where `c` is a comparison.
        """
        node, one = super().call(name, args), const(1, self.type)
        first, second, *_ = (*node.args, one, one)
        if node.op is Op.DIV and first is one and _is_sum_from(second, one):
            if (power := second.args[1]).op is Op.EXP:
                (exponent,) = power.args
                return apply(Op.SIGMOID, exponent.args[0] if exponent.op is Op.NEG else -exponent)
        elif node.op is Op.LOG and _is_sum_from(first, one):
            return apply(Op.LOG1P, first.args[1])
        elif node.op is Op.SUB and first.op is Op.EXP and second is one:
            return apply(Op.EXPM1, *first.args)
        elif node.op is Op.ADD and first.op is second.op is Op.MUL:
            (share, chosen), (rest, otherwise) = first.args, second.args
            is_flag = share.op is Op.TO_FLOAT and share.args[0].op in expr.COMPARISONS
            if is_flag and rest is 1 - share:
                return select(share.args[0], chosen, otherwise)
        return node


def as_integer(value: Expr) -> int:
    """Return the value of an integer constant, and refuse any other expression."""
    if value.op is not Op.CONST or value.type is not Type.INT:
        raise Fault("expected one whole number, written without a point")
    return int(value.number)


def as_affine(value: Expr) -> Affine | None:
    """Return an integer constant or an index as an affine function of axes, and else None."""
    if value.op is Op.CONST and value.type is Type.INT:
        return Affine.of(int(value.number))
    return value.affine if value.op is Op.INDEX else None


def _is_sum_from(node: Expr, first: Expr) -> bool:
    """Return whether a node is `first` plus something."""
    return node.op is Op.ADD and node.args[0] is first


def _fold_affine(op: Op, args: Sequence[Affine | None]) -> Expr | None:
    """Return an operation on affine operands as one index, or None if it is not affine."""
    a, b = args[0], args[-1]
    if a is None or b is None:
        return None
    if op is Op.MUL and not (a.terms and b.terms):
        result = a * b.offset if a.terms else b * a.offset
    elif op in (Op.ADD, Op.SUB, Op.NEG):
        result = {Op.ADD: a + b, Op.SUB: a - b, Op.NEG: a * -1}[op]
    else:
        return None
    return index(result) if max(-result.low, result.high) < _LARGEST_INDEX else None
