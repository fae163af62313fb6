"""Brings a real Program into the form that the later passes expect.

Afterwards a dense or convolution layer is one stage, `act(SUM(MUL(weight, load)) + bias)`, views
are part of the loads that read them, tables follow the order of their stage's axes, and no axis has
size 1.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from ..ir import Expr, Load, Node, Op, Program, Scan, Stage, Table
from ..ir.evaluate import evaluate_stage
from ..ir.expr import is_reduction, load, replace_nodes, rewrite
from ..ir.names import Namer, identifier
from . import codes
from .fold import about_to_be_rounded, fold_constants, fold_scales, rounds, table_name
from .fuse import fuse, inline_free
from .pipeline import Pass, run_passes
from .renaming import redirected, renamed
from .views import aligned, is_whole, squeezed


def simplify(program: Program, exact: bool = False) -> Program:
    """`exact` forbids the folding that would round constants to float64."""
    return run_passes(program, [*_passes(exact), ("renumber_stages", _plainly_named)])


def _passes(exact: bool) -> list[Pass]:
    inline_and_fuse: list[Pass] = [
        ("inline_views", partial(_read_through, exact=exact)),
        ("remove_copies", lambda program: pruned(_without_copies(program))),
        ("fuse", fuse),
    ]
    return [
        ("remove_dead_code", pruned),
        *inline_and_fuse,
        *inline_and_fuse,  # fusion can leave a view behind, such as a pool that is all quantiser
        ("read_final_states", lambda program: pruned(_with_last_states(program))),
        ("restore_shapes", _in_source_shapes),
        ("fold_constants", partial(_fold, exact=exact)),
    ]


def _fold(program: Program, exact: bool) -> Program:
    operands = [node for stage in program.stages() for node in about_to_be_rounded(stage.value)]
    rounded_later = {node.load.source for node in operands if node.reads_value}
    nodes: list[Node] = []
    for node in program.nodes:
        if isinstance(node, Scan):
            nodes.append(replace(node, step=run_passes(node.step, _passes(exact))))
        else:
            stage = fold_constants(node, exact)
            nodes.append(stage if exact else fold_scales(stage, node.name in rounded_later))
    return replace(program, nodes=tuple(nodes))


def _plainly_named(program: Program) -> Program:
    """Number anew the stages that are named after one layer, now that most of them are gone."""
    counted = [
        stage
        for stage in program.nodes
        if isinstance(stage, Stage)
        and re.fullmatch(rf"{identifier(stage.layer.name)}_\d+_out", stage.name)
    ]
    namer = Namer(set(program.names()) - {stage.name for stage in counted})
    return renamed(program, {stage.name: namer.value(stage.layer.name) for stage in counted})


def pruned(program: Program) -> Program:
    """Without the nodes, and the results of scans, that nothing reads."""
    live, kept = set(program.sinks), []
    for node in reversed(program.nodes):
        if live.isdisjoint(node.writes):
            continue
        if isinstance(node, Scan):
            pairs = [p for p in zip(node.results, node.step.outputs, strict=True) if p[0] in live]
            step = replace(node.step, outputs=tuple(output for _, output in pairs))
            node = replace(node, step=step, results=tuple(name for name, _ in pairs))
        live.update(node.reads)
        kept.append(node)
    return replace(program, nodes=tuple(reversed(kept)))


def _squeezed(stage: Stage) -> Stage:
    axes, reduce_axes = (
        tuple(axis for axis in group if axis.size > 1) for group in (stage.axes, stage.reduce_axes)
    )

    def rule(node: Expr) -> Expr:
        if node.op is Op.LOAD:
            return load(squeezed(node.load), node.type)
        return node.args[0] if is_reduction(node) and not reduce_axes else node

    return replace(stage, axes=axes, reduce_axes=reduce_axes, value=rewrite(stage.value, rule))


def _read_through(program: Program, exact: bool) -> Program:
    """Make each stage read past views, and read constants from tables."""
    producers: dict[str, Stage] = {}
    constants: dict[str, Stage] = {}
    tables: dict[str, Table] = {}
    nodes: list[Node] = []
    for node in program.nodes:
        if isinstance(node, Stage):
            stage = _from_tables(_squeezed(node), tables, constants, only_plain=True)
            stage = _from_tables(inline_free(stage, producers), tables, constants)
            stage = fold_constants(_squeezed(stage), exact)
            stage = fold_constants(codes.on_codes(stage, producers), exact)
            if not stage.reads and not (exact and rounds(stage.value)):
                constants[stage.name] = stage
            node = producers[stage.name] = stage
        nodes.append(node)
    return replace(program, nodes=tuple(nodes))


def _from_tables(
    stage: Stage, tables: dict[str, Table], constants: Mapping[str, Stage], only_plain: bool = False
) -> Stage:
    """Read constant stages as tables; with `only_plain`, just those that already are one."""
    loads = {}
    for node in stage.loads:
        source = constants.get(str(node.load.source))
        if source is None:
            continue
        is_table = source.value.op is Op.LOAD and source.value.axes == set(source.axes)
        if only_plain and not is_table:
            continue
        if source.name not in tables:
            data = evaluate_stage(source, {}, 1)[0, ...]
            tables[source.name] = Table(table_name(source.value, source), data, source.type)
        loads[node] = load(replace(node.load, source=tables[source.name]), node.type)
    return replace(stage, value=replace_nodes(stage.value, loads))


def _without_copies(program: Program) -> Program:
    """Hand on the source of a plain copy, and of two equal stages the first.

    Each output keeps a value of its own, apart from the inputs and from other outputs.
    """
    taken = {source.name for source in program.sources} | set(program.sinks)
    names: dict[str, str] = {}
    first: dict[object, str] = {}
    nodes: list[Node] = []
    for node in program.nodes:
        node = redirected(node, names)
        if isinstance(node, Stage):
            same = first.setdefault((node.axes, node.reduce_axes, node.value), node.name)
            if node.value.reads_value and is_whole(node.value.load, node.axes):
                same = node.reads[0]
            is_sink = node.name in program.sinks
            if same != node.name and not (is_sink and names.get(same, same) in taken):
                names[node.name] = names.get(same, same)
                taken |= {names[node.name]} if is_sink else set()
                continue
        nodes.append(node)
    return replace(renamed(replace(program, nodes=()), names), nodes=tuple(nodes))


def _with_last_states(program: Program) -> Program:
    """Read the last step of a scan from its final state, so that the others need not be kept."""
    last: dict[str, tuple[str, int, int]] = {}
    for scan in program.nodes:
        if isinstance(scan, Scan):
            finals = {s.next: name for s, name in zip(scan.step.states, scan.finals, strict=True)}
            for result, output in zip(scan.results, scan.step.outputs, strict=True):
                if output.source in finals:
                    size = math.prod(output.shape)
                    start = 0 if scan.reverse else (scan.length - 1) * size
                    last[result] = (finals[output.source], start, size)

    def rule(node: Expr) -> Expr:
        if not node.reads_value or node.load.source not in last:
            return node
        final, start, size = last[str(node.load.source)]
        position = node.load.address - start
        inside = position.low >= 0 and position.high < size
        if inside and node.load.is_affine and not node.load.overhangs:
            return load(squeezed(Load.of(final, (size,), [position])), node.type)
        return node

    nodes = [
        replace(node, value=rewrite(node.value, rule)) if last and isinstance(node, Stage) else node
        for node in program.nodes
    ]
    return replace(program, nodes=tuple(nodes))


def _in_source_shapes(program: Program) -> Program:
    """View each value in its own shape where that is finer, as it is after a flatten."""
    nodes: list[Node] = []
    for node in program.nodes:
        for name in node.reads:
            shape = tuple(size for size in program.values[name].shape if size > 1)
            while isinstance(node, Stage) and (finer := _finer(node, name, shape)):
                node = finer
        nodes.append(node)
    return replace(program, nodes=tuple(nodes))


def _finer(stage: Stage, source: str, shape: tuple[int, ...]) -> Stage | None:
    dense = len(stage.reduce_axes) == 1
    for node in stage.loads:
        coarse = node.load.source == source and len(node.load.view) < len(shape)
        if coarse and (found := aligned(stage, node, shape, stage.reduce_axes if dense else ())):
            return found[0]
    return None
