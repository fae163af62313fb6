"""How a processor walks the trees of a forest: through tables, or by branching."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ....device.cpu import Cpu
from ....ir import Array, Expr, Load, Table, Type
from ....ir.forest import Forest
from .buffers import Buffer
from .types import FLOAT32, FLOATS, INT32, UINT32, Range, Scalar, narrowest_type

_WORD_BITS = 32
_MOST_SUM_REGISTERS = 10  # of the 14 that Thumb-2 has; a split needs up to four more
_MOST_FLOAT_SUMS = 28  # of the 32 float registers; a leaf needs four more
_LARGEST_OFFSET = 4095  # in bytes, of a Thumb-2 load
_LARGEST_TREE = 20_000  # splits, so that a conditional branch, which reaches 1 MB, spans a tree


@dataclass(frozen=True)
class SumField:
    """The bits of a register in which a column is summed, less its least possible total."""

    register: int
    shift: int
    bits: int


@dataclass(frozen=True, eq=False)
class Walk:
    """The plan for one forest node, whose features are integers, or float32 for Thumb-2."""

    node: Expr
    source: str | None  # the buffer that holds all features, or None if they are first gathered
    places: Array  # of each feature, in that buffer or in the gathered array
    feature: Scalar
    sum: Scalar
    tables: Mapping[str, Table]  # by role; see `_walk_tables`
    has_branches: bool  # whether the trees also become Thumb-2 code
    fields: tuple[SumField, ...]  # for each column, if that code sums integers

    @property
    def compares_floats(self) -> bool:
        return self.feature == FLOAT32

    @property
    def copied_words(self) -> int:
        """Return the room that the branches need for two copies of features with a NaN."""
        return 2 * (int(self.places.max()) + 1) if self.has_branches and self.compares_floats else 0


def plan_walk(
    node: Expr,
    reads: Mapping[Expr, Load],
    ranges: Mapping[Expr, Range],
    buffers: Mapping[str, Buffer],
    cpu: Cpu,
) -> Walk:
    """Return the plan for a forest node, given where in memory each load finds its element."""
    forest, features = node.forest, node.args[1:]
    loads = [reads[x] for x in features if x.reads_value and not reads[x].padded_dimensions]
    sources = {str(read.source) for read in loads}
    if len(loads) == len(features) and len(sources) == 1 and not any(x.axes for x in loads):
        source, places = sources.pop(), np.array([read.address.offset for read in loads])
        feature = buffers[source].scalar
    else:
        source, places = None, np.arange(len(features))
        feature = FLOATS.get(features[0].type) or narrowest_type(*(ranges[x] for x in features))

    fields: tuple[SumField, ...] = ()
    if node.type is Type.INT:
        lows, highs = forest.leaf_limits
        partials = int(np.minimum(lows, 0).sum(0).min()), int(np.maximum(highs, 0).sum(0).max())
        total = narrowest_type(partials, least=cpu.word_bytes)
        if total in (INT32, UINT32):
            fields = _pack_sums(forest)
        sums_fit = bool(fields)
    else:
        total = FLOATS[node.type]
        sums_fit = total == FLOAT32 and forest.leaves.shape[1] <= _MOST_FLOAT_SUMS
    starts = forest.roots.data[forest.roots.data >= 0]
    float_terms = 1 if fields else np.count_nonzero(forest.leaves.data, axis=1).max()  # of a leaf
    in_reach = (
        feature.size <= INT32.size
        and places.max() * feature.size <= _LARGEST_OFFSET
        and np.diff(starts, append=forest.split_count).max() * float_terms <= _LARGEST_TREE
    )
    has_branches = bool(cpu.has_thumb2 and sums_fit and in_reach)
    tables = _walk_tables(forest, places)
    return Walk(node, source, places, feature, total, tables, has_branches, fields)


def _pack_sums(forest: Forest) -> tuple[SumField, ...]:
    """Pack the columns' sums into registers, or return nothing if they need too many."""
    lows, highs = forest.leaf_limits
    fields, register, shift = [], 0, 0
    for span in (highs - lows).sum(0).tolist():
        bits = max(span.bit_length(), 1)
        if shift + bits > _WORD_BITS:
            register, shift = register + 1, 0
        fields.append(SumField(register, shift, bits))
        shift += bits
    return tuple(fields) if register < _MOST_SUM_REGISTERS else ()


def _walk_tables(forest: Forest, places: Array) -> dict[str, Table]:
    """Return the tables of the portable walk.

    A child is the distance of a split from its tree's root, or else minus the number of a leaf. If
    no leaf adds to more than one column, as in boosting and in voting, `columns` says to which.
    """
    roots, leaves = forest.roots.data.copy(), forest.leaves.data
    # A tree that is only a leaf gets a split of its own, with that leaf on both sides.
    bare = roots[roots < 0]
    roots[roots < 0] = forest.split_count + np.arange(len(bare))
    starts = np.sort(roots)
    children = np.vstack([forest.children.data, np.stack([bare, bare], 1)])
    own_root = starts[np.searchsorted(starts, np.arange(len(children)), "right") - 1]
    integers = {
        "roots": roots,
        "features": np.pad(places[forest.features.data], (0, len(bare)), "edge"),
        "children": np.where(children < 0, children + 1, children - own_root[:, None]),
    }
    thresholds = np.pad(forest.thresholds.data, (0, len(bare)), "edge")
    if forest.thresholds.type is not Type.INT:
        integers["missing_left"] = np.pad(forest.missing_left.data, (0, len(bare)))
    if leaves.shape[1] > 1 and np.count_nonzero(leaves, axis=1).max() <= 1:
        integers["columns"], leaves = (leaves != 0).argmax(1), leaves.sum(1)
    tables = {role: Table(f"tree_{role}", data, Type.INT) for role, data in integers.items()}
    tables["thresholds"] = Table("tree_thresholds", thresholds, forest.thresholds.type)
    return tables | {"leaves": Table("tree_leaves", leaves, forest.leaves.type)}
