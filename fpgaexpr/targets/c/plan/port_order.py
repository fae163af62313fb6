"""Stages at the edges of a program that let its inside use the order that suits a processor."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ....ir import Layer, Load, Node, Output, Program, Scan, Shape, Stage, Type
from ....ir.affine import numbered_axes
from ....ir.expr import load
from ....ir.names import Namer
from ....passes.layout import Layout, Order, channels_last
from ....passes.renaming import redirect_reads


def channels_last_inside(program: Program) -> Layout:
    """Lay values out channels last, but keep the inputs and outputs in the model's order.

    Stages are added to transpose them. An input that is read with padding is copied too, since only
    a copy can be given margins.
    """
    layout = channels_last(program)
    namer, orders = Namer(program.names()), dict(layout.orders)
    before = {node.name: node for node in program.nodes}
    nodes = list(layout.program.nodes)
    for source in program.inputs:
        order = orders.pop(source.name)
        readers = [node for node in nodes if source.name in node.reads]
        moved = len(order.blocks()) > 1
        if not moved and not any(_reads_padded(node, source.name) for node in readers):
            continue
        if len(readers) == 1 and (
            plain := _as_transposing_stage(before[readers[0].name], readers[0])
        ):
            nodes[nodes.index(readers[0])] = plain
            continue
        name = namer.derived(source.name, "arranged")
        layer = Layer(source.title, "input")
        nodes = [redirect_reads(node, {source.name: name}) for node in nodes]
        nodes.insert(0, _copy_stage(name, source.name, source.type, order, layer))
    given = {source.name for source in program.inputs}
    outputs: list[Output] = []
    for output in program.outputs:
        if output.source not in given and len((order := orders[output.source]).blocks()) > 1:
            name = namer.derived(output.source, "arranged")
            back = Order(order.permuted_shape, tuple(map(order.axes.index, range(len(order.axes)))))
            type = program.values[output.source].type
            layer = Layer(output.title, "output")
            nodes.append(_copy_stage(name, output.source, type, back, layer))
            output = replace(output, source=name)
        outputs.append(output)
    return Layout(Program(program.inputs, tuple(nodes), tuple(outputs), program.states), orders)


def separate_states(program: Program, namer: Namer) -> Program:
    """Copy each state that is handed on as it is, so that states can be updated one at a time."""
    nodes = [
        replace(node, step=separate_states(node.step, namer)) if isinstance(node, Scan) else node
        for node in program.nodes
    ]
    entering: Mapping[str, Shape] = {s.input.name: s.input.shape for s in program.states}
    states = []
    for state in program.states:
        if state.next in entering:
            name = namer.derived(state.next, "kept")
            order, layer = Order.unchanged(entering[state.next]), Layer(state.next, "state")
            nodes.append(_copy_stage(name, state.next, state.input.type, order, layer))
            state = replace(state, next=name)
        states.append(state)
    return replace(program, nodes=tuple(nodes), states=tuple(states))


def _reads_padded(node: Node, name: str) -> bool:
    loads = node.loads if isinstance(node, Stage) else ()
    return any(read.load.source == name and read.load.padded_dimensions for read in loads)


def _as_transposing_stage(before: Node, after: Node) -> Stage | None:
    """Return a stage that reads as `before` and writes in the order of `after`, if possible.

    An elementwise reader of an input can do that, which saves a stage that only transposes.
    """
    if not isinstance(before, Stage) or not isinstance(after, Stage) or before.reductions:
        return None
    if len(before.reads) > 1 or set(before.axes) != set(after.axes):
        return None
    return replace(before, axes=after.axes)


def _copy_stage(name: str, source: str, type: Type, order: Order, layer: Layer) -> Stage:
    """Return a stage that copies the value `source`, with its axes permuted by `order`."""
    axes = numbered_axes(order.shape)
    value = load(Load.of(source, order.shape, axes), type)
    return Stage(name, tuple(axes[d] for d in order.axes if axes[d].size > 1), (), value, layer)
