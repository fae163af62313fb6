"""The tree of adders that totals what is left of one sum after sharing."""

from __future__ import annotations

from bisect import insort
from collections.abc import Sequence
from itertools import chain, combinations

from ...ir import Op
from .graph import AdderGraph, AdderTerm

_NEARBY = 8  # of the smallest terms, among which a pair without a carry is sought
_SPAN = 3  # places between the tops of such a pair, at most; the carry chain runs through them


def add_terms(
    graph: AdderGraph, terms: Sequence[AdderTerm], constant: int, depth: int
) -> AdderTerm:
    """Build the adders for `constant` plus the terms less their offsets. Return a positive term.

    Positive and negative terms are added apart and meet in one subtraction, so little is inverted.
    """
    if not terms:
        return AdderTerm(graph.constant(constant))
    constant -= sum(map(graph.offset, terms))
    sides = [[term for term in terms if term.sign == sign] for sign in (1, -1)]
    if constant == sum((1 << graph.top(term)) - (1 << term.shift) for term in sides[1]):
        # The constant is exactly what complementing the negative terms adds.
        sides = [sides[0] + [graph.complement(term) for term in sides[1]]]
    elif constant:
        shift = (constant & -constant).bit_length() - 1
        side, sign = (sides[0], 1) if constant > 0 else (sides[1], -1)
        side.append(AdderTerm(graph.constant(abs(constant) >> shift), shift, sign))
    sides = [side for side in sides if side]
    totals = [_build_tree(graph, side, depth + 1 - len(sides)) for side in sides]
    if len(totals) == 2:
        return graph.adder(Op.SUB, *totals)
    node, shift, sign = totals[0]
    return AdderTerm(node if sign > 0 else graph.negation(node), shift)


def _build_tree(graph: AdderGraph, terms: list[AdderTerm], depth: int) -> AdderTerm:
    """Add terms of one sign, smallest first, in at most `depth` levels if that can be done.

    Each LUT removes one bit, so all trees cost the same but for the bits that carries add.
    """

    def size(term: AdderTerm) -> int:
        return graph.nodes[term.node].high << term.shift

    def wasted_leaves(a: AdderTerm, b: AdderTerm) -> int:
        """Return how many leaves of a full tree are lost by joining terms of unequal depth."""
        return abs((1 << graph.nodes[a.node].depth) - (1 << graph.nodes[b.node].depth))

    def has_no_carry(a: AdderTerm, b: AdderTerm) -> bool:
        """Return whether the sum is no wider than `b`, and the two end at nearby places."""
        top = graph.top(b)
        return not size(a) + size(b) >> top and top - graph.top(a) <= _SPAN

    terms = sorted(terms, key=size)
    leaves = sum(1 << graph.nodes[term.node].depth for term in terms)
    free = (1 << max(depth, (leaves - 1).bit_length())) - leaves
    while len(terms) > 1:
        carry_free = (pair for pair in combinations(terms[:_NEARBY], 2) if has_no_carry(*pair))
        a, b = next(
            pair
            for pair in chain(carry_free, combinations(terms, 2))
            if wasted_leaves(*pair) <= free
        )
        free -= wasted_leaves(a, b)
        terms.remove(a)
        terms.remove(b)
        insort(terms, graph.join(a, b), key=size)
    return terms[0]
