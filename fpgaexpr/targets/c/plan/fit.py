"""Everything that is decided about a program before it is printed as C: memory and loops."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ....ir import Affine, Axis, Load, Op, Program, Scan, Stage, Type
from ....ir.affine import extent
from ....ir.expr import is_reduction, walk
from ....ir.intervals import intervals
from ....ir.names import Namer
from ....lowered import Lowered
from ....mode import Infeasible
from ....passes.layout import Order
from ....passes.ports import clamp_inputs
from .arena import Arena, Lifetime, place
from .buffers import Buffer, with_margins
from .long_sums import with_short_sums
from .loops import tuned, with_tables_in_order
from .nest import Nest
from .port_order import channels_last_inside, with_separate_states
from .rows import Firing, RowPipeline, streams
from .tiles import PAIRED_SUM_LIMIT, PAIRING_CPUS
from .types import BY_DTYPE, FLOATS, Range, Scalar, narrowest

# Allowed for the stack of an optimised build. `verify` measures the real one.
_STACK_BYTES = {"host": 2048, "avr": 128}
_MCU_STACK_BYTES = 352
_STACK_BYTES_A_PORT = 16


@dataclass(frozen=True, eq=False)
class LoopPlan:
    program: Program
    orders: Mapping[str, Order]  # of each value that the lowered program has too
    outputs: tuple[Scalar, ...]
    buffers: Mapping[str, Buffer]
    ranges: Mapping[str, Range]  # of integer values
    nests: Mapping[str, Nest]
    streams: tuple[RowPipeline, ...] = ()

    @cached_property
    def firings(self) -> dict[str, Firing]:
        return {f.stage.name: f for stream in self.streams for f in stream.firings}

    @cached_property
    def in_place(self) -> dict[str, int]:
        """The values that are computed straight into an output, each with its position."""
        stages = {node.name for node in self.program.nodes if isinstance(node, Stage)}
        outputs = reversed(list(enumerate(self.program.outputs)))
        return {output.source: i for i, output in outputs if output.source in stages}

    @property
    def operations(self) -> int:
        """Roughly how many scalar operations one inference takes."""
        return _operations(self.program)

    @property
    def port_bytes(self) -> int:
        inputs = sum(self.buffers[source.name].size for source in self.program.inputs)
        pairs = zip(self.program.outputs, self.outputs, strict=True)
        return inputs + sum(math.prod(output.shape) * scalar.size for output, scalar in pairs)


@dataclass(frozen=True, eq=False)
class CpuPlan:
    plan: LoopPlan
    arena: Arena
    stack_bytes: int
    slowed: bool  # whether some stage went without its dot product, to save memory

    @property
    def ram_bytes(self) -> int:
        return self.arena.size + self.stack_bytes + self.plan.port_bytes


def schedule_for_cpu(lowered: Lowered, cpu: str, ram: int | None) -> CpuPlan | Infeasible:
    """The program tuned for a processor. To fit `ram`, stages run a row at a time, those with the
    largest values first. If that is not enough, they give up their dot products' working memory.
    """
    layout = channels_last_inside(_with_safe_ports(lowered))
    orders = {name: o for name, o in layout.orders.items() if name in lowered.program.values}
    program = layout.program
    if cpu in PAIRING_CPUS:
        program = with_short_sums(program, PAIRED_SUM_LIMIT)
    start = _plain(lowered, program, orders)
    crossing = _crossing_bytes(start)
    ports = len(lowered.inputs) + len(lowered.outputs)
    stack = _STACK_BYTES.get(cpu, _MCU_STACK_BYTES) + ports * _STACK_BYTES_A_PORT
    tried: list[CpuPlan] = []

    def fits(found: tuple[RowPipeline, ...], most_scratch: float = math.inf) -> bool:
        plan = _tuned(start, cpu, found, most_scratch)
        tried.append(CpuPlan(plan, _arena(plan, cpu), stack, most_scratch < math.inf))
        return ram is None or tried[-1].ram_bytes <= ram

    for most in sorted({0, *crossing}, reverse=True):
        cuts = {position for position, size in enumerate(crossing) if size <= most}
        if fits(tuple(streams(program, cuts))):
            return tried[-1]
    smallest = min(tried, key=lambda fitted: fitted.ram_bytes).plan
    for size in sorted({n.scratch_bytes for n in smallest.nests.values() if n.contractions})[::-1]:
        if fits(smallest.streams, size - 1):
            return tried[-1]
    best = min(tried, key=lambda fitted: fitted.ram_bytes)
    return Infeasible(
        f"the design does not fit {ram} bytes of RAM; the least is {best.ram_bytes}: "
        f"{best.arena.size} of arena, {best.plan.port_bytes} of inputs and outputs, "
        f"and {best.stack_bytes} of stack",
        way_out=f"pass --ram {best.ram_bytes}, or use a narrower --number",
    )


def scratch_name(stage: Stage, array: str) -> str:
    return f"{stage.name}.{array}"


def _operations(program: Program) -> int:
    total = sum(math.prod(output.shape) for output in program.outputs)
    for node in program.nodes:
        if isinstance(node, Scan):
            total += node.length * _operations(node.step)
            continue
        total += extent(node.axes) * len(list(walk(node.value, stop=is_reduction)))
        total += extent(node.domain) * len(list(walk(*node.reductions)))
    return total


def _with_safe_ports(lowered: Lowered) -> Program:
    program = clamp_inputs(lowered.program, [BY_DTYPE[e.dtype].limits for e in lowered.inputs])
    return with_separate_states(program, Namer(program.names()))


def _plain(lowered: Lowered, program: Program, orders: Mapping[str, Order]) -> LoopPlan:
    found = intervals(program)
    ranges = {name: (interval.low, interval.high) for name, interval in found.values.items()}
    outputs = tuple(BY_DTYPE[encoding.dtype] for encoding in lowered.outputs)
    buffers: dict[str, Buffer] = {}
    nests = {}

    def add(part: Program, fixed: Mapping[str, Scalar]) -> None:
        for name, value in part.values.items():
            scalar = fixed.get(name) or FLOATS.get(value.type) or narrowest(ranges[name])
            buffers[name] = Buffer.plain(name, value.shape, scalar)
        for node in part.nodes:
            if isinstance(node, Scan):
                pairs = zip(node.step.inputs, node.sequences, strict=True)
                add(node.step, {source.name: buffers[name].scalar for source, name in pairs})
                continue
            proved = {n: (i.low, i.high) for n, i in found.nodes[node.name].items()}
            for reduction, partial in found.partials[node.name].items():
                low, high = proved[reduction]
                proved[reduction] = min(low, partial.low), max(high, partial.high)
            reads = {n: n.load for n in walk(node.value) if n.op is Op.LOAD}
            target = Load.of(node.name, node.shape, node.axes)
            nests[node.name] = Nest(node, proved, reads, target, None, node.axes)

    plan = LoopPlan(program, orders, outputs, buffers, ranges, nests)
    ports = {s.name: BY_DTYPE[e.dtype] for s, e in zip(program.inputs, lowered.inputs, strict=True)}
    add(program, ports | {name: outputs[i] for name, i in plan.in_place.items()})
    return plan


def _tuned(
    plan: LoopPlan, cpu: str, found: tuple[RowPipeline, ...], most_scratch: float
) -> LoopPlan:
    buffers = dict(plan.buffers)
    _add_margins(plan, plan.program, buffers)
    rows: dict[str, Axis] = {}
    newest: dict[tuple[str, str], Affine] = {}
    for stream in found:
        buffers.update({n: replace(buffers[n], rows=held) for n, held in stream.windows.items()})
        rows.update({firing.stage.name: firing.row for firing in stream.firings})
        newest.update(stream.newest)
    nests = {}
    for name, nest in plan.nests.items():
        row, reads = rows.get(name), dict(nest.reads)
        for node in nest.stage.loads:
            source = str(node.load.source)
            reads[node] = buffers[source].locate(node.load, newest.get((name, source)))
        target = buffers[name].locate(nest.target, Affine.of(row or 0))
        loops = tuple(axis for axis in nest.loops if axis != row)
        located = replace(nest, reads=reads, target=target, row=row, loops=loops)
        nests[name] = with_tables_in_order(tuned(located, cpu, buffers, most_scratch), cpu)
    return replace(plan, buffers=buffers, nests=nests, streams=found)


def _add_margins(plan: LoopPlan, program: Program, buffers: dict[str, Buffer]) -> None:
    scans = [node for node in program.nodes if isinstance(node, Scan)]
    stages = [node for node in program.nodes if isinstance(node, Stage)]
    copied_whole = {*program.sinks, *(name for scan in scans for name in scan.reads)}
    loads: dict[object, list[Load]] = {stage.name: [] for stage in stages}
    for node in (node for stage in stages for node in stage.loads):
        loads.get(node.load.source, []).append(node.load)
    for stage in stages:
        if stage.name not in copied_whole:
            padded = with_margins(buffers[stage.name], loads[stage.name])
            if stage.type is Type.INT and any(load.overhangs for load in loads[stage.name]):
                fill = int(padded.fill)
                padded = replace(padded, scalar=narrowest(plan.ranges[stage.name], (fill, fill)))
            buffers[stage.name] = padded
    for scan in scans:
        _add_margins(plan, scan.step, buffers)


def _crossing_bytes(plan: LoopPlan) -> list[int]:
    """For each node, the bytes that earlier nodes hand to it or to later ones."""
    nodes = plan.program.nodes
    last_read = {name: position for position, node in enumerate(nodes) for name in node.reads}
    crossing = [0] * len(nodes)
    for position, node in enumerate(nodes):
        for name in node.writes:
            for later in range(position + 1, last_read.get(name, 0) + 1):
                crossing[later] += plan.buffers[name].size
    return crossing


class _Liveness:
    """Numbers the stages in the order that they run, and notes when each array is needed."""

    def __init__(self, plan: LoopPlan) -> None:
        self.plan, self.time = plan, 0
        self.arrays: dict[str, Lifetime] = {}

    def need(self, name: str, size: int, first: int) -> None:
        known = self.arrays.get(name)
        first = min(known.first, first) if known else first
        self.arrays[name] = Lifetime(name, size, first, self.time)

    def values(self, names: Sequence[str], first: int) -> None:
        for name in names:
            self.need(name, self.plan.buffers[name].size, first)

    def stage(self, stage: Stage) -> None:
        self.values(stage.reads + stage.writes, self.time)
        for array, (scalar, length) in self.plan.nests[stage.name].scratch.items():
            self.need(scratch_name(stage, array), scalar.size * length, self.time)

    def stream(self, stream: RowPipeline) -> None:
        """After its last stage: whatever outlasts a tick has been needed since its first."""
        first = self.time + 1 - len(stream.firings)
        buffers = [self.plan.buffers[name] for name in stream.passing]
        brief = {buffer.name for buffer in buffers if buffer.extents[1:] == buffer.shape[1:]}
        for stage in (firing.stage for firing in stream.firings):
            self.values([name for name in stage.reads + stage.writes if name not in brief], first)
            for array in self.plan.nests[stage.name].scratch:
                if array.startswith("partial"):
                    name = scratch_name(stage, array)
                    self.need(name, self.arrays[name].size, first)

    def program(self, program: Program) -> None:
        ends = {stream.firings[-1].stage: stream for stream in self.plan.streams}
        beginning = self.time + 1
        for node in program.nodes:
            self.time += 1
            if isinstance(node, Scan):
                first = self.time
                self.program(node.step)
                self.values(node.reads + node.writes, first)
                continue
            self.stage(node)
            if node in ends:
                self.stream(ends[node])
        # These outlast the next node, since C may reorder copies that have different types.
        self.time += 1
        self.values(program.sinks, self.time)
        self.values([state.input.name for state in program.states], beginning)
        self.time -= 1
        for source in program.inputs:  # the caller's memory, or a part of a sequence
            self.arrays.pop(source.name, None)


def _arena(plan: LoopPlan, cpu: str) -> Arena:
    liveness = _Liveness(plan)
    liveness.program(plan.program)
    arrays = [array for name, array in liveness.arrays.items() if name not in plan.in_place]
    scratch = [scalar for nest in plan.nests.values() for scalar, _ in nest.scratch.values()]
    widest = max(scalar.size for scalar in [*scratch, *(b.scalar for b in plan.buffers.values())])
    return place(arrays, 64 if cpu == "host" else max(widest, 4))
