"""Tasks, the streams between them, and the depths at which those never hold a task up.

Every task reads and writes in a fixed order, whatever the data, and blocks until it can. So if
one timing of the tasks fits the depths, none can deadlock. The depths are those of a timing that
repeats as often as the longest task allows.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ...ir import Array
from ..c.emit.text import Text
from .unit import Element, HlsUnit
from .widths import split_beat

_LEAST_DEPTH = 2
_CALL_CLOCKS = 3  # for a function to start its loop, and to say that it is done
MOVING_CLOCKS = 2  # from reading a beat to writing it, where nothing is computed


@dataclass(frozen=True)
class Framing:
    """`size` elements, `beat` at a time. Each `run` of them starts on a new beat."""

    size: int
    beat: int
    run: int

    @staticmethod
    def of(size: int, beat: int, run: int = 0) -> Framing:
        return Framing(size, beat, run if run % beat else size)

    @property
    def beats(self) -> int:
        return self.size // self.run * -(-self.run // self.beat)

    @property
    def ends(self) -> Array:
        """How many elements have passed after each beat."""
        within = np.minimum(np.arange(0, self.run, self.beat) + self.beat, self.run)
        return np.add.outer(np.arange(0, self.size, self.run), within).ravel()

    def repeated(self, times: int) -> Framing:
        return Framing.of(self.size * times, self.beat, self.run)


@dataclass(eq=False)
class Channel:
    """An `hls::stream` with one writer and one reader, or several side by side if a beat is too
    wide for one."""

    name: str
    element: Element
    framing: Framing
    depth: int = _LEAST_DEPTH

    @property
    def beat_type(self) -> str:
        return f"fpgaexpr::beat<{self.element.name}, {self.framing.beat}>"

    @property
    def streams(self) -> dict[str, int]:
        """The name of each stream, with how many elements of a beat it carries."""
        counts = split_beat(self.framing.beat, 8 * self.element.scalar.size)
        if len(counts) == 1:
            return {self.name: counts[0]}
        return {f"{self.name}_part{n}": count for n, count in enumerate(counts)}

    @property
    def parameters(self) -> list[str]:
        return [f"{self._stream_type(count)} &{name}" for name, count in self.streams.items()]

    @property
    def bits(self) -> int:
        return self.depth * self.framing.beat * self.element.bits

    def declare(self, text: Text) -> None:
        for name, count in self.streams.items():
            text.line(f'{self._stream_type(count)} {name}("{name}");')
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

    def _stream_type(self, count: int) -> str:
        return f"hls::stream<fpgaexpr::beat<{self.element.name}, {count}>>"


@dataclass(eq=False)
class StreamValue:
    """What a task computes. It writes each beat to a channel for every reader."""

    name: str
    element: Element
    framing: Framing
    channels: list[Channel] = field(default_factory=list)

    @property
    def beat_type(self) -> str:
        return Channel("", self.element, self.framing).beat_type

    def send(self, unit: HlsUnit, text: Text, beat: str) -> None:
        framing = self.framing
        runs = framing.size // framing.run
        extents = runs, framing.beats // runs * framing.beat
        text.lines(unit.probe(self.name, f"{beat}.at", self.element.scalar, extents, framing.run))
        text.lines([c.write(beat) for c in self.channels] or [f"(void){beat};"])


@dataclass(frozen=True, eq=False)
class Access:
    """The task's step for each beat. `delay` later, one that is written has arrived, and one
    that is read has made room."""

    channel: Channel
    steps: Array
    delay: int = 0


class HlsTask(ABC):
    """One function of a dataflow region, called once a frame."""

    symbol: str
    steps: int
    pace = 1  # the clocks from one iteration of its loop to the next
    latency = MOVING_CLOCKS  # the clocks that one iteration takes

    @property
    def interval(self) -> int:
        """The clocks from one call to the next. A loop must drain before its function returns,
        but a function with a single iteration is itself a pipeline."""
        return self.steps + (self.latency + _CALL_CLOCKS) * (self.steps > self.pace)

    @abstractmethod
    def reads(self) -> list[Access]: ...

    @abstractmethod
    def writes(self) -> list[Access]: ...

    @abstractmethod
    def define(self, unit: HlsUnit) -> None:
        """Print the function, once all its readers are known."""

    @property
    def stored_bits(self) -> int:
        return 0

    @property
    def channels(self) -> list[Channel]:
        return [access.channel for access in self.reads() + self.writes()]

    @property
    def arguments(self) -> list[str]:
        return [name for channel in self.channels for name in channel.streams]

    @property
    def parameters(self) -> list[str]:
        return [parameter for channel in self.channels for parameter in channel.parameters]


def size_channels(tasks: Sequence[HlsTask], paced: bool) -> int:
    """Set the depths, and return the clocks that a frame takes. Tasks come after their writers.
    If frames follow one another, what enters is `paced` evenly over the longest task's steps."""
    period = max(task.steps for task in tasks)
    claims: dict[Channel, tuple[Array, int]] = {}
    end = 0
    for task in tasks:
        steps, reads = np.arange(task.steps), task.reads()
        fed = [read for read in reads if read.channel in claims]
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
        writes = task.writes()
        claims.update({write.channel: (clocks[write.steps], write.delay) for write in writes})
        end = max(end, int(clocks[-1]) + 1, *(int(clocks[w.steps[-1]]) + w.delay for w in writes))
    return end


def _most_held(claimed: Array, freed: Array, period: int) -> int:
    """Of beats that each have a place from one clock until after another, in every period."""
    count = len(claimed)
    if not period:
        return int((np.arange(1, count + 1) - np.searchsorted(freed, claimed)).max())
    frames, within = np.divmod(claimed - freed[0], period)
    gone = frames * count + np.searchsorted(freed - freed[0], within)
    return int((np.arange(1, count + 1) - gone).max())
