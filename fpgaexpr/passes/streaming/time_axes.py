"""Finds the axis of time: in the inputs, in each load of a signal, and in each stage."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ...errors import Error
from ...ir import Affine, Axis, Expr, Input, Load, Op, Program, Scan, Shape, Stage
from ...ir.expr import walk
from ...ir.types import strides


@dataclass(frozen=True)
class TimeAxis:
    """Where time lies in a value: its number of positions, and the elements between two."""

    length: int
    stride: int

    @staticmethod
    def of(shape: Shape, dimension: int) -> TimeAxis:
        return TimeAxis(shape[dimension], strides(shape)[dimension])

    def dimension_in(self, view: Shape) -> int | None:
        """Return the dimension of a view at which time starts, or None if it is flattened away."""
        ends = [
            size * stride if size > 1 else 0
            for size, stride in zip(view, strides(view), strict=True)
        ]
        span = self.length * self.stride
        return ends.index(span) if span in ends else None

    def shape_around(self, shape: Shape) -> Shape:
        """Return a shape as three sizes: all that is outside time, time, and all that is inside."""
        return math.prod(shape) // (self.length * self.stride), self.length, self.stride


@dataclass(frozen=True)
class TimedLoad:
    """A load whose view has time as one dimension.

    A view may join time with what lies inside it, as upsampling does. It then has `factor`
    positions for each of its source's.
    """

    load: Load
    dimension: int
    factor: int

    @staticmethod
    def of(load: Load, time: TimeAxis) -> TimedLoad | None:
        """Return the load with the dimensions of time merged, or None if it has no such form."""
        first, steps = time.dimension_in(load.view), strides(load.view)
        if first is None:
            return None
        last = next(d for d in range(first, len(steps)) if steps[d] <= time.stride)
        part = load.keep_dimensions(range(first, last + 1))
        if time.stride % steps[last] or not part.is_affine or any(part.padded_dimensions):
            return None  # only the outermost of them, 0, may be padded
        view = (*load.view[:first], math.prod(part.view), *load.view[last + 1 :])
        index = (*load.index[:first], part.address, *load.index[last + 1 :])
        return TimedLoad(replace(load, view=view, index=index), first, time.stride // steps[last])

    @property
    def source(self) -> str:
        return str(self.load.source)

    @property
    def position(self) -> Affine:
        """Return the index along time."""
        position = self.load.index[self.dimension]
        assert isinstance(position, Affine)
        return position

    def moved(self, length: int, position: Affine) -> TimedLoad:
        """Return the same load from a source of `length` positions, at another `position`."""
        view, index = list(self.load.view), list(self.load.index)
        view[self.dimension], index[self.dimension] = length, position
        return replace(self, load=replace(self.load, view=tuple(view), index=tuple(index)))


def timed_loads(stage: Stage, times: Mapping[str, TimeAxis]) -> dict[Expr, TimedLoad | None]:
    """Return each of the stage's loads of a value that has time."""
    loads = ((node, times.get(str(node.load.source))) for node in stage.loads)
    return {node: TimedLoad.of(node.load, time) for node, time in loads if time}


def scan_load(scan: Scan, position: int) -> Load:
    """Return one of a scan's sequences as a load, whose first axis counts the steps."""
    view = scan.length, math.prod(scan.step.inputs[position].shape)
    return Load.of(scan.sequences[position], view, map(Axis, "ti", view))


def axis_of_time(stage: Stage, loads: Mapping[Expr, TimedLoad | None]) -> Axis | None:
    """Return the stage's own axis that moves along the time of its loads, if it has one.

    A stage that cuts a signal into frames has two. Time is then the one on which nothing else
    depends, such as a window function, and after that the one with the longer steps.
    """
    positions = [load.position for load in loads.values() if load]
    leaves = (node for node in walk(stage.value) if not node.args and node not in loads)
    others = {axis for node in leaves for axis in node.axes}
    steps = {axis: max((abs(p.step(axis)) for p in positions), default=0) for axis in stage.axes}
    moving = [axis for axis, step in steps.items() if step]
    return max(moving, key=lambda axis: (axis not in others, steps[axis]), default=None)


