"""Runs a real program in float32 with fake quantisation, and differentiates it in reverse mode."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, eye_array

from ...ir import Array, Expr, Op, Stage, Type
from ...ir.arithmetic import compute_node
from ...ir.domain import gather
from ...ir.expr import walk
from ...ir.match import is_static
from ..analysis.expressions import constant_value, reduced_dimensions
from ..analysis.structure import Structure
from .layers import Dense

_NUDGE = 1e-5  # the relative step of the central differences that differentiate functions


class Grid(NamedTuple):
    """The levels of a value: `scale` times the integers from `low` to `high`.

    All three arrays have the shape `(elements, 1)`.
    """

    scale: Array
    low: Array
    high: Array

    @property
    def bits(self) -> Array:
        return np.asarray(np.log2(self.high - self.low + 1))

    def round(self, value: Array) -> Array:
        scale, low, high = (x.astype(np.float32) for x in self)
        levels = np.rint(value / scale)
        return np.asarray(np.clip(levels, low, high, out=levels) * scale)

    def is_in_range(self, value: Array) -> Array:
        """Return where the value does not saturate."""
        low, high = ((x * self.scale).astype(np.float32) for x in (self.low - 0.5, self.high + 0.5))
        return np.asarray((value >= low) & (value <= high))


@dataclass
class ForwardPass:
    """What a pass over one batch computed, by value or stage. Rows are the last dimension."""

    exact: dict[str, Array] = field(default_factory=dict)  # each value before it is rounded
    values: dict[str, Array] = field(default_factory=dict)  # with one more element, of zero
    nodes: dict[str, dict[Expr, Array]] = field(default_factory=dict)
    patches: dict[str, Array] = field(default_factory=dict)
    # Filled by `backward`: each row's gradient with respect to each value, and each layer's sums.
    value_gradients: dict[str, Array] = field(default_factory=dict)
    sum_gradients: dict[str, Array] = field(default_factory=dict)


class Network:
    """A program as a function of one vector, which holds the parameters of all its `layers`.

    The `samples` give the mean that each layer's inputs are centred on.
    """

    def __init__(self, structure: Structure, samples: Sequence[Array]) -> None:
        self.program = structure.program
        self.layers: dict[str, Dense] = {}
        self.size = 0
        for name, product in structure.weighted.items():
            if Dense.fits(product):
                layer = self.layers[name] = Dense(product, structure, self.size)
                self.size = layer.part.stop
        sizes = {name: value.size for name, value in structure.values.items()}
        self._plans = [_StagePlan(s, self.layers.get(s.name), sizes) for s in self.program.stages()]
        self._scatters = {n: _scatter(x.reads, sizes[x.source]) for n, x in self.layers.items()}
        # For each value, the value whose format it has, and the matrix that gives each of its
        # elements as a mean of that one's.
        self.origins = {name: (name, csr_array(eye_array(size))) for name, size in sizes.items()}
        for plan in self._plans:
            if source := structure.format_origins.get(plan.stage.name):
                origin, shares = self.origins[source]
                self.origins[plan.stage.name] = origin, plan.shares() @ shares
        trace = self.forward(self.trained(), {}, to_columns(samples))
        for name, layer in self.layers.items():
            layer.centre = trace.patches[name][:, :-1].mean(2)

    def trained(self) -> Array:
        """Return the parameter vector of the model as it was trained."""
        return np.concatenate([layer.initial() for layer in self.layers.values()])

    def forward(
        self, parameters: Array, grids: Mapping[str, Grid], inputs: Sequence[Array]
    ) -> ForwardPass:
        """Run a batch of `(elements, rows)` inputs, and round each value that has a grid."""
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
            result = np.broadcast_to(nodes[plan.stage.value], (*plan.shape, rows))
            keep(name, result.reshape(-1, rows))
        return trace

    def outputs(self, trace: ForwardPass) -> Array:
        """Return the elements of all outputs, as `(elements, rows)`."""
        return np.concatenate([trace.values[o.source][:-1] for o in self.program.outputs])

    def backward(
        self, parameters: Array, grids: Mapping[str, Grid], trace: ForwardPass, directions: Array
    ) -> None:
        """Add to the trace each row's gradients of the dot product of `directions` and the outputs.

        Rounding passes gradients unchanged, except where it saturates (the straight-through
        estimator).
        """
        rows, gradients = directions.shape[1], trace.value_gradients
        gradients.update({name: np.zeros(x.shape, np.float32) for name, x in trace.exact.items()})
        ends = np.cumsum([len(gradients[output.source]) for output in self.program.outputs])
        for output, part in zip(self.program.outputs, np.split(directions, ends), strict=False):
            gradients[output.source] += part
        for plan in reversed(self._plans):
            name = plan.stage.name
            gradient = gradients[name]
            if name in grids:
                gradient = gradient * grids[name].is_in_range(trace.exact[name])
            found = plan.backward(trace.nodes[name], gradient.reshape(*plan.shape, rows), gradients)
            if layer := self.layers.get(name):
                sums = found[layer.product.node].reshape(-1, rows)[layer.writes]
                sums = trace.sum_gradients[name] = sums.reshape(*layer.shape[:2], -1)
                weights = layer.of(parameters)[..., :-1].astype(np.float32)
                by_term = (weights.swapaxes(1, 2) @ sums).reshape(-1, rows)
                gradients[layer.source] += self._scatters[name] @ by_term


def to_columns(batches: Sequence[Array]) -> list[Array]:
    """Transpose batches of `(rows, *shape)` into float32 arrays of `(elements, rows)`."""
    return [np.ascontiguousarray(x.reshape(len(x), -1).T, np.float32) for x in batches]


class _StagePlan:
    """Evaluates and differentiates one stage, apart from a layer's sum, which `Network` supplies.

    Arrays are over the stage's domain, with one more dimension for the rows.
    """

    def __init__(self, stage: Stage, layer: Dense | None, sizes: Mapping[str, int]) -> None:
        self.stage = stage
        self.shape = stage.shape + (1,) * len(stage.reduce_axes)
        self.order = np.argsort(layer.writes.ravel()) if layer else None
        self._reduced = reduced_dimensions(stage)
        given = layer and layer.product.node
        nodes = list(walk(stage.value, stop=lambda node: node is given or is_static(node)))
        self._constants = {
            node: constant_value(stage, node).astype(np.float32)[..., None]
            for node in nodes
            if is_static(node)
        }
        self._nodes = [n for n in nodes if n is not given and n not in self._constants]
        self._reads: dict[Expr, tuple[Array, csr_array]] = {}
        for node in self._nodes:
            if node.reads_value:
                size = sizes[str(node.load.source)]
                read = gather(replace(node.load, fill=-1), np.arange(size)[None], stage.domain)[0]
                self._reads[node] = np.array(read), _scatter(read, size)

    def forward(self, values: Mapping[str, Array], given: dict[Expr, Array]) -> dict[Expr, Array]:
        """Return the value of every node, from the program's values and the nodes `given`."""
        known = self._constants | given
        for node in self._nodes:
            args = [known[arg] for arg in node.args]
            if node.reads_value:
                read = self._reads[node][0]
                known[node] = values[str(node.load.source)][read]
                known[node][read < 0] = node.load.fill
            elif node.op in _REDUCTIONS:
                terms = self._broadcast_terms(args[0])
                known[node] = _REDUCTIONS[node.op].reduce(terms, self._reduced, keepdims=True)
            else:
                known[node] = _compute(node, args).astype(np.float32, copy=False)
        return known

    def backward(
        self, known: Mapping[Expr, Array], gradient: Array, value_gradients: dict[str, Array]
    ) -> dict[Expr, Array]:
        """Return every node's gradient, given the result's, and add to those of the values read."""
        gradients = {self.stage.value: _unbroadcast(gradient, known[self.stage.value].shape)}
        for node in reversed(self._nodes):
            gradient = gradients[node]
            if node.reads_value:
                flat = gradient.reshape(-1, gradient.shape[-1])
                value_gradients[str(node.load.source)] += self._reads[node][1] @ flat
            for position, arg in enumerate(node.args):
                if arg not in self._constants:
                    part = gradient * self._derivative(node, position, known)
                    part = _unbroadcast(part, known[arg].shape)
                    gradients[arg] = gradients[arg] + part if arg in gradients else part
        return gradients

    def shares(self) -> csr_array:
        """Return the matrix that gives each element as the mean of those that it reads.

        This is for a stage that only moves data, such as max pooling.
        """
        domain = [axis.size for axis in self.stage.domain]
        size = math.prod(self.shape)
        elements = _scatter(np.broadcast_to(np.arange(size).reshape(self.shape), domain), size)
        reads = [(np.broadcast_to(x, domain), m.shape[0]) for x, m in self._reads.values()]
        counts = reduce(add, (elements @ _scatter(*read).T for read in reads))
        return csr_array(counts / np.maximum(counts.sum(1), 1).astype(float)[:, None])

    def _broadcast_terms(self, term: Array) -> Array:
        """Broadcast a term along the reduction axes that it does not vary on."""
        sizes = [axis.size for axis in self.stage.reduce_axes]
        return np.broadcast_to(term, (*term.shape[: len(self.stage.axes)], *sizes, term.shape[-1]))

    def _derivative(self, node: Expr, position: int, known: Mapping[Expr, Array]) -> Array | float:
        """Return the partial derivative of a node with respect to its argument at `position`."""
        args = [known[arg] for arg in node.args]
        if node.op in (Op.ADD, Op.SUB):
            return -1.0 if position and node.op is Op.SUB else 1.0
        if node.op is Op.MUL:
            return args[1 - position]
        if node.op in (Op.MAX, Op.MIN):
            return np.asarray(args[position] == known[node])
        if node.op is Op.SUM:
            return self._broadcast_terms(np.ones((1,) * args[0].ndim, np.float32))
        if node.op in _REDUCTIONS:
            chosen = self._broadcast_terms(args[0] == known[node])
            return np.asarray(chosen / chosen.sum(self._reduced, np.float32, keepdims=True))
        if node.op is Op.SELECT:
            return np.asarray((args[0] != 0) == (position == 1)) if position else 0.0
        if node.type is not node.args[0].type or node.op in (Op.FLOOR, Op.ROUND):
            return 0.0
        at = args[position].astype(np.float64)
        nudge = _NUDGE * (np.abs(at) + 1e-3)
        before, after = args[:position], args[position + 1 :]
        low, high = (_compute(node, [*before, x, *after]) for x in (at - nudge, at + nudge))
        return np.asarray(np.nan_to_num((high - low) / (2 * nudge)), np.float32)


