"""Size every buffer, and predict the interval and the latency.

With the input paced evenly and no limit on any buffer, the design settles into a periodic
schedule, and each buffer gets the most that it then holds. The real design steps as soon as it
can, so it is never behind that schedule: it keeps the full rate. Its steps do not depend on when
data arrives, only their times do, so one schedule without deadlock means that none has one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...ir import Array, Axis
from ...ir.affine import extent
from .edges import Edge, Stream
from .loops import loop_steps

_MOST_FRAMES = 1 << 10
_MOST_SPARE_CLAIMS = 8


@dataclass(frozen=True, eq=False)
class Actor:
    """A nest of loops that steps whenever its buffers have data and its readers have room."""

    loops: tuple[Axis, ...]
    reads: tuple[Edge, ...]
    writes: tuple[Stream, ...]
    latency: int
    repeats: int = 1

    @property
    def rounds(self) -> int:
        return self.repeats * extent(self.loops)


@dataclass(frozen=True)
class Rates:
    interval: int
    latency: int  # from the first beat in to the last beat out, for an idle design
    settling: int  # frames that it takes for the last two to be an interval apart


def period(actors: Sequence[Actor]) -> int:
    """The fewest clocks an inference, which feedback can raise above the slowest actor's."""
    if not any(edge.feedback for actor in actors for edge in actor.reads):
        return max(actor.rounds for actor in actors)
    ends, _ = flow_times(actors, frames=4 + len(actors) // 4)
    return int((ends[:, -1] - ends[:, -2]).max())


def size_buffers(actors: Sequence[Actor], interval: int) -> Rates:
    """The first actor is the input port and the last is the output port."""
    edges, evenly = [e for actor in actors for e in actor.reads], _settled(actors, interval, True)
    assert evenly, f"the design does not settle at an interval of {interval}"
    # Buffers that only just keep the rate can make frames leave by turns early and late.
    for spare in range(_MOST_SPARE_CLAIMS):
        for edge, peak in zip(edges, evenly[1], strict=True):
            edge.least_depth = int(peak) + spare * edge.stream.claim
        if freely := _settled(actors, interval, paced=False):
            ends = freely[0][-1]
            uneven = np.flatnonzero(np.diff(ends) != interval)
            return Rates(interval, int(ends[0]) + 1, 3 + int(uneven.max(initial=-1)))
    raise AssertionError(f"no buffers keep an even interval of {interval}")


def _settled(actors: Sequence[Actor], interval: int, paced: bool) -> tuple[Array, Array] | None:
    frames = 4
    while frames <= _MOST_FRAMES:
        ends, peaks = flow_times(actors, frames, pace=interval * paced, bounded=not paced)
        watched = ends if paced else ends[-1:]  # unpaced, early actors take long to fill buffers
        if np.all(np.diff(watched[:, frames // 2 - 1 :]) == interval):
            return ends, peaks
        frames *= 2
    return None


def flow_times(
    actors: Sequence[Actor], frames: int, pace: int = 0, bounded: bool = False
) -> tuple[Array, Array]:
    from .tokens import EDGE, NEVER, UNIT, flow

    levels = max(1, *(len(actor.loops) for actor in actors))
    nests = [(Axis("", 1),) * (levels - len(actor.loops)) + actor.loops for actor in actors]
    writers = {stream: n for n, actor in enumerate(actors) for stream in actor.writes}
    edges, completing, need_steps, dead_steps = [], [], [], []
    for reader, actor in enumerate(actors):
        for edge in actor.reads:
            stream, window, writer = edge.stream, edge.window, writers[edge.stream]
            short = (
                (nests[writer].index(stream.short[0]), stream.short[1]) if stream.short else (-1, 0)
            )
            delay = actors[writer].latency + edge.write_delay + 1
            writing = (writer, stream.claim, *short, stream.rounds or NEVER, stream.beat, delay)
            least = -NEVER if edge.feedback else 1
            reading = (reader, window.size, least, window.needed.offset, window.dead.offset)
            room = (edge.depth if bounded else NEVER, window.size * edge.prefilled)
            edges.append(writing + reading + room)
            completing.append([loop in stream.completing for loop in nests[writer]])
            need_steps.append(loop_steps(window.needed, nests[reader]))
            dead_steps.append(loop_steps(window.dead, nests[reader]))
    ends, peaks = flow(
        np.array([(actor.rounds, pace > 0 and not actor.reads) for actor in actors], UNIT),
        np.array([[loop.size for loop in nest] for nest in nests]),
        np.array(edges, EDGE),
        np.array(completing),
        np.array(need_steps),
        np.array(dead_steps),
        pace,
        frames,
    )
    assert ends.min() >= 0, "the design deadlocks"
    return ends, peaks
