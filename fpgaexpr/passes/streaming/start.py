"""Finds what depends on the start of a signal: a first sample of its own, or a running total."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...ir import Affine, Axis, Expr, Op, Program, Stage
from ...ir.expr import load, replace_nodes, rewrite, select, walk
from ...ir.match import is_position_test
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
    return program.map_outer_stages(lambda stage: _slide_first_sample(stage, times))


def _slide_first_sample(stage: Stage, times: Mapping[str, TimeAxis]) -> Stage:
    loads = timed_loads(stage, times)
    time = axis_of_time(stage, loads)
    if time is None:
        return stage
    sliding = {
        node: load(_spread_over(read, time).load, node.type)
        for node, read in loads.items()
        if read and read.position == Affine()
    }

    def rule(node: Expr) -> Expr:
        if node.op is not Op.SELECT or not is_start_test(node.args[0], time):
            return node
        test, first, rest = node.args
        return select(test, replace_nodes(first, sliding), rest)

    return replace(stage, value=rewrite(stage.value, rule))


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
