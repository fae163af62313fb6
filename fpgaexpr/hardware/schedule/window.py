"""What one load needs of its source as the loops advance, and what it no longer needs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...ir import Affine, Array, Axis, Indirect, Load
from ...ir.domain import positions
from ...ir.types import strides
from .loops import Schedule, loop_steps


@dataclass(frozen=True, eq=False)
class Window:
    """The elements of its source that a load reads, as a function of the loops.

    Each lane reads the row-major position `base + offset + jumps`, or a fill value where the load
    is outside its view. `base` is affine in the loops. A jump is an index table that the loops step
    through.
    """

    size: int  # of one frame of the source
    loops: tuple[Axis, ...]
    base: Affine
    offsets: Array  # over the lanes
    jumps: tuple[tuple[Indirect, int], ...] = ()  # with the stride of each

    @staticmethod
    def of(load: Load, schedule: Schedule) -> Window:
        load = load.substitute(schedule.binding)
        base, offsets = split_index(load.address, schedule.loops, schedule.lane_axes)
        jumps = []
        for index, stride in zip(load.index, strides(load.view), strict=True):
            if isinstance(index, Indirect) and set(index.axes) <= set(schedule.loops):
                jumps.append((index, stride))
            elif isinstance(index, Indirect):
                offsets = offsets + stride * positions(index, schedule.lane_axes)
        return Window(math.prod(load.view), schedule.loops, base, offsets, tuple(jumps))

    @cached_property
    def needed(self) -> Affine:
        """Return how many elements of the frame an iteration waits for, or more than all."""
        furthest = int(self.offsets.max()) + sum(jump.high * stride for jump, stride in self.jumps)
        return self.base + furthest + 1

    @cached_property
    def dead(self) -> Affine:
        """Return the position before which no element is read again. It never falls within a frame.

        It follows the outer loops as far in as they only move the base forwards, and assumes the
        worst of the loops inside those.
        """
        nearest = int(self.offsets.min()) + sum(jump.low * stride for jump, stride in self.jumps)
        depth = max(
            depth
            for depth in range(len(self.loops) + 1)
            if min(loop_steps(self.base, self.loops[:depth])[1:], default=0) >= 0
        )
        outer = Affine(tuple(term for term in self.base.terms if term[0] in self.loops[:depth]))
        return outer + (self.base - outer).low + nearest

    @property
    def span(self) -> int:
        """Return the most elements that are live at once, whatever the writer's timing."""
        return max(min((self.needed - self.dead).high, self.size), 1)


def split_index(
    value: Affine, loops: Sequence[Axis], lanes: Sequence[Axis]
) -> tuple[Affine, Array]:
    """Split an index into the part that follows the loops, and an array of offsets by lane."""
    moving = Affine(tuple(term for term in value.terms if term[0] in loops))
    return moving, np.asarray(positions(value - moving, lanes))
