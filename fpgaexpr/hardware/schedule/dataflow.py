"""A program as tasks that all run at once, joined by streams, with feedback in place of scans."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from ...ir import Affine, Axis, Expr, Layer, Load, Op, Program, Scan, Stage, State, Table, Type
from ...ir.expr import REDUCTIONS, apply, element, index, load, select
from ...ir.intervals import Intervals
from ...passes.renaming import redirect_loads
from ...passes.reversal import forwards
from ..netlist.encodings import encoded, tabulate, wire_intervals
from ..netlist.graph import Range, Technology
from ..netlist.operators import accumulation_clocks

# 1 while a task works on its first frame since the reset. It is a flag, and not a stream.
FRESH = load(Load("fresh", (), ()), Type.INT)


@dataclass(frozen=True, eq=False)
class Task:
    """A stage that runs `repeats` times an inference. Each run of a load takes one frame, as large
    as the load's view, from its source's stream, however the source itself divides that stream."""

    stage: Stage
    repeats: int = 1
    feedback: str | None = None  # a source that depends on this task's own earlier results
    carried: bool = False  # the feedback is a frame late; otherwise a step of the first axis late
    whole_beats: bool = False  # a port or a recurrence cannot take a beat that is partly filled
    accumulation: int = 1  # clocks between two terms of one reduction; more for floats

    @property
    def loads(self) -> tuple[Load, ...]:
        return tuple(node.load for node in self.stage.loads if node is not FRESH)

    @property
    def serial_axes(self) -> tuple[Axis, ...]:
        return self.stage.axes[:1] if self.feedback and not self.carried else ()


@dataclass(eq=False)
class Dataflow:
    program: Program
    proved: Intervals
    technology: Technology
    tasks: list[Task] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)  # values that are another's stream

    def stream(self, name: str) -> str:
        while name in self.aliases:
            name = self.aliases[name]
        return name

    def range(self, name: str) -> Range:
        return self.proved.values[name].low, self.proved.values[name].high

    @property
    def outputs(self) -> list[str]:
        return [self.stream(output.source) for output in self.program.outputs]


def dataflow(program: Program, technology: Technology) -> Dataflow:
    program = forwards(program)
    flow = Dataflow(program, wire_intervals(program), technology)
    inliner = _Inliner(flow)
    for state in program.states:
        inliner.carry(state)
    inliner.add(program, 1)
    streams = {name: flow.stream(name) for name in flow.aliases}
    tasks = []
    for task in flow.tasks:
        stage = replace(task.stage, value=redirect_loads(task.stage.value, streams))
        feedback = task.feedback and flow.stream(task.feedback)
        whole_beats = bool(feedback) or stage.name in flow.outputs
        tasks.append(replace(task, stage=stage, feedback=feedback, whole_beats=whole_beats))
        for table in (flow.proved.nodes, flow.proved.partials):
            known = table.get(stage.name, {})
            table[stage.name] = {redirect_loads(n, streams): r for n, r in known.items()}
    flow.tasks = _needed(tasks, flow.outputs)
    return flow


def _needed(tasks: list[Task], outputs: list[str]) -> list[Task]:
    reads = {task.stage.name: task.stage.reads for task in tasks}
    needed, pending = set(), list(outputs)
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            pending += reads.get(name, ())
    return [task for task in tasks if task.stage.name in needed]


@dataclass
class _Inliner:
    flow: Dataflow
    constants: dict[str, Table] = field(default_factory=dict)

    def add(self, program: Program, repeats: int) -> None:
        for node in program.nodes:
            if isinstance(node, Scan):
                self._scan(node, repeats)
                continue
            clocks = [
                accumulation_clocks(REDUCTIONS[n.op], n.type, self.flow.technology)
                for n in node.reductions
            ]
            self.flow.tasks.append(Task(node, repeats, accumulation=max(clocks, default=1)))
            if not node.reads:
                values = tabulate(node).ravel()
                self.constants[node.name] = Table(node.name, values, Type.INT)

    def carry(self, state: State) -> None:
        source = state.input
        i = Axis("i", math.prod(source.shape))
        initial = np.broadcast_to(0 if state.initial is None else state.initial, source.shape)
        table = Table(f"{source.name}_initial", encoded(initial, source.type).ravel(), Type.INT)
        value = select(FRESH, element(table, i), _read(state.next, (i.size,), i))
        stage = Stage(source.name, (i,), (), value, Layer(source.label or source.name, "state"))
        self.flow.tasks.append(Task(stage, feedback=state.next, carried=True))

    def _scan(self, scan: Scan, repeats: int) -> None:
        step, t = scan.step, Axis("t", scan.length)
        for source, name in zip(step.inputs, scan.sequences, strict=True):
            self.flow.aliases[source.name] = name
        for state, name in zip(step.states, scan.initial, strict=True):
            i = Axis("i", math.prod(state.input.shape))
            known = self.constants.get(name)
            value = _read(name, (i.size,), i) if known is None else element(known, i)
            if scan.length > 1:
                earlier = _read(state.next, (t.size, i.size), Affine.of(t) - 1, i)
                value = select(apply(Op.LT, index(t), 1), value, earlier)
            stage = Stage(state.input.name, (t, i), (), value, scan.layer)
            self.flow.tasks.append(Task(stage, repeats, state.next))
        self.add(step, repeats * scan.length)
        for output, name in zip(step.outputs, scan.results, strict=True):
            self.flow.aliases[name] = output.source
        for state, name in zip(step.states, scan.finals, strict=True):
            i = Axis("i", math.prod(state.input.shape))
            last = _read(state.next, (t.size, i.size), t.size - 1, i)
            self.flow.tasks.append(Task(Stage(name, (i,), (), last, scan.layer), repeats))


def _read(name: str, view: tuple[int, ...], *at: Affine | Axis | int) -> Expr:
    return load(Load.of(name, view, at), Type.INT)
