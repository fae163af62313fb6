"""A scan, or a stateful step, as one task. Tasks of one region may not feed each other back, so
this one keeps the states, and calls a region of its own for every step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...ir import Scan, State
from ...ir.names import comment
from ..c.emit.expressions import UNARY
from ..c.emit.text import Text
from .channels import MOVING_CLOCKS, Access, Channel, HlsTask
from .unit import HlsUnit, pipelined, unrolled


@dataclass(frozen=True, eq=False)
class Carried:
    """A state's streams: into and out of each step, and for a scan into and out of the task."""

    state: State
    current: Channel
    next: Channel
    initial: Channel | None
    final: Channel | None

    @property
    def beats(self) -> int:
        return self.current.framing.beats


@dataclass(frozen=True, eq=False)
class RecurrenceStep:
    symbol: str
    arguments: Sequence[str]
    clocks: int


class Recurrence(HlsTask):
    def __init__(
        self,
        symbol: str,
        scan: Scan,
        step: RecurrenceStep,
        sequences: Sequence[Channel],
        results: Sequence[Channel],
        states: Sequence[Carried],
    ) -> None:
        self.symbol, self.scan, self.step = symbol, scan, step
        self.sequences, self.results, self.states = sequences, results, states
        moving = sum(carried.beats + MOVING_CLOCKS for carried in states)
        self._ends = moving * bool(scan.initial)  # clocks before the first step, and after the last
        self._each = step.clocks + 2 * moving
        self.steps = scan.length * self._each + 2 * self._ends

    def reads(self) -> list[Access]:
        first = [self._at_once(c.initial, 0) for c in self.states if c.initial]
        return [*map(self._each_step, self.sequences), *first]

    def writes(self) -> list[Access]:
        last = [self._at_once(c.final, self.steps - self._ends) for c in self.states if c.final]
        return [*map(self._each_step, self.results), *last]

    def _each_step(self, channel: Channel) -> Access:
        """The order within a step is the inner region's, so all its beats count for all of it."""
        starts = self._ends + self._each * np.arange(self.scan.length)
        return Access(channel, starts.repeat(channel.framing.beats // len(starts)), self._each)

    def _at_once(self, channel: Channel, step: int) -> Access:
        return Access(channel, np.full(channel.framing.beats, step), self._ends)

    @property
    def stored_bits(self) -> int:
        return sum(2 * carried.current.bits + carried.next.bits for carried in self.states)

    def define(self, unit: HlsUnit) -> None:
        text = Text()
        for carried in self.states:
            text.line(f"static {carried.current.beat_type} {_kept(carried)}[{carried.beats}];")
            carried.current.declare(text)
            carried.next.declare(text)
        if self.scan.initial or not self.states:
            self._scan(unit, text)
        else:
            self._restart(unit, text)
            self._step(unit, text)
        title = f"/* {comment(self.scan.layer.name)}: keeps the states from step to step */"
        unit.function([title], self.symbol, self.parameters, text)

    def _scan(self, unit: HlsUnit, text: Text) -> None:
        for carried in self.states:
            assert carried.initial is not None
            _keep(unit, text, carried, carried.initial)
        with text.block(f"for (int position = 0; position < {self.scan.length}; position++)"):
            text.line("#pragma HLS PIPELINE off")
            self._step(unit, text)
        for carried in self.states:
            assert carried.final is not None
            _give(text, carried, carried.final)

    def _restart(self, unit: HlsUnit, text: Text) -> None:
        """Memories keep their contents through a reset, so a flag that does not stands in."""
        text.line(f"#pragma HLS RESET variable={unit.name}_started")
        with text.block(f"if (!{unit.name}_started)"):
            for carried in self.states:
                source, framing = carried.state.input, carried.current.framing
                given = 0 if carried.state.initial is None else carried.state.initial
                values = np.broadcast_to(given, source.shape).astype(source.type.dtype)
                words = np.resize(values, (framing.beats, framing.beat))
                table = unit.rom(text, f"{source.name}_initial", words, source.type)
                cast = f"({unit.type_name(carried.current.element.scalar)})"
                lane = "lane" if framing.beat > 1 else "0"
                with (
                    pipelined(text, framing.beats, alone=False),
                    unrolled(text, [("lane", framing.beat)]),
                ):
                    initial = table.read("step", lane).within(UNARY)
                    text.line(f"{_kept(carried)}[step].at[{lane}] = {cast}{initial};")
            text.line(f"{unit.name}_started = true;")

    def _step(self, unit: HlsUnit, text: Text) -> None:
        for carried in self.states:
            _give(text, carried, carried.current)
        text.invoke(self.step.symbol, self.step.arguments)
        for carried in self.states:
            _keep(unit, text, carried, carried.next)


def _kept(carried: Carried) -> str:
    return f"{carried.state.input.name}_kept"


def _keep(unit: HlsUnit, text: Text, carried: Carried, source: Channel) -> None:
    plain = unit.type_name(carried.current.element.scalar)
    with pipelined(text, carried.beats, alone=False):
        text.line(f"fpgaexpr::convert<{plain}>({_kept(carried)}[step], {source.read()});")


def _give(text: Text, carried: Carried, target: Channel) -> None:
    with pipelined(text, carried.beats, alone=False):
        text.line(target.write(f"{_kept(carried)}[step]"))
