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
    """A stage's loop nest, after each axis is split into `lanes * time + lane`.

    An axis is *ragged* if its lanes do not divide it, and its last iteration then leaves some idle.
    The loops run over the outputs and, inside those, over the reduction. But the last few output
    axes may be *interleaved*: they run inside the reduction, on a memory of accumulators.
    """

    stage: Stage
    lanes: Mapping[Axis, int]  # an axis that is left out has one
    inner: int = 0  # the number of interleaved output axes
    iteration_clocks: int = 1  # more are an innermost loop, which works only in its last clock

    def time_axis(self, axis: Axis) -> Axis:
        """Return the loop that remains of an axis once its lanes are taken out."""
        return Axis(axis.name, -(-axis.size // self.lanes.get(axis, 1)))

    def lane(self, axis: Axis) -> Axis:
        """Return the axis that numbers the lanes of an axis."""
        return Axis(f"{axis.name}'", self.lanes.get(axis, 1))

    def loops_of(self, axes: Sequence[Axis]) -> tuple[Axis, ...]:
        """Return the loops of these axes, without those that run only once."""
        return tuple(loop for loop in map(self.time_axis, axes) if loop.size > 1)

    def width(self, axes: Sequence[Axis]) -> int:
        """Return the product of the lanes on these axes."""
        return math.prod(self.lanes.get(axis, 1) for axis in axes)

    def is_ragged(self, axis: Axis) -> bool:
        return axis.size % self.lanes.get(axis, 1) != 0

    @cached_property
    def binding(self) -> dict[Axis, Affine]:
        """Return each axis of the stage in terms of its loop and its lane."""
        return {
            axis: Affine.of(self.time_axis(axis)) * self.lane(axis).size + self.lane(axis)
            for axis in self.stage.domain
        }

    @cached_property
    def lane_axes(self) -> tuple[Axis, ...]:
        return tuple(map(self.lane, self.stage.domain))

    @property
    def interleaved_axes(self) -> tuple[Axis, ...]:
        return self.stage.axes[len(self.stage.axes) - self.inner :]

    @cached_property
    def loops(self) -> tuple[Axis, ...]:
        """Return all the loops, outermost first."""
        outer = self.stage.axes[: len(self.stage.axes) - self.inner]
        return (
            self.loops_of(outer + self.stage.reduce_axes + self.interleaved_axes)
            + self.stalling_loop
        )

    @property
    def stalling_loop(self) -> tuple[Axis, ...]:
        """Return the innermost loop that slows the stage down, if it has one."""
        return (Axis("wait", self.iteration_clocks),) if self.iteration_clocks > 1 else ()

    @property
    def slots(self) -> int:
        """Return the number of accumulators behind each output lane."""
        return extent(self.loops_of(self.interleaved_axes))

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
        """Return the number of multiply-accumulates in one iteration."""
        points = extent(self.stage.domain)
        return self.stage.multiply_accumulates // points * self.all_lanes

    @property
    def results(self) -> int:
        """Return the number of outputs, all row-major neighbours, that complete together."""
        return self.width(self.stage.axes)

    @property
    def ragged_output(self) -> Axis | None:
        """Return the output axis that its lanes do not divide. At most one is so."""
        return next(filter(self.is_ragged, self.stage.axes), None)

    @cached_property
    def epilogue(self) -> Schedule:
        """Return the epilogue's schedule, with the fewest lanes that keep up with the results."""
        drain_cycles = 1 if self.inner else extent(self.reduce_loops)
        stage = replace(self.stage, reduce_axes=())
        for lanes in contiguous_lanes(stage.axes, {}):
            epilogue = Schedule(stage, lanes)
            divides = all(self.lanes.get(axis, 1) % count == 0 for axis, count in lanes.items())
            if divides and self.results // epilogue.results <= drain_cycles:
                return epilogue
        return Schedule(stage, self.lanes)

    @property
    def beat(self) -> int:
        """Return the number of elements that leave in one clock."""
        return self.epilogue.results

    @property
    def last_output_lanes(self) -> int:
        """Return the outputs of the last iteration along the ragged output axis, or 0 if none."""
        axis = self.ragged_output
        return self.results // self.lanes[axis] * (axis.size % self.lanes[axis]) if axis else 0

    @property
    def short_beat(self) -> int:
        """Return the elements in the last beat of that iteration, or 0 if the beat is full."""
        return self.last_output_lanes % self.beat

    def __str__(self) -> str:
        lanes = [f"{a.name}={self.lanes[a]}" for a in self.stage.domain if self.lanes.get(a, 1) > 1]
        loops = [f"{loop.name}<{loop.size}" for loop in self.loops]
        return f"lanes {', '.join(lanes) or 'none'}; loops {', '.join(loops) or 'none'}"


def useful_lanes(size: int) -> list[int]:
    """Return, for each possible number of iterations, the fewest lanes that cover an axis."""
    counts = range(1, math.isqrt(size) + 2)
    return sorted({-(-size // n) for n in counts} | {-(-size // -(-size // n)) for n in counts})


def contiguous_lanes(axes: Sequence[Axis], fixed: Mapping[Axis, int]) -> Iterator[dict[Axis, int]]:
    """Return each way to put lanes on row-major neighbours, narrowest first.

    One axis has some lanes, and every axis after it is unrolled. Axes in `fixed` keep their lanes.
    """
    found: list[dict[Axis, int]] = [{}]
    for d, axis in reversed(list(enumerate(axes))):
        unrolled = {inner: inner.size for inner in axes[d + 1 :]}
        counts = [fixed[axis]] if axis in fixed else useful_lanes(axis.size)
        found += [{axis: lanes, **unrolled} for lanes in counts if lanes > 1]
    kept = [axis for axis in axes if axis in fixed]
    return (lanes for lanes in found if all(lanes.get(axis, 1) == fixed[axis] for axis in kept))


def loop_steps(value: Affine, loops: Sequence[Axis]) -> list[int]:
    """Return how an affine value changes in each way that a nest of loops can advance.

    Entry 0 is the change when all the loops start again. Entry `n` is the change when the nth loop
    from the outside advances, and those inside it start again.
    """
    steps, rewind = [], 0
    for loop in reversed(loops):
        steps.append(value.step(loop) - rewind)
        rewind += value.step(loop) * (loop.size - 1)
    return [-rewind, *reversed(steps)]
