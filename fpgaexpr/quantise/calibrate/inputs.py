"""What is known about each input of a model: its range, its grid, and what never moves."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ...accuracy.evaluator import Evaluator
from ...accuracy.metrics import absolute_errors
from ...accuracy.rows import FEW_SAMPLES, NOISE, RowSource, spread_over
from ...accuracy.screening import Calibration
from ...accuracy.streams import pick_rows, run_streams
from ...accuracy.wording import share
from ...errors import Error
from ...ir import Array, Input, Op, Program, Stage, Type
from ...lowered import Encoding
from ..analysis.expressions import compact, constant_value, is_constant, peel, ranked
from ..analysis.structure import Price, Structure
from ..choices import FixedFormat
from .tails import Tails

_MOST_BEYOND = 0.01  # of the samples, that a stated range may cut off without a warning
_MOST_LEVELS = 1 << 16
_SIGN_STEP = 2.0**-60  # of an input that is compared with zero: every other value saturates
_MADE_UP_ROWS = 2048
_MADE_UP_WORK = 4e9
_ALIKE = 0.25  # of an input's whole range, which half its channels span if they share their units
_LARGEST_EFFECT = 10  # in spreads of an output, of a still channel over a range that it borrows
_TRIED_CHANNELS = 2000


class Inputs:
    """The `Source` of each input: its samples, or rows made up within its limits."""

    def __init__(
        self,
        structure: Structure,
        calibration: Calibration,
        reach: float,
        flags: Mapping[str, Array],
    ) -> None:
        self._structure, self._data, self._reach = structure, calibration, reach
        self.own_formats: dict[str, FixedFormat] = {}  # those of the model's own quantisers
        self.warnings: list[str] = []
        self.clamped = ""  # how many samples `input_range` cuts off, if any
        self._can_borrow: dict[str, bool] = {}
        self.sources = {
            source.name: self._source(index, source, flags.get(source.name, np.array(False)))
            for index, source in enumerate(structure.program.inputs)
        }
        self.notes = list(self._grid_notes())

    def _source(self, index: int, source: Input, flags: Array) -> RowSource:
        data, label = self._data, source.label or source.name
        limits, is_integer = self._limits(index, source)
        if data.samples is not None:
            samples = data.samples[index].reshape(-1, *source.shape)
            is_integer |= bool(data.sample_types) and np.dtype(data.sample_types[index]).kind != "f"
        elif limits is not None:
            rows = int(np.clip(_MADE_UP_WORK / self._structure.work, 4, _MADE_UP_ROWS))
            samples = spread_over(*limits, (rows, *source.shape), np.random.default_rng(index))
        else:
            raise Error(
                f"an integer format needs the range of input {label!r}",
                help="give typical inputs as `samples`, or their bounds as `input_range`",
            )
        is_integer |= bool(flags.all())
        grid = 1.0 if is_integer else None if data.samples is None else _grid(samples)
        channels = self._structure.channels(source.name, Price.MULTIPLIERS)
        low, high = limits or _estimated_limits(samples, channels, self._reach, grid)
        if limits is None and data.sample_types and data.sample_types[index] == "bool":
            low, high = np.zeros_like(low), np.ones_like(high)
        has_range = data.input_range is not None and source.type is Type.REAL
        is_bounded = limits is not None or data.sample_types[index : index + 1] == ("bool",)
        found = RowSource(samples, low, high, is_bounded, has_range, grid, is_integer, flags)
        if flags.any() and limits is None:
            found = replace(found, low=np.where(flags, 0, low), high=np.where(flags, 1, high))
        if data.samples is None:
            return replace(found, samples=found.admissible(samples))
        if has_range:
            self._note_clamped(label, found)
        if limits is not None and np.any((samples < low) | (samples > high)):
            found = replace(found, samples=np.clip(samples, low, high))
        return self._with_still_channels(source.name, found, channels)

    def _limits(self, index: int, source: Input) -> tuple[tuple[Array, Array] | None, bool]:
        """Return the limits that are certain, and whether the model takes only whole numbers."""
        limits, format = _known_limits(self._structure, source)
        is_bare = format is not None and format.high - format.low >= _MOST_LEVELS
        if is_bare:  # a wide integer type says nothing about the values in it
            limits = None
        if self._data.input_range is not None and source.type is Type.REAL:
            low, high = (np.asarray(x, np.float64) for x in self._data.input_range[index])
            limits = ranked(low, len(source.shape)), ranked(high, len(source.shape))
            if is_bare and format is not None:
                ends = format.encode(low.min()), format.encode(high.max())
                format = FixedFormat.of(format.step, format.zero, *ends)
        if format is not None:
            self.own_formats[source.name] = format
        return limits, source.type is Type.INT or (format is not None and bool(format.step == 1))

    def _note_clamped(self, label: str, source: RowSource) -> None:
        samples, slack = source.samples, 1e-6 * (source.high - source.low)
        beyond = (samples < source.low - slack) | (samples > source.high + slack)
        count = beyond.reshape(len(samples), -1).any(1).sum()
        if count:
            self.clamped = f"{share(count, len(samples))} of the samples for {label!r}"
        if count > _MOST_BEYOND * len(samples):
            self.warnings.append(
                f"{self.clamped} go beyond `input_range`, and the design clamps them. They run "
                f"from {samples.min():.4g} to {samples.max():.4g}."
            )

    def _with_still_channels(
        self, name: str, source: RowSource, channels: tuple[int, ...]
    ) -> RowSource:
        """Number the channels that never move, and lend them the range of those that do."""
        others = tuple(d for d in range(len(source.shape)) if d not in channels)
        lows = source.samples.min(0).min(others, keepdims=True)
        highs = source.samples.max(0).max(others, keepdims=True)
        is_still = lows == highs
        if source.is_bounded:
            is_still &= np.any(
                np.broadcast_to(source.low < source.high, source.shape), others, keepdims=True
            )
        if not is_still.any():
            return source
        numbers = np.where(is_still, np.arange(lows.size).reshape(lows.shape), -1)
        source = replace(source, still=numbers)
        unknown = (
            is_still & ~source.flags.all(others, keepdims=True) if source.flags.ndim else is_still
        )
        if source.is_bounded or not unknown.any():
            return source
        # With very few samples most elements stand still, and only all together show a range.
        pool = ~is_still if len(source.samples) >= FEW_SAMPLES else np.ones_like(is_still)
        low, high = lows.min(where=pool, initial=np.inf), highs.max(where=pool, initial=-np.inf)
        is_alike = low < high and (
            pool.all() or np.median((highs - lows)[pool]) >= _ALIKE * (high - low)
        )
        self._can_borrow[name] = bool(is_alike and low <= lows.min() and highs.max() <= high)
        if not self._can_borrow[name]:  # any range will do to find out whether it matters
            low, high = lows - 1, highs + 1
        elif source.grid is None:  # a flag among small readings still goes from 0 to 1
            is_flag = unknown & np.isin(lows, (0, 1)) & (not pool.all())
            low, high = (
                np.where(is_flag, f(end, n), end)
                for f, end, n in ((np.minimum, low, 0), (np.maximum, high, 1))
            )
        return replace(
            source,
            low=compact(np.where(unknown, np.minimum(source.low, low), source.low)),
            high=compact(np.where(unknown, np.maximum(source.high, high), source.high)),
        )

    def require_ranges(self, model: Program, evaluator: Evaluator) -> None:
        """Ask for the range of a still channel that matters, if it has none that it can borrow."""
        population, steps, names = evaluator.population, evaluator.steps, list(self.sources)
        turns = population.still_channels[: 8 if model.states else _TRIED_CHANNELS]
        if not self._can_borrow or not turns:
            return
        picked = pick_rows(population.count, max(len(turns), 8 * (steps == 1)) * steps, steps, 3)
        rows = tuple(x[picked] for x in population.samples)
        moved = population.moved(rows, steps, np.random.default_rng(3))
        effects = np.zeros(len(picked))
        results = (run_streams(model, batch, steps) for batch in (rows, moved))
        for columns, before, after in zip(evaluator.goal.columns, *results, strict=False):
            changes = absolute_errors(*map(columns.layout.arrange, (after, before)))
            effects = np.maximum(effects, (changes / columns.spread).max((1, 2)))
        for turn, effect in enumerate(effects.reshape(-1, steps).max(1)):
            index, channel = turns[turn % len(turns)]
            can_borrow = self._can_borrow.get(names[index])
            if can_borrow is not None and effect > (_LARGEST_EFFECT if can_borrow else 0):
                raise self._still_error(names[index], channel)
        for name in filter(self._can_borrow.get, names):
            source, label = self.sources[name], self._structure.layer(name).name
            is_still = np.broadcast_to(source.still >= 0, source.shape)
            low, high = (
                np.broadcast_to(x, source.shape)[is_still] for x in (source.low, source.high)
            )
            # Elements on one grid, such as pixels, plainly share their range.
            (self.warnings if source.grid is None else self.notes).append(
                f"The samples hold {is_still.sum():,} of the {is_still.size:,} elements of "
                f"{label!r} still, so those got the range of the others, {low.max():.3g} to "
                f"{high.min():.3g}. If they can go beyond it, give `input_range`."
            )

    def _still_error(self, name: str, channel: int) -> Error:
        source, label = self.sources[name], self._structure.layer(name).name
        element = int(np.broadcast_to(source.still == channel, source.shape).argmax())
        return Error(
            f"element {element} (counted from 0) of input {label!r} is "
            f"{source.samples[0].flat[element]:g} in every sample, so its range is unknown, and "
            "the model's outputs depend on it",
            help="add samples in which it moves, or give `input_range`, whose ends may be arrays",
        )

    def _grid_notes(self) -> Iterator[str]:
        for name, source in self.sources.items():
            label = self._structure.layer(name).name
            if source.is_declared and name not in self.own_formats:
                yield f"Input {label!r} has an integer type, so it is taken to be whole."
            elif source.grid is not None and not source.is_declared:
                yield (
                    f"The samples of {label!r} move in steps of {source.grid:.3g}, and the design "
                    "was judged between those too. Samples of an integer type declare their steps."
                )


def _is_sweep(samples: Array) -> bool:
    """Whether the rows are evenly spaced test points, as from `arange` or `meshgrid`."""
    most = 0
    for column in samples.reshape(len(samples), -1).T:
        levels, counts = np.unique(column, return_counts=True)
        if np.ptp(counts) or not np.allclose(np.diff(levels), np.diff(levels[:2]), 0.01, 0):
            return False
        most = max(most, len(levels))
    return most > 2


def _grid(samples: Array) -> float | None:
    values = samples.ravel()[:: max(samples.size >> 20, 1) | 1]
    levels = np.unique(values).astype(np.float64)
    if len(levels) < 2 or len(values) < 200 or _is_sweep(samples):
        return None
    span = levels[-1] - levels[0]
    spacing = span / np.rint(span / np.diff(levels).min())
    places = (levels - levels[0]) / spacing
    repeats = len(values) >= 4 * len(levels) or spacing == 1
    return float(spacing) if repeats and np.abs(places - np.rint(places)).max() < 0.01 else None


def _estimated_limits(
    samples: Array, channels: tuple[int, ...], reach: float, grid: float | None
) -> tuple[Array, Array]:
    """Limits for each channel where they seem to be in different units, else one pair for all."""
    tails = Tails(channels)
    tails.add(samples)
    low, high = tails.limits(reach, (), keep_sign=True)
    lows, highs = tails.limits(reach, channels, keep_sign=True)
    spreads = highs - lows
    moving = spreads[spreads > 1e-9 * np.abs(highs)]
    pixels = grid is not None and (high - low).item() < 512 * grid
    contrast = 2 if len(samples) >= 4 * FEW_SAMPLES else 32
    if not pixels and moving.size and (high - low).item() > contrast * moving.min():
        # A channel that seldom moves has not shown its range.
        others = tuple(d + 1 for d in range(samples.ndim - 1) if d not in channels)
        resting = (samples == np.median(samples, 0)).mean((0, *others), keepdims=True)[0] > 0.98
        # One that is skewed has a short tail on one side, which a little noise would cross.
        noise = 2 * NOISE * samples.std((0, *others), keepdims=True)[0] * (grid is None)
        room = np.where(resting, np.median(moving), noise)
        floor = np.where((lows >= 0) & ~resting, np.maximum(low, lows / 2), low)
        low, high = np.maximum(lows - room, floor), np.minimum(highs + room, high)
    if grid is None:
        return low, high
    origin = samples.flat[0]
    return origin + np.rint((low - origin) / grid) * grid, origin + np.rint(
        (high - origin) / grid
    ) * grid


def clamps_itself(model: Program, name: str) -> bool:
    """Return whether only the model's own quantisers read an input, and so clamp it themselves."""
    readers = [stage for stage in model.stages() if name in stage.reads]
    grids = [_quantiser(stage) for stage in readers]
    return all(g is not None and np.all(g.high - g.low < _MOST_LEVELS) for g in grids)


