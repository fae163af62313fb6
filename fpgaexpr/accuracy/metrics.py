"""How far a design's outputs are from the model's, by column and by class."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..ir import Array
from .columns import Columns, outlying_rows
from .decisions import Decision
from .goal import Goal
from .statistics import isolated_rows

# An error this close to its tolerance may be a miss on other samples, which give another spread.
_NEAR_MISS = 0.85
# A decision is clear if errors within the floor would hardly ever change it.
_CLEAR_FLOORS = 3


def absolute_errors(got: Array, expected: Array) -> Array:
    """Return 0 where both are NaN or equally infinite, and infinity where only one is NaN."""
    got, expected = got.astype(np.float64, copy=False), expected.astype(np.float64, copy=False)
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.asarray(np.abs(got - expected))
    if np.isnan(errors).any():
        same = (got == expected) | (np.isnan(got) & np.isnan(expected))
        errors = np.where(same, 0.0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf))
    return errors


@dataclass(frozen=True, eq=False)
class ColumnErrors:
    """The errors of one output. Each array has an entry for each column."""

    rms: Array
    largest: Array
    floor: Array  # the RMS error that the floor allows on these rows
    square_deviation: Array  # of the squared error over the rows, in units of the floor's square


@dataclass(frozen=True)
class Misses:
    """The rows with a column beyond its tolerance, and those with one beyond or close to it."""

    beyond: float
    near: float


@dataclass(frozen=True, eq=False)
class LabelCounts:
    """How the model and the design fare on the labels. Each array has an entry for each class."""

    labelled: Array
    model_correct: Array
    design_correct: Array


@dataclass(frozen=True, eq=False)
class ClassCounts:
    """What became of one rule's decisions. The arrays have an entry for each of `classes`."""

    classes: Array
    given: Array  # by the model
    drawn: Array  # the same without weights, which is what the statistics rest on
    lost: Array
    gained: Array
    clear_changes: float  # changed decisions that were far from the boundary
    labels: LabelCounts | None

    @property
    def agreement(self) -> float:
        return float(1 - self.lost.sum() / max(self.given.sum(), 1e-300))


@dataclass(frozen=True, eq=False)
class Metrics:
    """A design against the model on one set of rows. Counts are sums of the rows' weights."""

    rows: int
    weight: float  # the number of rows that they stand for
    is_typical: bool  # whether the rows are like the samples
    outputs: tuple[ColumnErrors, ...]
    classes: tuple[ClassCounts, ...]  # for each decision rule
    tolerance: Misses | None
    default: Misses | None

    @property
    def largest_error(self) -> float:
        return max(float(output.largest.max()) for output in self.outputs)

    @property
    def agreement(self) -> float:
        return self.classes[0].agreement


class Reference:
    """The model's outputs on some rows, against which any number of designs can be measured.

    Rows with a weight of 0 do not count, nor do those on which the model's outputs are not finite.
    Rows that vary more than the samples get a higher floor, unless they `are_samples`: those differ
    from the goal's own figures only by their outliers.
    """

    def __init__(
        self,
        goal: Goal,
        expected: Sequence[Array],
        labels: Array | None = None,
        weights: Array | None = None,
        is_typical: bool = True,
        are_samples: bool = False,
    ) -> None:
        self._goal, self._is_typical = goal, is_typical
        weights = np.ones(len(expected[0])) if weights is None else weights
        pairs = list(zip(goal.columns, expected, strict=False))
        is_counted = (weights > 0) & finite_rows(goal.columns, expected)
        self.rows = int(is_counted.sum())
        self._counted = slice(None) if is_counted.all() else is_counted  # a slice copies nothing
        self._weights = weights[self._counted]
        self._outputs = [_Output(c, y[self._counted], self._weights, are_samples) for c, y in pairs]
        first, floor = expected[0][self._counted], self._outputs[0].floor
        labels = None if labels is None else labels[self._counted]
        self._rules = [_Rule(rule, first, floor, labels, self._weights) for rule in goal.decisions]

    def measure(self, outputs: Sequence[Array]) -> Metrics:
        """Measure a design by its real outputs on the same rows."""
        goal, outputs = self._goal, [y[self._counted] for y in outputs]
        found, stated, default = [], [], []
        for output, got, has_default in zip(self._outputs, outputs, goal.has_default, strict=False):
            errors = output.errors(got)
            worst = errors.max(1)
            found.append(output.summarise(errors, worst))
            if goal.tolerance is not None:
                stated.append(output.share_of(worst, np.asarray(goal.tolerance)))
            if has_default:
                default.append(output.share_of(worst, output.columns.default_tolerance))
        return Metrics(
            self.rows,
            float(self._weights.sum()),
            self._is_typical,
            tuple(found),
            tuple(rule.count(outputs[0]) for rule in self._rules),
            self._misses(stated),
            self._misses(default),
        )

    def _misses(self, shares: Sequence[Array]) -> Misses | None:
        """Count the rows beyond or near a tolerance, from each output's errors over it."""
        if not shares:
            return None
        worst = np.max(shares, 0)
        return Misses(
            float(self._weights @ (worst > 1)), float(self._weights @ (worst > _NEAR_MISS))
        )


