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
    """Each lane reads the row-major position `base + offset + jumps`, or fills where the load is
    outside its view. `base` is affine in the loops; a jump is an index table read in time."""

    size: int  # of one frame of the source
    loops: tuple[Axis, ...]
    base: Affine
    offsets: Array  # over the lanes
    jumps: tuple[tuple[Indirect, int], ...] = ()  # with the stride of each

    @staticmethod
    def of(load: Load, schedule: Schedule) -> Window:
        load = load.substitute(schedule.binding)
        base, offsets = separate(load.address, schedule.loops, schedule.lane_axes)
        jumps = []
        for index, stride in zip(load.index, strides(load.view), strict=True):
            if isinstance(index, Indirect) and set(index.axes) <= set(schedule.loops):
                jumps.append((index, stride))
            elif isinstance(index, Indirect):
                offsets = offsets + stride * positions(index, schedule.lane_axes)
        return Window(math.prod(load.view), schedule.loops, base, offsets, tuple(jumps))

    @cached_property
    def needed(self) -> Affine:
        """This many elements of the frame must have arrived, or else all of it."""
        furthest = int(self.offsets.max()) + sum(jump.high * stride for jump, stride in self.jumps)
        return self.base + furthest + 1

    @cached_property
    def dead(self) -> Affine:
        """No element before this position is read again. It never moves back within a frame."""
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
        """The most elements that are live at once, with no allowance for rates."""
        return max(min((self.needed - self.dead).high, self.size), 1)


def separate(value: Affine, loops: Sequence[Axis], lanes: Sequence[Axis]) -> tuple[Affine, Array]:
    """The part of an index that changes with time, and the rest as an array over the lanes."""
    moving = Affine(tuple(term for term in value.terms if term[0] in loops))
    return moving, np.asarray(positions(value - moving, lanes))
