"""Finds what depends on the start of a signal: a first sample of its own, or a running total."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...ir import Affine, Axis, Expr, Load, Op, Program, Stage
from ...ir.expr import load, rewrite, select, walk
from ...ir.match import is_position_test
from ..simplify import remove_dead_code
from .time_axes import TimeAxis, TimedLoad, axis_of_time, time_axes_of_values, timed_loads


def is_start_test(node: Expr, time: Axis) -> bool:
    """Return whether the node is a concatenation's test that holds only at position 0 of time."""
    if not is_position_test(node):
        return False
    position, count = node.args[0].affine, node.args[1].number
    return position.axes == (time,) and 0 < count - position.offset <= position.step(time)


def replace_start_tests(value: Expr, time: Axis, replacement: Expr) -> Expr:
    """Return the expression with `replacement` in place of each test for the first sample."""
    return rewrite(value, lambda node: replacement if is_start_test(node, time) else node)


def has_start_test(stage: Stage, time: Axis) -> bool:
    return any(is_start_test(node, time) for node in walk(stage.value))


def slide_first_samples(program: Program, dimensions: Sequence[int | None]) -> Program:
    """Write `x[0] if t < 1 else ...` as `x[t] if t < 1 else ...`, whose load slides along time.

    Pre-emphasis is usually written so: `np.append(x[0], x[1:] - 0.97 * x[:-1])`.
    """
    times = time_axes_of_values(program, dimensions)
    stages = {node.name: node for node in program.nodes if isinstance(node, Stage)}
    copies = {name: x for name, x in stages.items() if x.value.reads_value and name not in times}
    slid = program.map_outer_stages(lambda stage: _slide_first_sample(stage, times, copies))
    return remove_dead_code(slid)


def _slide_first_sample(
    stage: Stage, times: Mapping[str, TimeAxis], copies: Mapping[str, Stage]
) -> Stage:
    time = axis_of_time(stage, timed_loads(stage, times))
    if time is None:
        return stage

    def slide(node: Expr) -> Expr:
        if not node.reads_value:
            return node
        read = _read_through(node.load.substitute({time: 0}), copies)
        source = times.get(str(read.source))
        timed = source and TimedLoad.of(read, source)
        if not timed or timed.position != Affine():
            return node
        return load(_spread_over(timed, time).load, node.type)

    def rule(node: Expr) -> Expr:
        if node.op is not Op.SELECT or not is_start_test(node.args[0], time):
            return node
        test, first, rest = node.args
        return select(test, rewrite(first, slide), rest)

    return replace(stage, value=rewrite(stage.value, rule))


def _read_through(read: Load, copies: Mapping[str, Stage]) -> Load:
    """Return a load of a stage that only copies, as `x[:, :1]` does, as a load of its source."""
    copy = copies.get(str(read.source))
    if copy is None or read.padded_dimensions or not read.is_affine:
        return read
    squeezed = read.keep_dimensions([d for d, size in enumerate(read.view) if size > 1])
    if squeezed.view != copy.shape:
        return read
    indices = (index for index in squeezed.index if isinstance(index, Affine))
    return copy.value.load.substitute(dict(zip(copy.axes, indices, strict=True)))


def _spread_over(read: TimedLoad, time: Axis) -> TimedLoad:
    """Return the load with the stride at which `time` spans its source, as after decimation."""
    length = read.load.view[read.dimension]
    stride = max((length - 1) // max(time.size - 1, 1), 1)
    return read.moved(length, Affine.of(time) * stride)


def is_cumulative(stage: Stage, time: Axis, loads: Mapping[Expr, TimedLoad | None]) -> bool:
    """Return whether a stage reduces, without weights, from each position back to the start.

    That is how `cumsum` is imported. Its reach is the traced length, and is no part of the model.
    """
    others = (node for node in walk(stage.value) if not node.args and node not in loads)
    weighted = {axis for node in others for axis in node.axes}
    for read in filter(None, loads.values()):
        last = read.position.substitute({time: time.size - 1})
        is_backward = any(last.step(axis) < 0 for axis in last.axes if axis not in weighted)
        if is_backward and last.low <= 0:
            return True
    return False
