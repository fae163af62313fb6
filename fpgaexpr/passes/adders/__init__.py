"""Multiplications by constants as one graph of shifts and additions, with shared partial sums."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...ir import Expr
from .graph import AdderTerm, Graph, Range
from .sharing import share
from .trees import total

__all__ = [
    "COMPRESSED_LUTS",
    "AdderTerm",
    "Graph",
    "Summand",
    "adder_graph",
    "share_briefly",
    "shared_summands",
    "shared_sums",
]

# On small problems the order of equal savings matters, so several orders are tried.
_SEARCHED_DIGITS, _MOST_ATTEMPTS = 3000, 8
COMPRESSED_LUTS = 4 / 7  # for each bit of a long sum, where full adders join the carry chains


def shared_sums(
    sums: Sequence[Mapping[Expr, int]], constants: Sequence[int], ranges: Mapping[Expr, Range]
) -> tuple[list[Expr], dict[Expr, Range]]:
    """An expression for each `constant + sum(weight * operand)`, and the range of each new node.

    The expressions hold ADD, SUB and NEG, and SHL, AND and XOR with a constant.
    """
    operands, rows = _numbered(sums)
    graph, roots = adder_graph(rows, constants, [ranges[operand] for operand in operands])
    return graph.expressions(roots, operands)


class Summand(NamedTuple):
    """`sign * (node << shift)`, of an unsigned node that takes `depth` levels of adders."""

    node: Expr
    shift: int
    sign: int
    depth: int


def shared_summands(
    sums: Sequence[Mapping[Expr, int]], ranges: Mapping[Expr, Range]
) -> tuple[list[tuple[list[Summand], int]], dict[Expr, Range]]:
    """Each sum as summands and a constant, and the range of each new node. It is for a caller that
    compresses the summands, so only the pairs that pay even then are shared."""
    operands, weights = _numbered(sums)
    graph = Graph([ranges[operand] for operand in operands])
    rows = list(map(graph.digits, weights))
    rows = share_briefly(graph, rows, compressed=True)
    built, found = graph.expressions([AdderTerm(n) for n in range(len(graph.nodes))], operands)
    return [
        (
            [Summand(built[n], shift, sign, graph.nodes[n].depth) for n, shift, sign in terms],
            graph.fixed_part(row) - sum(map(graph.offset, terms)),
        )
        for row, terms in zip(weights, rows, strict=True)
    ], found


def share_briefly(
    graph: Graph, sums: list[list[AdderTerm]], compressed: bool
) -> list[list[AdderTerm]]:
    """Two levels of shared adders; more save little and lengthen the pipeline."""
    depth = max(map(len, sums)).bit_length() + 1
    return share(graph, sums, depth, 2, luts_per_bit=COMPRESSED_LUTS if compressed else 1)


def _numbered(sums: Sequence[Mapping[Expr, int]]) -> tuple[list[Expr], list[dict[int, int]]]:
    operands = list(dict.fromkeys(operand for weights in sums for operand in weights))
    position = {operand: i for i, operand in enumerate(operands)}
    return operands, [{position[x]: int(w) for x, w in weights.items()} for weights in sums]


def adder_graph(
    sums: Sequence[Mapping[int, int]], constants: Sequence[int], ranges: Sequence[Range]
) -> tuple[Graph, list[AdderTerm]]:
    """The graph, and the term that equals each sum. Operands are positions in `ranges`."""
    digits = sum(int(weight).bit_count() for weights in sums for weight in weights.values())
    attempts = min(_SEARCHED_DIGITS // (digits + 1), _MOST_ATTEMPTS) or 1
    found = (_attempt(sums, constants, ranges, seed) for seed in range(attempts))
    return min(found, key=lambda attempt: attempt[0].luts)


def _attempt(
    sums: Sequence[Mapping[int, int]], constants: Sequence[int], ranges: Sequence[Range], seed: int
) -> tuple[Graph, list[AdderTerm]]:
    graph = Graph(ranges)
    rows = [graph.digits(weights) for weights in sums]
    # The fewest levels of adders that leave the longest sum some room to share.
    depth = (max(map(len, rows), default=0) * 5 // 4).bit_length()
    roots = []
    for weights, constant, terms in zip(
        sums, constants, share(graph, rows, depth, depth, seed), strict=True
    ):
        roots.append(total(graph, terms, int(constant) + graph.fixed_part(weights), depth))
    return graph, roots
