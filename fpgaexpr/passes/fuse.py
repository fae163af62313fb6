"""Stage fusion: views go into the loads that read them, and elementwise work into its producer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from ..ir import Affine, Axis, Expr, Node, Op, Program, Stage
from ..ir.expr import load, replace_nodes, substitute, walk
from ..ir.match import is_position_test
from . import codes, views
from .renaming import rename_values


def inline_free(stage: Stage, producers: Mapping[str, Stage]) -> Stage:
    """Inline every producer that costs nothing to repeat: views, constants and dequantisations."""

    def free_producer(name: str) -> Stage | None:
        producer = producers.get(name)
        return producer if producer and _is_free(producer) else None

    return inline_producers(stage, free_producer)


def inline_producers(stage: Stage, find: Callable[[str], Stage | None]) -> Stage:
    """Replace the loads of each value for which `find` gives a stage, where that is possible."""
    refused: set[Expr] = set()
    while node := next((n for n in stage.loads if n not in refused), None):
        producer = find(str(node.load.source))
        inlined = _inline_load(stage, node, producer) if producer else None
        if inlined is None:
            refused.add(node)
        stage = inlined or stage
    return stage


def _is_view(stage: Stage) -> bool:
    """Return whether the stage only rearranges a value, through one affine load."""
    return stage.value.op is Op.LOAD and stage.value.load.is_affine


def _is_free(stage: Stage) -> bool:
    """Return whether the stage is a view, a constant or a dequantisation."""
    if stage.reductions or stage.forests:
        return False
    return _is_view(stage) or not stage.reads or codes.match_decoding(stage.value) is not None


def _inline_load(stage: Stage, node: Expr, producer: Stage) -> Stage | None:
    """Replace the load `node` with its producer's expression, or return None if it cannot be."""
    unused = node.load.padded_dimensions and views.padding_is_unused(stage.value, node)
    if unused and not producer.axes:
        return stage.replace_nodes({node: producer.value})
    found = (
        views.align_load(stage, node, producer.shape, stage.domain) if node.load.is_affine else None
    )
    if found is None:
        return None
    stage, node = found
    value = views.element_of(producer, node.load)
    if node.load.padded_dimensions and not unused:
        padded = _move_padding(producer, node, stage)
        if padded is None:
            return None
        inner, fill = padded
        moved = views.element_of(replace(producer, value=inner), node.load)
        value = replace_nodes(value, {moved: load(replace(moved.load, fill=fill), moved.type)})
    return stage.replace_nodes({node: value})


def _move_padding(producer: Stage, node: Expr, reader: Stage) -> tuple[Expr, float] | None:
    """Return the producer's load that can take over the padding of `node`, and its new fill."""
    inner, fill = producer.value, node.load.fill
    if decoding := codes.match_decoding(producer.value):
        pooled = [r.op for r in reader.reductions if r.args[0] is node] == [Op.LARGEST]
        code = decoding.padding_code(fill, pooled)
        if code is None:
            return None
        inner, fill = decoding.codes, code
    if inner.op is not Op.LOAD or (inner.load.padded_dimensions and inner.load.fill != fill):
        return None
    return (inner, fill) if views.padding_passes_through(node.load, producer, inner.load) else None


def fuse(program: Program, keeps_axes: bool = False) -> Program:
    """Merge each stage that has one reader with that reader, where no work is then repeated.

    With `keeps_axes`, a stage stays apart from a reader that takes one position along its axis.
    """
    for merge in (partial(_fuse_elementwise, keeps_axes=keeps_axes), _fuse_product):
        readers = Counter(name for node in program.nodes for name in node.reads)
        readers.update(program.sinks)
        names: dict[str, str] = {}
        done: dict[str, Node] = {}
        for node in program.nodes:
            while isinstance(node, Stage) and (found := _try_fusing(node, done, readers, merge)):
                producer, merged = found
                readers.subtract(node.reads + producer.reads)
                readers.update(merged.reads)
                if _keeps_producer_name(producer, node):
                    names[node.name] = names.get(producer.name, producer.name)
                del done[producer.name]
                node = merged
            done[node.name] = node
        program = rename_values(replace(program, nodes=tuple(done.values())), names)
    return program


