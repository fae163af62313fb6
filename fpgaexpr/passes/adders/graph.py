"""A graph of adders, with the exact range, the depth and the cost of each.

Partial sums are kept unsigned. Where two unsigned numbers do not overlap, the carry chain needs no
LUT, whereas a sign bit would have to be added into every higher place. So a difference is built as
`a + ~b`, a signed operand has its top bit flipped, and the constants that this adds are taken out
again, once, with the bias.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...ir import Expr, Op, Type
from ...ir.expr import apply, const
from ...ir.types import bit_width

Range = tuple[int, int]

_INVERTER_SHARING = 8  # roughly how many adders use one operand's inverters


class AdderTerm(NamedTuple):
    """The value `sign * (node << shift)`, where `node` is a position in an adder graph."""

    node: int
    shift: int = 0
    sign: int = 1


@dataclass(frozen=True)
class AdderNode:
    """The value `offset + sum(weight * operand)`, in `low..high`, computed as `op` of `args`.

    A LOAD is an operand, an XOR inverts every bit, and an AND makes a signed operand unsigned.
    """

    op: Op
    args: tuple[AdderTerm, ...]
    weights: Mapping[int, int]  # by the position of the operand
    offset: int
    low: int
    high: int
    depth: int = 0  # in levels of adders

    @property
    def bits(self) -> int:
        return bit_width(self.low, self.high)


def canonical_signed_digits(value: int) -> Iterator[tuple[int, int]]:
    """Yield the shift and the sign of each of the fewest powers of two that add up to `value`."""
    while value:
        shift = (value & -value).bit_length() - 1
        sign = 1 if value >> shift & 3 == 1 else -1  # a run of ones starts with a subtraction
        yield shift, sign
        value -= sign << shift


class AdderGraph:
    """A growing graph of adders, whose first nodes are operands in `ranges`.

    Equal nodes are built once.
    """

    def __init__(self, ranges: Sequence[Range]) -> None:
        self.ranges = [(int(low), int(high)) for low, high in ranges]
        self.nodes = [
            AdderNode(Op.LOAD, (), {i: 1}, 0, *ends) for i, ends in enumerate(self.ranges)
        ]
        self._known: dict[tuple[Op, tuple[AdderTerm, ...], int], int] = {}

    def is_fixed(self, operand: int) -> bool:
        """Return whether an operand's range holds only one value."""
        return self.nodes[operand].low == self.nodes[operand].high

    def fixed_part(self, weights: Mapping[int, int]) -> int:
        """Return the constant that the operands with only one value add to a weighted sum."""
        return sum(weight * self.ranges[i][0] for i, weight in weights.items() if self.is_fixed(i))

    def digits(self, weights: Mapping[int, int]) -> list[AdderTerm]:
        """Return a term for each canonical signed digit of each weight whose operand varies."""
        return [
            AdderTerm(self._unsigned(operand), shift, sign)
            for operand, weight in weights.items()
            if not self.is_fixed(operand)
            for shift, sign in canonical_signed_digits(weight)
        ]

    def constant(self, value: int) -> int:
        """Return the position of a node that holds this constant."""
        return self._add_node(Op.CONST, (), value)

    def join(self, a: AdderTerm, b: AdderTerm) -> AdderTerm:
        """Return a term of an unsigned node that equals `a + b`, up to a constant."""
        if a.sign != b.sign:
            if self._inverters(a, b) < self._inverters(b, a):
                a, b = b, a
            b = self.complement(b)
        elif b < a:
            a, b = b, a
        return self.adder(Op.ADD, a, b)

    def adder(self, op: Op, a: AdderTerm, b: AdderTerm) -> AdderTerm:
        """Return the sum or the difference of the two terms' magnitudes, with the sign of `a`."""
        shift = min(a.shift, b.shift)
        sign = -1 if op is Op.SUB else 1
        args = AdderTerm(a.node, a.shift - shift), AdderTerm(b.node, b.shift - shift, sign)
        return AdderTerm(self._add_node(op, args), shift, a.sign)

    def complement(self, term: AdderTerm) -> AdderTerm:
        """Return the same term up to a constant, with its bits inverted and the other sign."""
        mask = (1 << self.nodes[term.node].bits) - 1
        inverted = self._add_node(Op.XOR, (AdderTerm(term.node, 0, -1),), mask)
        return AdderTerm(inverted, term.shift, -term.sign)

    def negation(self, node: int) -> int:
        """Return the position of a node that is the negative of this one."""
        return self._add_node(Op.NEG, (AdderTerm(node, 0, -1),))

    def offset(self, term: AdderTerm) -> int:
        """Return the constant by which a term differs from its weighted sum of operands."""
        return term.sign * self.nodes[term.node].offset << term.shift

    def top(self, term: AdderTerm) -> int:
        """Return the bit position just above the term's highest bit."""
        return self.nodes[term.node].bits + term.shift

    @property
    def adders(self) -> int:
        """Return how many adders have two sides that vary."""
        return sum(
            len(node.args) == 2 and all(self.nodes[arg.node].weights for arg in node.args)
            for node in self.nodes
        )

    @property
    def luts(self) -> int:
        """Estimate the LUTs: one for each place where two bits are added or one is inverted."""
        total = 0
        inverted: set[tuple[int, int]] = set()
        for node in self.nodes:
            if node.op is Op.ADD:
                both = range(max(arg.shift for arg in node.args), min(map(self.top, node.args)))
                total += len(both)
                for arg in node.args:
                    if self.nodes[arg.node].op is Op.XOR:
                        alone = (p for p in range(arg.shift, self.top(arg)) if p not in both)
                        inverted.update((arg.node, place - arg.shift) for place in alone)
            elif node.op in (Op.SUB, Op.NEG):
                total += max(map(self.top, node.args))
        return total + len(inverted)

    def expressions(
        self, roots: Sequence[AdderTerm], operands: Sequence[Expr]
    ) -> tuple[list[Expr], dict[Expr, Range]]:
        """Convert the graph to the IR, and return the roots' expressions and every node's range.

        The roots must be positive terms.
        """
        built = list(operands)
        ranges: dict[Expr, Range] = {}

        def number(value: int) -> Expr:
            return ranged(const(value, Type.INT), value, value)

        def ranged(expr: Expr, low: int, high: int) -> Expr:
            ranges[expr] = low, high
            return expr

        def shifted(term: AdderTerm) -> Expr:
            node, expr = self.nodes[term.node], built[term.node]
            if not term.shift:
                return expr
            if node.op is Op.CONST:
                return number(node.offset << term.shift)
            low, high = node.low << term.shift, node.high << term.shift
            return ranged(expr << number(term.shift), low, high)

        for node in self.nodes[len(operands) :]:
            args = [shifted(arg) for arg in node.args]
            if node.op is Op.CONST:
                expr = number(node.offset)
            elif node.op in (Op.AND, Op.XOR):
                source = self.nodes[node.args[0].node]
                flipped = mask = (1 << source.bits) - 1
                if node.op is Op.AND:
                    args, flipped = [ranged(args[0] & number(mask), 0, mask)], node.offset
                expr = apply(Op.XOR, args[0], number(flipped))
            else:
                expr = apply(node.op, *args)
            built.append(ranged(expr, node.low, node.high))
        return [shifted(root) for root in roots], ranges

    def _unsigned(self, operand: int) -> int:
        """Return the operand, or if it is signed, a node for it in offset binary."""
        node = self.nodes[operand]
        if node.low >= 0:
            return operand
        return self._add_node(Op.AND, (AdderTerm(operand),), 1 << node.bits - 1)

    def _inverters(self, inverted: AdderTerm, other: AdderTerm) -> float:
        """Return the LUTs needed to complement `inverted` where `other` does not overlap it."""
        alone = max(self.top(inverted) - self.top(other), 0) + max(other.shift - inverted.shift, 0)
        return alone if self.nodes[inverted.node].depth else alone / _INVERTER_SHARING

    def _add_node(self, op: Op, args: tuple[AdderTerm, ...], constant: int = 0) -> int:
        """Return the position of the node for `constant` plus the terms, adding it if it is new."""
        key = op, args, constant
        if key not in self._known:
            weights: dict[int, int] = {}
            for arg in args:
                for operand, weight in self.nodes[arg.node].weights.items():
                    weights[operand] = weights.get(operand, 0) + (arg.sign * weight << arg.shift)
            low = high = offset = constant + sum(map(self.offset, args))
            for operand, weight in weights.items():
                a, b = self.ranges[operand]
                low, high = low + min(weight * a, weight * b), high + max(weight * a, weight * b)
            depth = max((self.nodes[arg.node].depth for arg in args), default=0)
            if op in (Op.ADD, Op.SUB, Op.NEG):
                depth += 1
            self._known[key] = len(self.nodes)
            self.nodes.append(AdderNode(op, args, weights, offset, low, high, depth))
        return self._known[key]
