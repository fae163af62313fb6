"""The rows that the search fits to, and what it compares on each."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...accuracy.columns import Columns
from ...accuracy.decisions import Decision
from ...accuracy.goal import CLASS_FACTOR
from ...accuracy.rows import RowSource
from ...ir import Array
from ..allocate.problem import Problem
from .network import Network, columns

_NOISES = (0.15, 0.3, 0.45, 0.6)  # widths of jitter, as shares of the samples' deviation
_SCATTER = 0.15  # the same, of independent noise on half the rows
_POOL = 6  # rows tried for each one that is kept, where only decisions count
_CLOSE = 0.07  # the share of rows that count as close to a decision
_EXTREME = 0.08  # the share of rows of each extreme kind
# A row's error is in units of these shares of a tolerance and of the floor.
_OF_TOLERANCE, _OF_FLOOR = 1 / 4.5, 1 / 3
_SHARED = 4  # classes, between which the changed decisions of a usual model divide
_MOST_EMPHASIS = 100  # on the boundary of a rare class, in squared error
_BATCH = 2048


@dataclass(frozen=True, eq=False)
class Probes:
    """A row's error is `directions` times the outputs, less `targets`. Rows are the last dimension.

    Errors are scaled so that a mean square of about 1 uses up the goal.
    """

    inputs: list[Array]
    directions: Array
    targets: Array
    leads: Array  # how far each target lies from a tie, or 0 where the values themselves count

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, rows: slice) -> Probes:
        inputs = [x[:, rows] for x in self.inputs]
        return Probes(inputs, self.directions[:, rows], self.targets[rows], self.leads[rows])

    def batches(self) -> Iterator[Probes]:
        return (self.take(slice(start, start + _BATCH)) for start in range(0, len(self), _BATCH))

    def errors(self, outputs: Array) -> Array:
        return np.asarray((self.directions * outputs).sum(0) - self.targets)


def make_probes(
    problem: Problem, network: Network, samples: Array, count: int, seed: int
) -> Probes:
    """Return about `count` noisy copies of the samples at these positions, and extreme rows."""
    goal, population, rng = problem.goal, problem.evaluator.population, np.random.default_rng(seed)
    each = count * (_POOL if goal.decides else 1) // len(_NOISES)
    parts = [
        columns(population.copies(np.resize(rng.permutation(samples), each), seed + i, noise))
        for i, noise in enumerate(_NOISES)
    ]
    inputs = [np.concatenate(part, 1) for part in zip(*parts, strict=True)]
    for source, probes in zip(population.sources, inputs, strict=True):
        _scatter(source, probes, rng)
    inputs, outputs = _with_outputs(network, inputs)

    rules, limits = goal.decisions * goal.decides, _value_limits(problem, None)
    share = count // (len(rules) + bool(np.isfinite(limits).any()))
    found = [(inputs, outputs, *_decisions(problem, rule, outputs, share, rng)) for rule in rules]
    if np.isfinite(limits).any():
        found.append((inputs, outputs, *_values(limits, outputs, share, rng)))
    for rows in population.extremes(int(_EXTREME * count), 1, seed, samples).values():
        inputs, outputs = _with_outputs(network, columns(rows))
        if drawn := outputs.shape[1]:
            limits = _value_limits(problem, outputs)
            probed = _values(
                limits, outputs, drawn, rng, goal.keeps_only_classes and goal.decisions[0]
            )
            found.append((inputs, outputs, *probed))

    order = rng.permutation(sum(len(part[2]) for part in found))
    chosen = zip(*([x[:, rows] for x in inputs] for inputs, _, rows, _, _ in found), strict=True)
    parts = [[np.concatenate(x, 1).take(order, 1) for x in chosen]]
    outputs = np.concatenate([outputs[:, rows] for _, outputs, rows, _, _ in found], 1)[:, order]
    directions = np.concatenate([part[3] for part in found], 1).take(order, 1).astype(np.float32)
    # Aiming beyond the leads would move the scores, so it is done only where they are free.
    leads = np.concatenate([part[4] for part in found])[order] * goal.keeps_only_classes
    return Probes(parts[0], directions, (directions * outputs).sum(0), leads.astype(np.float32))


def _with_outputs(network: Network, inputs: list[Array]) -> tuple[list[Array], Array]:
    """Return the rows on which the trained network is finite, and its outputs on them."""
    trained = network.trained()
    batches = ([x[:, i : i + _BATCH] for x in inputs] for i in range(0, inputs[0].shape[1], _BATCH))
    outputs = np.concatenate([network.outputs(network.forward(trained, {}, x)) for x in batches], 1)
    finite = np.flatnonzero(np.isfinite(outputs).all(0))
    return [x[:, finite] for x in inputs], outputs[:, finite]


def _scatter(source: RowSource, probes: Array, rng: np.random.Generator) -> None:
    """A copy keeps every tie between inputs. A fit that leant on those would fail on noisy ones."""
    low, high, deviation = (
        np.broadcast_to(x, source.samples.shape[1:]).reshape(-1, 1).astype(np.float32)
        for x in (source.low, source.high, source.samples.std(0))
    )
    half = probes[:, ::2]
    half += _SCATTER * deviation * rng.standard_normal(half.shape, np.float32)
    if source.grid is not None and not source.is_declared:
        half += source.grid * (rng.random(half.shape, np.float32) - 0.5)
    np.clip(half, low, high, out=half)


def _value_limits(problem: Problem, extreme: Array | None) -> Array:
    """Return the unit of error for each element of the outputs, or infinity where it is free.
    `extreme` holds the outputs on extreme rows, where only the floor applies."""
    goal, limits, start = problem.goal, [], 0
    for index, each in enumerate(goal.columns):
        size = math.prod(each.layout.shape)
        if extreme is not None:
            own = Columns.of(each.layout, extreme[start : (start := start + size)].T)
            limit = _OF_FLOOR * np.maximum(each.at_least_as_wide_as(own).floor, goal.tolerance or 0)
        else:
            limit = np.full(len(each.spread), _OF_TOLERANCE * (goal.tolerance or np.inf))
            if goal.has_default[index]:
                limit = np.minimum(limit, _OF_TOLERANCE * each.default_tolerance)
            if goal.has_floor[index]:
                limit = np.minimum(limit, _OF_FLOOR * each.floor)
        limits.append(each.layout.by_element(limit).ravel())
    return np.concatenate(limits)


def _values(
    limits: Array,
    outputs: Array,
    count: int,
    rng: np.random.Generator,
    rule: Decision | bool = False,
) -> tuple[Array, Array, Array]:
    """Give all outputs random signs, so that a row's square is the mean of theirs on average.
    Where a `rule` keeps only the top class, what all its scores have in common is left free."""
    rows = np.arange(count) % outputs.shape[1]
    signs = rng.choice([-1.0, 1.0], (len(outputs), count))
    directions = signs / limits[:, None] / np.isfinite(limits).sum() ** 0.5
    if not isinstance(rule, Decision):
        return rows, directions, np.zeros(count)
    elements = rule.scores(np.arange(math.prod(rule.shape))[None])[0]
    if rule.threshold is None:
        directions[elements] -= directions[elements].mean(1, keepdims=True)
    scores = outputs[elements.ravel()][:, rows] - (rule.threshold or 0)
    return rows, directions, (directions[elements.ravel()] * scores).sum(0)


def _decisions(
    problem: Problem, rule: Decision, outputs: Array, count: int, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Return the top score less another one, or a score less its threshold, drawn mostly from
    where the two are close."""
    goal, size = problem.goal, math.prod(rule.shape)
    batch = outputs[:size].T
    gaps, margins, classes = rule.gaps(batch), rule.margins(batch), rule.classes(batch)
    elements = rule.scores(np.arange(size)[None])[0]
    allowed = [] if goal.agreement is None else [1 - goal.agreement]
    allowed += [] if goal.max_drop is None else [2 * goal.max_drop / 100]
    # A class that is rarer than one in `CLASS_FACTOR` may lose less than its share of the whole,
    # so an error at its boundary counts for more. A threshold's rare side is the rarer of two.
    sizes = np.bincount(classes.ravel(), minlength=len(rule.possible_classes()))
    emphasis = np.clip(
        classes[..., 0].size / (_SHARED * CLASS_FACTOR * (sizes + 1)), 1, _MOST_EMPHASIS
    )
    if rule.threshold is None:
        emphasis = np.maximum(emphasis, emphasis[classes])
    else:
        emphasis = emphasis.reshape(-1, 2).max(1)
    emphasis = np.broadcast_to(emphasis, gaps.shape)
    span = np.ptp([goal.columns[0].low, goal.columns[0].high]) or 1
    close = np.quantile(margins, _CLOSE / emphasis.min()) + 1e-6 * span
    chances = np.ravel(emphasis * (1 + (gaps / close) ** 2) ** -2)
    drawn = rng.choice(gaps.size, count, p=chances / chances.sum())
    rows, place, other = np.unravel_index(drawn, gaps.shape)
    directions, leads = np.zeros((len(outputs), count)), gaps[rows, place, other]
    if rule.threshold is None:
        directions[elements[place, other], np.arange(count)] = -1
        directions[elements[place, classes[rows, place, 0]], np.arange(count)] = 1
    else:
        directions[elements[place, other], np.arange(count)] = 1
        leads *= np.where(classes[rows, place, other] % 2, 1, -1)
    # An error of random sign changes about a third of the decisions within its deviation.
    within = np.clip(3 * min(allowed), 1e-4, 0.5)
    is_near = gaps <= np.quantile(margins, within)
    deviation = np.quantile(margins, within / emphasis[is_near].mean())
    unit = deviation + 1e-4 * close
    return rows, directions / unit, leads / unit
