"""What the tasks take from the hardware schedule: the program, and each stage's lanes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ...floats import expand
from ...hardware.plan import HardwarePlan
from ...hardware.schedule.choice import narrowest
from ...hardware.schedule.dataflow import Task
from ...hardware.schedule.loops import Schedule
from ...hardware.schedule.unrolled import Unrolled, UnrolledStage
from ...ir import Input, Layer, Node, Output, Program, Scan, Stage
from ...ir.intervals import Intervals, intervals
from ...passes.reversal import forwards
from ...passes.simplify import pruned

_UNSCHEDULED_LATENCY = 4


@dataclass(frozen=True, eq=False)
class Planning:
    hardware: HardwarePlan
    program: Program
    proved: Intervals
    scheduled: Mapping[str, tuple[Schedule, int]]  # by stage, with its pipeline's length
    dsp: tuple[int, int]

    @staticmethod
    def of(hardware: HardwarePlan, dsp: tuple[int, int]) -> Planning:
        design = hardware.design
        if isinstance(design, Unrolled):
            given = design.program
            scheduled = {block.stage.name: _all_lanes(block) for block in design.blocks}
        else:
            given = design.flow.program
            scheduled = {unit.stream.name: (unit.plan, unit.actor.latency) for unit in design.units}
        program = forwards(_prepared(given))
        return Planning(hardware, program, intervals(program), scheduled, dsp)

    def schedule(self, stage: Stage, clocks: int) -> tuple[Schedule, int]:
        """A stage that only HLS needs gets the fewest lanes that take at most `clocks`."""
        if stage.name in self.scheduled:
            plan, latency = self.scheduled[stage.name]
            return replace(plan, stage=stage), latency
        in_order = dict.fromkeys(stage.reduce_axes, 1)
        return next(narrowest(Task(stage), clocks, in_order)), _UNSCHEDULED_LATENCY

    def input_beats(self) -> list[int]:
        design = self.hardware.design
        if isinstance(design, Unrolled):
            return [math.prod(source.shape) for source in self.program.inputs]
        return [stream.beat for stream in design.source.writes]


def _all_lanes(block: UnrolledStage) -> tuple[Schedule, int]:
    stage, timing = block.stage, block.timing
    clocks = timing.settled(block.results.values()) - min(timing.reads.values(), default=0)
    return Schedule(stage, {axis: axis.size for axis in stage.domain}), max(clocks, 1)


def around_states(program: Program) -> list[Node]:
    """The nodes, with those on a path from a state to a next state gathered into a scan of one
    step. It has no initial values, because its states last from one inference to the next."""
    if not program.states:
        return list(program.nodes)
    late = {state.input.name for state in program.states}
    for node in program.nodes:
        late.update(node.writes if late.intersection(node.reads) else ())
    feeding = {state.next for state in program.states}
    for node in reversed(program.nodes):
        feeding.update(node.reads if feeding.intersection(node.writes) else ())
    before = [node for node in program.nodes if late.isdisjoint(node.writes)]
    inside = [n for n in program.nodes if n not in before and feeding.intersection(n.writes)]
    after = [node for node in program.nodes if node not in before + inside]

    needed = {name for node in inside for name in node.reads} | {s.next for s in program.states}
    wanted = {name for node in after for name in node.reads} | {o.source for o in program.outputs}
    later = {name for node in after for name in node.writes}
    given, results = sorted(needed - late), sorted(wanted & late - later)
    values = program.values
    inputs = tuple(Input(name, values[name].shape, values[name].type) for name in given)
    outputs = tuple(Output(name, values[name].shape) for name in results)
    step = Program(inputs, tuple(inside), outputs, program.states)
    loop = Scan("state", step, 1, False, tuple(given), (), tuple(results), (), Layer("state"))
    return [*before, loop, *after]


def _prepared(program: Program) -> Program:
    """With no unused node, and with functions spelt out."""
    nodes = tuple(
        replace(node, value=expand(node.value))
        if isinstance(node, Stage)
        else replace(node, step=_prepared(node.step))
        for node in pruned(program).nodes
    )
    return replace(program, nodes=nodes)
