"""Times a stage's pipelined loop, each step of which fills rings, iterates, and sends a beat."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...hardware.schedule.loops import Schedule
from ...ir import Array, Expr
from .channels import Access, Framing, HlsTask, StreamValue
from .pairs import Pairing
from .planning import Planning
from .windows import Tap


def output_framing(schedule: Schedule) -> Framing:
    """Return the framing in which a stage's results leave it."""
    axis = schedule.ragged_output
    run = schedule.results // schedule.lanes[axis] * axis.size if axis else 0
    return Framing.of(math.prod(schedule.stage.shape), schedule.beat, run)


class StageLoop(HlsTask):
    """A stage's loop, and the step in which it reads and writes each beat.

    The first `lead` steps only fill the rings, and every later one runs an iteration of `plan`.
    The loop goes on until the last beat has been read and the last result has been sent.
    """

    def __init__(
        self,
        symbol: str,
        schedule: Schedule,
        taps: Mapping[Expr, Tap],
        value: StreamValue,
        latency: int,
        planning: Planning,
    ) -> None:
        self.symbol, self.taps, self.value, self.latency = symbol, taps, value, latency
        # A slow iteration is the loop's initiation interval here, and not a loop of its own.
        self.plan, self.pace = replace(schedule, iteration_clocks=1), schedule.iteration_clocks
        self.ranges, self.partials = (
            {node: (found.low, found.high) for node, found in table[schedule.stage.name].items()}
            for table in (planning.proved.nodes, planning.proved.partials)
        )
        # With one iteration the weights are constants, which need no multiplier to share.
        sums = schedule.stage.reductions if self.plan.clocks > 1 else ()
        pairings = {node: Pairing.of(node, self.plan, self.ranges, planning.dsp) for node in sums}
        self.pairings = {node: pairing for node, pairing in pairings.items() if pairing}
        self.stored_bits = sum(tap.ring.stored_bits for tap in taps.values())
        self.lead = max((tap.ring.lead for tap in taps.values()), default=0)
        self.reads = [
            Access(t.channel, self.pace * t.ring.arrivals(self.lead)) for t in taps.values()
        ]
        self._sent = self.pace * (self.lead + _sending_iterations(self.plan))
        lasts = [self._sent[-1], *(read.steps[-1] for read in self.reads)]
        self.steps = int(max(lasts)) + self.pace

    @property
    def writes(self) -> list[Access]:
        return [Access(channel, self._sent, self.latency) for channel in self.value.channels]


def _sending_iterations(schedule: Schedule) -> Array:
    """Return the iteration in which each output beat is sent, which may be after the last.

    An iteration that completes a reduction yields several beats, which leave in its drain cycles.
    """
    beats = np.full([loop.size for loop in schedule.loops], 0)
    complete = [-1 if loop in schedule.reduce_loops else slice(None) for loop in schedule.loops]
    beats[tuple(complete)] = schedule.results // schedule.beat
    axis = schedule.ragged_output
    if axis and schedule.time_axis(axis) in schedule.loops:
        complete[schedule.loops.index(schedule.time_axis(axis))] = -1
        beats[tuple(complete)] = -(-schedule.last_output_lanes // schedule.beat)
    counts = beats.ravel()
    firsts = np.arange(len(counts)) - np.cumsum(counts) + counts
    return np.asarray(np.repeat(firsts, counts) + np.arange(counts.sum()))
