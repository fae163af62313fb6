"""Rewrites a model of a whole signal as one step, which takes a few new samples a call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...errors import Error
from ...ir import Affine, Array, Axis, Expr, Input, Layer, Op, Output, Program, Scan, Shape, Stage
from ...ir.evaluate import all_values, node_values
from ...ir.expr import apply, load, rewrite
from ...ir.match import is_position_test, is_static
from ...ir.names import Namer
from ..simplify import remove_dead_states, simplify
from .history import History, TappedNode
from .recurrence import Recurrences
from .start import has_start_test, replace_start_tests, slide_first_samples
from .timeline import SlidingLoad, Timeline
from .window import Windows


@dataclass(frozen=True, eq=False)
class Step:
    """One step of a model of a signal, as a stateful program."""

    program: Program
    timeline: Timeline
    time: tuple[int | None, ...]  # the dimension of time in each input of the traced model
    slides_window: bool  # whether each result is the traced model's, on the latest `length` samples

    @property
    def model(self) -> Program:
        """Return the model as it was traced."""
        return self.timeline.program

    @property
    def length(self) -> int:
        """Return the length of the signals that the model was traced on."""
        return self.timeline.length

    @property
    def hop(self) -> int:
        """Return the number of samples that one call takes."""
        return self.timeline.hop

    @property
    def warm_up(self) -> int:
        return self.timeline.warm_up

    def restrict(self, name: str, array: Array) -> Array:
        """Return an array that broadcasts to a value of the model as one for the step's value."""
        return _restrict(self.timeline, name, array, self.program.values[name].shape)


def extract_step(program: Program, time: Sequence[int | None], typical: Sequence[Array]) -> Step:
    """Turn a model into a program that takes `hop` samples a call, and keeps what it needs of them.

    `time` has the dimension of time in each input, and `typical` a few rows of each. The program
    may be real or already in its final arithmetic. No value changes by a bit.
    """
    program = slide_first_samples(program.map_outer_stages(_concatenations_as_padding), time)
    timeline, namer = Timeline(program, time), Namer(program.names())
    values = all_values(program, typical)
    history = History(timeline, values, namer)
    windows = Windows(timeline, history, namer)
    recurrences = Recurrences(timeline, history, values, namer)

    nodes: list[TappedNode] = []
    for source in program.inputs:
        nodes += windows.build_prefix(source.name, None, Layer(source.title, "input"))
    for node in program.nodes:
        if isinstance(node, Scan):
            nodes += (
                recurrences.build(node) if node.name in timeline.signals else [TappedNode(node)]
            )
        elif node.name in timeline.signals:
            nodes.append(_newest_positions(node, timeline, history))
            nodes += windows.build_prefix(node.name, node, node.layer)
        else:
            nodes.append(windows.read_window(node))

    connected = tuple(history.connect(nodes))
    inputs = tuple(_step_input(timeline, *each) for each in zip(program.inputs, time, strict=True))
    outputs = tuple(_step_output(timeline, output) for output in program.outputs)
    built = Program(inputs, connected, outputs, (*recurrences.states, *history.states))
    built = remove_dead_states(built)
    slides_window = timeline.has_only_summaries and windows.is_exact
    # What is left of a scan is worth simplifying. Elsewhere the stages stay those of the model.
    return Step(
        simplify(built, exact=True) if recurrences.states else built,
        timeline,
        tuple(time),
        slides_window,
    )


def _newest_positions(stage: Stage, timeline: Timeline, history: History) -> TappedNode:
    """Return the stage of a signal for only the positions that one step adds."""
    time = timeline.axes[stage.name]
    row = Axis(time.name, timeline.per_step(stage.name))
    position = Affine.of(row) + (timeline.leads[stage.name] - row.size)
    # A window's edge is computed apart, so the stream's own padding shows only in the warm-up.
    pads, taps = not (timeline.reads_window and timeline.has_only_summaries), {}
    for node, timed in timeline.loads(stage).items():
        assert timed is not None
        slide, end = SlidingLoad.of(timed, time), timeline.leads[timed.source] * timed.factor
        back = position * slide.stride + slide.offsets - end
        taps[node] = history.tap(timed, back, pads and slide.offsets.low < 0)
    if has_start_test(stage, time):
        is_later = history.has_started(row, min(timeline.leads[stage.name] - 1, 0), stage.layer)
        is_first = apply(Op.LT, is_later, 1)
        stage = replace(stage, value=replace_start_tests(stage.value, time, is_first))
    return TappedNode(replace(stage, axes=tuple(row if a == time else a for a in stage.axes)), taps)


def _step_input(timeline: Timeline, source: Input, dimension: int | None) -> Input:
    """Return an input with the samples of one step. If that is one, it has no axis of time."""
    if dimension is None:
        return source
    shape = _resized(source.shape, dimension, timeline.hop, timeline.hop)
    low, high = (
        None if limit is None else _restrict(timeline, source.name, limit, shape)
        for limit in (source.low, source.high)
    )
    return replace(source, shape=shape, low=low, high=high)


def _restrict(timeline: Timeline, name: str, array: Array, shape: Shape) -> Array:
    """Return the part of an array over a value that one step has, where the value has `shape`."""
    if array.size == 1:
        return array.reshape(())
    if name not in timeline.signals:
        return array
    whole = timeline.program.values[name].shape
    each = np.broadcast_to(array, whole).reshape(timeline.signals[name].time.shape_around(whole))
    if np.any(each != each[:, :1]):
        raise Error(f"the limits or the scales of {name} change along time, so it cannot stream")
    return each[:, :1].repeat(timeline.per_step(name), 1).reshape(shape)


def _step_output(timeline: Timeline, output: Output) -> Output:
    """Return an output with the positions of one step, if it is a signal."""
    if output.source not in timeline.signals:
        return output
    time = timeline.signals[output.source].time
    dimension, new = time.dimension_in(output.shape), timeline.per_step(output.source)
    if dimension is None or output.shape[dimension] * new % time.length:
        raise Error(
            f"stateful needs an axis for time, and the output {output.title!r} "
            f"has the shape {output.shape}",
            help="do not flatten the sequence",
        )
    size = output.shape[dimension] * new // time.length
    return replace(output, shape=_resized(output.shape, dimension, size, timeline.hop))


def _resized(shape: Shape, dimension: int, size: int, hop: int) -> Shape:
    """Return a port's shape with `size` positions. With a hop of 1, a single one has no axis."""
    kept = () if size == hop == 1 else (size,)
    return (*shape[:dimension], *kept, *shape[dimension + 1 :])


def _concatenations_as_padding(stage: Stage) -> Stage:
    """Write each concatenation of a constant and then a value as a padded load of that value."""

    def rule(node: Expr) -> Expr:
        if node.op is not Op.SELECT or not is_position_test(node.args[0]):
            return node
        test, first, rest = node.args
        if not rest.reads_value or not is_static(first) or len(rest.load.padded_dimensions) != 1:
            return node
        (padded,), (position, count) = rest.load.padded_dimensions, test.args
        inside = position.affine - int(count.number)
        if rest.load.index[padded] != inside or inside.high >= rest.load.view[padded]:
            return node
        chosen = node_values(replace(stage, value=test), {})[test] != 0
        values = node_values(replace(stage, value=first), {})[first]
        values, chosen = np.broadcast_arrays(values, chosen)
        fills = np.unique(values[chosen])
        return load(replace(rest.load, fill=fills.item()), node.type) if len(fills) == 1 else node

    return replace(stage, value=rewrite(stage.value, rule))