Merge = Callable[[Stage, Expr, Stage], Stage | None]


def _try_fusing(
    stage: Stage, done: dict[str, Node], readers: Mapping[str, int], merge: Merge
) -> tuple[Stage, Stage] | None:
    """Return the latest producer in `done` that `merge` can join to the stage, and the result.

    A producer qualifies only if one load of this stage is its sole reader.
    """
    loads = Counter(node.load.source for node in stage.loads)
    alone = {
        str(node.load.source): node
        for node in stage.loads
        if loads[node.load.source] == 1 and readers[str(node.load.source)] == 1
    }
    for name in filter(alone.__contains__, reversed(done)):
        producer = done[name]
        if isinstance(producer, Stage) and (merged := merge(stage, alone[name], producer)):
            return producer, merged
    return None


def _keeps_producer_name(producer: Stage, reader: Stage) -> bool:
    """Return whether a fused stage is named after the producer, and not after the reader.

    It is named after the one that reduces, or else after the first that does arithmetic. If both
    only move data, it is named after the producer.
    """
    if producer.reductions or reader.reductions:
        return bool(producer.reductions)
    return not _only_moves_data(producer) or _only_moves_data(reader)


def _only_moves_data(stage: Stage) -> bool:
    """Return whether the stage does no arithmetic, as with a view or a concatenation."""
    nodes = walk(stage.value, stop=is_position_test)
    return all(not n.args or n.op is Op.SELECT or is_position_test(n) for n in nodes)


def _fuse_elementwise(stage: Stage, node: Expr, producer: Stage, keeps_axes: bool) -> Stage | None:
    """Fuse a producer with a reader that loads each element at most once, outside its reductions.

    So an activation becomes the epilogue of a sum. Return None if the two cannot be one stage.
    """
    loops, earlier_loops = (each.reductions + each.forests for each in (stage, producer))
    in_term = node in walk(*loops)
    gathers = not all(read.load.is_affine for read in producer.loads)
    if in_term or gathers or (loops and earlier_loops):
        return None
    if codes.ends_in_quantiser(producer.value) and not _is_view(stage):
        return None
    if not views.visits_once(node.load, stage.axes):
        return None
    found = views.align_load(stage, node, producer.shape, stage.axes)
    if found is None:
        return None
    stage, node = found
    if keeps_axes and not all(index.axes for index in node.load.index):
        return None
    if not _keeps_producer_name(producer, stage):
        return stage.replace_nodes({node: views.element_of(producer, node.load)})

    # The result keeps the producer's names for its axes.
    new = {
        index.axes[0]: Axis(axis.name, index.axes[0].size)
        for axis, index in zip(producer.axes, node.load.index, strict=True)
        if isinstance(index, Affine) and len(index.axes) == 1
    }
    for axis in stage.axes:
        taken = [*new.values(), *producer.reduce_axes]
        if axis not in new:
            clashes = any(axis.name == other.name for other in taken)
            new[axis] = Axis(views.fresh_axis_name(taken) if clashes else axis.name, axis.size)
    node, value = substitute(node, new), substitute(stage.value, new)
    value = replace_nodes(value, {node: views.element_of(producer, node.load)})
    axes = tuple(new[axis] for axis in stage.axes)
    return Stage(stage.name, axes, producer.reduce_axes, value, producer.layer)


def _fuse_product(stage: Stage, node: Expr, producer: Stage) -> Stage | None:
    """Fuse a product into the sum that reads it, which makes a multiply-accumulate."""
    summed = any(r.op is Op.SUM and r.args[0] is node for r in stage.reductions)
    is_product = producer.value.op is Op.MUL and all(a.op is Op.LOAD for a in producer.value.args)
    if not summed or not is_product or not views.visits_once(node.load, stage.domain):
        return None
    found = views.align_load(stage, node, producer.shape, stage.domain)
    if found is None:
        return None
    stage, node = found
    product = views.element_of(producer, node.load)
    weight_first = product.with_args(sorted(product.args, key=lambda factor: factor.reads_value))
    return stage.replace_nodes({node: weight_first})
