"""The parts of classical models: labels, support vector machines and their probabilities."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ...ir import Array, Table, Type
from ...ir.expr import clamp, lookup
from ..tracer import Tracer
from ..values import current_layer
from . import pointwise as pw
from .activations import sigmoid
from .movement import concatenate, take
from .reductions import linear, total

# libsvm iterates towards the probabilities that `couple_pairs` gives, and stops within this.
COUPLING_TOLERANCE = 0.01

_LEAST_PAIR_PROBABILITY = 1e-7  # as in libsvm
_LARGEST_EXPANDED = 64  # gamma times a squared norm; beyond it, their differences lose digits


def dense(x: Tracer, weight: ArrayLike, bias: ArrayLike | None = None, role: str = "") -> Tracer:
    """Return `x @ weight.T + bias`, for arrays that are named after the current layer."""
    name = ".".join(filter(None, [current_layer().name, role]))
    weights = Tracer.constant(np.asarray(weight, np.float64), f"{name}.weight")
    if bias is None:
        return linear(x, weights, role=role)
    biases = np.broadcast_to(np.asarray(bias, np.float64), len(weights))
    return linear(x, weights, Tracer.constant(biases, f"{name}.bias"), role)


def label_at(classes: ArrayLike, positions: Tracer) -> Tracer:
    """Return the labels of the classes at computed positions. Evenly spaced ones need no table."""
    data, positions = np.asarray(classes), pw.cast(positions, np.int64)
    steps = np.unique(np.diff(data))
    if len(steps) == 1:
        return pw.add(pw.multiply(positions, steps[0]), data[0])
    table = Table("classes", data, Type.REAL if data.dtype.kind == "f" else Type.INT)
    return pw.elementwise(lambda at: lookup(table, clamp(at, 0, len(data) - 1)), positions)


def both_signs(score: Tracer) -> Tracer:
    """Return the columns `-score` and `score`, for a binary classifier's one column of scores."""
    return pw.multiply(score, np.array([-1.0, 1.0]))


def normalise(x: Tracer, sizes: Tracer) -> Tracer:
    """Divide each row by its size, unless that is 0."""
    return pw.divide(x, pw.where(pw.equal(sizes, 0), 1.0, sizes))


def as_shares(x: Tracer) -> Tracer:
    """Divide each row of positive numbers by its sum."""
    return pw.divide(x, total(x, -1, True, "sum"))


@dataclass(frozen=True, eq=False)
class SupportVectors:
    """The support vectors of a machine, and its kernel as libsvm names it."""

    vectors: Array
    kernel: str  # linear, poly, rbf or sigmoid
    gamma: float
    coef0: float
    degree: float

    def scores(self, x: Tracer, coefficients: Array, intercepts: ArrayLike) -> Tracer:
        """Return a score for each row of `coefficients`, which has a column for each vector."""
        if self.kernel == "linear":
            return dense(x, coefficients @ self.vectors, intercepts)
        return dense(self._kernel_values(x), coefficients, intercepts)

    def _kernel_values(self, x: Tracer) -> Tracer:
        if self.kernel != "rbf":
            products = dense(x, self.gamma * self.vectors, self.coef0, "kernel")
            return pw.power(products, self.degree) if self.kernel == "poly" else pw.tanh(products)
        centre = self.vectors.mean(0)
        norms = self.gamma * np.sum((self.vectors - centre) ** 2, 1)
        if norms.max() > _LARGEST_EXPANDED:
            squares = pw.square(pw.subtract(x.reshape(len(x), 1, -1), self.vectors))
            return pw.exp(pw.multiply(total(squares, 2, role="kernel"), -self.gamma))
        # Multiplied out, the distances are a dense layer, which every target computes well.
        x = pw.subtract(x, centre)
        own = pw.multiply(total(pw.square(x), 1, True, "norm"), self.gamma)
        products = dense(x, 2 * self.gamma * (self.vectors - centre), -norms, "kernel")
        return pw.exp(pw.minimum(pw.subtract(products, own), 0.0))


def pair_coefficients(dual: Array, counts: Sequence[int]) -> Array:
    """Spread libsvm's packed coefficients into a row for each pair of classes.

    `counts` gives the number of support vectors of each class.
    """
    owner = np.arange(len(counts)).repeat(counts)
    pairs = zip(*np.triu_indices(len(counts), 1), strict=True)
    return np.array([dual[j - 1] * (owner == i) + dual[i] * (owner == j) for i, j in pairs])


def pair_signs(classes: int) -> Array:
    """Return `(classes, pairs)`, with 1 for the first class of a pair and -1 for the second."""
    first, second = np.triu_indices(classes, 1)
    return np.asarray(np.eye(classes)[:, first] - np.eye(classes)[:, second])


def count_votes(scores: Tracer, classes: int) -> Tracer:
    """Return how many of its pairs each class wins. A positive score is a win for the first."""
    signs = pair_signs(classes)
    own_pairs = np.nonzero(signs)[1].reshape(classes, -1)
    is_first = np.take_along_axis(signs, own_pairs, 1) > 0
    return total(pw.equal(take(pw.greater(scores, 0.0), own_pairs, 1), is_first), 2, role="votes")


def couple_pairs(scores: Tracer, slopes: Array, offsets: Array, classes: int) -> Tracer:
    """Return the probabilities of the classes, from the scores of their pairs.

    Platt scaling gives `r[i, j]`, the chance that class i beats class j. The second method of Wu,
    Lin and Weng then minimises `p' Q p`, the squares of `r[j, i] p[i] - r[i, j] p[j]`. The minimum
    is in proportion to the solution of `(Q + 1) p = 1`, found here by Gauss-Jordan elimination.
    """
    logits = pw.add(pw.multiply(scores, -slopes), -offsets)
    if classes == 2:
        return sigmoid(pw.multiply(logits, np.array([1.0, -1.0])))
    wins = pw.clip(sigmoid(logits), _LEAST_PAIR_PROBABILITY, 1 - _LEAST_PAIR_PROBABILITY)
    pair, upper = np.zeros((classes, classes), np.int64), np.triu(np.ones((classes, classes)), 1)
    pair[np.triu_indices(classes, 1)] = np.arange(scores.shape[1])
    losses = pw.add(pw.multiply(take(wins, pair + pair.T, 1), upper.T - upper), upper)  # r[j, i]
    diagonal = pw.add(total(pw.square(losses), 2, True, "diagonal"), 1.0)
    others = pw.subtract(1.0, pw.multiply(losses, pw.subtract(1.0, losses)))
    matrix = pw.where(np.eye(classes, dtype=bool), diagonal, others)
    system = concatenate([matrix, np.ones((len(scores), classes, 1))], 2)
    for row in range(classes):
        first, rest = take(system, [0], 2), take(system, range(1, system.shape[2]), 2)
        pivot_row = pw.divide(take(rest, [row], 1), take(first, [row], 1))
        factors = pw.subtract(first, np.eye(classes)[:, [row]])  # which leaves the pivot's row
        system = pw.subtract(rest, pw.multiply(factors, pivot_row))
    return as_shares(pw.maximum(system.reshape(len(scores), classes), 0.0))
