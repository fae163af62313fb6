"""Delays of a fixed number of words, each kept in a ring that lasts from call to call."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...hardware.schedule.delays import PlainDelay
from ..c.emit.expressions import UNARY
from ..c.emit.text import Text
from .channels import Access, Channel, HlsTask, StreamValue
from .unit import Element, HlsUnit, partition, pipelined_loop, reshape

_MOST_REGISTERS = 4  # words; a longer ring is a RAM, whose reads are far behind its writes


def print_delay(
    unit: HlsUnit,
    text: Text,
    name: str,
    element: Element,
    words: int,
    lanes: Sequence[tuple[str, str, str]],
) -> None:
    """Print what takes the oldest word from a ring, and puts a new one in its place.

    Each of `lanes` has C for where an element goes, for what comes out until the ring is full, and
    for the new element.
    """
    ring, head, is_full = (f"{name}_{role}" for role in ("ring", "head", "full"))
    plain = unit.type_name(element.scalar)
    text.line(f"static {element.name} {ring}[{words}][{len(lanes)}];")
    if words > _MOST_REGISTERS:
        text.lines([reshape(ring, 2), f"#pragma HLS DEPENDENCE variable={ring} inter false"])
    else:
        text.line(partition(ring))
    text.lines([f"static int {head} = 0;", f"static bool {is_full} = false;"])
    text.lines(f"#pragma HLS RESET variable={variable}" for variable in (head, is_full))
    text.line("#ifndef __SYNTHESIS__")
    text.line(f"static unsigned {name}_resets = 0;")
    with text.block(f"if ({name}_resets != {unit.name}_resets)"):
        text.lines([f"{name}_resets = {unit.name}_resets;", f"{head} = 0;", f"{is_full} = false;"])
    text.line("#endif")
    for lane, (target, initial, new) in enumerate(lanes):
        text.line(f"{target} = {is_full} ? ({plain}){ring}[{head}][{lane}] : ({plain}){initial};")
        text.line(f"{ring}[{head}][{lane}] = {new};")
    text.line(f"{is_full} = {is_full} || {head} == {words - 1};")
    text.line(f"{head} = {head} == {words - 1} ? 0 : {head} + 1;")


class Delay(HlsTask):
    """The task of a plain delay, which gives each beat of a frame some inferences later."""

    def __init__(self, symbol: str, delay: PlainDelay, source: Channel, value: StreamValue) -> None:
        self.symbol, self.delay, self.source, self.value = symbol, delay, source, value
        self.steps, self.outputs = source.framing.beats, [value]
        self.reads = [Access(source, np.arange(self.steps))]
        self._words = self.steps * delay.inferences
        self.stored_bits = self._words * source.framing.beat * value.element.bits

    def define(self, unit: HlsUnit) -> None:
        text, element, beat = Text(), self.value.element, self.source.framing.beat
        type = self.delay.line.stage.type
        words = np.resize(self.delay.initial.astype(type.dtype), (self.steps, beat))
        table = unit.rom(text, f"{self.value.name}_initial", words, type)
        with pipelined_loop(text, self.steps):
            text.line(f"const {self.source.beat_type} newest = {self.source.read()};")
            text.line(f"{self.value.beat_type} beat;")
            plain, step = unit.type_name(element.scalar), "step" if self.steps > 1 else "0"
            lanes = [
                (
                    f"beat.at[{n}]",
                    table.read(step, str(n)).within(UNARY),
                    f"({plain})newest.at[{n}]",
                )
                for n in range(beat)
            ]
            print_delay(unit, text, "delay", element, self._words, lanes)
            self.value.send(unit, text, "beat")
        title = f"/* Holds each frame for {self.delay.inferences} inference(s). */"
        unit.function([title], self.symbol, self.parameters, text)
