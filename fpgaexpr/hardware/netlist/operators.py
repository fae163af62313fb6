"""Floating-point operations in a netlist. Each becomes one pipelined module, used many times."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, reduce

import numpy as np

from ...floats import expand
from ...floats.softfloat import on_encodings
from ...ir import Array, Expr, Load, Op, Type
from ...ir.expr import FUNCTIONS, REDUCTIONS, load
from ...ir.types import bit_width
from .encodings import encodings
from .graph import LowBits, Netlist, Operator, OperatorCall, Range, Technology
from .pipeline import cut
from .products import balanced

_PERIOD = 4.0


def float_node(net: Netlist, node: Expr, args: Sequence[Expr]) -> Expr:
    """One lane of a node that takes or gives floats."""
    if node.op is Op.SELECT:
        return net.make(Op.SELECT, *args)
    if node.op is Op.TO_BITS:
        return net.make(Op.AND, args[0], 2 * encodings(node.args[0].type)[1] + 1)
    if node.op is Op.FROM_BITS:
        return net.cell("encoding", LowBits(), encodings(node.type), args[0])
    if node.op in (Op.NEG, Op.ABS):
        sign, magnitude = encodings(node.type)
        return (
            net.make(Op.XOR, args[0], sign)
            if node.op is Op.NEG
            else net.make(Op.AND, args[0], magnitude)
        )
    ranges = [
        net.range(lane) if arg.type is Type.INT else encodings(arg.type)
        for arg, lane in zip(node.args, args, strict=True)
    ]
    unit = _operator(
        node.with_args(_parameters([a.type for a in node.args])), tuple(ranges), net.technology
    )
    return net.cell(node.op.value, OperatorCall(unit), unit.range, *args)


def float_reduction(net: Netlist, node: Expr, terms: list[Expr]) -> Expr:
    """Of terms that all come at once. Only the largest and smallest may be regrouped."""
    unit = binary(REDUCTIONS[node.op], node.type, net.technology)

    def combined(a: Expr, b: Expr) -> Expr:
        return net.cell(unit.name, OperatorCall(unit), unit.range, a, b)

    if node.op in (Op.LARGEST, Op.SMALLEST):
        return balanced(combined, terms)
    first = terms[0]
    if node.op is Op.SUM:  # adding the first term to +0 only changes -0
        first = net.make(Op.SELECT, net.make(Op.LE, first, unit.range[0]), 0, first)
    return reduce(combined, terms[1:], first)


def binary(op: Op, type: Type, technology: Technology) -> Operator:
    return _operator(Expr(op, type, _parameters([type, type])), (encodings(type),) * 2, technology)


def accumulation_clocks(op: Op, type: Type, technology: Technology) -> int:
    """From reading an accumulator to when it can be read again."""
    return 1 if type is Type.INT else binary(op, type, technology).latency + 2


def _parameters(types: Sequence[Type]) -> tuple[Expr, ...]:
    return tuple(load(Load(name, (), ()), type) for name, type in zip("ab", types, strict=False))


@cache
def _operator(node: Expr, ranges: tuple[Range, ...], technology: Technology) -> Operator:
    from .lanes import Expansion  # which comes here for each operation inside a function

    net = Netlist(technology)
    ports = [net.port(name, limits) for name, limits in zip("ab", ranges, strict=False)]
    if node.op in FUNCTIONS:
        parameters, body = node.args, expand(node)
    else:
        parameters = _parameters([Type.INT] * len(ports))
        bits = max(-ranges[0][0], ranges[0][1], 1).bit_length()
        body = on_encodings(node, parameters, bits)
    given: dict[Expr, Array] = {
        p: np.array(port, object) for p, port in zip(parameters, ports, strict=True)
    }
    result = Expansion(net, {}, (), given.get).lanes(body)[0].item()
    limits = net.range(result) if node.type is Type.INT else encodings(node.type)
    widths = tuple(bit_width(*each) for each in ranges)
    timing = cut(net, [result], technology.period(_PERIOD))
    return Operator(_name(node, ranges), net, timing, widths, result, limits)


def _name(node: Expr, ranges: Sequence[Range]) -> str:
    words = [node.args[0].type.value, node.op.value]
    if node.op is Op.TO_FLOAT:
        words[1] = f"to_{node.type.value}"
    if node.op is Op.TO_INT or node.args[0].type is Type.INT:
        words += map(str, node.limits if node.op is Op.TO_INT else ranges[0])
    return "_".join(words).replace("-", "m")
