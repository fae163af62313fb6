"""Finds a choice among results that share their work, as the outputs of a butterfly do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ....ir import Axis, Expr, Op, Stage
from ....ir.affine import Binding, extent
from ....ir.expr import walk
from ....ir.match import is_position_test

_MOST_BRANCHES = 32


@dataclass(frozen=True)
class Branches:
    """A tree of selects by position along `axes`, whose branches do not depend on those axes."""

    tree: Expr
    axes: tuple[Axis, ...]

    @staticmethod
    def find(stage: Stage, loops: Sequence[Axis]) -> Branches | None:
        """Return the tree of a stage, if it has just one and its branches share operands."""
        trees = list(filter(_selects_by_position, walk(stage.value, stop=_selects_by_position)))
        if len(trees) != 1 or stage.reductions:
            return None
        nodes, branches = [trees[0]], []
        tested: set[Axis] = set()
        for node in nodes:
            if _selects_by_position(node):
                tested |= node.args[0].axes
                nodes += node.args[1:]
            else:
                branches.append(node)
        axes = tuple(axis for axis in loops if axis in tested)
        is_apart = len(axes) == len(tested) and not any(tested & node.axes for node in branches)
        is_shared = sum(len(list(walk(node))) for node in branches) > len(list(walk(*branches)))
        if is_apart and is_shared and extent(axes) <= _MOST_BRANCHES:
            return Branches(trees[0], axes)
        return None

    def at(self, point: Binding) -> Expr:
        """Return the branch that the tree takes at one point of its axes."""
        node = self.tree
        while _selects_by_position(node):
            position, edge = node.args[0].args
            node = node.args[1 if position.affine.substitute(point).offset < edge.number else 2]
        return node


def _selects_by_position(node: Expr) -> bool:
    return node.op is Op.SELECT and is_position_test(node.args[0])
