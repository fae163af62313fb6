"""Which paths through a forest become straight-line code.

The trees of a classifier mostly agree. So each class has a *trace*: its likeliest path through
every tree, one after the other. An input that leaves a trace goes on, in the next tree, with the
trace of the class that it has just voted for. Any other forest has a single trace.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ....ir import Array
from ....ir.forest import Forest

_MOST_TRACES = 16  # since each repeats the splits near every root
_UNSEEN = 1e-6  # the weight of a class at a leaf that has none of it, as a share of a full vote


class Turn(NamedTuple):
    """A split on a path, and how the path goes on from it."""

    split: int
    goes_left: bool
    chance: float  # that an input which is on the path stays on it


class Path(NamedTuple):
    """Some consecutive splits of a tree, and the leaf that they lead to."""

    steps: list[Turn]
    leaf: int  # as a branch


class Traces:
    """The traces of a forest. `paths[tree][trace]` is the part of one in a tree."""

    def __init__(self, forest: Forest) -> None:
        self._forest, leaves = forest, forest.leaves.data
        lows, highs = forest.leaf_limits
        are_votes = leaves.min() >= 0 and np.median(np.count_nonzero(lows != highs, axis=1)) > 1
        if are_votes and leaves.shape[1] <= _MOST_TRACES:
            self._weights = leaves / leaves.max() + _UNSEEN
        else:
            self._weights = np.ones((len(leaves), 1))
        self.of_leaf: list[int] = self._weights.argmax(1).tolist()  # by row
        self.shares = np.zeros(self._weights.shape[1])  # of the inputs, up to a factor
        self.paths = [self._find_paths(tree) for tree in range(forest.tree_count)]

    def _find_paths(self, tree: int) -> list[Path]:
        """Return each trace's path through a tree, which takes the likelier side of every split."""
        forest, lefts = self._forest, dict[int, Array]()

        def weigh(split: int, left: Array, right: Array) -> Array:
            share = float(forest.left_shares.data[split])
            both = share * left + (1 - share) * right
            lefts[split] = share * left / both
            return both

        self.shares += forest.fold_tree(tree, self._weights.__getitem__, weigh)
        paths = []
        for trace in range(len(self.shares)):
            branch, steps = int(forest.roots.data[tree]), []
            while branch >= 0:
                left = float(lefts[branch][trace])
                steps.append(Turn(branch, left >= 0.5, max(left, 1 - left)))
                branch = int(forest.children.data[branch, int(left < 0.5)])
            paths.append(Path(steps, branch))
        return paths
