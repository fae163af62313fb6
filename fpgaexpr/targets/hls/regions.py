"""Builds a program as a dataflow region in Vitis's canonical form: channels, and then calls."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ...hardware.schedule.delays import PlainDelay
from ...hardware.schedule.unrolled import Unrolled
from ...hardware.schedule.window import Window
from ...ir import Input, Node, Program, Scan, Stage, Type
from ...ir.expr import walk
from ...ir.names import Namer
from ...passes.views import is_plain_copy
from ..c.emit.text import Text
from .channels import Channel, Framing, HlsTask, StreamValue, size_channels, stream_parameters
from .delays import Delay
from .movers import Fork, Regroup
from .planning import Planning, wrap_states_in_scan
from .recurrence import Recurrence, RecurrenceStep, StateChannels
from .stage_loop import output_framing
from .stages import StageTask
from .unit import Element, HlsUnit, UnitSettings
from .unrolled import Pipeline
from .widths import WIDEST_BEAT
from .windows import HlsRing, Tap

_STATE_BEATS = 2  # in which a state is moved, if the widest beat allows


@dataclass(eq=False)
class Region:
    """Tasks that all run at once, and the channels between them.

    The `add_` methods build it. Once its channels are sized, `define` only reads it.
    """

    unit: UnitSettings
    planning: Planning
    interval: int  # the clocks that the lanes allow one call
    namer: Namer  # shared by all the regions of a design
    symbol: str = ""  # of an inner region's function
    boundary: list[Channel] = field(default_factory=list)  # that function's parameters
    values: dict[str, StreamValue] = field(default_factory=dict)
    tasks: list[HlsTask] = field(default_factory=list)  # each after those that it reads from
    inner: list[Region] = field(default_factory=list)  # the step of each recurrence

    def new_symbol(self, value: str, role: str) -> str:
        """Return an unused name for the function that has this role for a value."""
        return f"{self.unit.name}_{self.namer.fresh(value, f'_{role}')}"

    def _element(self, name: str, type: Type) -> Element:
        found = self.planning.proved.values.get(name)
        return self.unit.element((found.low, found.high) if found else type)

    def add_value(self, name: str, type: Type, framing: Framing) -> StreamValue:
        """Add a value that a task will write, as yet with no reader."""
        self.values[name] = StreamValue(name, self._element(name, type), framing)
        return self.values[name]

    def _new_channel(self, value: StreamValue, framing: Framing) -> Channel:
        return Channel(self.namer.fresh(value.name, "_fifo"), value.element, framing)

    def add_reader(self, name: str, framing: Framing | None = None) -> Channel:
        """Return a new channel that carries a value, through a `Regroup` if `framing` differs."""
        value = self.values[name]
        given = self._new_channel(value, value.framing)
        value.channels.append(given)
        if framing is None or framing == value.framing:
            return given
        wanted = self._new_channel(value, framing)
        self.tasks.append(Regroup(self.new_symbol(name, "regroup"), given, wanted))
        return wanted

    def add_fork(self, name: str, source: Channel) -> None:
        """Make what arrives on a channel a value, which any number of tasks can read."""
        self.values[name] = StreamValue(name, source.element, source.framing)
        self.tasks.append(Fork(self.new_symbol(name, "fork"), source, self.values[name]))

    def add_program(self, program: Program) -> list[str]:
        """Add the tasks of the outermost program, and return the values that are its outputs."""
        design = self.planning.lanes.design
        if isinstance(design, Unrolled) and _integers_only(program):
            return self._add_unrolled(design)
        self._add_nodes(wrap_states_in_scan(program, self.planning.delays))
        return [output.source for output in program.outputs]

    @property
    def channels(self) -> list[Channel]:
        """Return the channels that the region declares, which are all but its parameters."""
        written = (write.channel for task in self.tasks for write in task.writes)
        return [channel for channel in written if channel not in self.boundary]

    def define(self, unit: HlsUnit) -> Text:
        """Print the inner regions and the tasks into a unit, and return this region's body."""
        for value in self.values.values():
            unit.declare(value.element)
        for inner in self.inner:
            title = "/* One step, as a region of its own. */"
            unit.function(
                [title], inner.symbol, stream_parameters(inner.boundary), inner.define(unit)
            )
        text = Text()
        text.line("#pragma HLS DATAFLOW")
        for channel in self.channels:
            channel.declare(text)
        for task in self.tasks:
            task.define(unit)
            text.invoke(task.symbol, task.parameters.values())
        return text

    def with_inner(self) -> list[Region]:
        """Return this region and all those nested in it."""
        return [self, *(region for inner in self.inner for region in inner.with_inner())]

    @property
    def stored_bits(self) -> int:
        own = sum(task.stored_bits for task in self.tasks) + sum(c.bits for c in self.channels)
        return own + sum(region.stored_bits for region in self.inner)

    def _add_nodes(self, nodes: Sequence[Node]) -> None:
        delays = {delay.result: delay for delay in self.planning.delays.values()}
        for node in nodes:
            if isinstance(node, Scan):
                self._add_scan(node)
            elif node.name in delays:
                self._add_delay(delays[node.name])
            else:
                self._add_stage(node)

    def _add_stage(self, stage: Stage) -> None:
        """Add the task of a folded stage, with a ring and a channel for each of its loads."""
        planned, latency = self.planning.schedule(stage, self.interval)
        schedule, taps, namer = replace(planned, iteration_clocks=1), {}, Namer()
        steps = self.interval // planned.iteration_clocks
        for node in stage.loads:
            source = self.values[str(node.load.source)]
            window = Window.of(node.load, schedule)
            ring = HlsRing.choose(window, source.framing.beat, source.element.bits, steps)
            channel = self.add_reader(source.name, ring.framing)
            taps[node] = Tap(namer.fresh(source.name), channel, ring)
        value = self.add_value(stage.name, stage.type, output_framing(schedule))
        symbol = f"{self.unit.name}_{stage.name}"
        self.tasks.append(StageTask(symbol, planned, taps, value, latency, self.planning))

    def _add_delay(self, delay: PlainDelay) -> None:
        """Add the task of a plain delay, after a stage for its frame unless that is a copy."""
        newest, size = delay.line.newest, delay.line.frame_size
        is_copy = newest.value.reads_value and is_plain_copy(newest.value.load, newest.axes)
        if not is_copy:
            self._add_stage(newest)
        source = newest.reads[0] if is_copy else newest.name
        framing = Framing.of(size, min(self.values[source].framing.beat, size))
        channel = self.add_reader(source, framing)
        value = self.add_value(delay.result, newest.type, framing)
        self.tasks.append(Delay(self.new_symbol(delay.result, "delay"), delay, channel, value))

    def _add_unrolled(self, design: Unrolled) -> list[str]:
        """Add one task for a whole unrolled network, and return the names of its outputs."""
        inputs = [self.add_reader(source.name) for source in design.program.inputs]
        outputs = []
        for output in design.program.outputs:
            name, size = self.namer.value("result"), math.prod(output.shape)
            element = self._element(output.source, Type.INT)
            self.values[name] = StreamValue(name, element, Framing.of(size, size))
            outputs.append(self.values[name])
        self.tasks.append(Pipeline(self.new_symbol("network", "pipeline"), design, inputs, outputs))
        return [value.name for value in outputs]

    def _add_scan(self, scan: Scan) -> None:
        """Add a scan as a `Recurrence` task, with an inner region for its step."""
        step, length = scan.step, scan.length
        inner = Region(self.unit, self.planning, max(self.interval // length, 1), self.namer)
        self.inner.append(inner)
        sequences = []
        for source, name in zip(step.inputs, scan.sequences, strict=True):
            size = math.prod(source.shape)
            one_step = Framing.of(size, min(self.values[name].framing.beat, size))
            sequences.append(self.add_reader(name, one_step.repeated(length)))
            inner.boundary.append(replace(sequences[-1], framing=one_step))
        currents = [self._state_channel(state.input) for state in step.states]
        inner.boundary += currents
        for source, channel in zip(step.sources, inner.boundary, strict=True):
            inner.add_fork(source.name, channel)
        inner._add_nodes(step.nodes)
        outputs = [inner.add_reader(output.source) for output in step.outputs]
        nexts = [
            inner.add_reader(s.next, c.framing) for s, c in zip(step.states, currents, strict=True)
        ]
        inner.boundary += outputs + nexts
        inner.symbol = self.new_symbol(scan.name, "region")
        clocks = size_channels(inner.tasks, paced=False)
        call = RecurrenceStep(inner.symbol, stream_parameters(inner.boundary), clocks)

        results = [replace(c, framing=c.framing.repeated(length)) for c in outputs]
        states = []
        for n, (state, current, after) in enumerate(zip(step.states, currents, nexts, strict=True)):
            # The whole state is written before the step is called, and read after it returns.
            current.depth = after.depth = max(current.framing.beats, current.depth)
            initial = final = None
            if scan.initial:
                initial = self.add_reader(scan.initial[n], current.framing)
                final = replace(current, name=self.namer.fresh(scan.finals[n], "_fifo"))
            states.append(StateChannels(state, current, after, initial, final))
        symbol = self.new_symbol(scan.name, "loop")
        self.tasks.append(Recurrence(symbol, scan, call, sequences, results, states))
        finals = [channels.final for channels in states if channels.final]
        for name, channel in zip(scan.writes, results + finals, strict=True):
            self.add_fork(name, channel)

    def _state_channel(self, source: Input) -> Channel:
        """Return a state's channel. Its beats are wide, since no step runs while it is moved."""
        size, element = math.prod(source.shape), self._element(source.name, source.type)
        beat = min(-(-size // _STATE_BEATS), WIDEST_BEAT // element.bits)
        return Channel(self.namer.fresh(source.name, "_fifo"), element, Framing.of(size, beat))


def _integers_only(program: Program) -> bool:
    """Return whether a program has no floats, so that its netlists can be printed as they are.

    A netlist holds floats as bits, where HLS should use its own float operators.
    """
    types = {node.type for node in walk(*(stage.value for stage in program.stages()))}
    return types | {source.type for source in program.inputs} == {Type.INT}
