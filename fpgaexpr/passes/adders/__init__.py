"""Multiplications by constants as one graph of shifts and additions, with shared partial sums.

This is the constant matrix-vector multiplication problem. `graph` writes each weight in canonical
signed digits, `sharing` eliminates common subexpressions, and `trees` adds up what is left.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...ir import Expr
from .graph import AdderGraph, AdderTerm, Range
from .sharing import share_pairs
from .trees import add_terms

__all__ = [
    "AdderGraph",
    "AdderTerm",
    "Summand",
    "build_adder_graph",
    "share_in_two_levels",
    "shared_summands",
    "shared_sums",
]

# On small problems the order of equal savings matters, so several orders are tried.
_SEARCHED_DIGITS, _MOST_ATTEMPTS = 3000, 8
_COMPRESSED_LUTS = 4 / 7  # for each bit of a long sum, where full adders join the carry chains


def shared_sums(
    sums: Sequence[Mapping[Expr, int]], constants: Sequence[int], ranges: Mapping[Expr, Range]
) -> tuple[list[Expr], dict[Expr, Range]]:
    """Return an expression for each `constant + sum(weight * operand)`, with no multiplier.

    Each of `sums` maps operands to their weights. The expressions hold ADD, SUB and NEG, and SHL,
    AND and XOR with a constant. The range of each new node is returned too.
    """
    operands, rows = _number_operands(sums)
    graph, roots = build_adder_graph(rows, constants, [ranges[operand] for operand in operands])
    return graph.expressions(roots, operands)


class Summand(NamedTuple):
    """The value `sign * (node << shift)`, of an unsigned node that is `depth` adders deep."""

    node: Expr
    shift: int
    sign: int
    depth: int


def shared_summands(
    sums: Sequence[Mapping[Expr, int]], ranges: Mapping[Expr, Range]
) -> tuple[list[tuple[list[Summand], int]], dict[Expr, Range]]:
    """Return each weighted sum as summands and a constant, and the range of each new node.

    This is for a caller that adds the summands in a compressor tree, so only the pairs that pay
    even then are shared.
    """
    operands, weights = _number_operands(sums)
    graph = AdderGraph([ranges[operand] for operand in operands])
    rows = share_in_two_levels(graph, list(map(graph.digits, weights)), compressed=True)
    built, found = graph.expressions([AdderTerm(n) for n in range(len(graph.nodes))], operands)
    results = []
    for row, terms in zip(weights, rows, strict=True):
        parts = [Summand(built[n], shift, sign, graph.nodes[n].depth) for n, shift, sign in terms]
        results.append((parts, graph.fixed_part(row) - sum(map(graph.offset, terms))))
    return results, found


def share_in_two_levels(
    graph: AdderGraph, sums: list[list[AdderTerm]], compressed: bool
) -> list[list[AdderTerm]]:
    """Share recurring pairs of terms, in at most two levels of adders, and return the new sums.

    More levels save little and lengthen the pipeline. `compressed` says that the terms that are
    left will go into a compressor tree, where they cost less.
    """
    depth = max(map(len, sums)).bit_length() + 1
    return share_pairs(graph, sums, depth, 2, luts_per_bit=_COMPRESSED_LUTS if compressed else 1)


def _number_operands(sums: Sequence[Mapping[Expr, int]]) -> tuple[list[Expr], list[dict[int, int]]]:
    """Return the distinct operands, and each sum's weights by position among them."""
    operands = list(dict.fromkeys(operand for weights in sums for operand in weights))
    position = {operand: i for i, operand in enumerate(operands)}
    return operands, [{position[x]: int(w) for x, w in weights.items()} for weights in sums]


def build_adder_graph(
    sums: Sequence[Mapping[int, int]], constants: Sequence[int], ranges: Sequence[Range]
) -> tuple[AdderGraph, list[AdderTerm]]:
    """Build an adder graph for weighted sums, and return it with the term that equals each sum.

    Operands are positions in `ranges`. Of several attempts, the one with the fewest LUTs is kept.
    """
    digits = sum(int(weight).bit_count() for weights in sums for weight in weights.values())
    attempts = min(_SEARCHED_DIGITS // (digits + 1), _MOST_ATTEMPTS) or 1
    found = (_build_graph(sums, constants, ranges, seed) for seed in range(attempts))
    return min(found, key=lambda attempt: attempt[0].luts)


def _build_graph(
    sums: Sequence[Mapping[int, int]], constants: Sequence[int], ranges: Sequence[Range], seed: int
) -> tuple[AdderGraph, list[AdderTerm]]:
    """Build one adder graph, with the ties between equal savings broken by `seed`."""
    graph = AdderGraph(ranges)
    rows = [graph.digits(weights) for weights in sums]
    # The fewest levels of adders that hold the longest sum and a quarter more, so it can share.
    depth = (max(map(len, rows), default=0) * 5 // 4).bit_length()
    shared, roots = share_pairs(graph, rows, depth, depth, seed), []
    for weights, constant, terms in zip(sums, constants, shared, strict=True):
        roots.append(add_terms(graph, terms, int(constant) + graph.fixed_part(weights), depth))
    return graph, roots
