"""Ensembles of decision trees, and the folding of scalers into their thresholds."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ...ir import Array, Axis, Table, Type
from ...ir.expr import forest_sum, index
from ...ir.forest import Forest, ordered_keys
from ..tracer import Tracer, check_shape, compute
from ..values import Unsupported, current_layer
from . import pointwise as pw
from .movement import concatenate, stack, take
from .reductions import any_true

_LARGEST_COUNT = 1 << 16  # leaves that are all whole numbers up to this are summed as integers


@dataclass(frozen=True, eq=False)
class TreeNodes:
    """The nodes of some trees, leaves included. Each array but `roots` has an entry a node."""

    roots: Array
    children: Array  # (nodes, 2), the left one first; negative at a leaf
    features: Array
    thresholds: Array  # a feature goes left up to and including this real number
    missing_left: Array
    values: Array  # (nodes, columns), of which only the leaves' count
    weights: Array  # how much of the training set came by, in any unit
    # The splits that have no threshold, each with the numbers that go left.
    members: Mapping[int, Sequence[float]] = field(default_factory=dict)

    @staticmethod
    def join(parts: Sequence[TreeNodes]) -> TreeNodes:
        """Return the trees of all parts, in order. None of them may have `members`."""
        starts = np.cumsum([0, *(len(part.children) for part in parts)])
        pairs = list(zip(parts, starts, strict=False))
        same = ("features", "thresholds", "missing_left", "values", "weights")
        joined: dict[str, Any] = {x: np.concatenate([getattr(p, x) for p in parts]) for x in same}
        return TreeNodes(
            np.concatenate([part.roots + start for part, start in pairs]),
            np.vstack([np.where(p.children < 0, -1, p.children + start) for p, start in pairs]),
            **joined,
        )


def real_thresholds(thresholds: ArrayLike, dtype: DTypeLike, strict: ArrayLike = False) -> Array:
    """Return the greatest float64 that goes left of each threshold once it is cast to `dtype`.

    A value goes left if it is at most the threshold, or with `strict` if it is below it.
    """
    given = np.asarray(thresholds, np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        near = given.astype(dtype)
        last = np.where(
            (near > given) | ((near == given) & strict), np.nextafter(near, -np.inf), near
        )
        if last.dtype == np.float64:
            return last
        middle = (last.astype(np.float64) + np.nextafter(last, np.inf)) / 2
        middle = np.where(middle.astype(dtype) > last, np.nextafter(middle, -np.inf), middle)
    return np.where(np.isfinite(middle), middle, last)


@dataclass(frozen=True, eq=False)
class _Origin:
    """Where some consecutive columns came from: these `columns` of `source`, through `function`."""

    source: Tracer
    columns: Array
    function: Callable[[Array], Array] | None = None  # on all columns of `source`; it never falls
    dtype: DTypeLike = np.float64  # in which the source model gives `function` its argument


class _Derived(Tracer):
    """Rows of features that remember their origins, so that a tree can test those instead."""

    origins: tuple[_Origin, ...] = ()


def _with_origins(x: Tracer, *origins: _Origin) -> Tracer:
    derived = _Derived.copy_of(x)
    derived.origins = origins
    return derived


def mark_rescaled(
    scaled: Tracer, x: Tracer, function: Callable[[Array], Array], dtype: DTypeLike
) -> Tracer:
    """Return `scaled`, noting that the source model computes it as `function(x)` in `dtype`.

    The function must keep the order of the values in each column. A tree then tests `x` itself,
    at thresholds which take the function's own rounding into account.
    """
    return _with_origins(scaled, _Origin(x, np.arange(x.shape[1]), function, dtype))


def pick_columns(x: Tracer, columns: ArrayLike) -> Tracer:
    """Return some columns of a matrix."""
    return _with_origins(take(x, columns, 1), _Origin(x, np.asarray(columns) % x.shape[1]))


def join_columns(parts: Sequence[Tracer]) -> Tracer:
    """Return matrices side by side."""
    origins = (_Origin(part, np.arange(part.shape[1])) for part in parts)
    return _with_origins(concatenate(parts, 1), *origins)


def sum_trees(x: Tracer, nodes: TreeNodes) -> Tracer:
    """Return, for each row of the matrix `x`, the sum of the leaves that it reaches."""
    splits = np.flatnonzero(nodes.children[:, 0] >= 0)
    columns, thresholds = nodes.features.astype(np.int64), nodes.thresholds.astype(np.float64)
    if x.ndim != 2 or np.any((columns[splits] < 0) | (columns[splits] >= x.shape[1])):
        raise ValueError(f"the trees test a feature that an input of shape {x.shape} lacks")
    if np.isnan(thresholds[splits]).any():
        raise ValueError("a threshold is not a number")
    if nodes.members:
        tests, numbers = _test_members(x, nodes)
        listed = list(nodes.members)
        columns[listed], thresholds[listed] = x.shape[1] + numbers, 0.5
        x = join_columns([x, tests])

    sources: list[tuple[Tracer, int]] = []  # of each feature
    for source, chosen, own, moved in _trace_back(x, splits, columns[splits], thresholds[splits]):
        used, numbers = np.unique(own, return_inverse=True)
        columns[chosen], thresholds[chosen] = len(sources) + numbers, moved
        real = pw.as_real(source)
        sources += [(real, column) for column in used.tolist()]
    forest = _build_forest(nodes, splits, columns, thresholds)
    column = Axis("k", forest.leaves.shape[1])
    rows = [
        compute([column], forest_sum(forest, index(column), [y.at(row, n) for y, n in sources]))
        for row in range(len(x))
    ]
    return pw.as_real(stack(rows, 0))


def _build_forest(nodes: TreeNodes, splits: Array, features: Array, thresholds: Array) -> Forest:
    """Return the IR's form of the trees, given each node's final feature and threshold."""
    leaves, children = np.flatnonzero(nodes.children[:, 0] < 0), nodes.children[splits]
    values, name = nodes.values[leaves], current_layer().name
    check_shape([len(nodes.roots), values.shape[1]])
    if not np.isfinite(values).all():
        raise Unsupported("has a leaf that is not finite", "train the model on finite targets")
    branch = np.empty(len(nodes.children), np.int64)
    branch[splits], branch[leaves] = np.arange(len(splits)), ~np.arange(len(leaves))
    are_counts = np.all((values == np.rint(values)) & (np.abs(values) <= _LARGEST_COUNT))
    weights = np.maximum(nodes.weights[children], np.finfo(np.float32).tiny)
    return Forest.of(
        branch[nodes.roots],
        features[splits],
        Table(f"{name}.thresholds", thresholds[splits], Type.REAL),
        branch[children],
        nodes.missing_left[splits],
        weights[:, 0] / weights.sum(1),
        Table(f"{name}.leaves", values, Type.INT if are_counts else Type.REAL),
    )


def _test_members(x: Tracer, nodes: TreeNodes) -> tuple[Tracer, Array]:
    """Return a column for each distinct test of membership, which is 0 to go left and else 1, and
    the column for each split in `nodes.members`."""
    width = max(map(len, nodes.members.values()))
    check_shape([len(nodes.members), width])
    rows = [
        [nodes.features[split], nodes.missing_left[split], *np.resize(members, width)]
        for split, members in nodes.members.items()
    ]
    tests, numbers = np.unique(np.array(rows, np.float64), axis=0, return_inverse=True)
    picked = take(x, tests[:, 0].astype(np.int64), 1)
    goes_left = any_true(pw.equal(picked.reshape(*picked.shape, 1), tests[:, 2:]), 2)
    if tests[:, 1].any():
        goes_left = pw.logical_or(goes_left, pw.logical_and(pw.isnan(picked), tests[:, 1] > 0))
    return pw.logical_not(goes_left), numbers.ravel()


def _trace_back(
    x: Tracer, splits: Array, columns: Array, thresholds: Array
) -> Iterator[tuple[Tracer, Array, Array, Array]]:
    """Yield the earliest matrices on which the splits can be made, each with its own splits, their
    columns and their thresholds."""
    if not isinstance(x, _Derived) or not x.origins:
        yield x, splits, columns, thresholds
        return
    start = 0
    for origin in x.origins:
        mine = (start <= columns) & (columns < start + len(origin.columns))
        own, moved = origin.columns[columns[mine] - start], thresholds[mine]
        start += len(origin.columns)
        if mine.any():
            moved = _invert(origin, own, moved) if origin.function else moved
            yield from _trace_back(origin.source, splits[mine], own, moved)


def _invert(origin: _Origin, columns: Array, thresholds: Array) -> Array:
    """Return the greatest argument at which the origin's function is within each threshold.

    Solving the scaler's formula would round otherwise than the scaler does, and so move a value
    that lies at a threshold. This bisects the floats themselves, all thresholds at once.
    """
    assert origin.function is not None
    pairs, places = np.unique(columns + 1j * thresholds.clip(-1e300, 1e300), return_inverse=True)
    column, limit = pairs.real.astype(np.int64), pairs.imag
    row = np.arange(len(pairs)) - np.searchsorted(column, column)
    trial = np.zeros((row.max() + 1, origin.source.shape[1]), origin.dtype)

    def as_floats(keys: Array) -> Array:
        size = np.abs(keys).astype(f"i{trial.itemsize}").view(trial.dtype)
        return np.where(keys < 0, -size, size)

    above = ordered_keys(np.full(len(pairs), np.inf, trial.dtype))
    within = 1 - above
    for _ in range(8 * trial.itemsize):
        middle = (within >> 1) + (above >> 1) + (within & above & 1)  # their sum may overflow
        trial[row, column] = as_floats(middle)
        with np.errstate(all="ignore"):
            is_within = origin.function(trial)[row, column] <= limit
        within, above = np.where(is_within, middle, within), np.where(is_within, above, middle)
    found = real_thresholds(as_floats(within), trial.dtype)[places]
    return np.where(np.isinf(thresholds), thresholds, found)
