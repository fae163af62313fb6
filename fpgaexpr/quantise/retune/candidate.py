"""A design in the making: its parameters and grids, and what each part of it costs in LUTs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import copy

import numpy as np

from ...ir import Array
from ...ir.affine import extent
from ..allocate.problem import Problem
from ..choices import Choices, FixedFormat, Weights
from .grids import TunedValue, values
from .layers import Dense
from .network import ForwardPass, Grid, Network
from .probes import Probes

_ADDERS_PER_DIGIT = 0.8  # after sharing
_NEURON_LUTS = 25  # for its bias, its last subtraction and its clamp
_OTHER_READER = 4  # adders, for each point of a stage that is no layer
_CLAMP_LUTS = 1.5  # for each bit of a value, whoever reads it
_MOST_SHIFT, _LARGEST_WEIGHT = 32, 2.0**40


class Candidate:
    """Vectors here have an entry for each of the network's parameters."""

    def __init__(self, problem: Problem, network: Network, start: Choices, roomy: bool) -> None:
        self.network, self._structure, self._start = network, problem.structure, start
        self._values = values(problem, network, start.formats, roomy)
        self.parameters = network.trained()
        self.is_weight = self._each(lambda layer: np.arange(layer.shape[2]) < layer.shape[2] - 1)
        self.free = (self.parameters != 0) | ~self.is_weight
        self.digits = 1.5 * self.open  # expected of a free weight, counted for a fixed one
        self.grain = np.zeros(network.size)  # the error in each weight that is worth one digit
        self.boost = 0.0  # the share of each lead that the fit adds to its target

    def copy(self) -> Candidate:
        twin = copy(self)
        twin.parameters, twin.free = self.parameters.copy(), self.free.copy()
        twin._values = {name: copy(value) for name, value in self._values.items()}
        return twin

    @property
    def open(self) -> Array:
        """The weights that are not fixed yet."""
        return np.asarray(self.free & self.is_weight)

    @property
    def units(self) -> Array:
        """The values for which the weights are shifts, up to powers of two."""
        return self._each(lambda layer: self._scale(layer) / self._term_steps(layer))

    @property
    def luts(self) -> float:
        """Roughly, and before any bits are dropped; good enough to rank designs."""
        return float(self.digits @ self.digit_luts() + (self.digits > 0) @ self.neuron_luts())

    def trace(self, probes: Probes) -> ForwardPass:
        trace = self.network.forward(self.parameters, self._grids, probes.inputs)
        self.network.backward(self.parameters, self._grids, trace, probes.directions)
        return trace

    def errors(self, probes: Probes) -> Array:
        def errors(batch: Probes) -> Array:
            trace = self.network.forward(self.parameters, self._grids, batch.inputs)
            return batch.errors(self.network.outputs(trace))

        return np.concatenate([errors(batch) for batch in probes.batches()]).astype(float)

    def choose_grids(self, trace: ForwardPass, price: float, settled: bool) -> None:
        for name, adders in self._fan_outs().items():
            prices = price * (adders[:, None] + _CLAMP_LUTS)
            self._values[name].choose(trace.exact[name], trace.by_value[name] ** 2, prices, settled)

    def digit_luts(self) -> Array:
        def luts(layer: Dense) -> Array:
            bits = self._read(layer, lambda value: value.grid.bits + 1).sum(2)[:, None]
            return _with_bias(_ADDERS_PER_DIGIT * np.maximum(bits, 1))

        return self._each(luts)

    def neuron_luts(self) -> Array:
        """Each weight's share of the neurons at its ends, which go with their last weight."""

        def shares(layer: Dense) -> Array:
            alive = layer.of(self.digits) > 0
            reader, writer = (1 / alive.sum(axis, keepdims=True).clip(1) for axis in (2, 1))
            hidden = layer.source not in self._structure.inputs
            return np.asarray(_NEURON_LUTS / 2 * layer.positions * (reader + hidden * writer))

        return self._each(shares)

    def choices(self) -> Choices:
        used = self._fan_outs()
        formats = {name: value.format(used[name] > 0) for name, value in self._values.items()}
        weights = {name: self._weights(x, formats) for name, x in self.network.layers.items()}
        return Choices(formats, self._start.weight_bits, weights)

    @property
    def _grids(self) -> dict[str, Grid]:
        return {name: value.grid for name, value in self._values.items()}

    def _weights(self, layer: Dense, formats: Mapping[str, FixedFormat]) -> Weights:
        parameters, scale = layer.of(self.parameters), self._scale(layer)
        real = parameters[..., :-1]
        ratios, shift = real * self._term_steps(layer)[..., :-1] / scale, 0
        while shift < _MOST_SHIFT and not np.allclose(ratios, np.rint(ratios), 0, 1e-6):
            ratios, scale, shift = 2 * ratios, scale / 2, shift + 1
        integers = np.rint(ratios).clip(-_LARGEST_WEIGHT, _LARGEST_WEIGHT).astype(np.int64)

        zeros = self._read(layer, lambda v: np.broadcast_to(formats[v.name].zero, v.shape))
        zeros = np.take_along_axis(zeros, layer.reads.argmax(2)[..., None], 2).swapaxes(1, 2)
        bias = layer.product.bias + parameters[..., -1] - (real * layer.centre[:, None]).sum(2)
        bias = bias / scale[..., 0] - (integers * zeros).sum(2)
        return Weights(integers, scale[..., 0], bias)

    def _each(self, figures: Callable[[Dense], Array]) -> Array:
        """One vector from each layer's figures, which broadcast to its parameters."""
        layers = self.network.layers.values()
        return np.concatenate([np.broadcast_to(figures(x), x.shape).ravel() for x in layers])

    def _read(self, layer: Dense, figures: Callable[[TunedValue], Array]) -> Array:
        """A figure of the value that the layer reads, for each term at each position."""
        origin, shares = self.network.origins[layer.source]
        return np.asarray(np.append(shares @ figures(self._values[origin]).ravel(), 0)[layer.reads])

    def _term_steps(self, layer: Dense) -> Array:
        steps = self._read(layer, lambda value: value.grid.step).max(2)[:, None]
        return _with_bias(np.where(steps, steps, 1))

    def _scale(self, layer: Dense) -> Array:
        return np.asarray(self._values[layer.name].grid.step[layer.writes[..., 0]])

    def _fan_outs(self) -> dict[str, Array]:
        """The adders that each element of each value feeds."""
        found = {name: np.zeros(len(value.grid.step)) for name, value in self._values.items()}
        for name, adders in found.items():
            for stage, node in self._structure.reads(name):
                layer = self.network.layers.get(stage.name)
                if layer and layer.product.operand is node:
                    digits = layer.of(self.digits)[..., :-1].sum(1)[..., None]
                    each = np.zeros(self._structure.values[layer.source].size + 1)
                    np.add.at(each, layer.reads, _ADDERS_PER_DIGIT * digits)
                    adders += np.asarray(self.network.origins[layer.source][1].T @ each[:-1])
                else:
                    adders += _OTHER_READER * extent(stage.domain) / len(adders)
        return found


def _with_bias(figures: Array) -> Array:
    return np.pad(figures, ((0, 0), (0, 0), (0, 1)), constant_values=1)
