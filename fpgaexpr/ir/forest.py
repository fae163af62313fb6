"""An ensemble of decision trees, as the constant data of an `Op.FOREST` node."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from .load import Table
from .types import Array, Type

_WALKED_AT_ONCE = 1 << 15  # pairs of a row and a tree, so that the temporaries stay in the cache

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Forest:
    """Binary trees that each choose a row of `leaves`. The forest's value is the sum of those rows.

    A *branch* is either the number of a split, or `~row` for a leaf. A split goes to its left child
    if its feature is at most its threshold, and to its right child if it is greater. The sum starts
    from +0 and takes the trees in order. The splits of one tree are consecutive, each after its
    parent, and `of` establishes that.
    """

    roots: Table  # the first branch of each tree
    features: Table  # for each split, which of the node's features it tests
    thresholds: Table  # for each split, in the features' type
    children: Table  # for each split, its left and its right branch
    missing_left: Table  # for each split, 1 if a NaN goes left
    left_shares: Table  # for each split, the share of inputs that go left; only a hint for layout
    leaves: Table  # (rows, columns), in the type of the result

    @staticmethod
    def of(
        roots: Array,
        features: Array,
        thresholds: Table,
        children: Array,
        missing_left: Array,
        left_shares: Array,
        leaves: Table,
    ) -> Forest:
        """Build a forest from splits in any order, and raise `ValueError` if they form no trees.

        Equal leaves are merged, and a split whose two sides are the same is removed.
        """
        branches = np.concatenate([roots, children.ravel()])
        if not len(roots) or branches.max() >= len(children) or ~branches.min() >= len(leaves.data):
            raise ValueError("a tree has a branch that leads nowhere")
        rows, merged = np.unique(leaves.data + 0, axis=0, return_inverse=True)  # + 0 removes -0
        # The new branch for each old one. A leaf's negative number indexes this from the end.
        target = np.concatenate([np.arange(len(children)), ~merged.ravel()[::-1]])
        levels = list(_levels(roots, children, may_repeat_child=True))
        for splits, _ in reversed(levels):
            left, right = target[children[splits]].T
            target[splits] = np.where(left == right, left, splits)
        roots, children = target[roots], target[children]

        found = [np.stack(level) for level in _levels(roots, children)]
        splits, trees = np.hstack([np.zeros((2, 0), np.int64), *found])
        kept = splits[np.argsort(trees, kind="stable")]
        branches = np.concatenate([roots, children[kept].ravel()])
        used = np.unique(~branches[branches < 0])
        target[kept], target[~used] = np.arange(len(kept)), ~np.arange(len(used))
        return Forest(
            Table("roots", target[roots], Type.INT),
            Table("features", features[kept], Type.INT),
            Table(thresholds.name, thresholds.data[kept], thresholds.type),
            Table("children", target[children[kept]], Type.INT),
            Table("missing_left", missing_left[kept], Type.INT),
            Table("left_shares", left_shares[kept], Type.FLOAT32),
            Table(leaves.name, rows[used], leaves.type),
        )

    def with_values(self, thresholds: Array, feature_type: Type, leaves: Table) -> Forest:
        """Return the same trees with other thresholds and leaves."""
        table = Table(self.thresholds.name, thresholds, feature_type)
        return replace(self, thresholds=table, leaves=leaves)

    def prune(self, lows: Array, highs: Array) -> Forest:
        """Remove the splits that integer features within these limits always leave by one side."""
        features, thresholds = self.features.data, self.thresholds.data
        children = self.children.data.copy()
        for side, always in enumerate([thresholds >= highs[features], thresholds < lows[features]]):
            children[always] = children[always, side, None]
        never_missing, shares = np.zeros_like(features), self.left_shares.data
        splits = features, self.thresholds, children, never_missing, shares
        return Forest.of(self.roots.data, *splits, self.leaves)

    @property
    def tree_count(self) -> int:
        return len(self.roots.data)

    @property
    def split_count(self) -> int:
        return len(self.features.data)

    @cached_property
    def visits(self) -> Array:
        """Return the share of inputs that reach each split, as `left_shares` has it."""
        visits, children = np.ones(self.split_count), self.children.data
        for splits, _ in _levels(self.roots.data, children):
            left = self.left_shares.data[splits]
            shares = visits[splits, None] * np.stack([left, 1 - left], 1)
            visits[children[splits][children[splits] >= 0]] = shares[children[splits] >= 0]
        return visits

    @cached_property
    def leaf_limits(self) -> tuple[Array, Array]:
        """Return the least and the greatest value that each tree can add to each column."""
        roots, children = self.roots.data, self.children.data
        trees, branches = [np.arange(len(roots))], [roots]
        for splits, owners in _levels(roots, children):
            trees.append(owners.repeat(2))
            branches.append(children[splits].ravel())
        tree, branch = np.concatenate(trees), np.concatenate(branches)
        order = np.argsort(tree[branch < 0], kind="stable")
        values = self.leaves.data[~branch[branch < 0][order]]
        starts = np.searchsorted(tree[branch < 0][order], np.arange(len(roots)))
        return np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)

    def find_leaves(self, features: Array) -> Iterator[Array]:
        """Yield, for each tree in order, the leaf that each row of `(rows, features)` reaches."""
        rows, flat, children = len(features), features.ravel(), self.children.data.ravel()
        has_nan = bool(np.any(flat != flat))
        starts, count = np.arange(rows) * features.shape[1], _WALKED_AT_ONCE // max(rows, 1) + 1
        for first in range(0, self.tree_count, count):
            roots = self.roots.data[first : first + count]
            reached = roots.repeat(rows)
            walking = np.flatnonzero(reached >= 0)
            at, start = reached[walking], np.tile(starts, len(roots))[walking]
            while len(at):
                x = flat.take(start + self.features.data.take(at))
                goes_right = x > self.thresholds.data.take(at)
                if has_nan:
                    goes_right |= (x != x) & (self.missing_left.data[at] == 0)
                at = children.take(2 * at + goes_right)
                if at.min() < 0:
                    reached[walking] = at
                    going_on = np.flatnonzero(at >= 0)
                    walking, at, start = (each.take(going_on) for each in (walking, at, start))
            yield from ~reached.reshape(len(roots), rows)

    def fold_tree(
        self,
        tree: int,
        leaf: Callable[[int], _Result],
        split: Callable[[int, _Result, _Result], _Result],
    ) -> _Result:
        """Combine one tree from its leaves up. `leaf` takes a row, and `split` takes a split's
        number and the results for its two children."""
        order = [int(self.roots.data[tree])]
        for branch in order:
            if branch >= 0:
                order += self.children.data[branch].tolist()
        done: dict[int, _Result] = {}
        for branch in reversed(order):
            if branch >= 0:
                left, right = self.children.data[branch].tolist()
                done[branch] = split(branch, done[left], done[right])
            elif branch not in done:
                done[branch] = leaf(~branch)
        return done[order[0]]

    def __repr__(self) -> str:
        return f"{self.tree_count} trees with {self.split_count} splits"


def ordered_keys(values: Array) -> Array:
    """Return integers that are ordered as these floats are: their magnitudes' bits, with a sign."""
    size = np.abs(values).view(f"i{values.itemsize}").astype(np.int64)
    return np.where(values < 0, -size, size)


def _levels(
    roots: Array, children: Array, may_repeat_child: bool = False
) -> Iterator[tuple[Array, Array]]:
    """Yield the splits at each depth, with the tree of each. No split may be reached twice.

    With `may_repeat_child`, a split may have the same child on both sides.
    """
    splits, trees, seen = roots, np.arange(len(roots)), np.zeros(len(children), bool)
    while np.any(splits >= 0):
        splits, trees = splits[splits >= 0], trees[splits >= 0]
        if seen[splits].any() or len(np.unique(splits)) < len(splits):
            raise ValueError("a tree reaches one of its nodes twice")
        seen[splits] = True
        yield splits, trees
        below = children[splits]
        if may_repeat_child:
            below[below[:, 0] == below[:, 1], 1] = -1
        splits, trees = below.ravel(), trees.repeat(2)
