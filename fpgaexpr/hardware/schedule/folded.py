"""A program as a dataflow pipeline, in which each stage shares its arithmetic over time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ...ir import Axis
from ...ir.affine import row_major
from ...ir.names import Namer
from .dataflow import Dataflow, Task
from .datapath import Datapath, datapaths
from .edges import Edge, Stream
from .loops import Schedule
from .rates import Actor
from .window import Window


@dataclass(frozen=True, eq=False)
class FoldedStage:
    task: Task
    plan: Schedule
    paths: list[Datapath]
    actor: Actor

    @property
    def stream(self) -> Stream:
        return self.actor.writes[0]


@dataclass(frozen=True, eq=False)
class Folded:
    flow: Dataflow
    source: Actor
    units: tuple[FoldedStage, ...]
    sink: Actor

    @property
    def actors(self) -> list[Actor]:
        return [self.source, *(unit.actor for unit in self.units), self.sink]

    @property
    def edges(self) -> list[Edge]:
        return [edge for actor in self.actors for edge in actor.reads]


def input_streams(flow: Dataflow, interval: int) -> dict[str, Stream]:
    """With the fewest elements a beat that bring each input in on time and divide it evenly."""
    streams = {}
    for source in flow.program.inputs:
        name, size = source.name, math.prod(source.shape)
        beat = next(n for n in range(-(-size // interval), size + 1) if not size % n)
        streams[name] = Stream(name, flow.range(name), beat, beat, rounds=size // beat)
    return streams


def fold(flow: Dataflow, plans: Mapping[Task, Schedule], given: Mapping[str, Stream]) -> Folded:
    """The design, with its buffers not yet sized."""
    inputs, streams = tuple(given.values()), dict(given)
    for task, plan in plans.items():
        streams[task.stage.name] = Stream.of(plan, flow.range(task.stage.name))
    units = tuple(_unit(flow, task, plan, streams) for task, plan in plans.items())
    source = Actor(_beat_loop(max(stream.rounds or 1 for stream in inputs)), (), inputs, latency=1)

    sizes = [math.prod(output.shape) for output in flow.program.outputs]
    outputs = [streams[name] for name in flow.outputs]
    loops = _beat_loop(max(size // s.beat for size, s in zip(sizes, outputs, strict=True)))
    count, namer = row_major(loops), Namer()
    reads = tuple(
        Edge(
            namer.fresh(s.name),
            s,
            Window(size, loops, count * s.beat, np.arange(s.beat)),
            direct=True,
            is_split=flow.technology.splits_memories,
        )
        for size, s in zip(sizes, outputs, strict=True)
    )
    return Folded(flow, source, units, Actor(loops, reads, (), latency=1))


def _beat_loop(beats: int) -> tuple[Axis, ...]:
    return (Axis("beat", beats),) * (beats > 1)


def _unit(flow: Dataflow, task: Task, plan: Schedule, streams: Mapping[str, Stream]) -> FoldedStage:
    edges, namer = {}, Namer()
    for load in task.loads:
        source = str(load.source)
        back = source == task.feedback and (task.carried or bool(load.overhangs))
        name = namer.fresh(source, "_tap")
        edges[load] = Edge(
            name,
            streams[source],
            Window.of(load, plan),
            back,
            back and task.carried,
            is_split=flow.technology.splits_memories,
        )
    paths = datapaths(plan, edges, flow.proved, flow.technology)
    latency = sum(path.latency for path in paths) + (plan.results > plan.beat)
    written = (streams[task.stage.name],)
    return FoldedStage(
        task, plan, paths, Actor(plan.loops, tuple(edges.values()), written, latency, task.repeats)
    )
