"""Tasks, the channels between them, and the depths at which those never hold a task up.

Every task reads and writes in a fixed order, whatever the data, and blocks until it can, as in a
Kahn process network. So if one timing of the tasks fits the depths, none can deadlock. The depths
are those of a timing that repeats as often as the longest task allows.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...ir import Array
from ..c.emit.text import Text
from .unit import Element, HlsUnit
from .widths import split_beat

_LEAST_DEPTH = 2  # so that a write and a read can share a clock
_CALL_CLOCKS = 3  # for a function to start its loop, and to say that it is done
MOVING_CLOCKS = 2  # from reading a beat to writing it, where nothing is computed


@dataclass(frozen=True)
class Framing:
    """How a frame of `size` elements is divided into beats of `beat` elements.

    Each `run` of elements starts on a new beat, so the last beat of a run may be partly filled.
    """

    size: int
    beat: int
    run: int

    @staticmethod
    def of(size: int, beat: int, run: int = 0) -> Framing:
        """Return a framing in its normal form, which has one run unless runs end in short beats."""
        return Framing(size, beat, run if run % beat else size)

    @property
    def beats(self) -> int:
        return self.size // self.run * -(-self.run // self.beat)

    @property
    def ends(self) -> Array:
        """Return how many elements have passed after each beat."""
        within = np.minimum(np.arange(0, self.run, self.beat) + self.beat, self.run)
        return np.add.outer(np.arange(0, self.size, self.run), within).ravel()

    def repeated(self, times: int) -> Framing:
        """Return the framing of several such frames in a row."""
        return Framing.of(self.size * times, self.beat, self.run)


@dataclass(eq=False)
class Channel:
    """A FIFO of `depth` beats, with one writer and one reader.

    It is one `hls::stream`, or several side by side if a beat is too wide for one.
    """

    name: str
    element: Element
    framing: Framing
    depth: int = _LEAST_DEPTH

    @property
    def beat_type(self) -> str:
        return f"fpgaexpr::beat<{self.element.name}, {self.framing.beat}>"

    @property
    def streams(self) -> dict[str, int]:
        """Return the name of each `hls::stream`, with how many elements of a beat it carries."""
        counts = split_beat(self.framing.beat, 8 * self.element.scalar.size)
        if len(counts) == 1:
            return {self.name: counts[0]}
        return {f"{self.name}_part{n}": count for n, count in enumerate(counts)}

    @property
    def bits(self) -> int:
        return self.depth * self.framing.beat * self.element.bits

    def declare(self, text: Text) -> None:
        for name, count in self.streams.items():
            text.line(f'{self.stream_type(count)} {name}("{name}");')
            text.line(f"#pragma HLS STREAM variable={name} depth={self.depth}")

    def read(self) -> str:
        """Return the expression that takes one beat."""
        if len(self.streams) == 1:
            return f"{self.name}.read()"
        return f"fpgaexpr::read_parts<{self.beat_type}>({', '.join(self.streams)})"

    def write(self, beat: str) -> str:
        """Return the statement that sends one beat."""
        if len(self.streams) == 1:
            return f"{self.name}.write({beat});"
        return f"fpgaexpr::write_parts<0>({beat}, {', '.join(self.streams)});"

    def stream_type(self, count: int) -> str:
        return f"hls::stream<fpgaexpr::beat<{self.element.name}, {count}>>"


def stream_parameters(channels: Iterable[Channel]) -> dict[str, str]:
    """Return the declaration of a parameter for each of the channels' streams, with its name."""
    return {f"{c.stream_type(n)} &{name}": name for c in channels for name, n in c.streams.items()}


@dataclass(eq=False)
class StreamValue:
    """A value that a task computes. The task writes each beat to a channel for every reader."""

    name: str
    element: Element
    framing: Framing
    channels: list[Channel] = field(default_factory=list)

    @property
    def beat_type(self) -> str:
        return Channel("", self.element, self.framing).beat_type

    def send(self, unit: HlsUnit, text: Text, beat: str) -> None:
        """Print the statements that show the variable `beat` to the debug tap, and write it."""
        framing = self.framing
        runs = framing.size // framing.run
        extents = runs, framing.beats // runs * framing.beat
        text.lines(unit.probe(self.name, f"{beat}.at", self.element.scalar, extents, framing.run))
        text.lines([c.write(beat) for c in self.channels] or [f"(void){beat};"])