_REDUCTIONS: dict[Op, np.ufunc] = {Op.SUM: np.add, Op.LARGEST: np.maximum, Op.SMALLEST: np.minimum}


def _compute(node: Expr, args: Sequence[Array]) -> Array:
    """Apply a node's operation to float arrays, which stand for its integer arguments too."""
    if node.op in (Op.MAX, Op.MIN):  # several times quicker than IEEE's rules for ties
        return np.asarray((np.maximum if node.op is Op.MAX else np.minimum)(*args))
    pairs = zip(node.args, args, strict=True)
    return compute_node(
        node, [x.astype(np.int64) if arg.type is Type.INT else x for arg, x in pairs]
    )


def _unbroadcast(array: Array, shape: tuple[int, ...]) -> Array:
    """Sum a gradient over the dimensions along which a value of `shape` was broadcast."""
    spread = tuple(d for d, size in enumerate(shape) if size < array.shape[d])
    return np.broadcast_to(array.sum(spread, keepdims=True) if spread else array, shape)


def _scatter(reads: Array, size: int) -> csr_array:
    """Return the transpose of the gather `reads` from `size` elements, where -1 is padding."""
    (inside,) = np.nonzero(reads.ravel() >= 0)
    ones = np.ones(len(inside), np.float32)
    return csr_array((ones, (reads.ravel()[inside], inside)), (size, reads.size))
