"""How one stage's axes are shared between parallel lanes and loops in time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ...ir import Affine, Axis, Stage
from ...ir.affine import extent


@dataclass(frozen=True, eq=False)
class Schedule:
    """Each axis becomes `lanes * time + lane`. Where the lanes do not divide it, the last round
    leaves some idle. The loops run over the outputs and, inside, over the reduction, except that
    the last `inner` output axes run inside the reduction, on a memory of accumulators.
    An innermost loop of `wait` clocks, which only works in its last, slows a stage down."""

    stage: Stage
    lanes: Mapping[Axis, int]
    inner: int = 0
    wait: int = 1

    def time(self, axis: Axis) -> Axis:
        return Axis(axis.name, -(-axis.size // self.lanes.get(axis, 1)))

    def lane(self, axis: Axis) -> Axis:
        return Axis(f"{axis.name}'", self.lanes.get(axis, 1))

    def loops_of(self, axes: Sequence[Axis]) -> tuple[Axis, ...]:
        return tuple(loop for loop in map(self.time, axes) if loop.size > 1)

    def width(self, axes: Sequence[Axis]) -> int:
        return math.prod(self.lanes.get(axis, 1) for axis in axes)

    def is_ragged(self, axis: Axis) -> bool:
        return axis.size % self.lanes.get(axis, 1) != 0

    @cached_property
    def binding(self) -> dict[Axis, Affine]:
        return {
            axis: Affine.of(self.time(axis)) * self.lane(axis).size + self.lane(axis)
            for axis in self.stage.domain
        }

    @cached_property
    def lane_axes(self) -> tuple[Axis, ...]:
        return tuple(map(self.lane, self.stage.domain))

    @property
    def inner_axes(self) -> tuple[Axis, ...]:
        return self.stage.axes[len(self.stage.axes) - self.inner :]

    @cached_property
    def loops(self) -> tuple[Axis, ...]:
        """Outermost first."""
        outer = self.stage.axes[: len(self.stage.axes) - self.inner]
        return self.loops_of(outer + self.stage.reduce_axes + self.inner_axes) + self.waiting

    @property
    def waiting(self) -> tuple[Axis, ...]:
        return (Axis("wait", self.wait),) * (self.wait > 1)

    @property
    def slots(self) -> int:
        """Accumulators behind each output lane."""
        return extent(self.loops_of(self.inner_axes))

    @property
    def reduce_loops(self) -> tuple[Axis, ...]:
        return self.loops_of(self.stage.reduce_axes)

    @property
    def clocks(self) -> int:
        return extent(self.loops)

    @property
    def all_lanes(self) -> int:
        return self.width(self.stage.domain)

    @property
    def multipliers(self) -> int:
        points = extent(self.stage.domain)
        return self.stage.multiply_accumulates // points * self.all_lanes

    @property
    def results(self) -> int:
        """Outputs that are completed together. They are neighbours in row-major order."""
        return self.width(self.stage.axes)

    @property
    def ragged_output(self) -> Axis | None:
        return next(filter(self.is_ragged, self.stage.axes), None)

    @cached_property
    def finish(self) -> Schedule:
        """The fewest lanes that finish one round's results before the next round's are ready."""
        spare = 1 if self.inner else extent(self.reduce_loops)
        stage = replace(self.stage, reduce_axes=())
        for lanes in runs(stage.axes, {}):
            plan = Schedule(stage, lanes)
            divides = all(self.lanes.get(axis, 1) % count == 0 for axis, count in lanes.items())
            if divides and self.results // plan.results <= spare:
                return plan
        return Schedule(stage, self.lanes)

    @property
    def beat(self) -> int:
        """Elements that leave in one clock."""
        return self.finish.results

    @property
    def last_results(self) -> int:
        """Of the last round along the ragged output axis."""
        axis = self.ragged_output
        return self.results // self.lanes[axis] * (axis.size % self.lanes[axis]) if axis else 0

    @property
    def short_beat(self) -> int:
        """Elements in that round's last beat, if it is not full."""
        return self.last_results % self.beat

    def __str__(self) -> str:
        lanes = [f"{a.name}={self.lanes[a]}" for a in self.stage.domain if self.lanes.get(a, 1) > 1]
        loops = [f"{loop.name}<{loop.size}" for loop in self.loops]
        return f"lanes {', '.join(lanes) or 'none'}; loops {', '.join(loops) or 'none'}"


def useful_lanes(size: int) -> list[int]:
    """For each number of rounds, the fewest lanes that cover an axis in it."""
    counts = range(1, math.isqrt(size) + 2)
    return sorted({-(-size // n) for n in counts} | {-(-size // -(-size // n)) for n in counts})


def runs(axes: Sequence[Axis], fixed: Mapping[Axis, int]) -> Iterator[dict[Axis, int]]:
    """Each way to put lanes on neighbouring elements that keeps `fixed`, narrowest first."""
    found: list[dict[Axis, int]] = [{}]
    for d, axis in reversed(list(enumerate(axes))):
        whole = {inner: inner.size for inner in axes[d + 1 :]}
        counts = [fixed[axis]] if axis in fixed else useful_lanes(axis.size)
        found += [{axis: lanes, **whole} for lanes in counts if lanes > 1]
    kept = [axis for axis in axes if axis in fixed]
    return (lanes for lanes in found if all(lanes.get(axis, 1) == fixed[axis] for axis in kept))


def loop_steps(value: Affine, loops: Sequence[Axis]) -> list[int]:
    """How an affine value changes when each loop advances and those inside it start again,
    outermost first, after the change when all of them start again."""
    steps, rewind = [], 0
    for loop in reversed(loops):
        steps.append(value.step(loop) - rewind)
        rewind += value.step(loop) * (loop.size - 1)
    return [-rewind, *reversed(steps)]
