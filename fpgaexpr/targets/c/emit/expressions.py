"""Scalar expressions as C, and as C++.

Each integer operation runs in the narrowest type that holds its operands and its result, so none
can overflow, and every cast keeps its value. That holds whatever the width of `int`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ....ir import Expr, Op, Type
from ....ir.expr import COMPARISONS, FUNCTIONS, walk
from ..plan.types import (
    FLOATS,
    INT16,
    UINT32,
    UINT64,
    Range,
    Scalar,
    known_value,
    narrowest_type,
    shift_range,
)
from .text import Text
from .unit import TranslationUnit

ATOM, UNARY, PRODUCT, SUM, OTHER = range(5)  # how loosely a piece of code binds

_INFIX = {
    Op.ADD: ("+", SUM),
    Op.SUB: ("-", SUM),
    Op.MUL: ("*", PRODUCT),
    Op.DIV: ("/", PRODUCT),
    Op.AND: ("&", OTHER),
    Op.OR: ("|", OTHER),
    Op.XOR: ("^", OTHER),
    Op.LT: ("<", OTHER),
    Op.LE: ("<=", OTHER),
    Op.EQ: ("==", OTHER),
    Op.NE: ("!=", OTHER),
}
_LIBRARY_NAMES = {Op.ABS: "fabs", Op.ROUND: "rint"}
_LONGEST_INLINE = 90  # characters; a longer operand gets a variable


@dataclass(frozen=True)
class Code:
    """A printed expression."""

    text: str
    scalar: Scalar | None  # its type; without one it must be cast before any arithmetic
    binds: int = ATOM  # the precedence of its outermost operator
    constant: int | float | None = None  # its value, if that is known

    def within(self, binds: int) -> str:
        """Return the text as an operand, in brackets if it binds more loosely than `binds`."""
        return self.text if self.binds <= binds else f"({self.text})"


def number(value: int | float) -> Code:
    """Return a constant, which takes its type from where it is used."""
    return Code(str(value), None, constant=value)


class Printer:
    """The printer of one stage's expressions. What is long or used twice gets a variable."""

    def __init__(self, unit: TranslationUnit, text: Text, ranges: Mapping[Expr, Range]) -> None:
        self.unit, self.text, self.ranges = unit, text, ranges
        self._named = 0

    def print(self, root: Expr, leaf: Callable[[Expr], Code], known: Mapping[Expr, Code]) -> Code:
        """Return the code of an expression, after printing any variables that it needs.

        `leaf` gives the code of loads and indices. `known` has nodes whose code exists already.
        """

        def settled(node: Expr) -> bool:
            return node in known or known_value(node, self.ranges) is not None

        nodes = list(walk(root, stop=settled))
        uses = Counter(arg for node in nodes if not settled(node) for arg in node.args)
        done = dict(known)
        for node in nodes:
            if node in known:
                continue
            if (value := known_value(node, self.ranges)) is not None:
                done[node] = number(value)
                continue
            code = self._operation(node, [done[a] for a in node.args]) if node.args else leaf(node)
            if uses[node] > 1 or (uses[node] and len(code.text) > _LONGEST_INLINE):
                code = self.name(code, code.scalar or self.working(node))
            done[node] = code
        return done[root]

    def name(self, code: Code, scalar: Scalar) -> Code:
        """Print a variable for the code's value, unless it is already a name or a constant."""
        if code.constant is not None or (code.text.isidentifier() and code.scalar == scalar):
            return code
        self._named += 1
        variable = f"tmp{self._named}"
        value = self.cast(code, scalar).text
        self.text.line(f"const {self.unit.type_name(scalar)} {variable} = {value};")
        return Code(variable, scalar)

    def cast(self, code: Code, scalar: Scalar) -> Code:
        """Return the same value as an operand, an argument or a right-hand side of this type."""
        if code.constant is not None:
            literal = self.unit.literal(code.constant, scalar)
            return Code(literal, scalar, ATOM if literal[0].isalnum() else UNARY)
        return code if code.scalar == scalar else self._explicit_cast(code, scalar)

    def _explicit_cast(self, code: Code, scalar: Scalar) -> Code:
        return Code(f"({self.unit.type_name(scalar)}){code.within(UNARY)}", scalar, UNARY)

    def _typed_operand(self, code: Code, scalar: Scalar) -> Code:
        """Return an operand that sets the type of its operation, as a bare integer would not."""
        exact = self.cast(code, scalar)
        return (
            self._explicit_cast(exact, scalar)
            if code.constant is not None and scalar.limits
            else exact
        )

    def working(self, *nodes: Expr, also: Range = (0, 0)) -> Scalar:
        """Return the type to compute in, which holds the nodes' values and the range `also`."""
        if nodes[-1].type is not Type.INT:
            return FLOATS[nodes[-1].type]
        return narrowest_type(
            also, *(self.ranges[node] for node in nodes), least=self.unit.cpu.word_bytes
        )

    def _result(self, text: str, scalar: Scalar, binds: int) -> Code:
        """Return an operation's result, cast back if C may have promoted it to `int`."""
        code = Code(text, scalar, binds)
        return self._explicit_cast(code, scalar) if scalar.size < 4 else code

    def _call(self, function: str, scalar: Scalar, args: list[Code], result: Scalar) -> Code:
        return Code(f"{function}({', '.join(self.cast(a, scalar).text for a in args)})", result)

    def _operation(self, node: Expr, args: list[Code]) -> Code:
        """Return the code of a node, given the code of its arguments."""
        op, unit = node.op, self.unit
        if op is Op.LOOKUP:
            position = self.cast(args[0], self.working(node.args[0]))
            return Code(*unit.read(node.table, position.text))
        if op is Op.SELECT:
            return self._select(node, *args)
        if op is Op.TO_FLOAT:
            source = self.cast(args[0], args[0].scalar or self.working(node.args[0]))
            return self._explicit_cast(source, FLOATS[node.type])
        if op is Op.TO_INT:
            return self._to_int(node, args[0])
        if op in (Op.TO_BITS, Op.FROM_BITS):
            real = FLOATS[node.args[0].type if op is Op.TO_BITS else node.type]
            bits = UINT32 if real.size == 4 else UINT64
            given, result = (real, bits) if op is Op.TO_BITS else (bits, real)
            return self._call(unit.helper(op.value, real), given, args, result)
        if op in (Op.SHL, Op.SHR):
            return self._shift(node, *args)
        scalar = self.working(*node.args) if op in COMPARISONS else self.working(node, *node.args)
        if op in _INFIX:
            return self.infix(op, scalar, *args)
        if op is Op.NEG:
            return self._result(
                f"-{self._typed_operand(args[0], scalar).within(ATOM)}", scalar, UNARY
            )
        if op in (Op.MIN, Op.MAX):
            return self.extreme(op, scalar, *args)
        if op is Op.ABS and not scalar.signed:
            return args[0]
        if scalar.limits is None and scalar.size > 8 and op is not Op.SIGMOID:
            function = unit.helper("library", scalar, function=_LIBRARY_NAMES.get(op, op.value))
            return self._call(function, scalar, args, scalar)
        assert op not in FUNCTIONS or op is Op.SIGMOID
        result = INT16 if op is Op.BIT_LENGTH else scalar
        return self._call(unit.helper(op.value, scalar), scalar, args, result)

    def infix(self, op: Op, scalar: Scalar, a: Code, b: Code) -> Code:
        """Return `a op b`, computed in `scalar`. Operands of bit operators get brackets for
        clarity.
        """
        symbol, binds = _INFIX[op]
        left = self.cast(a, scalar) if b.constant is None else self._typed_operand(a, scalar)
        loosest = UNARY if binds == OTHER and op not in COMPARISONS else min(binds, SUM)
        right = self.cast(b, scalar).within(min(loosest, binds - 1))
        text = f"{left.within(loosest)} {symbol} {right}"
        return Code(text, None, OTHER) if op in COMPARISONS else self._result(text, scalar, binds)

    def extreme(self, op: Op, scalar: Scalar, a: Code, b: Code) -> Code:
        """Return the minimum or the maximum of two values, as a call of a helper."""
        kind = op.value
        if scalar.limits is None and b.constant is not None and not math.isnan(b.constant):
            kind = "at_least" if op is Op.MAX else "at_most"  # one test fewer
        return self._call(self.unit.helper(kind, scalar), scalar, [a, b], scalar)

    def _select(self, node: Expr, condition: Code, chosen: Code, otherwise: Code) -> Code:
        scalar = self.working(*node.args[1:])
        if node.args[0].op not in COMPARISONS or condition.binds != OTHER:
            condition = self.infix(Op.NE, self.working(node.args[0]), condition, number(0))
        return self.choose(condition.text, chosen, otherwise, scalar)

    def choose(self, condition: str, chosen: Code, otherwise: Code, scalar: Scalar) -> Code:
        """Return the conditional expression `condition ? chosen : otherwise`."""
        first = (self.cast if otherwise.constant is None else self._typed_operand)(chosen, scalar)
        text = f"{condition} ? {first.within(SUM)} : {self.cast(otherwise, scalar).within(SUM)}"
        return self._result(text, scalar, OTHER)

    def _shift(self, node: Expr, value: Code, count: Code) -> Code:
        """Return a shift, in a form that C defines for every count in its proved range."""
        most, counter = self.ranges[node.args[1]][1], self.working(node.args[1])
        also = shift_range(node, self.ranges, self.unit.cpu.word_bytes)
        scalar = self.working(node, node.args[0], also=also)
        if node.op is Op.SHL:  # shifting a negative left is undefined, and multiplying is not
            factor = number(1 << most)
            if count.constant is None:
                by = self.cast(count, counter).within(UNARY)
                factor = self._result(
                    f"{self._typed_operand(number(1), scalar).text} << {by}", scalar, OTHER
                )
            return self.infix(Op.MUL, scalar, value, factor)
        if most >= 8 * self.working(node.args[0]).size:
            longest = number(min(most, 8 * scalar.size - 1))
            fixed = count.constant is not None
            count = longest if fixed else self.extreme(Op.MIN, counter, count, longest)
        by = self.cast(count, counter).within(UNARY)
        return self._result(
            f"{self._typed_operand(value, scalar).within(UNARY)} >> {by}", scalar, OTHER
        )

    def _to_int(self, node: Expr, value: Code) -> Code:
        """Convert a float with saturation. C's cast is undefined out of range, so test first."""
        real, scalar = FLOATS[node.args[0].type], self.working(node)
        value = self.name(self.cast(value, real), real)
        low, high = node.limits
        inside = self._explicit_cast(value, scalar)
        bounds = _round_inward(low, high, real)
        above, below = (self.cast(number(bound), real).text for bound in bounds)
        capped = self.choose(f"{value.text} <= {below}", inside, number(high), scalar)
        return self.choose(f"{value.text} >= {above}", capped, number(low), scalar)


def _round_inward(low: int, high: int, real: Scalar) -> tuple[float, float]:
    """Return the lowest and the highest float that lie within two integer limits."""
    precision = 24 if real.size == 4 else 53  # constants of the wide formats are doubles

    def round_down(limit: int) -> int:
        dropped = max(abs(limit).bit_length() - precision, 0)
        return limit >> dropped << dropped

    return float(-round_down(-low)), float(round_down(high))
