"""Greedy elimination of common subexpressions: pairs of terms that recur become shared adders.

Taking out a pair never makes an older pair more frequent. So each node waits in a heap under the
saving of its best pair when last counted, and is counted again only when it comes to the top.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence

import numpy as np

from ...ir import Array
from .graph import AdderGraph, AdderTerm

_LONGEST_ROW = 256  # terms; longer sums are searched in pieces, which keeps the time linear
_LOW_BITS = 10  # bits of a term's code for its shift and its sign
_CENTRE = 1 << _LOW_BITS - 1  # added to a difference of codes, so that it is never negative
_RIVALS_SCALE = 10  # the count of rival pairs that costs half a bit; no count costs a full one


def share_pairs(
    graph: AdderGraph,
    sums: Sequence[Sequence[AdderTerm]],
    depth: int,
    deepest_shared: int,
    seed: int = 0,
    luts_per_bit: float = 1,
) -> list[list[AdderTerm]]:
    """Return the same sums, up to constants, in fewer terms that `depth` adder levels can total.

    The shared adders are added to `graph`, and none is more than `deepest_shared` levels deep.
    `seed` varies how ties are broken. `luts_per_bit` is what the terms that are left will cost.
    """
    table = _TermTable(graph, sums, depth, deepest_shared, seed)
    heap = [(-np.inf, node) for node in sorted(table.uses)]
    while heap:
        _, node = heapq.heappop(heap)
        saving, partner = table.best_partner(node, luts_per_bit)
        if saving <= 0:
            continue
        if not heap or saving >= -heap[0][0]:
            heapq.heappush(heap, (-saving, table.extract_pair(node, partner)))
        heapq.heappush(heap, (-saving, node))
    return table.sums()


def _encode(term: AdderTerm) -> int:
    """Pack a term into one integer: its node, then its shift, then a bit for a negative sign."""
    return term.node << _LOW_BITS | term.shift << 1 | (term.sign < 0)


def _decode(code: int) -> AdderTerm:
    return AdderTerm(code >> _LOW_BITS, (code & (1 << _LOW_BITS) - 1) >> 1, -1 if code & 1 else 1)


class _TermTable:
    """The terms of all sums as an array of codes, with a row for each piece of a sum.

    `owner` gives each row's sum, `slots` is the array flattened, and `uses` gives each node's
    slots. `empty` is the code of a vacant slot. `rivals` is how many repeated pairs a node has for
    each use.
    """

    def __init__(
        self,
        graph: AdderGraph,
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
                rows.setdefault((i, piece[term.node]), []).append(_encode(term))
        self.owner = np.array([i for i, _ in rows], np.intp)

        # A join adds at most two nodes and removes a term. A node of no bits is never paired.
        spare = len(graph.nodes) + 2 * sum(map(len, sums))
        self.empty = spare << _LOW_BITS
        self.bits = np.zeros(spare + 1, np.int64)
        self.bits[nodes] = [graph.nodes[node].bits for node in nodes]
        # Terms fit in a tree of depth d if their leaves, 2**depth each, number at most 2**d.
        self.leaves = np.ones(spare + 1, np.int64)
        self.free_leaves = np.array([(1 << depth) - len(terms) - 1 for terms in sums])
        self.most_leaves = 1
        self.rivals = np.zeros(spare + 1)
        self.tie_breaks = np.random.default_rng(seed).uniform(1, 1 + min(seed, 1), spare + 1)

        shape = len(rows), max(map(len, rows.values()), default=0)
        self.codes = np.full(shape, self.empty, np.int32 if self.empty < 1 << 30 else np.int64)
        uses: dict[int, list[int]] = {node: [] for node in nodes}
        for row, codes in enumerate(rows.values()):
            self.codes[row, : len(codes)] = codes
            for slot, code in enumerate(codes, row * shape[1]):
                uses[code >> _LOW_BITS].append(slot)
        self.slots = self.codes.reshape(-1)
        self.uses = {node: np.array(slots) for node, slots in uses.items()}

    def best_partner(self, node: int, luts_per_bit: float) -> tuple[float, int]:
        """Return the LUTs saved by sharing the node's best pair, and the partner's code."""
        uses = self.uses[node]
        uses = self.uses[node] = uses[self.slots[uses] >> _LOW_BITS == node]
        if len(uses) < 2:
            return 0, 0
        codes = self._relative(node).reshape(-1)
        codes.sort()
        codes = codes[: codes.searchsorted(self.empty)]
        repeats = codes[1:][codes[1:] == codes[:-1]]
        if not len(repeats):
            return 0, 0
        # Equal codes are neighbours, so the last of each run counts all its repeats.
        count = np.arange(1, len(repeats) + 1) - repeats.searchsorted(repeats)
        others, shifts = repeats >> _LOW_BITS, ((repeats & (1 << _LOW_BITS) - 1) - _CENTRE) >> 1
        overlap = np.minimum(self.bits[node], self.bits[others] + shifts) - np.maximum(shifts, 0)
        # Among equal savings, take the pair whose nodes are in the fewest other pairs.
        self.rivals[node] = len(repeats) / len(uses) * self.tie_breaks[node]
        rivals = self.rivals[node] + self.rivals[others]
        # Each of the pair's `count + 1` uses saves the overlap, and the shared adder costs it once.
        # Where bits are cheap, the one that the adder's carry adds is not made up for.
        removed = overlap - 1 if luts_per_bit < 1 else overlap
        saved = (count + 1) * removed * luts_per_bit - overlap
        saving = np.where(overlap > 0, saved, 0) - rivals / (rivals + _RIVALS_SCALE)
        saving[(others == node) & (shifts <= 0)] = 0
        best = saving.argmax()
        return float(saving[best]), int(repeats[best])

    def extract_pair(self, node: int, partner: int) -> int:
        """Replace the pair with a new node wherever the depth allows it, and return that node."""
        other = _decode(partner)
        other = other._replace(shift=other.shift - _CENTRE // 2)
        joined = self.graph.join(AdderTerm(node), other)
        new = self.graph.nodes[joined.node]
        self.bits[joined.node] = new.bits if new.depth < self.deepest_shared else 0
        self.leaves[joined.node] = 1 << new.depth
        self.most_leaves = max(self.most_leaves, 1 << new.depth)
        growth = abs(self.leaves[node] - self.leaves[other.node])
        placed = []
        for use, column in zip(*np.nonzero(self._relative(node) == partner), strict=True):
            first = int(self.uses[node][use])
            row = first // self.codes.shape[1]
            term = _decode(int(self.slots[first]))
            if term.node != node or self.codes[row, column] >> _LOW_BITS != other.node:
                continue  # a pair of the node with itself, which overlaps the one before
            if self.free_leaves[self.owner[row]] >= growth:
                self.free_leaves[self.owner[row]] -= growth
                term = AdderTerm(joined.node, term.shift + joined.shift, term.sign * joined.sign)
                self.slots[first], self.codes[row, column] = _encode(term), self.empty
                placed.append(first)
        self.uses[joined.node] = np.array([*self.uses.get(joined.node, ()), *placed])
        return joined.node

    def sums(self) -> list[list[AdderTerm]]:
        """Return the terms that each sum has now."""
        found: list[list[AdderTerm]] = [[] for _ in self.free_leaves]
        for owner, codes in zip(self.owner, self.codes, strict=True):
            found[owner] += map(_decode, codes[codes != self.empty].tolist())
        return found

    def _relative(self, node: int) -> Array:
        """Return, for each use of the node, the codes of its row relative to that use.

        Shifts become differences, offset by `_CENTRE`, and signs become products. So one pair has
        one code wherever it occurs. A term that would make the sum's tree too deep is left out.
        """
        uses = self.uses[node]
        rows, own = uses // self.codes.shape[1], self.slots[uses, None]
        codes: Array = self.codes[rows]
        free = self.free_leaves[self.owner[rows], None]
        if free.min() < self.most_leaves:
            codes[abs(self.leaves[codes >> _LOW_BITS] - self.leaves[node]) > free] = self.empty
        codes += _CENTRE - (own & (1 << _LOW_BITS) - 2)
        codes ^= own & 1
        return codes
