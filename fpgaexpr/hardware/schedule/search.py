"""Folds a program to a requested interval, or says what stands in the way."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import networkx as nx

from ...errors import Error
from ...ir import Axis, Type
from ...ir.affine import extent
from ...mode import DEFAULT_LANES, Infeasible, Mode
from ..choose import domain_points
from .choice import choose_schedules, resolve_lanes, schedules_by_lanes
from .dataflow import Dataflow, Task, dependence_graph
from .folded import Folded, fold, input_streams
from .rates import minimum_interval

_MOST_LANES = 16_384  # more than the largest FPGAs have multipliers for
# A task in a feedback loop is tried with budgets that fall geometrically, from about ten million.
_BUDGETS = [int(1.4**n) for n in range(48, -1, -1)]


def fold_to_interval(flow: Dataflow, mode: Mode) -> tuple[Folded, int] | Infeasible:
    """Return the smallest design found that meets `mode.interval`, and its own interval."""
    _require_causal(flow)
    search = _Search(flow, resolve_lanes(flow.tasks, mode.lanes))
    asked = mode.interval or _default_interval(flow)
    if search.lanes(asked) > _MOST_LANES:
        return search.explain_too_wide(asked)
    attempts = []
    for design, interval in search.designs(asked):
        if interval <= asked or not mode.interval:
            return design, interval
        attempts.append((interval, design))
    best = min(interval for interval, _ in attempts)
    # With longer to spare the other stages shrink, and the limit can only stay or rise.
    while (slower := min(interval for _, interval in search.designs(best))) > best:
        best = slower
    return _explain_too_slow(asked, best, attempts[-1][1])


def _default_interval(flow: Dataflow) -> int:
    """Return the interval that keeps about `DEFAULT_LANES` lanes busy."""
    work = max(flow.program.multiply_accumulates, domain_points(flow.program) // 2)
    interval = max(-(-work // DEFAULT_LANES), 2)
    # Float operators are large, so by default no stage gets more of them than its order needs.
    for task in flow.tasks:
        if task.stage.type is not Type.INT:
            axes = task.stage.reduce_axes or task.stage.axes
            interval = max(interval, task.repeats * task.accumulation_clocks * extent(axes))
    return interval


@dataclass
class _Search:
    """The designs of one dataflow graph that keep the lanes that the user has fixed."""

    flow: Dataflow
    overrides: Mapping[Task, Mapping[Axis, int]]

    def lanes_of(self, task: Task, interval: int) -> int:
        """Return the fewest lanes with which a task meets an interval."""
        return next(schedules_by_lanes(task, interval, self.overrides[task])).all_lanes

    def lanes(self, interval: int) -> int:
        return sum(self.lanes_of(task, interval) for task in self.flow.tasks)

    def designs(self, interval: int) -> Iterator[tuple[Folded, int]]:
        """Yield ever faster designs for an interval, each with the interval that it reaches.

        Tasks in a feedback loop wait for each other, so each design gives them fewer clocks than
        the last.
        """
        looped, inputs = _tasks_in_feedback(self.flow), input_streams(self.flow, interval)
        fewest = min((task.repeats for task in looped), default=interval)
        shares = [share for share in _BUDGETS if fewest <= share < interval]
        for share in dict.fromkeys([interval, *shares, min(fewest, interval)]):
            budgets = {task: share if task in looped else interval for task in self.flow.tasks}
            if sum(self.lanes_of(*budget) for budget in budgets.items()) > _MOST_LANES:
                return
            schedules = choose_schedules(self.flow, budgets, self.overrides, inputs)
            design = fold(self.flow, schedules, inputs)
            yield design, minimum_interval(design.actors)

    def explain_too_wide(self, asked: int) -> Infeasible:
        """Return the refusal of an interval that takes too many lanes, naming the best one."""
        intervals = range(asked, domain_points(self.flow.program) + asked + 1)
        at = bisect.bisect_left(intervals, True, key=lambda n: self.lanes(n) <= _MOST_LANES)
        widest = max(self.flow.tasks, key=lambda task: self.lanes_of(task, asked))

        return Infeasible(
            f"an interval of {asked} takes {self.lanes(asked):,} lanes, and the limit is "
            f"{_MOST_LANES:,}; {widest.stage.layer} alone takes "
            f"{self.lanes_of(widest, asked):,}",
            f"the best interval is {intervals[at]}" if at < len(intervals) else "ask for fewer",
            is_bad_input=True,
        )


def _explain_too_slow(asked: int, best: int, design: Folded) -> Infeasible:
    """Return the refusal for an unreachable interval, naming the layer that limits it."""
    slowest = max(design.units, key=lambda unit: unit.actor.rounds)
    cause = f"{slowest.task.stage.layer} takes {slowest.actor.rounds} clocks with its lanes"
    if minimum_interval(design.actors) > slowest.actor.rounds:
        looped = _tasks_in_feedback(design.flow)
        longest = max((u for u in design.units if u.task in looped), key=lambda u: u.actor.latency)
        cause = f"each step of {longest.task.stage.layer} waits for the one before it"
    return Infeasible(
        f"an interval of {asked} cannot be reached: {cause}", f"the best interval is {best}", best
    )


def _tasks_in_feedback(flow: Dataflow) -> set[Task]:
    groups = nx.strongly_connected_components(dependence_graph(flow.tasks))
    names = {name for group in groups if len(group) > 1 for name in group}
    return {task for task in flow.tasks if task.stage.name in names or task.feedback}


def _require_causal(flow: Dataflow) -> None:
    """Refuse a program in which no output depends on the input of the same inference."""
    graph = dependence_graph(task for task in flow.tasks if not task.carried)
    graph.add_nodes_from(source.name for source in flow.program.inputs)
    fed = {n for s in flow.program.inputs for n in (s.name, *nx.descendants(graph, s.name))}
    if not fed.intersection(flow.outputs):
        raise Error(
            "no output depends on the same inference's input, so nothing would pace the hardware",
            help="check the model's weights, or return a value that the input does change",
        )
