"""Choose each task's lanes and loop order: the least hardware that finishes in so many clocks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ...errors import Error
from ...ir import Axis, Expr, Indirect, Op, Stage, Type
from ...ir.affine import extent
from ...ir.expr import is_reduction, walk
from ..netlist.products import packing_shift
from .dataflow import Dataflow, Task
from .edges import Edge, Stream
from .loops import Schedule, runs, useful_lanes
from .window import Window

Overrides = Mapping[str, Mapping[str, int]]

# Rough prices in LUTs.
_DSP, _OPERATION, _ACCUMULATOR, _ACCUMULATOR_SLOT = 100, 15, 40, 0.5
_LANE_PRICES = (100, 300, 1_000, 3_000, 100_000)
_BUSY = 0.85
_SPARE_PRODUCT_LANES, _SPARE_OTHER_LANES = 1.25, 4.0
_MOST_CANDIDATES = 120


def candidates(task: Task, clocks: int, fixed: Mapping[Axis, int]) -> Iterator[Schedule]:
    """Every legal schedule within `clocks` for one run of the stage, fewest lanes first."""
    stage = task.stage
    choices = [[fixed[a]] if a in fixed else useful_lanes(a.size) for a in stage.reduce_axes]
    rows_of_lanes = (
        list(itertools.product(*choices)) if task.accumulation == 1 else _none_or_all(stage, fixed)
    )
    grid = np.array(rows_of_lanes, np.int64).reshape(len(rows_of_lanes), len(choices))
    sizes = np.array([axis.size for axis in stage.reduce_axes], np.int64)
    widths, steps = grid.prod(axis=1), (-(-sizes // grid)).prod(axis=1)
    found = []
    for outputs in runs(stage.axes, fixed):
        plan = Schedule(stage, outputs)
        rows = np.flatnonzero(steps <= clocks // extent(plan.loops_of(stage.axes)))
        rows = rows[np.argsort(widths[rows], kind="stable")[:_MOST_CANDIDATES]]
        found += [(plan.results * int(widths[row]), outputs, row) for row in rows]
    for _, outputs, row in sorted(found, key=lambda candidate: candidate[0]):
        lanes = {**outputs, **dict(zip(stage.reduce_axes, grid[row].tolist(), strict=True))}
        if not _is_legal(task, lanes):
            continue
        for schedule in _orders(task, lanes):
            if schedule.clocks <= clocks and not (task.whole_beats and schedule.short_beat):
                yield schedule


def _none_or_all(stage: Stage, fixed: Mapping[Axis, int]) -> list[tuple[int, ...]]:
    """A float reduction keeps its order, so it takes one term a round, or all of them."""
    axes = stage.reduce_axes
    both = [(1,) * len(axes), tuple(axis.size for axis in axes)]
    return [
        row for row in both if all(fixed.get(a, n) == n for a, n in zip(axes, row, strict=True))
    ]


def _orders(task: Task, lanes: Mapping[Axis, int]) -> Iterator[Schedule]:
    """With ever more outputs interleaved, until there are enough to hide the accumulator."""
    plan = Schedule(task.stage, lanes)
    if not plan.reduce_loops:
        yield plan
        return
    slots = 0
    for inner in range(len(task.stage.axes) + 1):
        plan = Schedule(task.stage, lanes, inner)
        if plan.slots > slots and (slots <= 1 or slots < task.accumulation):
            slots = plan.slots
            yield Schedule(task.stage, lanes, inner, -(-task.accumulation // slots))


def _is_legal(task: Task, lanes: Mapping[Axis, int]) -> bool:
    """An index table is read either in time or wholly in lanes, and a recurrence only in time."""
    tabled = [i.axes for load in task.loads for i in load.index if isinstance(i, Indirect)]
    return all(lanes.get(axis, 1) == 1 for axis in task.serial_axes) and all(
        all(lanes.get(a, 1) == 1 for a in axes) or all(lanes.get(a, 1) == a.size for a in axes)
        for axes in tabled
    )


def fastest(task: Task, fixed: Mapping[Axis, int]) -> int:
    """The fewest clocks that one run can take."""
    held = {**dict.fromkeys(task.serial_axes, 1), **fixed}
    plans = (Schedule(task.stage, lanes) for lanes in runs(task.stage.axes, held))
    outputs = min((extent(plan.loops_of(task.stage.axes)) for plan in plans), default=1)
    return outputs * math.prod(-(-a.size // held[a]) for a in task.stage.reduce_axes if a in held)


def narrowest(task: Task, budget: int, fixed: Mapping[Axis, int]) -> Iterator[Schedule]:
    """The candidates for `budget` clocks an inference, or for the fewest if that is too few."""
    clocks = max(budget // task.repeats, fastest(task, fixed))
    found = candidates(task, clocks, fixed)
    first = next(found, None)
    if first is None:
        found = candidates(task, task.accumulation * extent(task.stage.domain), fixed)
        first = next(found, None)
    if first is None:
        raise Error(f"{task.stage.layer} cannot have these lanes", help=_LANE_RULES)
    return itertools.chain([first], found)


_LANE_RULES = (
    "outputs that leave together must be neighbours: give an output axis lanes only if the axes "
    "after it are whole; in the last layer, make the lanes divide the axis. A float sum takes one "
    "lane on its own axes, or all"
)


def choose(
    flow: Dataflow,
    budgets: Mapping[Task, int],
    overrides: Mapping[Task, Mapping[Axis, int]],
    inputs: Mapping[str, Stream],
) -> dict[Task, Schedule]:
    """Spare lanes can save DSPs and banks. Raise their price until the multipliers are busy."""
    options = {}
    for task in flow.tasks:
        first, *others = itertools.islice(
            narrowest(task, budgets[task], overrides[task]), _MOST_CANDIDATES
        )
        spare = _SPARE_PRODUCT_LANES if task.stage.multiply_accumulates else _SPARE_OTHER_LANES
        spare = spare if task.stage.type is Type.INT else 1
        options[task] = [first, *(p for p in others if p.all_lanes <= spare * first.all_lanes)]
    prices: dict[tuple[object, ...], float] = {}
    attempts = []
    for lane_price in _LANE_PRICES:
        streams, chosen = dict(inputs), {}
        for task, plans in options.items():
            given = [
                (s.beat, s.short_beat) for name in task.stage.reads if (s := streams.get(name))
            ]
            totals = []
            for plan in plans:
                if (key := (plan, *given)) not in prices:
                    prices[key] = _price(flow, task, plan, streams)
                totals.append(prices[key] + lane_price * plan.multipliers)
            chosen[task] = plans[totals.index(min(totals))]
            streams[task.stage.name] = Stream.of(chosen[task], flow.range(task.stage.name))
        if _is_busy(chosen, max(budgets.values(), default=1)):
            return chosen
        attempts.append(chosen)
    return next((plans for plans in attempts if _is_busy(plans, _clocks(plans))), attempts[0])


def _clocks(plans: Mapping[Task, Schedule]) -> int:
    return max(task.repeats * plan.clocks for task, plan in plans.items())


def _is_busy(plans: Mapping[Task, Schedule], clocks: int) -> bool:
    products = sum(task.repeats * task.stage.multiply_accumulates for task in plans)
    return products >= _BUSY * clocks * sum(plan.multipliers for plan in plans.values())


def _price(flow: Dataflow, task: Task, plan: Schedule, streams: Mapping[str, Stream]) -> float:
    stage = task.stage
    price: float = _OPERATION * plan.beat * (1 + _operations(stage.value))
    price += _OPERATION * plan.beat * (2 + plan.beat / 6) * bool(plan.short_beat)
    for reduction in stage.reductions:
        term = reduction.args[0]
        price += _OPERATION * plan.all_lanes * (1 + _operations(term))
        if reduction.op is Op.SUM and term.op is Op.MUL and term.type is Type.INT:
            price += plan.all_lanes * _DSP * _dsp_share(flow, plan, term)
        if plan.reduce_loops:
            price += plan.results * (_ACCUMULATOR + _ACCUMULATOR_SLOT * plan.slots)
    for load in task.loads:
        source, window = str(load.source), Window.of(load, plan)
        stream = streams.get(source) or Stream(source, flow.range(source), 1, 1)
        depth = window.span + (window.size if 2 * window.span > window.size else 0)
        price += Edge("", stream, window).banks.cost(depth, stream.bits)
    return price


def _operations(root: Expr) -> int:
    return sum(bool(n.args) and not is_reduction(n) for n in walk(root, stop=is_reduction))


def _dsp_share(flow: Dataflow, plan: Schedule, term: Expr) -> float:
    """DSPs for each lane."""
    for factor in term.args:
        constant = not any(node.reads_value for node in walk(factor))
        if constant and not plan.loops_of(sorted(factor.axes)):
            return 0.0
    shared, own = sorted(
        term.args, key=lambda f: plan.width([a for a in plan.stage.axes if a in f.axes])
    )
    sharing = plan.width([axis for axis in plan.stage.axes if axis not in shared.axes])
    proved = flow.proved.nodes[plan.stage.name]
    ranges = [(proved[factor].low, proved[factor].high) for factor in (own, shared)]
    packed = packing_shift(ranges[0], ranges[1], flow.technology.dsp)
    return (sharing + 1) // 2 / sharing if packed else 1.0


def resolve(tasks: Sequence[Task], overrides: Overrides) -> dict[Task, dict[Axis, int]]:
    """The user's lanes, given by layer or stage name and axis name, for each task."""
    fixed: dict[Task, dict[Axis, int]] = {task: {} for task in tasks}
    for name, lanes in overrides.items():
        named = [task for task in tasks if name in (task.stage.layer.name, task.stage.name)]
        if not named:
            layers = ", ".join(dict.fromkeys(repr(task.stage.layer.name) for task in tasks))
            raise Error(f"lanes are given for {name!r}, which is no layer", help=f"it has {layers}")
        for axis_name, count in lanes.items():
            axes = {t: a for t in named for a in t.stage.domain if a.name == axis_name}
            if not axes or not all(1 <= count <= axis.size for axis in axes.values()):
                raise Error(
                    f"{named[0].stage.layer} has no axis {axis_name!r} that takes {count} lanes",
                    help=f"its axes are {_axes([task.stage for task in named])}",
                )
            for task, axis in axes.items():
                fixed[task][axis] = count
    return fixed


def _axes(stages: Sequence[Stage]) -> str:
    return ", ".join(dict.fromkeys(f"{a.name} ({a.size})" for s in stages for a in s.domain))
