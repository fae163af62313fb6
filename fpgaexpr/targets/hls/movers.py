"""Tasks that only move beats: to several readers, or into beats of another width."""

from __future__ import annotations

import numpy as np

from ..c.emit.text import Text
from .channels import MOVING_CLOCKS, Access, Channel, HlsTask, StreamValue
from .unit import HlsUnit, partition, pipelined_loop


class Fork(HlsTask):
    """The task that copies a channel, which has one reader, to any number of readers."""

    def __init__(self, symbol: str, source: Channel, value: StreamValue) -> None:
        self.symbol, self.source, self.value = symbol, source, value
        self.steps, self.outputs = source.framing.beats, [value]
        self.reads = [Access(source, np.arange(self.steps))]

    def define(self, unit: HlsUnit) -> None:
        text = Text()
        with pipelined_loop(text, self.steps):
            text.line(f"const {self.source.beat_type} beat = {self.source.read()};")
            self.value.send(unit, text, "beat")
        unit.function([], self.symbol, self.parameters, text)


class Regroup(HlsTask):
    """The task that converts a stream from one width of beat to another.

    In each step it reads if it lacks a beat to write, and then writes if it has one.
    """

    def __init__(self, symbol: str, source: Channel, target: Channel) -> None:
        self.symbol, self.source, self.target = symbol, source, target
        # Each beat that is read releases some to write, and takes a step for each, or one if none.
        complete = np.searchsorted(target.framing.ends, source.framing.ends, "right")
        released = np.diff(complete, prepend=0)
        spent = np.maximum(released, 1)
        read_at = np.cumsum(spent) - spent
        self._written_at = np.repeat(read_at - complete + released, released)
        self._written_at += np.arange(len(self._written_at))
        self.steps, self.reads = int(spent.sum()), [Access(source, read_at)]
        self.stored_bits = (source.framing.beat + target.framing.beat) * source.element.bits

    @property
    def writes(self) -> list[Access]:
        return [Access(self.target, self._written_at, MOVING_CLOCKS)]

    def define(self, unit: HlsUnit) -> None:
        given, wanted, text = self.source.framing, self.target.framing, Text()
        grain = np.gcd.reduce([given.beat, given.run, wanted.beat, wanted.run])
        sizes = f"{given.beat}, {given.run}, {wanted.beat}, {wanted.run}, {grain}"
        text.line(f"fpgaexpr::regrouper<{self.source.element.name}, {sizes}> regrouper;")
        text.line(f"static {self.source.element.name} held[{given.beat + wanted.beat}];")
        text.line(partition("held"))
        with pipelined_loop(text, self.steps):
            text.line(f"if (regrouper.is_short()) regrouper.take(held, {self.source.read()});")
            text.line(f"if (!regrouper.is_short()) {self.target.write('regrouper.give(held)')}")
        unit.function([], self.symbol, self.parameters, text)
