"""What a program's forests test, and the rewrites of them for targets, which change no bits."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from ..ir import Array, Axis, Expr, Load, Op, Program, Stage, Table, Type
from ..ir.expr import apply, const, forest_sum, index, load, lookup, select, walk
from ..ir.forest import Forest, ordered_keys
from ..ir.names import Namer

_KEYED_TYPES = (Type.FLOAT32, Type.FLOAT64)  # the floats whose encodings the IR can read

# Adds a stage with the given role in its name and the given axes, and returns a load of it.
_AddStage = Callable[[str, tuple[Axis, ...], Expr], Load]


def split_limits(program: Program, name: str) -> tuple[Array, Array] | None:
    """Return the least and the greatest threshold of each element, if only forests read a value.

    Nothing can then tell apart two numbers that lie beyond the same limit. An element that no split
    tests has the limits infinity and minus infinity.
    """
    readers = [node for node in program.nodes if name in node.reads]
    if not readers or name in program.sinks:
        return None
    value = program.values[name]
    lows, highs = np.full(value.size, np.inf), np.full(value.size, -np.inf)
    for stage in readers:
        if not isinstance(stage, Stage) or not stage.forests:
            return None
        reads = {node for node in stage.loads if node.load.source == name}
        others = (node for node in walk(stage.value) if node.op is not Op.FOREST)
        if any(reads.intersection(node.args) for node in others):
            return None
        if any(read.load.padded_dimensions for read in reads):
            return None
        for node in stage.forests:
            places = np.array([x.load.address.offset if x in reads else -1 for x in node.args[1:]])
            tested, thresholds = places[node.forest.features.data], node.forest.thresholds.data
            counted = (tested >= 0) & np.isfinite(thresholds)
            np.minimum.at(lows, tested[counted], thresholds[counted])
            np.maximum.at(highs, tested[counted], thresholds[counted])
    return lows.reshape(value.shape), highs.reshape(value.shape)


def expand_forests(program: Program, by_lookup: bool = False) -> Program:
    """Write each forest out as comparisons and selects, with stages for its trees and its columns.

    With `by_lookup`, a tree selects only the number of its leaf, and tables give the values. That
    keeps multiplexers and their registers narrow, however wide the leaves are.
    """
    return _replace_forests(program, partial(_expand, by_lookup=by_lookup))


def compare_as_integers(program: Program, exempt: Sequence[Type] = ()) -> Program:
    """Make each forest on float32 or float64 features compare integers that are ordered alike.

    That is quicker on every processor, and far smaller in hardware. A forest on wider floats is
    expanded instead, and one on features of an `exempt` type is left as it is.
    """

    def change(node: Expr, add: _AddStage) -> Expr:
        type = node.forest.thresholds.type
        if type is Type.INT or type in exempt:
            return node
        return _on_keys(node, add) if type in _KEYED_TYPES else _expand(node, add)

    return _replace_forests(program, change)


def _replace_forests(program: Program, change: Callable[[Expr, _AddStage], Expr]) -> Program:
    """Replace each forest node with `change(node, add)`, after the stages that this adds."""
    if not any(stage.forests for stage in program.stages()):
        return program
    namer = Namer(program.names())

    def rewrite_stage(stage: Stage) -> list[Stage]:
        added: list[Stage] = []

        def add(role: str, axes: tuple[Axis, ...], value: Expr) -> Load:
            added.append(Stage(namer.derived(stage.name, role), axes, (), value, stage.layer))
            return Load.of(added[-1].name, added[-1].shape, axes)

        changed = {node: change(node, add) for node in stage.forests}
        return [*added, stage.replace_nodes(changed) if changed else stage]

    return program.map_stages(rewrite_stage)


def _expand(node: Expr, add: _AddStage, by_lookup: bool = False) -> Expr:
    """Return a forest node as a choice between its columns, each a sum of one term a tree."""
    forest, (column, *features) = node.forest, node.args
    lows, highs = forest.leaf_limits
    terms: list[list[Expr]] = [[] for _ in range(forest.leaves.shape[1])]
    for tree in range(forest.tree_count):
        varying = np.flatnonzero(lows[tree] != highs[tree]).tolist()
        build = _look_up_leaves if by_lookup and varying else _select_leaves
        found = dict(zip(varying, build(forest, tree, features, varying, add), strict=True))
        for number, constant in enumerate(lows[tree].tolist()):
            if number in found or constant:  # adding 0 changes nothing, since the sum is never -0
                terms[number].append(found.get(number) or const(constant, node.type))
    totals = [reduce(Expr.__add__, each or [const(0, node.type)]) for each in terms]
    if len(totals) == 1:
        return totals[0]
    totals = [load(add(f"sum{n}", (), x), node.type) if x.args else x for n, x in enumerate(totals)]
    return _choose_column(column, totals, 0)


def _select_leaves(
    forest: Forest, tree: int, features: Sequence[Expr], columns: Sequence[int], add: _AddStage
) -> Iterator[Expr]:
    """Yield what a tree adds to each of some columns, from a stage that selects that value."""
    leaves = forest.leaves

    def leaf(column: int, row: int) -> Expr:
        return const(leaves.data[row, column].item(), leaves.type)

    for column in columns:
        value = _selects(forest, tree, features, partial(leaf, column))
        role = f"tree{tree}_{column}" if len(columns) > 1 else f"tree{tree}"
        yield load(add(role, (), value), leaves.type)


def _look_up_leaves(
    forest: Forest, tree: int, features: Sequence[Expr], columns: Sequence[int], add: _AddStage
) -> Iterator[Expr]:
    """Yield what a tree adds to each of some columns, from a stage that numbers its leaves."""
    rows: list[int] = []

    def leaf(row: int) -> Expr:
        rows.append(row)
        return const(len(rows) - 1, Type.INT)

    read, leaves = add(f"tree{tree}", (), _selects(forest, tree, features, leaf)), forest.leaves
    for column in columns:
        table = Table(f"tree{tree}_leaves{column}", leaves.data[rows, column], leaves.type)
        yield lookup(table, load(read, Type.INT))


def _selects(
    forest: Forest, tree: int, features: Sequence[Expr], leaf: Callable[[int], Expr]
) -> Expr:
    """Return one tree as nested selects, which end in `leaf(row)`."""

    def split(number: int, left: Expr, right: Expr) -> Expr:
        x, threshold = features[forest.features.data[number]], forest.thresholds.data[number].item()
        if left is right:
            return left
        if forest.missing_left.data[number]:  # every comparison with a NaN is false
            return select(apply(Op.LT, threshold, x), right, left)
        return select(apply(Op.LE, x, threshold), left, right)

    return forest.fold_tree(tree, leaf, split)


def _choose_column(column: Expr, totals: Sequence[Expr], first: int) -> Expr:
    """Return `totals[column - first]`, as a balanced tree of selects."""
    half = len(totals) // 2
    if not half:
        return totals[0]
    below = _choose_column(column, totals[:half], first)
    above = _choose_column(column, totals[half:], first + half)
    return select(apply(Op.LT, column, first + half), below, above)


def _on_keys(node: Expr, add: _AddStage) -> Expr:
    """Return a forest on floats as one on their integer keys.

    A feature has two keys if some splits send a NaN left and others right. The keys of a value that
    several features read are computed by one stage.
    """
    forest, (column, *features) = node.forest, node.args
    type, sides = forest.thresholds.type, forest.missing_left.data
    pairs, numbers = np.unique(2 * forest.features.data + sides, return_inverse=True)
    used_sides = np.unique(sides).tolist()
    is_plain = [x.reads_value and not x.load.padded_dimensions for x in features]
    reads = [x.load for x, plain in zip(features, is_plain, strict=True) if plain]
    keyed = {}
    for (source, size), count in Counter((x.source, math.prod(x.view)) for x in reads).items():
        if count > 1:
            element, side = Axis("i", size), Axis("side", len(used_sides))
            x = load(Load.of(source, (size,), [element]), type)
            value, axes = _key(x, used_sides[0]), [element]
            if side.size > 1:
                value = select(apply(Op.LT, index(side), 1), value, _key(x, used_sides[1]))
                axes.append(side)
            keyed[source] = partial(
                Load.of, add("keys", tuple(axes), value).source, (side.size * size,)
            )

    def key(feature: int, side: int) -> Expr:
        x = features[feature]
        if not is_plain[feature] or x.load.source not in keyed:
            return _key(x, side)
        place = x.load.address * len(used_sides) + used_sides.index(side)
        return load(keyed[x.load.source]([place]), Type.INT)

    changed = replace(
        forest.with_values(ordered_keys(forest.thresholds.data), Type.INT, forest.leaves),
        features=Table("features", numbers, Type.INT),
        missing_left=Table("missing_left", np.zeros_like(sides), Type.INT),
    )
    return forest_sum(changed, column, [key(*divmod(pair, 2)) for pair in pairs.tolist()])


def _key(x: Expr, nan_goes_left: int) -> Expr:
    """Compute `ordered_keys` of a float. A NaN gets a key beyond either infinity."""
    greatest = (1 << 8 * x.type.dtype.itemsize - 1) - 1
    infinity = int(ordered_keys(np.array(np.inf, x.type.dtype)))
    bits = Expr(Op.TO_BITS, Type.INT, (x,))
    size = bits & greatest
    signed = select(apply(Op.LT, greatest, bits), -size, size)
    return select(apply(Op.LT, infinity, size), -size if nan_goes_left else size, signed)
