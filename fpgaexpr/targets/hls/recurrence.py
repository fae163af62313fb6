"""Runs a scan, or a stateful step, as one task.

Tasks of one region may not feed each other back. So this task keeps the states, and calls a region
of its own for every step of the recurrence.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...ir import Scan, State
from ...ir.names import sanitise_comment
from ..c.emit.expressions import UNARY
from ..c.emit.text import Text
from .channels import MOVING_CLOCKS, Access, Channel, HlsTask
from .unit import HlsUnit, pipelined_loop, unrolled_loops


@dataclass(frozen=True, eq=False)
class StateChannels:
    """A state's channels: into and out of each step, and for a scan into and out of the task."""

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
    """The call of the inner region that computes one step, and the clocks that it takes."""

    symbol: str
    parameters: Mapping[str, str]
    clocks: int


class Recurrence(HlsTask):
    """The task that runs a scan's steps one after another, and keeps the states between them.

    The inner region reads the `sequences` and writes the `results` itself.
    """

    def __init__(
        self,
        symbol: str,
        scan: Scan,
        step: RecurrenceStep,
        sequences: Sequence[Channel],
        results: Sequence[Channel],
        states: Sequence[StateChannels],
    ) -> None:
        self.symbol, self.scan, self.step = symbol, scan, step
        self.results, self.states = results, states
        moving = sum(channels.beats + MOVING_CLOCKS for channels in states)
        self._boundary_clocks = moving if scan.initial else 0  # before the steps, and after
        self._step_clocks = step.clocks + 2 * moving
        self.steps = scan.length * self._step_clocks + 2 * self._boundary_clocks
        first = [self._at_once(c.initial, 0) for c in states if c.initial]
        self.reads = [*map(self._each_step, sequences), *first]
        self.stored_bits = sum(2 * c.current.bits + c.next.bits for c in states)

    @property
    def writes(self) -> list[Access]:
        last = [
            self._at_once(c.final, self.steps - self._boundary_clocks)
            for c in self.states
            if c.final
        ]
        return [*map(self._each_step, self.results), *last]

    def _each_step(self, channel: Channel) -> Access:
        """Return the access to a channel that the inner region uses in every step.

        The order within a step is the inner region's own, so each beat is held for the whole step.
        """
        starts = self._boundary_clocks + self._step_clocks * np.arange(self.scan.length)
        return Access(
            channel, starts.repeat(channel.framing.beats // len(starts)), self._step_clocks
        )

    def _at_once(self, channel: Channel, step: int) -> Access:
        """Return the access to an initial or final state, whose beats all count from `step`."""
        return Access(channel, np.full(channel.framing.beats, step), self._boundary_clocks)

    def define(self, unit: HlsUnit) -> None:
        text = Text()
        for channels in self.states:
            text.line(
                f"static {channels.current.beat_type} {_state_array(channels)}[{channels.beats}];"
            )
            channels.current.declare(text)
            channels.next.declare(text)
        if self.scan.initial or not self.states:
            self._print_scan(unit, text)
        else:
            self._print_reset(unit, text)
            self._print_step(unit, text)
        title = (
            f"/* {sanitise_comment(self.scan.layer.name)}: keeps the states from step to step */"
        )
        unit.function([title], self.symbol, self.parameters, text)

    def _print_scan(self, unit: HlsUnit, text: Text) -> None:
        for channels in self.states:
            assert channels.initial is not None
            _store_state(unit, text, channels, channels.initial)
        with text.block(f"for (int position = 0; position < {self.scan.length}; position++)"):
            text.line("#pragma HLS PIPELINE off")
            self._print_step(unit, text)
        for channels in self.states:
            assert channels.final is not None
            _send_state(text, channels, channels.final)

    def _print_reset(self, unit: HlsUnit, text: Text) -> None:
        """Print the loading of the initial states, on the first call after a reset.

        Memories keep their contents through a reset, so a flag that the reset does clear marks that
        call.
        """
        text.line(f"#pragma HLS RESET variable={unit.name}_started")
        with text.block(f"if (!{unit.name}_started)"):
            for channels in self.states:
                source, framing = channels.state.input, channels.current.framing
                given = 0 if channels.state.initial is None else channels.state.initial
                values = np.broadcast_to(given, source.shape).astype(source.type.dtype)
                words = np.resize(values, (framing.beats, framing.beat))
                table = unit.rom(text, f"{source.name}_initial", words, source.type)
                cast = f"({unit.type_name(channels.current.element.scalar)})"
                lane = "lane" if framing.beat > 1 else "0"
                with (
                    pipelined_loop(text, framing.beats, alone=False),
                    unrolled_loops(text, [("lane", framing.beat)]),
                ):
                    initial = table.read("step", lane).within(UNARY)
                    text.line(f"{_state_array(channels)}[step].at[{lane}] = {cast}{initial};")
            text.line(f"{unit.name}_started = true;")

    def _print_step(self, unit: HlsUnit, text: Text) -> None:
        for channels in self.states:
            _send_state(text, channels, channels.current)
        text.invoke(self.step.symbol, self.step.parameters.values())
        for channels in self.states:
            _store_state(unit, text, channels, channels.next)


def _state_array(channels: StateChannels) -> str:
    return f"{channels.state.input.name}_kept"


def _store_state(unit: HlsUnit, text: Text, channels: StateChannels, source: Channel) -> None:
    """Print the loop that reads a state from a channel into its array."""
    plain = unit.type_name(channels.current.element.scalar)
    with pipelined_loop(text, channels.beats, alone=False):
        text.line(f"fpgaexpr::convert<{plain}>({_state_array(channels)}[step], {source.read()});")


def _send_state(text: Text, channels: StateChannels, target: Channel) -> None:
    """Print the loop that writes a state from its array to a channel."""
    with pipelined_loop(text, channels.beats, alone=False):
        text.line(target.write(f"{_state_array(channels)}[step]"))
