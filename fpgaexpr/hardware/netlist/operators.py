"""Expands any expression over its lanes, floats included.

Each kind of float operation becomes one pipelined `Operator`, with an instance for every use.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, reduce

import numpy as np

from ...floats import expand_functions
from ...floats.softfloat import operate_on_encodings
from ...ir import Array, Expr, Load, Op, Type
from ...ir.expr import FUNCTIONS, REDUCTIONS, load
from ...ir.types import bit_width
from .encodings import encoding_range
from .graph import LowBits, Netlist, Operator, OperatorCall, Range, Technology
from .lanes import IntegerExpansion, map_lanes
from .pipeline import schedule_asap
from .products import reduce_balanced

_PERIOD = 4.0  # the logic depth of one clock within an operator


class Expansion(IntegerExpansion):
    """The expansion of expressions of any type into one netlist, with a node for each lane."""

    def _expand(self, node: Expr) -> Array:
        if node.op is Op.LOOKUP or all(n.type is Type.INT for n in (node, *node.args)):
            return super()._expand(node)
        operands = [self._nodes(arg) for arg in node.args]
        if node.op in REDUCTIONS:
            return self._per_output(lambda row: _float_reduction(self.net, node, row), *operands)
        return map_lanes(lambda *lane: _float_node(self.net, node, lane), *operands)


def _float_node(net: Netlist, node: Expr, args: Sequence[Expr]) -> Expr:
    """Return one lane of an operation that takes or gives floats, on that lane's operands."""
    if node.op is Op.SELECT:
        return net.make(Op.SELECT, *args)
    if node.op is Op.TO_BITS:
        return net.make(Op.AND, args[0], 2 * encoding_range(node.args[0].type)[1] + 1)
    if node.op is Op.FROM_BITS:
        return net.cell("encoding", LowBits(), encoding_range(node.type), args[0])
    if node.op is Op.NEG:  # the least encoding is the sign bit alone
        return net.make(Op.XOR, args[0], encoding_range(node.type)[0])
    if node.op is Op.ABS:  # and the greatest is all the other bits
        return net.make(Op.AND, args[0], encoding_range(node.type)[1])
    ranges = [
        net.range(lane) if arg.type is Type.INT else encoding_range(arg.type)
        for arg, lane in zip(node.args, args, strict=True)
    ]
    generic = node.with_args(_parameters([arg.type for arg in node.args]))
    operator = _operator(generic, tuple(ranges), net.technology)
    return net.cell(node.op.value, OperatorCall(operator), operator.range, *args)


def _float_reduction(net: Netlist, node: Expr, terms: list[Expr]) -> Expr:
    """Return a float reduction of terms that all arrive at once.

    Rounding makes the order of a sum or a product matter, so those are chains, and only the largest
    and the smallest are trees.
    """
    operator = reduction_operator(node, net.technology)

    def combined(a: Expr, b: Expr) -> Expr:
        return net.cell(operator.name, OperatorCall(operator), operator.range, a, b)

    if node.op in (Op.LARGEST, Op.SMALLEST):
        return reduce_balanced(combined, terms)
    first = terms[0]
    if node.op is Op.SUM:  # adding the first term to +0 only changes -0
        first = net.make(Op.SELECT, net.make(Op.LE, first, operator.range[0]), 0, first)
    return reduce(combined, terms[1:], first)


def reduction_operator(reduction: Expr, technology: Technology) -> Operator:
    """Return the operator that combines two terms of a float reduction."""
    op, type = REDUCTIONS[reduction.op], reduction.type
    return _operator(
        Expr(op, type, _parameters([type, type])), (encoding_range(type),) * 2, technology
    )


def accumulation_clocks(reduction: Expr, technology: Technology) -> int:
    """Return the clocks from reading an accumulator until it can be read again.

    For a float that is the operator's latency, and a clock each for the read and the write.
    """
    return (
        1 if reduction.type is Type.INT else reduction_operator(reduction, technology).latency + 2
    )


def _parameters(types: Sequence[Type]) -> tuple[Expr, ...]:
    return tuple(load(Load(name, (), ()), type) for name, type in zip("ab", types, strict=False))


@cache
def _operator(node: Expr, ranges: tuple[Range, ...], technology: Technology) -> Operator:
    """Build the operator for one operation on `_parameters` with these ranges.

    An elementary function is expanded into float operations, which are operators in their turn. A
    basic operation becomes integer arithmetic on the encodings.
    """
    net = Netlist(technology)
    ports = [net.port(name, limits) for name, limits in zip("ab", ranges, strict=False)]
    if node.op in FUNCTIONS:
        parameters, body = node.args, expand_functions(node)
    else:
        parameters = _parameters([Type.INT] * len(ports))
        bits = max(-ranges[0][0], ranges[0][1], 1).bit_length()
        body = operate_on_encodings(node, parameters, bits)
    given = {p: np.array(port, object) for p, port in zip(parameters, ports, strict=True)}
    result = Expansion(net, {}, (), given.get).lanes(body)[0].item()
    limits = net.range(result) if node.type is Type.INT else encoding_range(node.type)
    widths = tuple(bit_width(*limits) for limits in ranges)
    timing = schedule_asap(net, [result], technology.period(_PERIOD))
    return Operator(_name(node, ranges), net, timing, widths, result, limits)


def _name(node: Expr, ranges: Sequence[Range]) -> str:
    """Return an operator's module name, which includes the integer range of a conversion."""
    words = [node.args[0].type.value, node.op.value]
    if node.op is Op.TO_FLOAT:
        words[1] = f"to_{node.type.value}"
    if node.op is Op.TO_INT or node.args[0].type is Type.INT:
        words += map(str, node.limits if node.op is Op.TO_INT else ranges[0])
    return "_".join(words).replace("-", "m")
