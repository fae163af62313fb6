"""Products in a netlist: as adders where a factor is constant or short, else in multipliers,
two at a time where they share a factor and the multiplier is wide enough."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ...ir import Array, Expr, Op
from ...ir.types import bit_width
from .graph import Column, LowBits, Netlist, Range, hull

_SHORT_SCALE_BITS = 6  # rescaling by so few bits is not worth a multiplier
_SHORT_FACTOR_BITS = 2


@dataclass(frozen=True, eq=False)
class Linear:
    """`offset + sum(weight * node)`, for which no adders have been made yet."""

    terms: dict[Expr, int]
    offset: int = 0

    @staticmethod
    def sum(parts: Iterable[object], weights: Iterable[int] | None = None) -> Linear:
        terms: dict[Expr, int] = {}
        offset = 0
        for part, weight in zip(parts, weights or itertools.repeat(1), strict=False):
            if isinstance(part, Linear):
                offset += weight * part.offset
                for node, factor in part.terms.items():
                    terms[node] = terms.get(node, 0) + weight * factor
            elif isinstance(part, Expr) and part.op is not Op.CONST:
                terms[part] = terms.get(part, 0) + weight
            else:
                offset += weight * int(part.number if isinstance(part, Expr) else part)  # type: ignore[call-overload]
        return Linear({node: weight for node, weight in terms.items() if weight}, offset)

    @property
    def is_node(self) -> bool:
        return not self.offset and list(self.terms.values()) == [1]


def multiply(net: Netlist, a: Expr, b: Expr, accumulated: bool = True) -> Linear:
    for constant, other in ((a, b), (b, a)):
        if constant.op is Op.CONST:
            return Linear.sum([other], [int(constant.number)])
    short, other = sorted((a, b), key=net.bits)
    bits = net.bits(short)
    if bits > (_SHORT_FACTOR_BITS if accumulated else _SHORT_SCALE_BITS):
        # A product that needs several multipliers is split here, so that its sum is pipelined.
        wide, narrow = net.technology.dsp
        for factor, rest, port in ((other, short, wide), (short, other, narrow)):
            if _signed_bits(net.range(factor)) > port:
                low = net.make(Op.AND, factor, (1 << port - 1) - 1)
                halves = [
                    multiply(net, x, rest, accumulated)
                    for x in (low, net.make(Op.SHR, factor, port - 1))
                ]
                return Linear.sum(halves, [1, 1 << port - 1])
        product = net.make(Op.MUL, a, b)
        if not accumulated:
            net.rescalers.add(product)
        return Linear.sum([product])
    digits = [net.make(Op.AND, net.make(Op.SHR, short, n), 1) for n in range(bits)]
    weights = [1 << n for n in range(bits)]
    weights[-1] *= -1 if net.range(short)[0] < 0 else 1
    return Linear.sum([net.make(Op.SELECT, digit, other, 0) for digit in digits], weights)


def packing_shift(packed: Range, shared: Range, dsp: tuple[int, int]) -> int | None:
    """How far apart two factors can sit in a signed multiplier's wide port, if far enough."""
    if min(bit_width(*packed), bit_width(*shared)) <= _SHORT_FACTOR_BITS:
        return None
    shift = dsp[0] - bit_width(min(packed[0], 0) - 1, packed[1])
    fits = _signed_bits(shared) <= dsp[1] and _signed_bits(_product(packed, shared)) <= shift
    return shift if fits else None


def packed_terms(packed: Range, shared: Range, shift: int) -> int:
    """How many packed products can be added as they are, before the low half might overflow."""
    low, high = _product(packed, shared)
    return ((1 << shift - 1) - 1) // max(-low, high) or 1


def packed_sums(net: Netlist, left: Array, right: Array) -> Array:
    """The sum of `left * right` over the last dimension, for each output lane."""
    shared, own = sorted((left, right), key=np.size)
    shared, own = np.broadcast_arrays(shared, own)
    sharing: dict[tuple[Expr, ...], list[tuple[int, ...]]] = {}
    for at in np.ndindex(shared.shape[:-1]):
        sharing.setdefault(tuple(shared[at]), []).append(at)
    sums = np.empty(shared.shape[:-1], object)
    for factors, lanes in sharing.items():
        for low, high in zip(lanes[::2], lanes[1::2], strict=False):
            sums[low], sums[high] = _paired(net, factors, own[low], own[high])
        if len(lanes) % 2:
            pairs = zip(factors, own[lanes[-1]], strict=True)
            sums[lanes[-1]] = Linear.sum(multiply(net, a, b) for a, b in pairs)
    return sums


def _paired(
    net: Netlist, factors: Sequence[Expr], lows: Array, highs: Array
) -> tuple[Linear, Linear]:
    low_parts: list[object] = []
    high_parts: list[object] = []
    triples = []
    for triple in zip(factors, lows, highs, strict=True):
        if any(node.op is Op.CONST for node in triple):
            low_parts.append(multiply(net, triple[0], triple[1]))
            high_parts.append(multiply(net, triple[0], triple[2]))
        else:
            triples.append(triple)
    shared = hull(net.range(triple[0]) for triple in triples)
    own = hull(net.range(node) for triple in triples for node in triple[1:])
    shift = packing_shift(own, shared, net.technology.dsp)
    if shift is None:
        low_parts += [multiply(net, factor, low) for factor, low, _ in triples]
        high_parts += [multiply(net, factor, high) for factor, _, high in triples]
        return Linear.sum(low_parts), Linear.sum(high_parts)

    each, together = _product(own, shared), packed_terms(own, shared, shift)
    for start in range(0, len(triples), together):
        group = triples[start : start + together]
        products = [net.make(Op.MUL, x, _pack(net, low, high, shift)) for x, low, high in group]
        total = tree(net, Op.ADD, products)
        limits = min(each[0], 0) * len(group), max(each[1], 0) * len(group)
        low_parts.append(net.cell("low_half", LowBits(), limits, total))
        borrowed = net.make(Op.AND, net.make(Op.SHR, total, shift - 1), int(limits[0] < 0))
        restored = net.make(Op.ADD, net.make(Op.SHR, total, shift), borrowed)
        high_parts.append(net.within(restored, limits))
    return Linear.sum(low_parts), Linear.sum(high_parts)


def tree(net: Netlist, op: Op, terms: list[Expr]) -> Expr:
    return balanced(lambda a, b: net.make(op, a, b), terms)


def balanced(combine: Callable[[Expr, Expr], Expr], terms: list[Expr]) -> Expr:
    while len(terms) > 1:
        pairs = [combine(a, b) for a, b in zip(terms[::2], terms[1::2], strict=False)]
        terms = pairs + terms[2 * len(pairs) :]
    return terms[0]


def _pack(net: Netlist, low: Expr, high: Expr, shift: int) -> Expr:
    """`(high << shift) + low`. From a ROM that is only wiring, if it stores the borrow too."""
    low_cell, high_cell = net.cells.get(low), net.cells.get(high)
    if isinstance(low_cell, Column) and isinstance(high_cell, Column) and low.args == high.args:
        values = high_cell.values - (low_cell.values < 0)
        upper = net.column(high_cell.label, values, high.args[0], high_cell.clock)
        lower = net.make(Op.AND, low, (1 << shift) - 1)
        return net.make(Op.OR, net.make(Op.SHL, upper, shift), lower)
    return net.make(Op.ADD, net.make(Op.SHL, high, shift), low)


def _signed_bits(limits: Range) -> int:
    return bit_width(min(limits[0], -1), limits[1])


def _product(a: Range, b: Range) -> Range:
    return hull((x * y, x * y) for x in a for y in b)
