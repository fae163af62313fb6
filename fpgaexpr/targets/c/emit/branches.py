"""Prints a stage that selects among results with shared work, as an FFT's butterfly does."""

from __future__ import annotations

import itertools
from collections import Counter

from ....ir import Expr
from ....ir.expr import walk
from .expressions import Code
from .stages import StageWriter


class BranchWriter(StageWriter):
    """The printer of a stage that stores all its branches in each turn of the other loops."""

    def body(self) -> None:
        branches = self.nest.branches
        assert branches is not None
        tree, axes = branches.tree, branches.axes
        places = itertools.product(*(range(axis.size) for axis in axes))
        points = [dict(zip(axes, place, strict=True)) for place in places]
        roots = [branches.at(point) for point in points]
        uses = Counter([*roots, *(arg for node in walk(*roots) for arg in node.args)])
        known: dict[Expr, Code] = {}
        with self.loops([axis for axis in self.nest.loops if axis not in axes]):
            for point, root in zip(points, roots, strict=True):
                for node in walk(root):
                    if uses[node] > 1 and node not in known:
                        code = self.print(node, {}, known)
                        known[node] = self.printer.name(code, self.printer.working(node))
                self.epilogue(point, {**known, tree: self.print(root, {}, known)})
