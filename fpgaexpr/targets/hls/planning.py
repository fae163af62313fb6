"""Reads the shared lane assignment for HLS: the program to print, and each stage's schedule."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from ...floats import expand_functions
from ...hardware.plan import LaneAssignment
from ...hardware.schedule.choice import schedules_by_lanes
from ...hardware.schedule.dataflow import Task
from ...hardware.schedule.delays import PlainDelay, find_plain_delays
from ...hardware.schedule.loops import Schedule
from ...hardware.schedule.unrolled import Unrolled, UnrolledStage
from ...ir import Input, Layer, Node, Output, Program, Scan, Stage
from ...ir.check import check_lowered
from ...ir.intervals import Intervals, prove_intervals
from ...passes.pipeline import record
from ...passes.reversal import make_scans_forward
from ...passes.simplify import remove_dead_code

_UNSCHEDULED_LATENCY = 4  # clocks, for a stage that has no netlist to measure


@dataclass(frozen=True, eq=False)
class Planning:
    """A lane assignment, with its program as HLS prints it and that program's ranges."""

    lanes: LaneAssignment
    program: Program
    proved: Intervals
    scheduled: Mapping[str, tuple[Schedule, int]]  # each stage's schedule and latency, by name
    dsp: tuple[int, int]  # the widths of a multiplier's ports

    @staticmethod
    def of(lanes: LaneAssignment, dsp: tuple[int, int]) -> Planning:
        design = lanes.design
        if isinstance(design, Unrolled):
            program = make_scans_forward(_expand_functions(design.program))
            scheduled = {block.stage.name: _unrolled_schedule(block) for block in design.blocks}
        else:
            program = _expand_functions(design.flow.program)
            scheduled = {unit.stream.name: (unit.plan, unit.actor.latency) for unit in design.units}
        record("expand_functions", program, check_lowered)
        return Planning(lanes, program, prove_intervals(program), scheduled, dsp)

    def schedule(self, stage: Stage, clocks: int) -> tuple[Schedule, int]:
        """Return a stage's schedule and its latency.

        A stage that only HLS needs gets the fewest lanes that take at most `clocks`.
        """
        if stage.name in self.scheduled:
            schedule, latency = self.scheduled[stage.name]
            return replace(schedule, stage=stage), latency
        in_order = dict.fromkeys(stage.reduce_axes, 1)
        return next(schedules_by_lanes(Task(stage), clocks, in_order)), _UNSCHEDULED_LATENCY

    @cached_property
    def delays(self) -> dict[str, PlainDelay]:
        """Return the plain delays, by the names of their lines."""
        return find_plain_delays(self.program)

    def input_beats(self) -> list[int]:
        """Return the elements in one beat of each input."""
        design = self.lanes.design
        if isinstance(design, Unrolled):
            return [math.prod(source.shape) for source in self.program.inputs]
        return [stream.beat for stream in design.source.writes]


def _unrolled_schedule(block: UnrolledStage) -> tuple[Schedule, int]:
    """Return a schedule with a lane for every point of a stage, and its netlist's latency."""
    stage, timing = block.stage, block.timing
    clocks = timing.registered_clock(block.results.values()) - min(timing.reads.values(), default=0)
    return Schedule(stage, {axis: axis.size for axis in stage.domain}), max(clocks, 1)


def wrap_states_in_scan(program: Program, delays: Mapping[str, PlainDelay]) -> list[Node]:
    """Return the nodes, with those between a state and a next state made a scan of one step.

    Tasks of one region may not feed each other back, so the whole loop must be one task. The scan
    has no initial values, because its states last from one inference to the next.
    """
    program = _without_plain_delays(program, delays)
    if not program.states:
        return list(program.nodes)
    stateful = program.dependents(state.input.name for state in program.states)
    feeding = {state.next for state in program.states}
    for node in reversed(program.nodes):
        feeding.update(node.reads if feeding.intersection(node.writes) else ())
    before = [node for node in program.nodes if stateful.isdisjoint(node.writes)]
    inside = [n for n in program.nodes if n not in before and feeding.intersection(n.writes)]
    after = [node for node in program.nodes if node not in before + inside]

    needed = {name for node in inside for name in node.reads} | {s.next for s in program.states}
    wanted = {name for node in after for name in node.reads} | {o.source for o in program.outputs}
    written_after = {name for node in after for name in node.writes}
    given, results = sorted(needed - stateful), sorted(wanted & stateful - written_after)
    values = program.values
    inputs = tuple(Input(name, values[name].shape, values[name].type) for name in given)
    outputs = tuple(Output(name, values[name].shape) for name in results)
    step = Program(inputs, tuple(inside), outputs, program.states)
    loop = Scan("state", step, 1, False, tuple(given), (), tuple(results), (), Layer("state"))
    return [*before, loop, *after]


def _without_plain_delays(program: Program, delays: Mapping[str, PlainDelay]) -> Program:
    """Return the program with each plain delay as a copy, since its task keeps its own frames."""
    copies = {
        delay.result: replace(delay.line.newest, name=delay.result) for delay in delays.values()
    }
    nodes = tuple(copies.get(node.name, node) for node in program.nodes if node.name not in delays)
    states = tuple(state for state in program.states if state.next not in delays)
    return replace(program, nodes=nodes, states=states)


def _expand_functions(program: Program) -> Program:
    """Return the program without unused nodes, and with its float functions as arithmetic."""
    nodes = tuple(
        replace(node, value=expand_functions(node.value))
        if isinstance(node, Stage)
        else replace(node, step=_expand_functions(node.step))
        for node in remove_dead_code(program).nodes
    )
    return replace(program, nodes=nodes)
