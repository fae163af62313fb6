"""Intermediate variables for scalar formulas: whatever would be written twice gets a name."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...errors import Error
from ...floats import recognise_functions
from ...ir import Affine, Axis, Expr, Load, Op, Program, Stage, Type
from ...ir.affine import extent
from ...ir.domain import positions
from ...ir.expr import FUNCTIONS, apply, is_reduction, load, replace_nodes, substitute, walk
from ...ir.intervals import prove_intervals
from ...ir.names import Namer
from ...ir.unroll import count_scalar_operations, unroll_scans
from .notation import shared_nodes

_MOST_OPERATIONS = 400_000_000
_GIGABYTES_PER_OPERATION = 8e-9  # of text
_DEEPEST = 60  # operations in one formula; Python, for one, refuses 200 brackets
_LOGIC = {Op.AND: Op.MIN, Op.OR: Op.MAX, Op.XOR: Op.NE}  # the same, on 0 and 1

Repeated = Callable[[Expr], Iterable[Expr]]


def scalar_stages(
    program: Program, functions: Collection[Op] = FUNCTIONS, repeated: Repeated = lambda node: ()
) -> Program:
    """Rewrite a program so that it has no scans, and every stage's expression is a tree.

    `functions` are the elementary functions that the syntax can name. `repeated` returns the
    subexpressions that the syntax writes twice for a node, which then get stages of their own.
    """
    if (size := count_scalar_operations(program)) > _MOST_OPERATIONS:
        raise Error(
            f"one formula a neuron would take about {size * _GIGABYTES_PER_OPERATION:,.1f} GB",
            "use --syntax plain, which writes one formula a layer",
        )
    program = unroll_scans(program)
    named = (replace(s, value=recognise_functions(s.value, functions)) for s in program.stages())
    program = _logic_as_comparisons(replace(program, nodes=tuple(named)))
    namer = Namer(program.names())
    stages = [
        part for stage in program.stages() for part in _split_into_trees(stage, namer, repeated)
    ]
    return replace(program, nodes=_inline_into_poolings(stages, program.sinks))


def static_nodes(root: Expr) -> set[Expr]:
    """Return the integer nodes that no input affects, and the floats that they convert to."""
    varying: set[Expr] = set()
    known: set[Expr] = set()
    for node in walk(root):
        if node.reads_value or varying.intersection(node.args):
            varying.add(node)
        elif node.type is Type.INT or (node.op is Op.TO_FLOAT and node.args[0] in known):
            known.add(node)
    return known


def _logic_as_comparisons(program: Program) -> Program:
    """Replace bit operations on truth values by min, max and !=, which every syntax has."""
    stages = list(program.stages())
    if not any(node.op in _LOGIC for node in walk(*(stage.value for stage in stages))):
        return program
    proved = prove_intervals(program).nodes
    for n, stage in enumerate(stages):
        ranges, done = proved[stage.name], dict[Expr, Expr]()
        for node in walk(stage.value):
            is_logic = node.op in _LOGIC and all(
                ranges[arg].low >= 0 and ranges[arg].high <= 1 for arg in node.args
            )
            args = [done[arg] for arg in node.args]
            done[node] = apply(_LOGIC[node.op], *args) if is_logic else node.with_args(args)
        stages[n] = replace(stage, value=done[stage.value])
    return replace(program, nodes=tuple(stages))


def _split_into_trees(stage: Stage, namer: Namer, repeated: Repeated) -> Iterator[Stage]:
    """Yield a stage for each subexpression that needs a name, and then the stage that uses them.

    One needs a name if it is used twice, if it depends on fewer axes than its user and so would be
    written once for each point of the others, or if it is too deeply nested.
    """
    known = static_nodes(stage.value)
    nodes = list(walk(stage.value, stop=known.__contains__))
    free: dict[Expr, frozenset[Axis]] = {}  # the axes on which each node depends
    for node in walk(stage.value):
        free[node] = (
            frozenset(a for arg in node.args for a in free[arg]) if node.args else node.axes
        )
        if is_reduction(node):
            free[node] -= set(stage.reduce_axes)
    twice = {*shared_nodes(stage.value), *(part for node in nodes for part in repeated(node))}
    for node in nodes:
        if node not in known:
            around = free[node] | set(stage.reduce_axes) if is_reduction(node) else free[node]
            twice.update(arg for arg in node.args if free[arg] < around)

    done: dict[Expr, Expr] = {}
    depths: dict[Expr, int] = {}
    for node in nodes:
        if node in known or not node.args:
            done[node], depths[node] = node, 0
            continue
        done[node] = node.with_args(done[arg] for arg in node.args)
        depths[node] = 1 + max(depths[arg] for arg in node.args)
        if node is not stage.value and (node in twice or depths[node] == _DEEPEST):
            axes = tuple(axis for axis in stage.domain if axis in free[node])
            part = _sub_stage(stage, namer.value(stage.name), axes, done[node])
            done[node], depths[node] = load(Load.of(part.name, part.shape, axes), node.type), 0
            yield part
    yield _sub_stage(stage, stage.name, stage.axes, done[stage.value])


def _inline_into_poolings(stages: Sequence[Stage], sinks: Sequence[str]) -> tuple[Stage, ...]:
    """Inline each elementwise stage whose only reader is a pooling that takes each element once."""
    readers = Counter([*sinks, *(n.load.source for stage in stages for n in stage.loads)])
    kept: dict[str, Stage] = {}
    for stage in stages:
        if len(stage.reductions) == 1 and (term := stage.reductions[0].args[0]).reads_value:
            read, source = term.load, kept.get(str(term.load.source))
            if source and readers[source.name] == 1 and _reads_each_once(source, read, stage):
                at = [index for index in read.index if isinstance(index, Affine)]
                inner = substitute(source.value, dict(zip(source.axes, at, strict=True)))
                stage = replace(stage, value=replace_nodes(stage.value, {term: inner}))
                del kept[source.name]
        kept[stage.name] = stage
    return tuple(kept.values())


def _reads_each_once(source: Stage, read: Load, reader: Stage) -> bool:
    """Return whether a load reads an elementwise stage within bounds, and no element twice."""
    if (
        source.reductions
        or read.view != source.shape
        or read.padded_dimensions
        or not read.is_affine
    ):
        return False
    reached = np.unique(positions(read.address, reader.domain))
    return len(reached) == extent(reader.domain)


def _sub_stage(stage: Stage, name: str, axes: tuple[Axis, ...], value: Expr) -> Stage:
    """Return a stage of the same layer, which keeps the reduction axes if `value` reduces."""
    reduces = any(map(is_reduction, walk(value)))
    return Stage(name, axes, stage.reduce_axes if reduces else (), value, stage.layer)
