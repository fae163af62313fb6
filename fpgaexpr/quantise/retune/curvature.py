"""How the error grows around the present parameters, and fixing them one by one under it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.linalg import lapack

from ...ir import Array
from .layers import Dense
from .network import ForwardPass, Network

# The curvature is that of a linear model, in which scaling a neuron's inputs down and its outputs
# up is free even when nothing is left. This share of each neuron's own change always counts.
_NEURON_DAMPING = 0.01
# And this share of what a weight would count if its neuron were never off or saturated.
_WEIGHT_DAMPING = 2e-4

# From the positions of some parameters, their values, and the squared change in each that adds 1
# to the error: each one's place in the queue (infinity keeps it out), and the value that it gets.
Rule = Callable[[Array, Array, Array], tuple[Array, Array]]


@dataclass(frozen=True, eq=False)
class CurvatureBlock:
    """Some parameters, and the inverse of the Gauss-Newton matrix of the mean square error."""

    members: Array
    inverse: Array

    def fix(self, parameters: Array, open: Array, rule: Rule, most: int) -> Array:
        """Fix up to `most` of the `open` members by the rule, and return their positions.

        After each, all the others move so as to make up for it (Optimal Brain Surgeon).
        """
        values, slack = parameters[self.members], np.diag(self.inverse).copy()
        waiting = open[self.members]
        factors = np.zeros((most, len(values)), np.float32)
        scale, least = np.sqrt(slack), 1e-6 * slack
        fixed: dict[int, float] = {}
        for turn in range(most):
            (left,) = np.nonzero(waiting)
            if not left.size:
                break
            places, targets = rule(self.members[left], values[left], np.maximum(slack, least)[left])
            if places.min() == np.inf:
                break
            i, target = int(left[places.argmin()]), targets[places.argmin()]
            column = self.inverse[i] - (factors[:turn, i] @ factors[:turn]) * (scale * scale[i])
            if column[i] > 1e-6 * self.inverse[i, i]:
                values -= column * ((values[i] - target) / column[i])
                factors[turn] = column / np.sqrt(column[i]) / scale
                slack -= column**2 / column[i]
            waiting[i], fixed[i] = False, target
        values[list(fixed)] = list(fixed.values())
        parameters[self.members] = values
        return self.members[list(fixed)]


def blocks(
    network: Network, trace: ForwardPass, free: Array, pulls: Array, size: int
) -> list[CurvatureBlock]:
    """The free parameters in blocks of about `size`. `pulls` adds to the matrix's diagonal."""
    neurons = [n for layer in network.layers.values() for n in _neurons(layer, trace, free)]
    ends = np.cumsum([len(neuron.members) for neuron in neurons])
    owner = (ends - 1) * -(-ends[-1] // size) // ends[-1]
    groups = ([n for n, o in zip(neurons, owner, strict=True) if o == b] for b in np.unique(owner))
    return [_block(group, pulls) for group in groups]


@dataclass(frozen=True, eq=False)
class _Neuron:
    members: Array
    by_sum: Array  # (positions, rows)
    patches: Array  # (terms, positions, rows), of which `terms` picks the members'
    terms: Array
    damping: Array


def _neurons(layer: Dense, trace: ForwardPass, free: Array) -> Iterator[_Neuron]:
    patches = trace.patches[layer.name]
    squares = np.einsum("gkr,gkr->gk", patches, patches) / patches.shape[2]
    squares += 1e-6 * np.median(squares)
    weights = np.square(trace.by_value[layer.name]).mean(1)[layer.writes].sum(2)
    patches = patches.reshape(*patches.shape[:2], layer.positions, -1)
    by_sum = trace.by_sum[layer.name].reshape(*layer.shape[:2], layer.positions, -1)
    members, open = layer.of(np.arange(len(free))), layer.of(free)
    for g, o in np.ndindex(*layer.shape[:2]):
        terms = np.flatnonzero(open[g, o])
        damping = _WEIGHT_DAMPING * (weights[g, o] + 1e-9 * weights.max()) * squares[g, terms]
        yield _Neuron(members[g, o, terms], by_sum[g, o], patches[g], terms, damping)


def _block(neurons: list[_Neuron], pulls: Array) -> CurvatureBlock:
    members = np.concatenate([neuron.members for neuron in neurons])
    slopes = np.empty((len(members), neurons[0].by_sum.shape[1]), np.float32)
    ends = np.cumsum([0] + [len(neuron.members) for neuron in neurons])
    parts = [slice(*pair) for pair in pairwise(ends)]
    for part, neuron in zip(parts, neurons, strict=True):
        np.einsum("pr,kpr->kr", neuron.by_sum, neuron.patches[neuron.terms], out=slopes[part])
    matrix = slopes @ slopes.T / np.float32(slopes.shape[1])
    for part in parts:
        matrix[part, part] *= 1 + _NEURON_DAMPING
    diagonal = np.diag(matrix) * (1 + 1e-4) + np.concatenate([n.damping for n in neurons])
    diagonal = diagonal + pulls[members] + 1e-20
    scale = (diagonal**-0.5).astype(np.float32)
    matrix *= scale
    matrix *= scale[:, None]
    np.fill_diagonal(matrix, 1)
    factor, failed = lapack.spotrf(matrix, lower=True)
    half = np.eye(len(members)) if failed else lapack.spotri(factor, lower=True)[0]
    return CurvatureBlock(
        members, (half + np.tril(half, -1).T) * scale.astype(float) * scale[:, None]
    )
