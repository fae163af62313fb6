"""Pairs of terms that recur, taken out greedily as shared adders.

Taking out a pair never makes an older pair more frequent. So each node waits in a heap under the
saving of its best pair when last counted, and is counted again only when it comes to the top.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence

import numpy as np

from ...ir import Array
from .graph import AdderTerm, Graph

_LONGEST_ROW = 256  # terms; longer sums are searched in pieces, which keeps the time linear
_PLACES = 10  # bits of a term's code for its shift and its sign
_CENTRE = 1 << _PLACES - 1  # added to a difference of codes, so that it is never negative


def share(
    graph: Graph,
    sums: Sequence[Sequence[AdderTerm]],
    depth: int,
    deepest_shared: int,
    seed: int = 0,
    luts_per_bit: float = 1,
) -> list[list[AdderTerm]]:
    """The same sums, up to constants, in fewer terms that `depth` levels of adders can total.

    No shared adder is more than `deepest_shared` levels deep. `seed` varies how ties are broken.
    `luts_per_bit` is what the terms that are left will cost.
    """
    table = _Table(graph, sums, depth, deepest_shared, seed)
    heap = [(-np.inf, node) for node in sorted(table.uses)]
    while heap:
        _, node = heapq.heappop(heap)
        saving, partner = table.best_partner(node, luts_per_bit)
        if saving <= 0:
            continue
        if not heap or saving >= -heap[0][0]:
            heapq.heappush(heap, (-saving, table.take_out(node, partner)))
        heapq.heappush(heap, (-saving, node))
    return table.sums()


def _code(term: AdderTerm) -> int:
    return term.node << _PLACES | term.shift << 1 | (term.sign < 0)


def _term(code: int) -> AdderTerm:
    return AdderTerm(code >> _PLACES, (code & (1 << _PLACES) - 1) >> 1, -1 if code & 1 else 1)


class _Table:
    """The terms of all sums as an array of codes, a row for each piece of a sum."""

    def __init__(
        self,
        graph: Graph,
        sums: Sequence[Sequence[AdderTerm]],
        depth: int,
        deepest_shared: int,
        seed: int,
    ) -> None:
        self.graph, self.deepest_shared = graph, deepest_shared
        pieces = -(-max(map(len, sums), default=0) // _LONGEST_ROW)
        nodes = sorted({term.node for terms in sums for term in terms})
        piece = {node: i * pieces // len(nodes) for i, node in enumerate(nodes)}
        rows: dict[tuple[int, int], list[int]] = {}
        for i, terms in enumerate(sums):
            for term in terms:
                rows.setdefault((i, piece[term.node]), []).append(_code(term))
        self.owner = np.array([i for i, _ in rows], np.intp)

        # A join adds at most two nodes and removes a term. A node of no bits is never paired.
        spare = len(graph.nodes) + 2 * sum(map(len, sums))
        self.empty = spare << _PLACES
        self.bits = np.zeros(spare + 1, np.int64)
        self.bits[nodes] = [graph.nodes[node].bits for node in nodes]
        # Terms fit in a tree of depth d if their leaves, 2**depth each, number at most 2**d.
        self.leaves = np.ones(spare + 1, np.int64)
        self.free_leaves = np.array([(1 << depth) - len(terms) - 1 for terms in sums])
        self.most_leaves = 1
        self.rivals = np.zeros(spare + 1)
        self.luck = np.random.default_rng(seed).uniform(1, 1 + min(seed, 1), spare + 1)

        shape = len(rows), max(map(len, rows.values()), default=0)
        self.codes = np.full(shape, self.empty, np.int32 if self.empty < 1 << 30 else np.int64)
        uses: dict[int, list[int]] = {node: [] for node in nodes}
        for row, codes in enumerate(rows.values()):
            self.codes[row, : len(codes)] = codes
            for slot, code in enumerate(codes, row * shape[1]):
                uses[code >> _PLACES].append(slot)
        self.slots = self.codes.reshape(-1)
        self.uses = {node: np.array(slots) for node, slots in uses.items()}

    def best_partner(self, node: int, luts_per_bit: float) -> tuple[float, int]:
        """The bits that the node's best pair saves, and the code of its other term."""
        uses = self.uses[node]
        uses = self.uses[node] = uses[self.slots[uses] >> _PLACES == node]
        if len(uses) < 2:
            return 0, 0
        codes = self._relative(node).reshape(-1)
        codes.sort()
        codes = codes[: codes.searchsorted(self.empty)]
        repeats = codes[1:][codes[1:] == codes[:-1]]
        if not len(repeats):
            return 0, 0
        count = np.arange(1, len(repeats) + 1) - repeats.searchsorted(repeats)
        others, shifts = repeats >> _PLACES, ((repeats & (1 << _PLACES) - 1) - _CENTRE) >> 1
        overlap = np.minimum(self.bits[node], self.bits[others] + shifts) - np.maximum(shifts, 0)
        # Among equal savings, take the pair whose nodes are in the fewest other pairs.
        self.rivals[node] = len(repeats) / len(uses) * self.luck[node]
        rivals = self.rivals[node] + self.rivals[others]
        # Where bits are cheap, the one that a shared adder's carry adds is not made up for.
        saved = (count + 1) * (overlap - (luts_per_bit < 1)) * luts_per_bit - overlap
        saving = np.where(overlap > 0, saved, 0) - rivals / (rivals + 10)
        saving[(others == node) & (shifts <= 0)] = 0
        best = saving.argmax()
        return float(saving[best]), int(repeats[best])

    def take_out(self, node: int, partner: int) -> int:
        """Replace the pair with a new node wherever it occurs, and return that node."""
        other = _term(partner)
        other = other._replace(shift=other.shift - _CENTRE // 2)
        joined = self.graph.join(AdderTerm(node), other)
        new = self.graph.nodes[joined.node]
        self.bits[joined.node] = new.bits * (new.depth < self.deepest_shared)
        self.leaves[joined.node] = 1 << new.depth
        self.most_leaves = max(self.most_leaves, 1 << new.depth)
        growth = abs(self.leaves[node] - self.leaves[other.node])
        placed = []
        for use, column in zip(*np.nonzero(self._relative(node) == partner), strict=True):
            first = int(self.uses[node][use])
            row = first // self.codes.shape[1]
            term = _term(int(self.slots[first]))
            if term.node != node or self.codes[row, column] >> _PLACES != other.node:
                continue  # a pair of the node with itself, which overlaps the one before
            if self.free_leaves[self.owner[row]] >= growth:
                self.free_leaves[self.owner[row]] -= growth
                term = AdderTerm(joined.node, term.shift + joined.shift, term.sign * joined.sign)
                self.slots[first], self.codes[row, column] = _code(term), self.empty
                placed.append(first)
        self.uses[joined.node] = np.array([*self.uses.get(joined.node, ()), *placed])
        return joined.node

    def sums(self) -> list[list[AdderTerm]]:
        found: list[list[AdderTerm]] = [[] for _ in self.free_leaves]
        for owner, codes in zip(self.owner, self.codes, strict=True):
            found[owner] += map(_term, codes[codes != self.empty].tolist())
        return found

    def _relative(self, node: int) -> Array:
        """For each use of the node, the terms that it may pair with, as seen from that use."""
        uses = self.uses[node]
        rows, own = uses // self.codes.shape[1], self.slots[uses, None]
        codes: Array = self.codes[rows]
        free = self.free_leaves[self.owner[rows], None]
        if free.min() < self.most_leaves:
            codes[abs(self.leaves[codes >> _PLACES] - self.leaves[node]) > free] = self.empty
        codes += _CENTRE - (own & (1 << _PLACES) - 2)
        codes ^= own & 1
        return codes
