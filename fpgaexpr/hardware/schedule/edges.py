"""The buffer between a stream and one load of it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...ir import Array, Axis
from ...ir.types import bit_width
from ..netlist.graph import Range
from .banks import Banks, choose_banks
from .loops import Schedule
from .window import Window


@dataclass(frozen=True, eq=False)
class Stream:
    """How a value is written. When the writer starts a round in which every loop of `completing`
    is on its last, it claims `claim` elements in each reader's buffer. They arrive, `beat` a
    clock, from `latency` clocks later. Nothing in between can stall."""

    name: str
    limits: Range
    beat: int
    claim: int
    completing: tuple[Axis, ...] = ()
    short: tuple[Axis, int] | None = None  # a smaller claim while this loop is on its last
    rounds: int | None = None  # an input is only in the first so many beats of a frame

    @property
    def bits(self) -> int:
        return bit_width(*self.limits)

    @property
    def short_beat(self) -> int:
        """Elements in the last beat of the smaller claim, if that beat is not full."""
        return self.short[1] % self.beat if self.short else 0

    @staticmethod
    def of(plan: Schedule, limits: Range) -> Stream:
        axis = plan.ragged_output
        short = (plan.time(axis), plan.last_results) if axis else None
        return Stream(
            plan.stage.name,
            limits,
            plan.beat,
            plan.results,
            plan.reduce_loops + plan.waiting,
            short,
        )


@dataclass(eq=False)
class Edge:
    name: str
    stream: Stream
    window: Window
    feedback: bool = False  # the reader starts a frame before any of it has arrived
    prefilled: bool = False  # a frame of no meaning is there after the reset
    direct: bool = False  # read into an output register, with no pipeline
    least_depth: int = 0  # elements, once the rates are known
    is_split: bool = False  # whether deep banks are written in `memories.pieces`

    @cached_property
    def banks(self) -> Banks:
        return choose_banks(self.window, self.stream.beat, self.stream.short_beat, self.stream.bits)

    @property
    def rows(self) -> int:
        return self.banks.rows(self.least_depth)

    @property
    def depth(self) -> int:
        return self.rows * self.banks.count * self.banks.word

    @property
    def stored_bits(self) -> int:
        return self.banks.elements(self.least_depth) * self.stream.bits

    @property
    def write_delay(self) -> int:
        """Each jump delays the read by a clock, so it must delay the overwriting too."""
        return len(self.window.jumps)

    @property
    def read_latency(self) -> int:
        return 1 if self.direct else 2 + len(self.window.jumps) + (self.banks.phases > 1)

    @cached_property
    def taps(self) -> tuple[list[int], Array]:
        """The distinct offsets that are read, and which of them each lane takes."""
        offsets, which = np.unique(self.window.offsets, return_inverse=True)
        return offsets.tolist(), which.reshape(self.window.offsets.shape)
