"""Rounds a forest's thresholds to the formats of its features, and its leaves to integers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...ir import Array, Expr, Table, Type
from ...ir.expr import const, forest_sum
from ...ir.forest import Forest
from .linear import IntegerBuilder, ScaledSum
from .magnitudes import FACTOR_BITS

_ON_LEVEL = 1e-3  # of a step: a sample this close to a level is taken to lie on it
_ROUND_DIGITS = 5  # a number with so few significant digits is one that a sensor might log
_FLOAT32_NOISE = 2.0**-20  # as a share of a threshold, by which training moved it off that number


def round_leaves(forest: Forest, scale: float) -> tuple[Table, float]:
    """Return a real forest's leaves as integers, and the unit that they count.

    The sum then has an error of less than about `scale`. The unit is a power of two, and no finer
    than the leaves need. Where most trees have the same largest leaf, a full vote, the errors of
    that leaf would all add up, so the unit is that leaf over a power of two.
    """
    data, (lows, highs) = forest.leaves.data, forest.leaf_limits
    terms = max(np.count_nonzero(lows != highs, axis=0).max(), 1)
    largest = float(np.abs(data).max())
    vote = largest if np.mean(highs.max(1) == largest) > 0.5 else 1.0
    unit = max(scale / math.sqrt(terms), largest * 2.0**-FACTOR_BITS)
    unit = vote * 2.0 ** math.floor(math.log2(unit / vote))
    integers = np.rint(data / unit).astype(np.int64)
    bits = int(np.bitwise_or.reduce(integers, axis=None))
    common = bits & -bits or 1  # the largest power of two that divides them all
    return Table(forest.leaves.name, integers // common, Type.INT), unit * common


def lower_forest(
    builder: IntegerBuilder,
    node: Expr,
    features: Sequence[ScaledSum],
    leaves: Table,
    samples: Array,
) -> Expr:
    """Return a forest node on integer features, with these leaves.

    `samples` has the features' values on the calibration rows, each column sorted.
    """
    forest, integers, limits = node.forest, [], []
    thresholds = np.zeros(forest.split_count, np.int64)
    for number, feature in enumerate(features):
        ((integer, gain),) = feature.terms.items() or [(const(0, Type.INT), np.ones(()))]
        integers.append(integer if gain.item() > 0 else -integer)
        found, splits = builder.range(integers[-1]), forest.features.data == number
        limits.append((found.low, found.high))
        levels = abs(gain.item()), feature.offset.item(), *limits[-1]
        thresholds[splits] = _last_left(forest.thresholds.data[splits], samples[:, number], *levels)
    lowered = forest.with_values(thresholds, Type.INT, leaves).prune(*np.array(limits).T)
    return forest_sum(lowered, node.args[0], integers)


def _last_left(
    thresholds: Array, samples: Array, scale: float, offset: float, low: int, high: int
) -> Array:
    """Return, for each threshold, the greatest integer `n` in `scale * n + offset` that goes left.

    Rounding keeps order, so only the one level that a threshold itself rounds to can hold values
    from both of its sides. If the samples lie on the levels, that level goes where its own value
    does. Otherwise it goes where most of its samples do. That matters for a value which recurs, as
    XGBoost's thresholds do, since they are values from the training set. Failing samples, a round
    number at the threshold keeps its side.
    """

    def place(values: Array) -> Array:
        return np.asarray((values - offset) / scale)

    def nearest(values: Array) -> Array:
        return np.asarray(np.clip(np.rint(place(values)), low, high))

    level, stored = nearest(thresholds), nearest(samples)
    goes_left = level <= place(thresholds)
    if np.any(np.abs(place(samples) - np.rint(place(samples))) > _ON_LEVEL):
        logged = _round_to_digits(thresholds)
        is_logged = np.isclose(logged, thresholds, _FLOAT32_NOISE, 0) & (nearest(logged) == level)
        goes_left = np.where(is_logged, logged <= thresholds, goes_left)
    first, last = (np.searchsorted(stored, level, side) for side in ("left", "right"))
    cut = np.searchsorted(samples, thresholds, "right")
    majority = (cut - first) - (last - cut)
    goes_left = np.where(majority != 0, majority > 0, goes_left)
    return np.asarray(np.where(goes_left, level, level - 1))


def _round_to_digits(values: Array) -> Array:
    distinct, places = np.unique(values, return_inverse=True)
    return np.array([float(f"{x:.{_ROUND_DIGITS}g}") for x in distinct.tolist()])[places]
