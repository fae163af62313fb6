"""Merge neighbouring reduction axes that walk their operands as one.

A 3x3 kernel over 13 channels then has rows of 39 terms, which lanes can divide more finely.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from ..ir import Affine, Axis, Expr, Load, Op, Program, Stage, Table
from ..ir.domain import gather
from ..ir.expr import element, load, walk
from ..ir.names import Namer


def merge_reduction_axes(program: Program) -> Program:
    """Merge neighbouring reduction axes wherever every load allows it, outside scans."""
    return program.map_outer_stages(_merge_axes)


def _merge_axes(stage: Stage) -> Stage:
    for outer, inner in itertools.pairwise(stage.reduce_axes):
        name = Namer(axis.name for axis in stage.domain).fresh(f"{outer.name}_{inner.name}")
        both = Axis(name, outer.size * inner.size)
        leaves = [n for n in walk(stage.value) if not n.args and n.axes & {outer, inner}]
        found = {
            leaf: new for leaf in leaves if (new := _merge_in_leaf(leaf, stage, outer, inner, both))
        }
        if len(found) == len(leaves):
            axes = tuple(both if a == outer else a for a in stage.reduce_axes if a != inner)
            return _merge_axes(replace(stage.replace_nodes(found), reduce_axes=axes))
    return stage


def _merge_in_leaf(node: Expr, stage: Stage, outer: Axis, inner: Axis, both: Axis) -> Expr | None:
    """Return a leaf indexed by `both` in place of `outer` and `inner`, or None if it cannot be.

    A table is rearranged to suit. A value must already hold the two axes contiguously.
    """
    if node.op is not Op.LOAD:
        return None
    read = node.load
    if isinstance(read.source, Table):
        axes = [axis for axis in stage.domain if axis in node.axes | {outer, inner}]
        values = gather(read, read.source.data[None], axes)[0]
        values = np.broadcast_to(values, [axis.size for axis in axes])
        axes = [both if axis == outer else axis for axis in axes if axis != inner]
        values = values.reshape([axis.size for axis in axes])
        return element(Table(read.source.name, values, node.type), *axes)
    index = [i for i in read.index if isinstance(i, Affine)]
    if len(index) < len(read.index):
        return None
    view = list(read.view)
    for d in reversed(range(1, len(view))):
        if index[d].step(inner) and index[d - 1].step(outer) and d not in read.padded_dimensions:
            index[d - 1 : d + 1] = [index[d - 1] * view[d] + index[d]]
            view[d - 1 : d + 1] = [view[d - 1] * view[d]]
    if any(i.step(outer) != i.step(inner) * inner.size for i in index):
        return None
    merged = Load(read.source, tuple(view), tuple(index), read.fill)
    return load(merged.substitute({outer: 0, inner: both}), node.type)