@dataclass(frozen=True, eq=False)
class Access:
    """When a task reads or writes a channel: `steps` has the task's clock for each beat.

    `delay` clocks later, a beat that is written has arrived, and one that is read has freed its
    place.
    """

    channel: Channel
    steps: Array
    delay: int = 0


class HlsTask(ABC):
    """One function of a dataflow region, called once a frame."""

    symbol: str
    steps: int  # the clocks that its loop takes to start all its steps
    pace = 1  # the initiation interval of its loop
    latency = MOVING_CLOCKS  # the clocks that one step takes
    stored_bits = 0  # in its own buffers
    reads: Sequence[Access] = ()
    outputs: Sequence[StreamValue] = ()

    @abstractmethod
    def define(self, unit: HlsUnit) -> None:
        """Print the function into a translation unit."""

    @property
    def writes(self) -> list[Access]:
        """Return the writes to each reader of its outputs, which by default come in every step."""
        channels = [channel for value in self.outputs for channel in value.channels]
        return [Access(channel, np.arange(self.steps), self.latency) for channel in channels]

    @property
    def interval(self) -> int:
        """Return the clocks from one call to the next.

        A loop must drain before its function returns, but a function with a single step is itself
        a pipeline.
        """
        return self.steps + self.latency + _CALL_CLOCKS if self.steps > self.pace else self.steps

    @property
    def parameters(self) -> dict[str, str]:
        """Return the declaration of each parameter, with the stream that a call passes for it."""
        return stream_parameters(access.channel for access in (*self.reads, *self.writes))


def size_channels(tasks: Sequence[HlsTask], paced: bool) -> int:
    """Time the tasks as soon as possible, set the channels' depths, and return the latency.

    Each task must come after those that it reads from. If `paced`, frames follow one another, and
    each enters evenly over the longest task's steps. Otherwise there is one frame, which enters at
    once.
    """
    period = max(task.steps for task in tasks)
    claims: dict[Channel, tuple[Array, int]] = {}
    end = 0
    for task in tasks:
        steps = np.arange(task.steps)
        fed = [read for read in task.reads if read.channel in claims]
        # `waits` is how long each step is held up, by the pace of the input or by a late beat.
        waits = steps * period // task.steps - steps if paced and not fed else np.zeros_like(steps)
        for read in fed:
            claimed, delay = claims[read.channel]
            np.maximum.at(waits, read.steps, claimed + delay + 1 - read.steps)
        waits = np.maximum.accumulate(waits)
        if paced:  # one frame must end before the next begins
            waits = np.maximum(waits, waits[-1] + task.steps - period)
        clocks = steps + waits
        for read in fed:
            claimed, freed = claims[read.channel][0], clocks[read.steps] + read.delay
            held = _most_held(claimed, freed, period if paced else 0)
            read.channel.depth = max(held, _LEAST_DEPTH)
        writes = task.writes
        claims.update({write.channel: (clocks[write.steps], write.delay) for write in writes})
        end = max(end, int(clocks[-1]) + 1, *(int(clocks[w.steps[-1]]) + w.delay for w in writes))
    return end


def _most_held(claimed: Array, freed: Array, period: int) -> int:
    """Return the most beats that a channel holds at once.

    Each beat has a place from its clock in `claimed` until after its clock in `freed`. The pattern
    repeats every `period` clocks, or never if that is 0.
    """
    count = len(claimed)
    if not period:
        return int((np.arange(1, count + 1) - np.searchsorted(freed, claimed)).max())
    frames, within = np.divmod(claimed - freed[0], period)
    gone = frames * count + np.searchsorted(freed - freed[0], within)
    return int((np.arange(1, count + 1) - gone).max())
