"""Sizes every buffer, and predicts the interval and the latency, by simulating the tokens.

With the input paced evenly and no limit on any buffer, the design settles into a periodic schedule,
and each buffer gets the most that it then holds. The real design is self-timed: it steps as soon as
it can, so it is never behind that schedule, and keeps the full rate. Its steps do not depend on
when data arrives, only their times do, so one schedule without deadlock means that none has one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...ir import Array, Axis
from ...ir.affine import extent
from .edges import Edge, Stream
from .loops import loop_steps

_FEWEST_FRAMES, _MOST_FRAMES = 4, 1 << 10  # that are simulated, to see a design settle
_MOST_SPARE_CLAIMS = 8  # that are added to every buffer, to make the output even


@dataclass(frozen=True, eq=False)
class Actor:
    """A nest of loops that steps whenever its buffers have data and it has the credits to write."""

    loops: tuple[Axis, ...]
    reads: tuple[Edge, ...]
    writes: tuple[Stream, ...]
    latency: int  # the clocks from starting an iteration to writing its first beat
    repeats: int = 1  # how often the nest runs in one inference

    @property
    def rounds(self) -> int:
        """Return the iterations in one inference, which take a clock each."""
        return self.repeats * extent(self.loops)


@dataclass(frozen=True)
class Rates:
    """The timing of a design, in clocks."""

    interval: int  # from one inference to the next
    latency: int  # from the first beat in to the last beat out, for an idle design
    settling: int  # frames that it takes for the last two to be an interval apart


def minimum_interval(actors: Sequence[Actor]) -> int:
    """Return the fewest clocks an inference. Feedback can raise that above the slowest actor's."""
    if not any(edge.feedback for actor in actors for edge in actor.reads):
        return max(actor.rounds for actor in actors)
    ends, _ = flow_times(actors, frames=_FEWEST_FRAMES + len(actors) // 4)
    return int((ends[:, -1] - ends[:, -2]).max())


def size_buffers(actors: Sequence[Actor], interval: int) -> Rates:
    """Set the least depth of every edge so that the design keeps `interval`, and time it.

    The first actor is the input port, and the last is the output port.
    """
    edges, paced_run = (
        [e for actor in actors for e in actor.reads],
        _run_until_steady(actors, interval, True),
    )
    assert paced_run, f"the design does not settle at an interval of {interval}"
    # Buffers that only just keep the rate can make frames leave by turns early and late.
    for spare in range(_MOST_SPARE_CLAIMS):
        for edge, peak in zip(edges, paced_run[1], strict=True):
            edge.least_depth = int(peak) + spare * edge.stream.claim
        if free_run := _run_until_steady(actors, interval, paced=False):
            ends = free_run[0][-1]
            uneven = np.flatnonzero(np.diff(ends) != interval)
            return Rates(interval, int(ends[0]) + 1, 3 + int(uneven.max(initial=-1)))
    raise AssertionError(f"no buffers keep an even interval of {interval}")


def _run_until_steady(
    actors: Sequence[Actor], interval: int, paced: bool
) -> tuple[Array, Array] | None:
    """Simulate ever more frames until the later half end `interval` apart, or return None.

    A `paced` run has even input and unlimited buffers. Any other has eager input and the real
    buffers.
    """
    frames = _FEWEST_FRAMES
    while frames <= _MOST_FRAMES:
        ends, peaks = flow_times(actors, frames, interval if paced else 0, bounded=not paced)
        watched = ends if paced else ends[-1:]  # unpaced, early actors take long to fill buffers
        if np.all(np.diff(watched[:, frames // 2 - 1 :]) == interval):
            return ends, peaks
        frames *= 2
    return None


def _free_running(actors: Sequence[Actor]) -> set[int]:
    """Return the positions of the actors that read nothing but states that nothing else feeds."""
    fed = {stream for actor in actors if not actor.reads for stream in actor.writes}
    for _ in range(1 + sum(edge.prefilled for actor in actors for edge in actor.reads)):
        for actor in actors:
            fed.update(actor.writes if any(edge.stream in fed for edge in actor.reads) else ())
    return {
        position
        for position, actor in enumerate(actors)
        if all(edge.prefilled and edge.stream not in fed for edge in actor.reads)
    }


def flow_times(
    actors: Sequence[Actor], frames: int, pace: int = 0, bounded: bool = False
) -> tuple[Array, Array]:
    """Return the clock in which each actor ends each frame, and the most that each edge holds.

    With `pace`, actors that no input holds back spread each frame over that many clocks. Buffers
    have their real depths only if `bounded`. This packs the design into the arrays of
    `tokens.simulate`.
    """
    from .tokens import ACTOR, EDGE, NEVER, simulate  # Numba is slow to import

    depth = max(1, *(len(actor.loops) for actor in actors))
    nests = [(Axis("", 1),) * (depth - len(actor.loops)) + actor.loops for actor in actors]
    writers = {stream: n for n, actor in enumerate(actors) for stream in actor.writes}
    edges, completing, needed_steps, dead_steps = [], [], [], []
    for reader, actor in enumerate(actors):
        for edge in actor.reads:
            stream, window, writer = edge.stream, edge.window, writers[edge.stream]
            nest = nests[writer]
            short = (nest.index(stream.short[0]), stream.short[1]) if stream.short else (-1, 0)
            delay = actors[writer].latency + edge.write_delay + 1
            writing = (writer, stream.claim, *short, stream.rounds or NEVER, stream.beat, delay)
            least = -NEVER if edge.feedback else 1
            reading = (reader, window.size, least, window.needed.offset, window.dead.offset)
            storage = (edge.depth if bounded else NEVER, window.size if edge.prefilled else 0)
            edges.append(writing + reading + storage)
            completing.append([loop in stream.completing for loop in nest])
            needed_steps.append(loop_steps(window.needed, nests[reader]))
            dead_steps.append(loop_steps(window.dead, nests[reader]))
    free = _free_running(actors)
    records = np.array(
        [(actor.rounds, pace > 0 and n in free) for n, actor in enumerate(actors)], ACTOR
    )
    sizes = np.array([[loop.size for loop in nest] for nest in nests])
    by_loop = np.array(completing), np.array(needed_steps), np.array(dead_steps)
    ends, peaks = simulate(records, sizes, np.array(edges, EDGE), *by_loop, pace, frames)
    assert ends.min() >= 0, "the design deadlocks"
    return ends, peaks
