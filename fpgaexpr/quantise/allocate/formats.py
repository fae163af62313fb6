"""From a range and a number of bits to a format."""

from __future__ import annotations

import math

import numpy as np

from ...ir import Array
from ...mode import Mode
from ...request import Requirements
from ..analysis.expressions import compact, ranked, sole_variable, varying
from ..analysis.structure import Price, Structure
from ..calibrate.inputs import Inputs
from ..calibrate.observed import SAFE_REACH, Observed
from ..choices import FixedFormat

_OTHER_UNITS = 16  # channels whose ranges differ this much are worth a multiplier each
_NEARLY_SYMMETRIC = 1.15  # the most of its range that a byte in hardware gives to be signed


class Formats:
    def __init__(
        self,
        structure: Structure,
        requirements: Requirements,
        mode: Mode,
        inputs: Inputs,
        observed: Observed,
    ) -> None:
        self._structure, self._requirements, self._mode = structure, requirements, mode
        self._inputs, self._observed = inputs, observed
        self._known: dict[tuple[str, bool], tuple[Array, Array]] = {}

    def exact_bits(self, name: str) -> int | None:
        """Return the width at which an input loses nothing, if its grid is declared."""
        source = self._inputs.sources.get(name)
        return self._grid_bits(name) if source is not None and source.is_declared else None

    def _grid_bits(self, name: str) -> int | None:
        if (grid := self._grid(name)) is None:
            return None
        low, high = self._limits(name, 8)
        return max(round(float(high.max() - low.min()) / grid).bit_length(), 1)

    def choose(self, name: str, bits: int) -> FixedFormat:
        if name in self._inputs.own_formats:
            return self._inputs.own_formats[name]
        source = self._inputs.sources.get(name)
        low, high = self._limits(name, bits)
        grid, exact = self._grid(name), self._grid_bits(name)
        if grid is not None and exact is not None and exact <= bits:
            # The levels stay exact, and spare bits resolve the inputs that fall between them.
            if self.exact_bits(name) is not None and self._mode.is_hardware:
                spare = 0
            else:
                spare = max(bits - (bits > 8 and not self._mode.is_hardware) - exact, 0)
            step = grid / 2**spare
            first, last = round(low.min() / step), round(high.max() / step)
            zero = 0 if first >= 0 and last.bit_length() <= exact + spare else -first
            return FixedFormat.of(step, zero, first + zero, last + zero)
        format = self._spanning(name, low, high, bits)
        if source is None or not source.is_bounded:
            return format
        first = np.maximum(np.floor(low / format.step + 1e-6) + format.zero, format.low)
        last = np.minimum(np.ceil(high / format.step - 1e-6) + format.zero, format.high)
        return FixedFormat.of(format.step, format.zero, _whole(first), _whole(last))

    def _spanning(self, name: str, low: Array, high: Array, bits: int) -> FixedFormat:
        hardware, size = self._mode.is_hardware, np.maximum(-low, high)
        waste = float(np.max(2 * size / (high - low)))
        if np.any(low < 0) and waste <= (2 if bits > 8 else _NEARLY_SYMMETRIC * hardware):
            last = (1 << bits - 1) - 1
            return FixedFormat.of(self._step(name, size / last, bits), 0, -last - 1, last)
        # Processors multiply unsigned bytes, but signed halfwords.
        last = (1 << bits - (bits > 8 and not hardware)) - 1
        if np.all(low >= 0) and np.all(low <= high / (2 if bits > 8 else 16)):
            return FixedFormat.of(self._step(name, high / last, bits), 0, 0, last)
        if self._structure.fills(name) and low.size > 1:
            zero = int(np.clip(np.rint(last * np.mean(-low / (high - low))), 1, last - 1))
            step = np.maximum(-low / zero, high / (last - zero))
            return FixedFormat.of(self._step(name, step, bits), zero, 0, last)
        step = self._step(name, (high - low) / last, bits)
        spare = last - (high - low) / step
        return FixedFormat.of(step, _whole(np.rint(-low / step + spare / 2 * (low != 0))), 0, last)

    def _step(self, name: str, least: Array, bits: int) -> Array:
        """Weights and tables absorb any step. Elsewhere a power of two makes rescaling a shift."""
        structure, stage = self._structure, self._structure.stages.get(name)
        dear = tuple(set(varying(least)) - set(structure.channels(name, Price.FREE)))
        if dear and least.max() < _OTHER_UNITS * least.min():
            least = least.max(dear, keepdims=True)
        written = stage is None or bool(structure.sums[name] or sole_variable(stage.value))
        absorbed = written and len(structure.sums_over(name)) == len(structure.reads(name))
        byte = bits == 8 and (not self._mode.is_hardware or self._requirements.number == "int8")
        is_free = (absorbed or byte) and not structure.is_discretised(name)
        return compact(least if is_free else np.exp2(np.ceil(np.log2(least) - 1e-9)))

    def _grid(self, name: str) -> float | None:
        """The spacing of an input whose values are all multiples of it."""
        source = self._inputs.sources.get(name)
        if source is None or source.grid is None:
            return None
        place = source.samples.flat[0] / source.grid
        return source.grid if math.isclose(place, round(place), abs_tol=0.01) else None

    def _limits(self, name: str, bits: int) -> tuple[Array, Array]:
        key = name, bits > 10
        if key not in self._known:
            low, high = self._observed_limits(name, SAFE_REACH if key[1] else None)
            for fill in self._structure.fills(name):
                low, high = np.minimum(low, fill), np.maximum(high, fill)
            # A value that never moved still needs a step, and one that is not lost beside it.
            spread = np.asarray(high - low)
            moved = spread > 0
            usual = np.median(spread[moved]) if moved.any() else np.abs(high).max() or 1.0
            high = low + np.maximum(np.where(moved, spread, usual), np.abs(high) * 2.0**-20)
            rank = len(self._structure.values[name].shape)
            low, high = np.broadcast_arrays(*(ranked(compact(x), rank) for x in (low, high)))
            self._known[key] = low, high
        return self._known[key]

    def _observed_limits(self, name: str, reach: float | None) -> tuple[Array, Array]:
        structure = self._structure
        low, high = self._observed.limits(name, None, reach)
        channels = structure.channels(name, Price.MULTIPLIERS)
        if name in structure.inputs:
            # Stated limits may differ where steps cannot.
            rank = len(structure.values[name].shape)
            others = tuple(d for d in range(rank) if d not in channels)
            low, high = ranked(low, rank), ranked(high, rank)
            return low.min(others, keepdims=True), high.max(others, keepdims=True)
        if channels != structure.channels(name, Price.FREE):
            lows, highs = self._observed.limits(name, channels, reach)
            spreads = np.asarray(highs - lows)
            if np.max(high - low) > 2 * _OTHER_UNITS * spreads.min(
                where=spreads > 0, initial=np.inf
            ):
                return lows, highs
        return low, high


def _whole(array: Array) -> Array:
    return compact(np.asarray(array).astype(np.int64))
