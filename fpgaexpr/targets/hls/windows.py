"""Sizes the ring that holds what one load still needs of its stream, and times its beats.

A stage waits `lead` steps for its first window, and then runs an iteration every step. The ring
takes a beat in every step in which it has a place for one, and is large enough that no iteration
ever comes too early.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...hardware.schedule.banks import Banks, choose_banks
from ...hardware.schedule.window import Window
from ...ir import Affine, Array
from ...ir.affine import extent, row_major
from ...ir.domain import positions
from .channels import Channel, Framing
from .widths import WIDEST_BEAT

# The steps from writing a memory cell to reading it. Within one step, the write and the read would
# have to share a clock, and the loop could not start a step in every clock.
MEMORY_DISTANCE = 2
_WIDENINGS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # of a beat, to try
_LUTS_PER_BEAT_BIT = 1.5  # to regroup a stream into that beat
_TOLERATED_LEAD = 0.01  # of the interval, in a stage with no clocks to spare


@dataclass(frozen=True, eq=False)
class HlsRing:
    """The ring buffer of one load, with the framing in which it takes its stream."""

    window: Window
    framing: Framing
    bits: int  # of an element
    distance: int = 0  # the steps before a beat that was taken can be read

    @staticmethod
    def choose(window: Window, given: int, bits: int, interval: int) -> HlsRing:
        """Return the cheapest ring that keeps the interval, or else the fastest.

        The writer's beats have `given` elements. Wider ones fill the first window sooner, but cost
        logic.
        """
        allowed = max(interval, extent(window.loops) + int(_TOLERATED_LEAD * interval))
        options: list[HlsRing] = []
        for beat in dict.fromkeys(min(given * factor, window.size) for factor in _WIDENINGS):
            if options and (beat * bits > WIDEST_BEAT or options[-1].lead <= options[-1].distance):
                break
            ring = HlsRing(window, Framing.of(window.size, beat), bits)
            in_registers = ring.direct or ring.rows == 1
            options.append(ring if in_registers else replace(ring, distance=MEMORY_DISTANCE))
        return min(options, key=lambda ring: (max(ring.steps, allowed), ring.cost))

    @cached_property
    def direct(self) -> bool:
        """Return whether each iteration reads just the next beat, so that nothing is kept."""
        window, beat = self.window, self.framing.beat
        is_one_beat = window.offsets.ravel().tolist() == list(range(beat)) and not window.jumps
        in_step = window.base == row_major(window.loops) * beat
        return is_one_beat and in_step and self.framing.beats == extent(window.loops)

    @cached_property
    def banks(self) -> Banks:
        return choose_banks(self.window, self.framing.beat, 0, self.bits)

    @property
    def lead(self) -> int:
        """Return the steps that the ring needs to fill before the first iteration."""
        return -int(self._deadlines.min(initial=0))

    @property
    def steps(self) -> int:
        """Return the steps that it takes to run every iteration and read every beat."""
        return max(self.lead + extent(self.window.loops), self.framing.beats)

    @cached_property
    def rows(self) -> int:
        """Return the length of each bank: enough for all that is live when a beat is due."""
        beat, deadlines = self.framing.beat, self._deadlines
        live = beat * np.arange(1, len(deadlines) + 1) - self._dead[np.maximum(deadlines, 0)]
        depth = min(int(live.max(initial=beat)), self.framing.beats * beat)
        return -(-depth // (self.banks.word * self.banks.count))

    @property
    def capacity(self) -> int:
        return self.rows * self.banks.count * self.banks.word

    @property
    def wraps(self) -> bool:
        """Return whether the ring is shorter than a frame, so that it reuses its places."""
        return self.capacity < self.framing.beats * self.framing.beat

    @property
    def outlasts_iterations(self) -> bool:
        """Return whether the frame ends with beats that fit only after the last iteration."""
        last_place = self._dead[-1] + self.capacity
        return self.wraps and bool(last_place < self.framing.beats * self.framing.beat)

    @property
    def stored_bits(self) -> int:
        used = sum(len(self.banks.used(copy)) for copy in self.banks.copies)
        return 0 if self.direct else used * self.banks.word * self.rows * self.bits

    @property
    def cost(self) -> float:
        """Return a rough count of LUTs for the banks, and for regrouping into this beat."""
        regrouping = _LUTS_PER_BEAT_BIT * self.framing.beat * self.bits
        return self.banks.cost(self.capacity, self.bits) + regrouping

    def arrivals(self, lead: int) -> Array:
        """Return the step in which each beat is taken, if the first iteration is step `lead`."""
        beats = np.arange(self.framing.beats)
        if self.direct:
            return beats + lead
        freed_at = np.searchsorted(self._dead, (beats + 1) * self.framing.beat - self.capacity)
        earliest = np.where(freed_at > 0, freed_at + lead, 0) if self.wraps else 0
        return np.asarray(beats + np.maximum.accumulate(earliest - beats))

    def _each_iteration(self, value: Affine) -> Array:
        """Return an affine function of the loops in every iteration, in order."""
        loops = self.window.loops
        return np.broadcast_to(positions(value, loops), [loop.size for loop in loops]).ravel()

    @cached_property
    def _dead(self) -> Array:
        return self._each_iteration(self.window.dead)

    @cached_property
    def _deadlines(self) -> Array:
        """Return the last iteration in which each needed beat can be taken. It may be negative.

        A beat must be taken `distance` steps before the first iteration that needs it. Only one is
        taken in a step, so each deadline is also at least one before the next.
        """
        needed = np.maximum.accumulate(self._each_iteration(self.window.needed))
        starts = np.arange(0, min(needed[-1], self.window.size), self.framing.beat)
        slack = np.searchsorted(needed, starts, "right") - np.arange(len(starts)) - self.distance
        return np.asarray(np.minimum.accumulate(slack[::-1])[::-1] + np.arange(len(starts)))

    def layout(self, offsets: Array) -> tuple[Array, Array]:
        """Return the two constant tables by which `fpgaexpr::ring::fetch` reads a window.

        The first has, for each bank of each copy, how many rows past the window's base it is read.
        The second has, for each offset, its position among all the words that are read.
        """
        banks = self.banks
        ahead = np.zeros((len(banks.copies), banks.count), np.int64)
        slots = {}
        for copy, words in enumerate(banks.copies):
            for word in words:
                ahead[copy, word % banks.count] = word // banks.count % self.rows
                slots[word] = copy * banks.count + word % banks.count
        pairs = (divmod(offset, banks.word) for offset in offsets.ravel().tolist())
        return ahead, np.array([slots[word] * banks.word + within for word, within in pairs])

    def move(self, elements: Array) -> tuple[Array, Array]:
        """Return a move of the window's base by so many elements, as rows and phases."""
        rows, banks = np.divmod(elements // self.banks.word, self.banks.count)
        return rows % self.rows, banks // self.banks.stride


@dataclass(frozen=True, eq=False)
class Tap:
    """One load's channel and ring. `name` starts the names of its variables."""

    name: str
    channel: Channel
    ring: HlsRing
