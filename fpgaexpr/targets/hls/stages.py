"""One stage as one task: a pipelined loop that fills its rings, runs a round, and sends a beat."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from ...hardware.schedule.loops import Schedule
from ...ir import Array, Expr
from ...ir.intervals import Intervals
from ...ir.names import identifier
from ..c.emit.stages import heading
from .channels import Access, Framing, HlsTask, StreamValue
from .pairs import Pairing
from .stage_writer import TaskWriter
from .unit import HlsUnit
from .windows import Tap


def framing(plan: Schedule) -> Framing:
    """How a stage's results leave it."""
    axis = plan.ragged_output
    run = plan.results // plan.lanes[axis] * axis.size if axis else 0
    return Framing.of(math.prod(plan.stage.shape), plan.beat, run)


class StageTask(HlsTask):
    """An iteration starts every `pace` clocks, and takes about `latency`."""

    def __init__(
        self,
        symbol: str,
        plan: Schedule,
        pace: int,
        taps: Mapping[Expr, Tap],
        value: StreamValue,
        proved: Intervals,
        latency: int,
        dsp: tuple[int, int],
    ) -> None:
        self.symbol, self.plan, self.taps, self.value = symbol, plan, taps, value
        self.pace, self.latency = pace, latency
        self.ranges, self.partials = (
            {node: (found.low, found.high) for node, found in table[plan.stage.name].items()}
            for table in (proved.nodes, proved.partials)
        )
        # With one round the weights are constants, which need no multiplier to share.
        sums = plan.stage.reductions if plan.clocks > 1 else ()
        self.pairings = {n: p for n in sums if (p := Pairing.of(n, plan, self.ranges, dsp))}
        self.lead = max((tap.ring.lead for tap in taps.values()), default=0)
        self._reads = [Access(t.channel, pace * t.ring.arrivals(self.lead)) for t in taps.values()]
        self._sent = pace * (self.lead + _sending_rounds(plan))
        lasts = [self._sent[-1], *(read.steps[-1] for read in self._reads)]
        self.steps = int(max(lasts)) + pace

    def reads(self) -> list[Access]:
        return self._reads

    def writes(self) -> list[Access]:
        return [Access(channel, self._sent, self.latency) for channel in self.value.channels]

    @property
    def stored_bits(self) -> int:
        return sum(tap.ring.stored_bits for tap in self.taps.values())

    def define(self, unit: HlsUnit) -> None:
        body = TaskWriter(unit, self).body()
        title = heading(self.plan.stage, unit.table_names)
        title.insert(-1, f" * Schedule: {_described(self.plan)}")
        unit.function(title, self.symbol, self.parameters, body)


def _described(plan: Schedule) -> str:
    lanes = [(axis, plan.lane(axis).size) for axis in plan.stage.domain]
    wide = ", ".join(f"{count} on {identifier(axis.name)}" for axis, count in lanes if count > 1)
    return f"{plan.clocks} rounds" + f"; lanes: {wide}" * bool(wide)


def _sending_rounds(plan: Schedule) -> Array:
    """The round in which each beat is finished, which may be after the last."""
    turns = np.full([loop.size for loop in plan.loops], 0)
    complete = [-1 if loop in plan.reduce_loops else slice(None) for loop in plan.loops]
    turns[tuple(complete)] = plan.results // plan.beat
    if (axis := plan.ragged_output) and plan.time(axis) in plan.loops:
        complete[plan.loops.index(plan.time(axis))] = -1
        turns[tuple(complete)] = -(-plan.last_results // plan.beat)
    counts = turns.ravel()
    firsts = np.arange(len(counts)) - np.cumsum(counts) + counts
    return np.asarray(np.repeat(firsts, counts) + np.arange(counts.sum()))
