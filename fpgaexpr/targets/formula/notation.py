"""Expressions as text: one walk, and for each notation a table of how operations are written."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ...ir import Array, Expr, Op, Table, Type
from ...ir.expr import FUNCTIONS, walk

# The levels of precedence, from the loosest to the tightest.
LOOSE, COMPARISON, BITS, SUM, PRODUCT, SIGN, POWER, ATOM = range(8)


@dataclass(frozen=True)
class Form:
    """How an operation is written."""

    template: str  # in which @0, @1 and @2 stand for the arguments
    binds: int = ATOM  # its precedence
    needs: tuple[int, ...] = (LOOSE,) * 3  # an argument of lower precedence gets brackets


@dataclass(frozen=True)
class Gap:
    """A node that is still to be written, and the precedence that it needs to go unbracketed."""

    node: Expr
    needs: int


def infix(symbol: str, binds: int) -> Form:
    """Return a left-associative operator's form, so that the text keeps the order of rounding."""
    return Form(f"@0{symbol}@1", binds, (binds, binds + 1))


def spell(
    root: Expr,
    form_of: Callable[[Expr], Form | None],
    needs: int = LOOSE,
    brackets: tuple[str, str] = ("(", ")"),
) -> Iterator[str | Gap]:
    """Yield an expression's text from left to right, with a `Gap` where `form_of` gives None.

    It keeps its own stack, since an expression can be deeper than Python's limit on recursion.
    """
    stack: list[str | Gap] = [Gap(root, needs)]
    while stack:
        part = stack.pop()
        if isinstance(part, str) or (form := form_of(part.node)) is None:
            yield part
            continue
        parts = [
            Gap(part.node.args[int(text)], form.needs[int(text)]) if n % 2 else text
            for n, text in enumerate(re.split(r"@(\d)", form.template))
        ]
        if form.binds < part.needs:
            parts = [brackets[0], *parts, brackets[1]]
        stack += reversed(parts)


def shared_nodes(root: Expr) -> list[Expr]:
    """Return the operations whose result is used more than once, each after those it uses."""
    nodes = list(walk(root))
    uses = Counter(arg for node in nodes for arg in node.args)
    return [node for node in nodes if node.args and uses[node] > 1]


def numerals(values: Array, type: Type) -> list[str]:
    """Return the shortest spellings that read back as the same numbers. A float has a point."""
    flat = values.ravel()
    texts = list(map(repr, flat.tolist()))
    if type is Type.FLOAT32:
        short = flat.astype(np.float32).astype(str)
        # Readers go through float64, and for a few spellings that rounds twice.
        texts = np.where(short.astype(float).astype(np.float32) == flat, short, texts).tolist()
    return [_with_point(text) if "e" in text else text for text in texts]


def numeral(value: int | float, type: Type) -> str:
    return numerals(np.array([value], object if type is Type.INT else float), type)[0]


def _with_point(text: str) -> str:
    """Respell a number such as 1e-05 as 1.0e-5."""
    digits, exponent = text.split("e")
    return f"{digits}{'' if '.' in digits else '.0'}e{int(exponent)}"


def plain_form(node: Expr, table_names: Mapping[Table, str]) -> Form:
    """Return how the formula language writes a node's operation."""
    if node.op is Op.LOOKUP:
        return Form(f"lookup({table_names[node.table]}, @0)")
    if node.op is Op.FOREST:  # only in comments and reports, since formulas expand their forests
        return Form(f"forest({node.forest}, column @0)")
    if node.op is Op.TO_INT:
        return Form("int(@0, {}, {})".format(*node.limits))
    return _PLAIN[node.op]


NAMED_UNARY = FUNCTIONS - {Op.POW} | {Op.ABS, Op.SQRT, Op.FLOOR, Op.ROUND}
NAMED_UNARY |= {Op.BIT_LENGTH, Op.TO_BITS, Op.FROM_BITS}
_PLAIN = {
    **{op: Form(f"{op.value}(@0)") for op in NAMED_UNARY},
    **{op: Form(f"{op.value}(@0, @1)") for op in (Op.MIN, Op.MAX, Op.XOR)},
    **{
        op: Form(f"@0 {symbol} @1", COMPARISON, (SUM, SUM))
        for op, symbol in {Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!="}.items()
    },
    **{
        op: Form(f"@0 {symbol} @1", BITS, (SIGN, SIGN))
        for op, symbol in {Op.SHL: "<<", Op.SHR: ">>", Op.AND: "&", Op.OR: "|"}.items()
    },
    Op.ADD: infix(" + ", SUM),
    Op.SUB: infix(" - ", SUM),
    Op.MUL: infix("*", PRODUCT),
    Op.DIV: infix("/", PRODUCT),
    Op.NEG: Form("-@0", SIGN, (POWER,)),
    Op.POW: Form("@0^@1", POWER, (ATOM, ATOM)),
    Op.SELECT: Form("if(@0, @1, @2)"),
    Op.TO_FLOAT: Form("float(@0)"),
}