def on_own_levels(model: Program, name: str, rows: Array) -> Array:
    """Where one quantiser alone reads an input, move the values near a tie onto the level that
    float32 division gives. Every format then takes the level that the model's runtime takes."""
    readers = [node for node in model.nodes if name in node.reads]
    if len(readers) != 1 or name in model.sinks or not isinstance(stage := readers[0], Stage):
        return rows
    grid = _quantiser(stage) if stage.value.op is Op.TO_INT and set(stage.reads) == {name} else None
    if grid is None or grid.step.size > 1 or np.any(grid.high - grid.low >= _MOST_LEVELS):
        return rows
    encoding = Encoding("int16", grid.step.reshape(()))
    if not encoding.divides_in_float32 or np.abs(grid.zero - np.rint(grid.zero)).max() > 1e-6:
        return rows
    with np.errstate(invalid="ignore"):
        steps = encoding.nearest(rows)
        is_moved = (np.abs(rows.astype(np.float64) / encoding.scale - steps) > 0.499) & (
            np.abs(steps) <= _MOST_LEVELS
        )
    return np.where(is_moved, steps * encoding.scale, rows) if is_moved.any() else rows


def _known_limits(
    structure: Structure, source: Input
) -> tuple[tuple[Array, Array] | None, FixedFormat | None]:
    """The limits beyond which the model cannot tell inputs apart, and a lossless format."""
    if source.low is not None and source.high is not None:
        return (source.low, source.high), None
    grids = [_quantiser(stage) for stage, _ in structure.reads(source.name)]
    found = [grid for grid in grids if grid is not None]
    if not found or len(found) < len(grids):
        return None, None
    ends = [grid.decode(end) for grid in found for end in (grid.low, grid.high)]
    limits = np.array(min(end.min() for end in ends)), np.array(max(end.max() for end in ends))
    if all(np.all(grid.step == _SIGN_STEP) for grid in found):
        limits = np.array(-1.0), np.array(1.0)  # only the sign counts, so any size stands for all
    grid = found[0]
    zero = np.rint(grid.zero)
    single = all(x.size == 1 for x in (grid.step, zero, grid.low, grid.high))
    if len(found) > 1 or not single or abs(grid.zero - zero).max() > 1e-6:
        return limits, None
    low, high = int(grid.low.item()), int(grid.high.item())
    return limits, FixedFormat.of(grid.step.item(), int(zero.item()), low, high)


def _quantiser(stage: Stage) -> FixedFormat | None:
    """The grid of a stage that only rounds or thresholds one value. Its zero may not be whole."""
    root = stage.value
    if root.op is Op.TO_INT:
        rounded, gain, zero = peel(stage, root.args[0])
        if rounded.op is Op.ROUND and np.all(gain == 1):
            inner, gain, offset = peel(stage, rounded.args[0])
            if inner.reads_value and np.all(gain > 0):
                return FixedFormat.of(1 / gain, offset + zero, *root.limits)
    if root.op is Op.SELECT and root.args[0].op is Op.LT and all(map(is_constant, root.args[1:])):
        left, right = root.args[0].args
        inner, gain, offset = peel(stage, left)
        if inner.reads_value and is_constant(right) and np.all(gain > 0):
            threshold = (constant_value(stage, right) - offset) / gain
            if not threshold.any():
                return FixedFormat.of(_SIGN_STEP, 0, -1, 1)
            # Rounding changes level halfway, and the threshold itself counts as above.
            just_below = threshold - np.abs(threshold) * 2.0**-22
            return FixedFormat.of(2 * np.abs(just_below), threshold < 0, 0, 1)
    return None
