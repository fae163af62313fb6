"""A real program in float32, forwards with its values on their grids, and backwards."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add

import numpy as np
from scipy.sparse import csr_array, eye_array

from ...ir import Array, Expr, Op, Stage, Type
from ...ir.arithmetic import compute
from ...ir.domain import gather
from ...ir.expr import walk
from ..analysis.expressions import constant_value, is_constant
from ..analysis.structure import Structure
from .layers import Dense

_NUDGE = 1e-5  # for derivatives by differences


@dataclass(frozen=True, eq=False)
class Grid:
    """Each element is `step` times a whole number from `low` to `high`. All are `(elements, 1)`."""

    step: Array
    low: Array
    high: Array

    @property
    def bits(self) -> Array:
        return np.asarray(np.log2(self.high - self.low + 1))

    def round(self, value: Array) -> Array:
        step, low, high = (x.astype(np.float32) for x in (self.step, self.low, self.high))
        levels = np.rint(value / step)
        return np.asarray(np.clip(levels, low, high, out=levels) * step)

    def holds(self, value: Array) -> Array:
        """Where the value does not saturate."""
        low, high = ((x * self.step).astype(np.float32) for x in (self.low - 0.5, self.high + 0.5))
        return np.asarray((value >= low) & (value <= high))


@dataclass
class ForwardPass:
    """One batch. Rows are the last dimension of every array."""

    exact: dict[str, Array] = field(default_factory=dict)  # each value before it is rounded
    values: dict[str, Array] = field(default_factory=dict)  # with one more element, of zero
    nodes: dict[str, dict[Expr, Array]] = field(default_factory=dict)
    patches: dict[str, Array] = field(default_factory=dict)
    # Derivatives of each row's result: by each value, and by each layer's sums.
    by_value: dict[str, Array] = field(default_factory=dict)
    by_sum: dict[str, Array] = field(default_factory=dict)


class Network:
    def __init__(self, structure: Structure, samples: Sequence[Array]) -> None:
        self.program = structure.program
        self.layers: dict[str, Dense] = {}
        self.size = 0
        for name, product in structure.weighted.items():
            if Dense.fits(product):
                layer = self.layers[name] = Dense(product, structure, self.size)
                self.size = layer.part.stop
        self._plans = [_Plan(s, self.layers.get(s.name), structure) for s in self.program.stages()]
        self._spreads = {
            name: _spread(layer.reads, structure.values[layer.source].size)
            for name, layer in self.layers.items()
        }
        # For each value, the share that each of its elements takes from each of its origin's.
        self.origins = {
            name: (name, csr_array(eye_array(v.size))) for name, v in structure.values.items()
        }
        for plan in self._plans:
            if source := structure.follows.get(plan.stage.name):
                origin, shares = self.origins[source]
                self.origins[plan.stage.name] = origin, plan.shares() @ shares
        trace = self.forward(self.trained(), {}, columns(samples))
        for name, layer in self.layers.items():
            layer.centre = trace.patches[name][:, :-1].mean(2)

    def trained(self) -> Array:
        return np.concatenate([layer.initial() for layer in self.layers.values()])

    def forward(
        self, parameters: Array, grids: Mapping[str, Grid], inputs: Sequence[Array]
    ) -> ForwardPass:
        trace, rows = ForwardPass(), inputs[0].shape[1]

        def keep(name: str, value: Array) -> None:
            trace.exact[name] = value
            kept = trace.values[name] = np.zeros((len(value) + 1, rows), np.float32)
            kept[:-1] = grids[name].round(value) if name in grids else value

        for source, value in zip(self.program.inputs, inputs, strict=True):
            keep(source.name, value)
        for plan in self._plans:
            name, given = plan.stage.name, {}
            if layer := self.layers.get(name):
                patches = trace.patches[name] = layer.patches(trace.values[layer.source])
                sums = (layer.of(parameters).astype(np.float32) @ patches).reshape(-1, rows)
                given[layer.product.node] = sums[plan.order].reshape(*plan.shape, rows)
            nodes = trace.nodes[name] = plan.forward(trace.values, given)
            keep(
                name,
                np.broadcast_to(nodes[plan.stage.value], (*plan.shape, rows)).reshape(-1, rows),
            )
        return trace

    def outputs(self, trace: ForwardPass) -> Array:
        return np.concatenate([trace.values[o.source][:-1] for o in self.program.outputs])

    def backward(
        self, parameters: Array, grids: Mapping[str, Grid], trace: ForwardPass, directions: Array
    ) -> None:
        """Add to the trace the derivatives of `directions` times the outputs, row by row."""
        rows, pulls = directions.shape[1], trace.by_value
        pulls.update({name: np.zeros(x.shape, np.float32) for name, x in trace.exact.items()})
        ends = np.cumsum([len(pulls[output.source]) for output in self.program.outputs])
        for output, part in zip(self.program.outputs, np.split(directions, ends), strict=False):
            pulls[output.source] += part
        for plan in reversed(self._plans):
            name = plan.stage.name
            pull = (
                pulls[name] * grids[name].holds(trace.exact[name]) if name in grids else pulls[name]
            )
            found = plan.backward(trace.nodes[name], pull.reshape(*plan.shape, rows), pulls)
            if layer := self.layers.get(name):
                sums = found[layer.product.node].reshape(-1, rows)[layer.writes]
                sums = trace.by_sum[name] = sums.reshape(*layer.shape[:2], -1)
                weights = layer.of(parameters)[..., :-1].astype(np.float32)
                pulls[layer.source] += self._spreads[name] @ (
                    weights.swapaxes(1, 2) @ sums
                ).reshape(-1, rows)


def columns(batches: Sequence[Array]) -> list[Array]:
    """Batches of `(rows, *shape)` as `(elements, rows)`."""
    return [np.ascontiguousarray(x.reshape(len(x), -1).T, np.float32) for x in batches]


class _Plan:
    """One stage's nodes, but for what lies under a layer's sum, over its domain and the rows."""

    def __init__(self, stage: Stage, layer: Dense | None, structure: Structure) -> None:
        self.stage = stage
        self.shape = stage.shape + (1,) * len(stage.reduce_axes)
        self.order = np.argsort(layer.writes.ravel()) if layer else None
        self._reduced = tuple(range(len(stage.axes), len(stage.domain)))
        given = layer and layer.product.node
        nodes = list(walk(stage.value, stop=lambda node: node is given or is_constant(node)))
        self._constants = {
            node: constant_value(stage, node).astype(np.float32)[..., None]
            for node in nodes
            if is_constant(node)
        }
        self._nodes = [n for n in nodes if n is not given and n not in self._constants]
        self._reads: dict[Expr, tuple[Array, csr_array]] = {}
        for node in self._nodes:
            if node.reads_value:
                size = structure.values[str(node.load.source)].size
                read = gather(replace(node.load, fill=-1), np.arange(size)[None], stage.domain)[0]
                self._reads[node] = np.array(read), _spread(read, size)

    def forward(self, values: Mapping[str, Array], given: dict[Expr, Array]) -> dict[Expr, Array]:
        known = self._constants | given
        for node in self._nodes:
            args = [known[arg] for arg in node.args]
            if node.reads_value:
                read = self._reads[node][0]
                known[node] = values[str(node.load.source)][read]
                known[node][read < 0] = node.load.fill
            elif node.op in _REDUCTIONS:
                known[node] = _REDUCTIONS[node.op](
                    self._whole(args[0]), self._reduced, keepdims=True
                )
            else:
                known[node] = _compute(node, args).astype(np.float32, copy=False)
        return known

    def backward(
        self, known: Mapping[Expr, Array], pull: Array, by_value: dict[str, Array]
    ) -> dict[Expr, Array]:
        pulls = {self.stage.value: _summed(pull, known[self.stage.value].shape)}
        for node in reversed(self._nodes):
            pull = pulls[node]
            if node.reads_value:
                by_value[str(node.load.source)] += self._reads[node][1] @ pull.reshape(
                    -1, pull.shape[-1]
                )
            for position, arg in enumerate(node.args):
                if arg not in self._constants:
                    part = _summed(pull * self._slope(node, position, known), known[arg].shape)
                    pulls[arg] = pulls[arg] + part if arg in pulls else part
        return pulls

    def shares(self) -> csr_array:
        """For a stage that only moves values: each element as the mean of those that it reads."""
        domain = [axis.size for axis in self.stage.domain]
        size = math.prod(self.shape)
        elements = _spread(np.broadcast_to(np.arange(size).reshape(self.shape), domain), size)
        counts = reduce(
            add,
            (
                elements @ _spread(np.broadcast_to(read, domain), spread.shape[0]).T
                for read, spread in self._reads.values()
            ),
        )
        return csr_array(counts / np.maximum(counts.sum(1), 1).astype(float)[:, None])

    def _whole(self, term: Array) -> Array:
        sizes = [axis.size for axis in self.stage.reduce_axes]
        return np.broadcast_to(term, (*term.shape[: len(self.stage.axes)], *sizes, term.shape[-1]))

    def _slope(self, node: Expr, position: int, known: Mapping[Expr, Array]) -> Array | float:
        args = [known[arg] for arg in node.args]
        if node.op in (Op.ADD, Op.SUB):
            return -1.0 if position and node.op is Op.SUB else 1.0
        if node.op is Op.MUL:
            return args[1 - position]
        if node.op in (Op.MAX, Op.MIN):
            return np.asarray(args[position] == known[node])
        if node.op is Op.SUM:
            return self._whole(np.ones((1,) * args[0].ndim, np.float32))
        if node.op in _REDUCTIONS:
            chosen = self._whole(args[0] == known[node])
            return np.asarray(chosen / chosen.sum(self._reduced, np.float32, keepdims=True))
        if node.op is Op.SELECT:
            return np.asarray((args[0] != 0) == (position == 1)) if position else 0.0
        if node.type is not node.args[0].type or node.op in (Op.FLOOR, Op.ROUND):
            return 0.0
        at = args[position].astype(np.float64)
        nudge = _NUDGE * (np.abs(at) + 1e-3)
        ends = [
            _compute(node, [*args[:position], x, *args[position + 1 :]])
            for x in (at - nudge, at + nudge)
        ]
        return np.asarray(np.nan_to_num((ends[1] - ends[0]) / (2 * nudge)), np.float32)


_REDUCTIONS: dict[Op, Callable[..., Array]] = {
    Op.SUM: np.sum,
    Op.LARGEST: np.max,
    Op.SMALLEST: np.min,
}


def _compute(node: Expr, args: Sequence[Array]) -> Array:
    if node.op in (Op.MAX, Op.MIN):  # several times quicker than IEEE's rules for ties
        return np.asarray((np.maximum if node.op is Op.MAX else np.minimum)(*args))
    whole = [
        x.astype(np.int64) if arg.type is Type.INT else x
        for arg, x in zip(node.args, args, strict=True)
    ]
    return compute(node, whole)


def _summed(array: Array, shape: tuple[int, ...]) -> Array:
    """The reverse of broadcasting from `shape`."""
    spread = tuple(d for d, size in enumerate(shape) if size < array.shape[d])
    return np.broadcast_to(array.sum(spread, keepdims=True) if spread else array, shape)


def _spread(reads: Array, size: int) -> csr_array:
    """The matrix that adds what was read back onto the elements that it came from."""
    (inside,) = np.nonzero(reads.ravel() >= 0)
    ones = np.ones(len(inside), np.float32)
    return csr_array((ones, (reads.ravel()[inside], inside)), (size, reads.size))
