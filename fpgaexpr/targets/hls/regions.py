"""A program as a canonical dataflow region: streams, and then one call for each task."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ...hardware.schedule.unrolled import Unrolled
from ...hardware.schedule.window import Window
from ...ir import Input, Node, Output, Program, Scan, Stage, Type
from ...ir.expr import walk
from ...ir.names import Namer
from ..c.emit.text import Text
from .channels import Channel, Framing, HlsTask, StreamValue, size_channels
from .movers import Fork, Regroup
from .planning import Planning, around_states
from .recurrence import Carried, Recurrence, RecurrenceStep
from .stages import StageTask, framing
from .unit import Element, HlsUnit
from .unrolled import Pipeline
from .widths import WIDEST_BEAT
from .windows import HlsRing, Tap

_STATE_BEATS = 2


class Region:
    """`interval` is the clocks that the schedule allows one call."""

    def __init__(self, unit: HlsUnit, planning: Planning, interval: int) -> None:
        self.unit, self.planning, self.interval = unit, planning, interval
        self.values: dict[str, StreamValue] = {}
        self.tasks: list[HlsTask] = []
        self.channels: list[Channel] = []  # its own, once it is sized
        self.inner: list[Region] = []

    def symbol(self, value: str, role: str) -> str:
        return f"{self.unit.name}_{self.unit.namer.fresh(value, f'_{role}')}"

    def element(self, name: str, type: Type) -> Element:
        found = self.planning.proved.values.get(name)
        return self.unit.element((found.low, found.high) if found else type)

    def value(self, name: str, type: Type, how: Framing) -> StreamValue:
        self.values[name] = StreamValue(name, self.element(name, type), how)
        return self.values[name]

    def channel(self, value: StreamValue, how: Framing) -> Channel:
        return Channel(self.unit.namer.fresh(value.name, "_fifo"), value.element, how)

    def take(self, name: str, how: Framing | None = None) -> Channel:
        """A stream of a value for one more reader, in the beats that it wants."""
        value = self.values[name]
        given = self.channel(value, value.framing)
        value.channels.append(given)
        if how is None or how == value.framing:
            return given
        wanted = self.channel(value, how)
        self.tasks.append(Regroup(self.symbol(name, "regroup"), given, wanted))
        return wanted

    def enter(self, name: str, source: Channel) -> None:
        self.values[name] = StreamValue(name, source.element, source.framing)
        self.tasks.append(Fork(self.symbol(name, "fork"), source, self.values[name]))

    def compute(self, program: Program) -> list[str]:
        """Add the tasks of the outermost program, and return the values that are its outputs."""
        design = self.planning.hardware.design
        if isinstance(design, Unrolled) and _integers_only(program):
            return self._unrolled(design)
        self._nodes(around_states(program))
        return [output.source for output in program.outputs]

    def size(self, boundary: Sequence[Channel], paced: bool) -> int:
        """Set the depths of the streams, and return the clocks that a lone frame takes."""
        clocks = size_channels(self.tasks, paced=False)
        if paced:
            size_channels(self.tasks, paced=True)
        self.channels = [
            write.channel
            for task in self.tasks
            for write in task.writes()
            if write.channel not in boundary
        ]
        return clocks

    def define(self) -> Text:
        """Print the tasks, and return the region's body."""
        text = Text()
        text.line("#pragma HLS DATAFLOW")
        for channel in self.channels:
            channel.declare(text)
        for task in self.tasks:
            task.define(self.unit)
            text.invoke(task.symbol, task.arguments)
        return text

    def with_inner(self) -> list[Region]:
        return [self, *(region for inner in self.inner for region in inner.with_inner())]

    @property
    def stored_bits(self) -> int:
        own = sum(task.stored_bits for task in self.tasks) + sum(c.bits for c in self.channels)
        return own + sum(region.stored_bits for region in self.inner)

    def _nodes(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if isinstance(node, Scan):
                self._scan(node)
            else:
                self._stage(node)

    def _stage(self, stage: Stage) -> None:
        planned, latency = self.planning.schedule(stage, self.interval)
        plan, taps, namer = replace(planned, wait=1), {}, Namer()
        for node in stage.loads:
            source = self.values[str(node.load.source)]
            window, steps = Window.of(node.load, plan), self.interval // planned.wait
            ring = HlsRing.fitted(window, source.framing.beat, source.element.bits, steps)
            taps[node] = Tap(namer.fresh(source.name), self.take(source.name, ring.framing), ring)
        value = self.value(stage.name, stage.type, framing(plan))
        symbol, proved = f"{self.unit.name}_{stage.name}", self.planning.proved
        self.tasks.append(
            StageTask(symbol, plan, planned.wait, taps, value, proved, latency, self.planning.dsp)
        )

    def _unrolled(self, design: Unrolled) -> list[str]:
        inputs = [self.take(source.name) for source in design.program.inputs]
        outputs = [self._result(output) for output in design.program.outputs]
        self.tasks.append(Pipeline(self.symbol("network", "pipeline"), design, inputs, outputs))
        return [value.name for value in outputs]

    def _result(self, output: Output) -> StreamValue:
        size, element = math.prod(output.shape), self.element(output.source, Type.INT)
        name = self.unit.namer.value("result")
        self.values[name] = StreamValue(name, element, Framing.of(size, size))
        return self.values[name]

    def _scan(self, scan: Scan) -> None:
        step, length = scan.step, scan.length
        inner = Region(self.unit, self.planning, max(self.interval // length, 1))
        self.inner.append(inner)
        sequences, boundary = [], []
        for source, name in zip(step.inputs, scan.sequences, strict=True):
            size = math.prod(source.shape)
            each = Framing.of(size, min(self.values[name].framing.beat, size))
            sequences.append(self.take(name, each.repeated(length)))
            boundary.append(replace(sequences[-1], framing=each))
        currents = [self._state(state.input) for state in step.states]
        for source, channel in zip(step.sources, boundary + currents, strict=True):
            inner.enter(source.name, channel)
        inner._nodes(step.nodes)
        outputs = [inner.take(output.source) for output in step.outputs]
        nexts = [inner.take(s.next, c.framing) for s, c in zip(step.states, currents, strict=True)]
        boundary += [*currents, *outputs, *nexts]
        clocks = inner.size(boundary, paced=False)
        streams = [name for channel in boundary for name in channel.streams]
        called = RecurrenceStep(self.symbol(scan.name, "region"), streams, clocks)
        title = ["/* One step, as a region of its own. */"]
        parameters = [parameter for channel in boundary for parameter in channel.parameters]
        self.unit.function(title, called.symbol, parameters, inner.define())

        results = [replace(c, framing=c.framing.repeated(length)) for c in outputs]
        states = []
        for n, (state, current, after) in enumerate(zip(step.states, currents, nexts, strict=True)):
            current.depth = after.depth = max(current.framing.beats, current.depth)
            initial = final = None
            if scan.initial:
                initial = self.take(scan.initial[n], current.framing)
                final = replace(current, name=self.unit.namer.fresh(scan.finals[n], "_fifo"))
            states.append(Carried(state, current, after, initial, final))
        symbol = self.symbol(scan.name, "loop")
        self.tasks.append(Recurrence(symbol, scan, called, sequences, results, states))
        finals = [carried.final for carried in states if carried.final]
        for name, channel in zip(scan.writes, results + finals, strict=True):
            self.enter(name, channel)

    def _state(self, source: Input) -> Channel:
        """Its beats are wide, because no step can start while it is being moved."""
        size, element = math.prod(source.shape), self.element(source.name, source.type)
        beat = min(-(-size // _STATE_BEATS), WIDEST_BEAT // element.bits)
        return Channel(self.unit.namer.fresh(source.name, "_fifo"), element, Framing.of(size, beat))


def _integers_only(program: Program) -> bool:
    """Otherwise the netlists hold floats as bits, and HLS should use its own float operators."""
    nodes = walk(*(stage.value for stage in program.stages()))
    return all(item.type is Type.INT for item in nodes) and all(
        s.type is Type.INT for s in program.inputs
    )
