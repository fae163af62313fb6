"""Holds metrics to a goal, one clause of the promise at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum

import numpy as np
from numpy.typing import ArrayLike

from ..ir import Array
from .decisions import Decision
from .goal import CLASS_FACTOR, WITHIN, Goal
from .metrics import ClassCounts, LabelCounts, Metrics
from .statistics import SIGNIFICANCE, binomial_tail, normal_tail, samples_needed

_LEAST_ALLOWED = 1e-12  # for a goal that allows no miss at all
_CLEAR_CHANGES = 0.02  # the share of decisions on extreme rows that may change although clear


class Clause(Enum):
    """One part of the promise: a limit on errors, on changed decisions, or on lost accuracy."""

    TOLERANCE = "tolerance"
    DEFAULT = "default"
    FLOOR = "floor"
    AGREEMENT = "agreement"
    CLASS_LOSS = "class loss"
    CLASS_GAIN = "class gain"
    DROP = "drop"
    RECALL = "recall"
    PRECISION = "precision"
    CLEAR = "clear decisions"


@dataclass(frozen=True, eq=False)
class Check:
    """One clause on one set of rows. The arrays have an entry for each class or column.

    What is measured is a share of `total` inputs. For the floor it is the mean square error over
    the square of the floor, of which 1 is allowed.
    """

    clause: Clause
    subject: Callable[[int], str]  # names an entry
    measured: Array
    allowed: float
    total: Array
    trials: Array  # the independent rows behind each entry
    deviation: Array | None = None  # of one row's figure, where that is no plain miss

    @property
    def standard_error(self) -> Array:
        share = np.clip(self.measured, 0, 1)
        deviation = np.sqrt(share * (1 - share)) if self.deviation is None else self.deviation
        return np.asarray(deviation / np.sqrt(np.maximum(self.trials, 1)))

    @property
    def worst(self) -> int:
        return int(self.measured.argmax())

    def utilisation(self, standard_errors: float = 0.0) -> float:
        """Return the share of its allowance that the worst entry uses. The clause holds up to 1.

        Each entry is first moved by that many of its `standard_errors`, to allow for chance.
        """
        measured = self.measured + standard_errors * self.standard_error
        return max(float(measured.max()), 0.0) / max(self.allowed, _LEAST_ALLOWED)

    def beyond_chance(self) -> int | None:
        """Return an entry that misses the goal by more than chance explains, if there is one."""
        if self.utilisation() <= 1:
            return None
        if self.deviation is None:
            allowed = np.asarray(self.allowed)
            chances = binomial_tail(self.measured * self.trials, self.trials, allowed)
        else:
            # A few rows say little about their own deviation, so each may be off by all of it.
            half_width = self.standard_error + self.allowed / np.maximum(self.trials, 1)
            chances = normal_tail(self.measured - self.allowed, half_width)
        chances = np.where(self.measured > self.allowed, chances, 1)
        return int(chances.argmin()) if chances.min() * len(chances) < SIGNIFICANCE else None


def check(goal: Goal, metrics: Metrics, every_class: bool = False) -> list[Check]:
    """Return every clause that applies to these rows.

    A class with too few rows to judge is left out, unless `every_class` is set.
    """
    if not metrics.rows:
        return []
    found = list(_floors(goal, metrics))
    if metrics.is_typical:
        found += _tolerances(goal, metrics)
    for rule, counts in zip(goal.decisions, metrics.classes, strict=True):
        if goal.decides and metrics.is_typical:
            found += _Classes(goal, metrics, rule, counts, every_class).checks()
        elif goal.keeps_only_classes:
            allowed = max(goal.allowed_share, _CLEAR_CHANGES)
            total = counts.given.sum()
            found.append(_share(Clause.CLEAR, counts.clear_changes, total, allowed, metrics.rows))
    return [each for each in found if each.measured.size]


def _share(clause: Clause, count: float, total: float, allowed: float, trials: float) -> Check:
    """Return a check with one entry, which allows `count` to be a given share of `total`."""
    one = np.ones(1)
    return Check(clause, lambda _: "", one * count / total, allowed, one * total, one * trials)


def _independent(goal: Goal, rows: ArrayLike) -> Array:
    """Return how many independent trials some rows are. In a stateful model, steps within one
    memory of each other tell the same story, so they count as one."""
    return np.asarray(rows, np.float64) / goal.memory


def _tolerances(goal: Goal, metrics: Metrics) -> Iterator[Check]:
    """Yield the checks that few enough rows miss the stated tolerance, or the default one."""
    trials = float(_independent(goal, metrics.rows))
    for clause, misses in (
        (Clause.TOLERANCE, metrics.tolerance),
        (Clause.DEFAULT, metrics.default),
    ):
        if misses is not None:
            yield _share(clause, misses.beyond, metrics.weight, 1 - WITHIN, trials)


def _floors(goal: Goal, metrics: Metrics) -> Iterator[Check]:
    """Yield, for each output that the floor applies to, the check of its columns' RMS errors."""
    for index, errors in enumerate(metrics.outputs):
        # A tolerance speaks of typical rows only, so on others the floor takes its place.
        takes_over = not metrics.is_typical and goal.tolerance is not None
        if goal.has_floor[index] or takes_over:
            stricter = (errors.floor / np.maximum(errors.floor, goal.tolerance or 0)) ** 2
            each = np.ones(len(errors.rms))
            yield Check(
                Clause.FLOOR,
                goal.columns[index].layout.column_name,
                (errors.rms / errors.floor) ** 2 * stricter,
                1.0,
                each * metrics.weight,
                each * _independent(goal, metrics.rows),
                errors.square_deviation * stricter,
            )


