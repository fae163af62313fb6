"""The AXI4-Stream ports, and the tasks between them and the region's own streams."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...passes.layout import Order
from ..c.emit.ports import Port
from ..c.emit.text import Text
from ..manifest import StreamEntry
from .channels import Access, Channel, Framing, HlsTask, StreamValue
from .unit import HlsUnit, pipelined_loop, unrolled_loops
from .widths import split_beat


@dataclass(frozen=True)
class BusPort:
    """One AXI4-Stream. It carries `count` elements of each beat, from the one at `first`."""

    name: str
    first: int
    count: int
    bits: int

    @property
    def word_type(self) -> str:
        return f"fpgaexpr::word<{self.bits}>"

    @property
    def parameter(self) -> str:
        return f"hls::stream<{self.word_type}> &{self.name}"


@dataclass(frozen=True, eq=False)
class Bus:
    """How a tensor travels through a port: each element as its C type, in the stages' order."""

    port: Port
    order: Order
    beat: int

    @property
    def framing(self) -> Framing:
        return Framing.of(self.port.count, self.beat)

    @cached_property
    def links(self) -> list[BusPort]:
        """Return the AXI4-Streams: several side by side, if a beat is wider than one can be."""
        name = self.port.name.replace("input", "s_axis").replace("output", "m_axis")
        bits = 8 * self.port.scalar.size
        counts = split_beat(self.beat, bits)
        return [
            BusPort(f"{name}_{n}" if len(counts) > 1 else name, n * counts[0], count, count * bits)
            for n, count in enumerate(counts)
        ]

    @property
    def position(self) -> str:
        """Return a C expression for the row-major position of the element that travels as `n`."""
        terms, inner = [], self.port.count
        for stride, size in self.order.blocks():
            inner //= size
            terms.append(f"n / {inner} % {size} * {stride}")
        return " + ".join(terms) if len(terms) > 1 else "n"

    @property
    def description(self) -> str:
        frame = f"{self.framing.beats} beats of {self.beat} x {self.port.scalar.dtype}"
        if len(self.order.blocks()) <= 1:
            return f"{frame}, row-major"
        return f"{frame}, in the order of reshape{self.order.shape}.transpose{self.order.axes}"

    def entry(self) -> StreamEntry:
        """Return the manifest's record of this bus."""
        return StreamEntry(
            ports=tuple(link.name for link in self.links),
            elements_per_beat=self.beat,
            beats=self.framing.beats,
            shape=self.order.shape,
            axes=self.order.axes,
        )


class _PortTask(HlsTask):
    """A task that moves one beat of a bus in every step."""

    def __init__(self, symbol: str, bus: Bus) -> None:
        self.symbol, self.bus, self.steps = symbol, bus, bus.framing.beats

    @property
    def parameters(self) -> dict[str, str]:
        return {link.parameter: link.name for link in self.bus.links} | super().parameters


def _lane_indices(link: BusPort) -> tuple[str, str]:
    """Return C expressions for an element's place in the link's word, and in the whole beat."""
    lane = "lane" if link.count > 1 else "0"
    return lane, f"{link.first} + {lane}" if link.first else lane


class Receive(_PortTask):
    """The task that unpacks an input port's words into beats."""

    def __init__(self, symbol: str, bus: Bus, value: StreamValue) -> None:
        super().__init__(symbol, bus)
        self.value, self.outputs = value, [value]

    def define(self, unit: HlsUnit) -> None:
        text, carried = Text(), unit.type_name(self.bus.port.scalar)
        with pipelined_loop(text, self.steps):
            text.line(f"{self.value.beat_type} beat;")
            for link in self.bus.links:
                word, (lane, at) = f"{link.name}_word", _lane_indices(link)
                text.line(f"const {link.word_type} {word} = {link.name}.read();")
                with unrolled_loops(text, [("lane", link.count)]):
                    text.line(f"beat.at[{at}] = fpgaexpr::unpack<{carried}>({word}.data, {lane});")
            self.value.send(unit, text, "beat")
        unit.function([], self.symbol, self.parameters, text)


class Send(_PortTask):
    """The task that packs beats into an output port's words, and marks the last of each frame."""

    def __init__(self, symbol: str, bus: Bus, source: Channel) -> None:
        super().__init__(symbol, bus)
        self.source, self.reads = source, [Access(source, np.arange(self.steps))]

    def define(self, unit: HlsUnit) -> None:
        text, carried = Text(), unit.type_name(self.bus.port.scalar)
        last = f"step == {self.steps - 1}" if self.steps > 1 else "true"
        with pipelined_loop(text, self.steps):
            text.line(f"const {self.source.beat_type} beat = {self.source.read()};")
            for link in self.bus.links:
                word, (lane, at) = f"{link.name}_word", _lane_indices(link)
                text.line(f"{link.word_type} {word} = fpgaexpr::blank<{link.bits}>({last});")
                with unrolled_loops(text, [("lane", link.count)]):
                    text.line(f"fpgaexpr::pack({word}.data, {lane}, ({carried})beat.at[{at}]);")
                text.line(f"{link.name}.write({word});")
        unit.function([], self.symbol, self.parameters, text)
