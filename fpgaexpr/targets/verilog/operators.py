"""Each operation of the IR as a Verilog expression of exactly its result's width."""

from __future__ import annotations

from collections.abc import Sequence
from textwrap import indent

from ...ir import Expr, Op
from .bits import ONE, ZERO, Bit, Number, below, operand, text
from .module import joined, vector

_SYMBOLS = {Op.AND: "&", Op.OR: "|", Op.XOR: "^", Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!="}


def wiring(node: Expr, args: Sequence[Number], width: int) -> tuple[Bit, ...]:
    """The bits of an operation that takes no logic."""
    if node.op in (Op.SHL, Op.SHR):
        count = int(node.args[1].number)
        if node.op is Op.SHR:
            return args[0].low(width + count)[count:]
        return ((ZERO,) * count + args[0].low(width))[:width]
    pairs = zip(args[0].low(width), args[1].low(width), strict=True)
    return tuple(
        _with_constant(node.op, *sorted(p, key=lambda bit: bit.signal is None)) for p in pairs
    )


def _with_constant(op: Op, bit: Bit, constant: Bit) -> Bit:
    assert constant.signal is None
    if op is Op.XOR:
        return ~bit if constant == ONE else bit
    return bit if (constant == ONE) == (op is Op.AND) else constant


def expression(node: Expr, args: Sequence[Number], width: int) -> str:
    """For all but SHR by a signal, whose `width` must be at least its operand's."""
    op, low = node.op, [arg.low(width) for arg in args]
    if op in (Op.ADD, Op.SUB):
        return adder(op, *low)
    if op is Op.NEG:
        return adder(Op.SUB, (ZERO,) * width, low[0])
    if op is Op.ABS:
        return f"{text([args[0].sign])} ? -{operand(low[0])} : {text(low[0])}"
    if op is Op.MUL:
        return product(args[0], args[1], width)
    if op in (Op.AND, Op.OR, Op.XOR):
        return f"{text(low[0])} {_SYMBOLS[op]} {text(low[1])}"
    if op is Op.SELECT:
        condition = text(args[0].bits) if len(args[0].bits) == 1 else f"|{operand(args[0].bits)}"
        return f"{condition} ? {text(low[1])} : {text(low[2])}"
    if op is Op.MAX:
        return f"{_comparison(Op.LT, node.args, args)} ? {text(low[1])} : {text(low[0])}"
    if op is Op.MIN:
        return f"{_comparison(Op.LE, node.args, args)} ? {text(low[0])} : {text(low[1])}"
    if op is Op.SHL:
        return f"{text(low[0])} << {text(args[1].bits)}"
    if op is Op.SHR:
        shifted = f"$signed({text(low[0])}) >>>" if args[0].signed else f"{text(low[0])} >>"
        return f"{shifted} {text(args[1].bits)}"
    if op is Op.BIT_LENGTH:
        places = [(n + 1, bit) for n, bit in enumerate(args[0].bits) if n + 1 < 1 << width]
        return (
            "".join(f"{text([bit])} ? {width}'d{n} : " for n, bit in places[::-1]) + f"{width}'d0"
        )
    return _comparison(op, node.args, args)


def adder(op: Op, a: Sequence[Bit], b: Sequence[Bit]) -> str:
    """Low bits that meet only zeros pass by the carry chain."""
    passed: list[Bit] = []
    for x, y in zip(a, b, strict=True):
        if y != ZERO and (x != ZERO or op is Op.SUB):
            break
        passed.append(x if y == ZERO else y)
    start = len(passed)
    parts = [text(passed)] * bool(passed)
    if start < len(a):
        parts.append(f"{text(a[start:])} {'+' if op is Op.ADD else '-'} {text(b[start:])}")
    return joined(parts)


def full_adders(rows: Sequence[Sequence[Bit]]) -> str:
    operands = ",\n".join(indent(text(row), "  ") for row in rows)
    return f"full_adders_{len(rows[0])}(\n{operands})"


def full_adders_function(width: int) -> str:
    """Inlined, its variables would make Verilator's build take four times as long."""
    name = f"full_adders_{width}"
    return f"""
        function {vector(2 * width)}{name}(input {vector(width)}x, y, z);
          /*verilator no_inline_task*/
          {name} = {{x & y | z & (x | y), x ^ y ^ z}};
        endfunction"""


def product(a: Number, b: Number, width: int) -> str:
    if not (a.signed or b.signed):
        return f"{text(a.bits[:width])} * {text(b.bits[:width])}"
    return " * ".join(f"$signed({text(x.low(min(_signed_width(x), width)))})" for x in (a, b))


def compared(op: Op, a: Number, b: Number) -> str:
    if not (a.signed or b.signed):
        width = max(len(a.bits), len(b.bits))
        return f"{text(a.low(width))} {_SYMBOLS[op]} {text(b.low(width))}"
    width = max(_signed_width(a), _signed_width(b))
    return f"$signed({text(a.low(width))}) {_SYMBOLS[op]} $signed({text(b.low(width))})"


def _comparison(op: Op, nodes: Sequence[Expr], args: Sequence[Number]) -> str:
    if op in (Op.LT, Op.LE) and nodes[1].op is Op.CONST:
        return below(args[0], int(nodes[1].number) + (op is Op.LE))
    if op in (Op.LT, Op.LE) and nodes[0].op is Op.CONST:
        return f"!({below(args[1], int(nodes[0].number) + (op is Op.LT))})"
    return compared(op, args[0], args[1])


def _signed_width(value: Number) -> int:
    return len(value.bits) + (not value.signed)
