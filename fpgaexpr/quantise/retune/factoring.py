"""A layer's integer sums as stages of shared adders, and one short sum of those for each output."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...ir import Affine, Array, Axis, Expr, Indirect, Load, Op, Stage, Table, Type
from ...ir.expr import apply, element, load, replace_nodes
from ...ir.names import Namer
from ...ir.types import strides
from ...passes.adders import AdderTerm, Graph, share_briefly
from .layers import Dense


class Factored:
    """Each element of the stage sums `gains * slots[picks]`, up to a constant.

    The slots are the elements of the layer's input, and then the shared adders, all unsigned.
    """

    def __init__(
        self,
        stage: Stage,
        layer: Dense,
        integers: Array,
        ranges: Sequence[tuple[int, int]],
        namer: Namer,
        compressed: bool,
    ) -> None:
        self._stage, self._last = stage, (layer.source, len(ranges))
        graph = self._graph = Graph(ranges)
        digits: list[list[AdderTerm]] = [[]] * layer.writes.size
        for (g, o, p), written in np.ndenumerate(layer.writes):
            weights: Counter[int] = Counter()
            for read, weight in zip(
                layer.reads[g, :, p].tolist(), integers[g, o].tolist(), strict=True
            ):
                weights[read] += weight
            del weights[-1]
            digits[written] = graph.digits(weights)
        rows = [list(map(self._plain, row)) for row in share_briefly(graph, digits, compressed)]
        adders = [n for n, node in enumerate(graph.nodes) if node.op is Op.ADD]
        self._nodes = [*range(len(ranges)), *sorted(adders, key=lambda n: graph.nodes[n].depth)]
        self._slots = {node: slot for slot, node in enumerate(self._nodes)}
        self.bits = np.array([graph.nodes[n].bits for n in self._nodes])
        self.picks, self.gains = self._tables(rows, max(2, *map(len, rows)))
        # Each level holds the one before it, and then its own adders.
        self._levels: list[Stage] = []
        for depth in range(1, graph.nodes[self._nodes[-1]].depth + 1):
            self._add_level(namer.derived(stage.name, "shared"), depth)

    def slots(self, stored: Array) -> Array:
        """Their values, from those of the input. Rows are the last dimension."""
        nodes = [self._graph.nodes[n] for n in self._nodes]
        return np.array([x.offset + [*x.weights.values()] @ stored[[*x.weights]] for x in nodes])

    def stages(self, dropped: Array, offsets: Array) -> list[Stage]:
        """In place of the stage, with `offsets` added and low bits dropped from each term."""
        stage, term = self._stage, Axis("term", self.picks.shape[1])
        name, axes = stage.name, (*stage.axes, term)
        read = self._read(name, axes, self.picks) >> _table(name, "dropped", axes, dropped)
        total = apply(Op.SUM, _table(name, "gain", axes, self.gains << dropped) * read)
        total += _table(name, "offset", stage.axes, offsets)
        value = replace_nodes(stage.value, {stage.reductions[0]: total})
        return [*self._levels, replace(stage, reduce_axes=(term,), value=value)]

    def _add_level(self, name: str, depth: int) -> None:
        nodes = self._graph.nodes
        held = [n for n in self._nodes if nodes[n].depth <= depth]
        sums = [
            list(map(self._plain, nodes[n].args)) if nodes[n].depth == depth else [AdderTerm(n)]
            for n in held
        ]
        offsets = [
            nodes[n].offset - sum(map(self._graph.offset, terms))
            for n, terms in zip(held, sums, strict=True)
        ]
        axes = (Axis("i", len(held)),)
        picks, gains = self._tables(sums, 2)
        left, right = (
            _table(name, f"{side}_gain", axes, gains[:, i])
            * self._read(f"{name}_{side}", axes, picks[:, i])
            for i, side in enumerate(["left", "right"])
        )
        value = left + right + _table(name, "offset", axes, np.array(offsets))
        self._levels.append(Stage(name, axes, (), value, self._stage.layer))
        self._last = name, len(held)

    def _plain(self, term: AdderTerm) -> AdderTerm:
        """The same up to a constant, on an input or an adder itself and not on its inverse."""
        while (node := self._graph.nodes[term.node]).op in (Op.AND, Op.XOR):
            term = AdderTerm(node.args[0].node, term.shift, term.sign * node.args[0].sign)
        return term

    def _tables(self, sums: list[list[AdderTerm]], width: int) -> tuple[Array, Array]:
        """The slot and the gain of each term, padded with gains of zero."""
        picks, gains = np.zeros((2, len(sums), width), np.int64)
        for i, terms in enumerate(sums):
            for j, term in enumerate(terms):
                picks[i, j], gains[i, j] = self._slots[term.node], term.sign << term.shift
        return picks, gains

    def _read(self, stem: str, axes: tuple[Axis, ...], picks: Array) -> Expr:
        steps = strides(tuple(axis.size for axis in axes))
        position = sum((Affine.of(a) * step for a, step in zip(axes, steps, strict=True)), Affine())
        name, size = self._last
        pick = Indirect(
            Table(f"{stem.replace('_out', '')}_pick", picks.ravel(), Type.INT), position
        )
        return load(Load.of(name, (size,), [pick.substitute({})]), Type.INT)


def _table(stem: str, role: str, axes: tuple[Axis, ...], data: Array) -> Expr:
    shaped = data.reshape([axis.size for axis in axes])
    return element(Table(f"{stem.removesuffix('_out')}_{role}", shaped, Type.INT), *axes)