class _Classes:
    """The clauses of the decision goals, for one rule on typical rows."""

    def __init__(
        self, goal: Goal, metrics: Metrics, rule: Decision, counts: ClassCounts, every_class: bool
    ) -> None:
        self._goal, self._rule, self._counts, self._every_class = goal, rule, counts, every_class
        self._rows = metrics.rows
        self._decisions = counts.given.sum() / rule.groups  # that each group makes

    def checks(self) -> Iterator[Check]:
        """Yield the clauses of `agreement` and of `max_drop`, for whichever were given."""
        goal, counts = self._goal, self._counts
        if goal.agreement is not None:
            yield self._by_group(Clause.AGREEMENT, counts.lost, 1 - goal.agreement)
            yield from self._changes(CLASS_FACTOR * (1 - goal.agreement), counts.given >= 0)
        if goal.max_drop is None:
            return
        allowed = goal.max_drop / 100
        if counts.labels is not None:
            yield from self._labelled(counts.labels, allowed)
        elif goal.model_accuracy is not None and self._rule is goal.decisions[0]:
            # Without labels, only this is certain: a change can mend only what the model has wrong.
            most = allowed + 2 * (1 - goal.model_accuracy)
            total, trials = counts.given.sum(), float(_independent(goal, self._rows))
            yield _share(Clause.AGREEMENT, counts.lost.sum(), total, most, trials)
        # The labels cannot tell what a rare class loses, so it must keep the model's decisions.
        names = list(map(self._rule.class_name, counts.classes)) if goal.rare_classes else []
        if names:
            yield from self._changes(CLASS_FACTOR * allowed, np.isin(names, goal.rare_classes))

    def _changes(self, allowed: float, among: Array) -> Iterator[Check]:
        """Yield the checks on what each class loses and gains, for those marked in `among`."""
        counts = self._counts
        for clause, moved in ((Clause.CLASS_LOSS, counts.lost), (Clause.CLASS_GAIN, counts.gained)):
            yield self._by_class(clause, moved, counts.given, allowed, among)

    def _labelled(self, labels: LabelCounts, allowed: float) -> Iterator[Check]:
        """Yield the checks on the fall in accuracy, and in each class's recall and precision."""
        counts, most = self._counts, CLASS_FACTOR * allowed
        changes = counts.lost + counts.gained
        fewer = labels.model_correct - labels.design_correct
        yield self._by_group(Clause.DROP, fewer, allowed, counts.lost)
        yield self._by_class(Clause.RECALL, fewer, labels.labelled, most, changes=changes)
        chosen = counts.given - counts.lost + counts.gained
        precision = labels.design_correct / np.maximum(chosen, 1e-9)
        fewer = labels.model_correct - precision * counts.given
        yield self._by_class(Clause.PRECISION, fewer, counts.given, most, changes=changes)

    def _by_group(
        self, clause: Clause, counts: Array, allowed: float, changes: Array | None = None
    ) -> Check:
        """Return a check on counts by class, summed over each independent decision.

        A net count, such as a fall in accuracy, varies with all the `changes` behind it, and not
        with itself.
        """
        groups = self._rule.groups

        def shares(by_class: Array) -> Array:
            return np.asarray(by_class.reshape(groups, -1).sum(1) / self._decisions)

        return Check(
            clause,
            lambda group: f"score {group}" if groups > 1 else "",
            shares(counts),
            allowed,
            np.full(groups, self._decisions),
            np.full(groups, _independent(self._goal, self._rows)),
            None if changes is None else np.sqrt(shares(changes)),
        )

    def _by_class(
        self,
        clause: Clause,
        counts: Array,
        totals: Array,
        allowed: float,
        among: Array | bool = True,
        changes: Array | None = None,
    ) -> Check:
        """Return a check on each class's `counts` over its `totals`, without the classes that have
        too few rows to show anything. `changes` is as in `_by_group`."""
        drawn = (
            np.minimum(self._counts.drawn, totals) if changes is not None else self._counts.drawn
        )
        fewest = 1 if self._every_class else samples_needed(allowed)
        (kept,) = np.nonzero(among & (drawn >= fewest) & (totals > 0))
        classes, totals = self._counts.classes[kept], totals[kept]
        return Check(
            clause,
            lambda entry: self._rule.class_name(classes[entry]),
            counts[kept] / totals,
            allowed,
            totals,
            # The positions of one map are far from independent.
            _independent(self._goal, np.minimum(drawn[kept], self._rows)),
            None if changes is None else np.sqrt(changes[kept] / totals),
        )
