"""A nest of loop counters, and values that follow it by addition alone."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from ...hardware.schedule.loops import loop_steps
from ...ir import Affine, Axis
from ...ir.names import identifier
from ...ir.types import bit_width
from .module import Module, all_of, literal


@dataclass(frozen=True)
class Loops:
    """All move on where `step` holds. A module that only follows them takes the flags as ports."""

    module: Module
    axes: tuple[Axis, ...]
    prefix: str = ""

    @property
    def step(self) -> str:
        return f"{self.prefix}step"

    def counter(self, loop: Axis) -> str:
        return f"{self.prefix}loop_{identifier(loop.name)}"

    def last(self, loop: Axis) -> str:
        return f"{self.counter(loop)}_last"

    def all_last(self, loops: Sequence[Axis] | None = None) -> str:
        return all_of(map(self.last, self.axes if loops is None else loops))

    def all_first(self, loops: Sequence[Axis]) -> str:
        return all_of(f"{self.counter(loop)} == {_literal(loop, 0)}" for loop in loops)

    def before(self, loop: Axis, limit: int) -> str:
        return f"{self.counter(loop)} < {_literal(loop, limit)}"

    def declare(self) -> None:
        """The flags are registers, which keeps comparisons out of the path that decides `step`."""
        for loop in self.axes:
            self.module.reg(self.counter(loop), bit_width(0, loop.size - 1))
            self.module.reg(self.last(loop))

    def drive(self) -> None:
        for depth, loop in enumerate(self.axes):
            counter, last, zero = self.counter(loop), self.last(loop), _literal(loop, 0)
            moves = all_of([self.step, *map(self.last, self.axes[depth + 1 :])])
            following = f"{last} ? {zero} : {counter} + {_literal(loop, 1)}"
            self.module.add(
                f"""
                always @(posedge clk)
                  if (rst) {{{counter}, {last}}} <= {{{zero}, 1'b0}};
                  else if ({moves}) begin
                    {counter} <= {following};
                    {last} <= {counter} == {_literal(loop, loop.size - 2)};
                  end
                """
            )

    def choice(self, options: Sequence[str]) -> str:
        """By which loop advances, in the order of `loop_steps`."""
        chosen = options[0]
        levels = zip(options[1:], self.axes, strict=True)
        for option, run in itertools.groupby(levels, key=lambda level: level[0]):
            if option != chosen:
                chosen = f"({self.all_last([loop for _, loop in run])} ? {chosen} : {option})"
        return chosen

    def follow(self, name: str, value: Affine, width: int) -> str:
        """A signal that always equals an affine value of the counters."""
        start = literal(value.offset, width)
        if not value.terms:
            return self.module.wire(name, width, start)
        steps = [literal(step, width) for step in loop_steps(value, self.axes)]
        self.module.reg(name, width)
        self.module.update(name, start, f"{name} + {self.choice(steps)}", self.step)
        return name


def _literal(loop: Axis, value: int) -> str:
    return literal(value, bit_width(0, loop.size - 1))
