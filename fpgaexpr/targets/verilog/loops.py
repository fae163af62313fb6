"""A nest of loop counters, and values that follow it by addition alone."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ...hardware.schedule.loops import loop_steps
from ...ir import Affine, Axis
from ...ir.names import identifier
from ...ir.types import bit_width
from .module import Module
from .signals import Expression, Operand, Signal, all_of, mux


@dataclass(frozen=True, eq=False)
class LoopNest:
    """Nested loops that advance by one iteration in each clock in which `step` is 1.

    `last` has a flag for each loop, outermost first, that is 1 during its last iteration. `index`
    has the counters, except in a module that only follows the loops of another.
    """

    module: Module
    step: Signal
    last: dict[Axis, Signal]
    index: dict[Axis, Signal]

    @staticmethod
    def count(module: Module, axes: Sequence[Axis], step: Signal, prefix: str = "") -> LoopNest:
        """Build a counter for each axis, outermost first, under names that start with `prefix`.

        The `last` flags are registers, which keeps comparisons out of the path that decides `step`.
        """
        nest = LoopNest(module, step, {}, {})
        for loop in axes:
            name = prefix + _name(loop)
            nest.index[loop] = module.register(name, bit_width(0, loop.size - 1), reset=0)
            nest.last[loop] = module.register(f"{name}_last", reset=0)
        for depth, loop in enumerate(axes):
            index, last = nest.index[loop], nest.last[loop]
            advances = nest.step_ending(axes[depth + 1 :])
            module.update(index, mux(last, 0, index + 1), advances)
            module.update(last, index == loop.size - 2, advances)
        return nest

    @staticmethod
    def from_ports(module: Module, axes: Sequence[Axis]) -> LoopNest:
        """Declare inputs for the step and the `last` flags of loops that another module counts."""
        step = module.input("step")
        return LoopNest(module, step, {a: module.input(f"{_name(a)}_last") for a in axes}, {})

    @property
    def axes(self) -> list[Axis]:
        return list(self.last)

    def all_last(self, loops: Iterable[Axis]) -> Expression:
        """Return the condition that each of the given loops is in its last iteration."""
        return all_of(self.last[loop] for loop in loops)

    def step_ending(self, loops: Iterable[Axis]) -> Expression:
        """Return the condition that this clock's step ends each of the given loops."""
        return all_of([self.step, *(self.last[loop] for loop in loops)])

    def select(self, options: Sequence[int]) -> Operand:
        """Choose a constant by which loop the next step increments.

        The options are in the order of `loop_steps`: first for the step that ends the nest, and
        then for each loop, outermost first. Neighbouring equal options share one multiplexer.
        """
        chosen: Operand = options[0]
        levels = zip(options[1:], self.axes, strict=True)
        for option, run in itertools.groupby(levels, key=lambda level: level[0]):
            if not isinstance(chosen, int) or option != chosen:
                chosen = mux(self.all_last(loop for _, loop in run), chosen, option)
        return chosen

    def follow(self, name: str, value: Affine, width: int) -> Signal:
        """Declare a signal that always equals an affine function of the loop indices.

        This is strength reduction: each step adds a constant to a register, so that no multiplier
        is needed. The arithmetic is modulo `2 ** width`.
        """
        if not value.terms:
            return self.module.define(name, value.offset, width)
        increments = [_wrap(change, width) for change in loop_steps(value, self.axes)]
        register = self.module.register(name, width, reset=value.offset)
        self.module.update(register, register + self.select(increments), self.step)
        return register


def _name(loop: Axis) -> str:
    return f"loop_{identifier(loop.name)}"


def _wrap(value: int, width: int) -> int:
    """Reduce an increment modulo `2 ** width`, but leave a small negative one readable."""
    return value if -(1 << (width - 1)) < value < 0 else value % (1 << width)