def finite_rows(columns: Sequence[Columns], outputs: Sequence[Array]) -> Array:
    """Mark the rows on which the model gives numbers. Minus infinity is a masked score."""
    rows = [(y < np.inf).reshape(len(y), -1).all(1) for _, y in zip(columns, outputs, strict=False)]
    return np.asarray(np.all(rows, 0))


class _Output:
    """The model's values for one output, arranged by column, against which errors are taken."""

    def __init__(
        self, columns: Columns, expected: Array, weights: Array, are_samples: bool
    ) -> None:
        layout = columns.layout
        self.columns, self._expected = columns, layout.arrange(expected)
        masked = self._expected <= layout.mask_level
        self._masked = masked if masked.any() else None
        self.floor = columns.floor
        if len(expected) and not are_samples:
            self.floor = columns.at_least_as_wide_as(Columns.of(layout, expected)).floor
        # An isolated outlier has no part in the deviation, so it has none in the RMS error either.
        outlying = outlying_rows(layout, np.where(masked, np.nan, self._expected))
        if outlying.sum() <= isolated_rows(len(outlying)):
            weights = weights * ~outlying
        self._usual = np.flatnonzero(weights)
        self._shares = weights[self._usual] / weights.sum()

    def errors(self, got: Array) -> Array:
        """Return a design's absolute errors, as `(rows, positions, columns)`."""
        got = self.columns.layout.arrange(got)
        errors = absolute_errors(got, self._expected)
        if self._masked is None:
            return errors
        # A masked score need only stay below the others. Otherwise it is off by its whole spread.
        lowest = np.where(self._masked, np.inf, got).min((1, 2), keepdims=True)
        return np.asarray(np.where(self._masked, (got >= lowest) * self.columns.spread, errors))

    def summarise(self, errors: Array, worst: Array) -> ColumnErrors:
        """Reduce errors to figures by column. `worst` has each row's largest in each column."""
        with np.errstate(over="ignore", invalid="ignore"):
            squares = np.square(errors[self._usual] / self.floor).mean(1)
            squares = np.minimum(squares, 1e100)  # so that an infinite error leaves no NaN
            mean = self._shares @ squares
            deviation = np.sqrt(self._shares @ np.square(squares - mean))
        return ColumnErrors(
            np.sqrt(mean) * self.floor, worst.max(0, initial=0), self.floor, deviation
        )

    def share_of(self, worst: Array, tolerances: Array) -> Array:
        """Return each row's largest error over its tolerance. Integers must be equal."""
        if self.columns.layout.is_integer:
            return np.asarray(np.where(worst.max(1) >= 0.5, np.inf, 0))
        with np.errstate(over="ignore"):
            return np.asarray((worst / tolerances).max(1))


class _Rule:
    """The model's decisions under one rule, against which a design's are counted."""

    def __init__(
        self, rule: Decision, expected: Array, floor: Array, labels: Array | None, weights: Array
    ) -> None:
        self._rule, self._model = rule, rule.classes(expected)
        self._truth = None if labels is None or not len(labels) else rule.labelled_classes(labels)
        known = [] if self._truth is None else [self._truth]
        self._classes = rule.possible_classes(self._model, *known)
        self._weights = np.broadcast_to(weights[:, None, None], self._model.shape)
        self._is_clear = rule.margins(expected) > _CLEAR_FLOORS * floor.max()
        self._given = self._tally(self._model, np.s_[...])
        self._drawn = np.bincount(self._places(self._model.ravel()), None, len(self._classes) + 1)
        if self._truth is not None:
            self._labelled = self._tally(self._truth, np.s_[...])
            self._model_correct = self._tally(self._truth, self._truth == self._model)

    def count(self, got: Array) -> ClassCounts:
        """Count, for each class, the decisions that a design's outputs lose and gain."""
        design = self._rule.classes(got)
        changed, labels = design != self._model, None
        if self._truth is not None:
            correct = self._tally(self._truth, self._truth == design)
            labels = LabelCounts(self._labelled, self._model_correct, correct)
        return ClassCounts(
            self._classes,
            self._given,
            self._drawn[:-1],
            self._tally(self._model, changed),
            self._tally(design, changed),
            float(self._weights[changed & self._is_clear].sum()),
            labels,
        )

    def _tally(self, classes: Array, where: object) -> Array:
        """Return the total weight of each class among the decisions that `where` selects."""
        places, weights = self._places(classes[where].ravel()), self._weights[where].ravel()  # type: ignore[call-overload]
        return np.bincount(places, weights, len(self._classes) + 1)[:-1].astype(np.float64)

    def _places(self, classes: Array) -> Array:
        """Return each class's position in the tables, or one past their end for a new integer."""
        if not self._rule.is_integer:
            return classes
        places = np.searchsorted(self._classes, classes)
        return np.asarray(np.where(np.isin(classes, self._classes), places, len(self._classes)))