@dataclass
class _Reach:
    """What one dimension of an input runs into, if it is taken to be time."""

    times: dict[str, TimeAxis]
    is_scanned: bool = False  # whether a recurrence steps along it
    is_slid: bool = False  # whether a window slides along it
    shifts: dict[str, int] = field(default_factory=dict)  # of each value against the input

    @staticmethod
    def of(program: Program, source: Input, dimension: int) -> _Reach:
        reach = _Reach({source.name: TimeAxis.of(source.shape, dimension)})
        for node in program.nodes:
            if isinstance(node, Scan):
                reach._follow_scan(node, program)
            elif axis := axis_of_time(node, loads := timed_loads(node, reach.times)):
                reach.times[node.name] = TimeAxis.of(node.shape, node.axes.index(axis))
                reach._follow_stage(node, axis, [load for load in loads.values() if load])
        return reach

    def _follow_stage(self, stage: Stage, axis: Axis, loads: Sequence[TimedLoad]) -> None:
        """Note whether a stage takes neighbouring positions, in one load or by joining several."""
        moving = [load for load in loads if load.position.step(axis)]
        shifts = [self.shifts.get(load.source, 0) + load.position.low for load in moving]
        self.shifts[stage.name] = min(shifts)
        leaves = [node for node in walk(stage.value) if node.op is Op.INDEX]
        leaves += [node for node in walk(*stage.reductions) if node.reads_table]
        if not any(axis in node.axes for node in leaves):  # as a concatenation and groups do
            is_window = any(len(load.position.axes) > 1 for load in moving)
            self.is_slid |= is_window or 0 < max(shifts) - min(shifts) < axis.size

    def _follow_scan(self, scan: Scan, program: Program) -> None:
        for position, name in enumerate(scan.sequences):
            if name in self.times and steps_along(scan_load(scan, position), self.times[name]):
                self.is_scanned = True
                self.times |= {n: TimeAxis.of(program.values[n].shape, 0) for n in scan.results}


def time_axes_of_values(program: Program, dimensions: Sequence[int | None]) -> dict[str, TimeAxis]:
    """Return where time lies in each value that has it, given its dimension in the inputs."""
    times: dict[str, TimeAxis] = {}
    for source, dimension in zip(program.inputs, dimensions, strict=True):
        if dimension is not None:
            times |= _Reach.of(program, source, dimension).times
    return times


def steps_along(sequence: Load, time: TimeAxis) -> bool:
    """Return whether a scan takes one position of time in each step, given its `scan_load`."""
    return TimeAxis.of(sequence.view, 0) == time


def find_time_dimensions(program: Program, given: int | None) -> tuple[int | None, ...]:
    """Return the dimension of time in each input that has one.

    Unless it is `given`, it is the one that a recurrence steps along, or else the one that a window
    slides along. A further input has time where it meets that of another.
    """
    reaches = [
        {d: _Reach.of(program, source, d) for d, size in enumerate(source.shape) if size > 1}
        for source in program.inputs
    ]
    if given is not None:
        found = _given_dimensions(program.inputs, reaches, given)
    elif program.scans and all(scan.length == 1 for scan in program.scans):
        return (None,) * len(reaches)  # the model was traced on a single step
    else:
        found = [[d for d, reach in each.items() if reach.is_scanned] for each in reaches]
        if not any(found):
            found = [[d for d, reach in each.items() if reach.is_slid] for each in reaches]
    if not any(found) and not program.scans:
        raise Error(
            "stateful needs a recurrent layer, or a convolution or pooling along time, and the "
            "model has none",
            help="if the model passes its state in and out, tie the two with `states` or --state; "
            "if it reads a window of a signal, give time_axis; or else leave stateful out",
        )
    timed = {
        item
        for each, dimensions in zip(reaches, found, strict=True)
        for d in dimensions
        for item in each[d].times.items()
    }
    for source, each, dimensions in zip(program.inputs, reaches, found, strict=True):
        if not dimensions:
            dimensions += [d for d, reach in each.items() if timed & reach.times.items()]
        if len(dimensions) > 1:
            raise Error(
                f"time could be axis {' or '.join(map(str, dimensions))} of the input "
                f"{source.title!r}, whose shape is {source.shape}",
                help=f"say which, as in time_axis={dimensions[0]} or --time-axis {dimensions[0]}",
            )
    return tuple(dimensions[0] if dimensions else None for dimensions in found)


def _given_dimensions(
    inputs: Sequence[Input], reaches: Sequence[Mapping[int, _Reach]], given: int
) -> list[list[int]]:
    """Return the user's axis for the first input that has it, and for any other that a window or a
    recurrence runs along in the same way."""
    found: list[list[int]] = []
    for source, each in zip(inputs, reaches, strict=True):
        dimension = given + len(source.shape) if given < 0 else given
        reach = each.get(dimension)
        is_time = reach and (not any(found) or reach.is_scanned or reach.is_slid)
        found.append([dimension] if is_time else [])
    if not any(found):
        shapes = ", ".join(str(source.shape) for source in inputs)
        raise Error(
            f"time_axis is {given}, and no input has several samples along that axis: {shapes}",
            help="count the axes from 0, with the batch axis, in the shape that was traced",
        )
    return found
