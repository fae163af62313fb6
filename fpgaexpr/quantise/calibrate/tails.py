"""How far a value goes beyond the extremes of a sample."""

from __future__ import annotations

import numpy as np

from ...ir import Array
from ...passes.masks import MASKED

_KEPT = 24


class Tails:
    """The most extreme rows seen in each channel, at both ends.

    Tails are taken as exponential. Each unit of *reach* beyond the largest value seen then makes
    an excess e times rarer; a value with a hard limit gets no extra room at all. If the tails
    `may_be_heavy`, the unit is at least the gap between the very largest values.
    """

    def __init__(self, channels: tuple[int, ...], may_be_heavy: bool = False) -> None:
        self.channels, self._may_be_heavy = channels, may_be_heavy
        self._rows = self._elements = 0
        self.saw_masked = False
        self._top: list[Array] = []  # of the negated value and of the value, rising

    def add(self, value: Array) -> None:
        """Take in a batch. Masked elements do not count."""
        others = tuple(d + 1 for d in range(value.ndim - 1) if d not in self.channels)
        ends = [-value.min(others, keepdims=True), value.max(others, keepdims=True)]
        ends = [end.astype(np.float64) for end in ends]
        if not all(np.all(np.abs(end) < MASKED) for end in ends):
            counted = np.abs(value) < MASKED
            self.saw_masked |= bool(np.any(value <= -MASKED))
            ends = [
                np.where(counted, x, -np.inf).max(others, keepdims=True) for x in (-value, value)
            ]
        if self._top:
            ends = [np.concatenate(pair) for pair in zip(self._top, ends, strict=True)]
        self._top = [np.sort(end, axis=0)[-_KEPT:] for end in ends]
        self._rows, self._elements = self._rows + len(value), value[0].size

    def limits(
        self, reach: float, channels: tuple[int, ...], keep_sign: bool = False
    ) -> tuple[Array, Array]:
        """For each position along some of the channels. With `keep_sign`, a value that was
        always positive stays so."""
        (low, below), (high, above) = (self._end(top, reach, channels) for top in self._top)
        low = -low
        # Few draws say little about a tail. Neighbours in a row are only partly independent.
        draws = self._rows * (self._elements / low.size) ** 0.5
        scarce = (high - low) * reach / draws
        below, above = (
            np.where(room > 0, room + scarce, scarce * (draws < 16)) for room in (below, above)
        )
        if not keep_sign:
            return low - below, high + above
        with np.errstate(all="ignore"):
            lowest = np.where(low >= 0, np.nan_to_num(low * low / (low + below)), low - below)
            highest = np.where(high <= 0, np.nan_to_num(high * high / (high - above)), high + above)
        return lowest, highest

    def _end(self, top: Array, reach: float, channels: tuple[int, ...]) -> tuple[Array, Array]:
        pooled = [d + 1 for d in self.channels if d not in channels]
        shape = [1 if d in pooled else size for d, size in enumerate(top.shape)][1:]
        merged = np.moveaxis(top, pooled, range(1, 1 + len(pooled))).reshape(-1, *shape)
        top = np.sort(merged, axis=0)[-int(np.clip(self._rows // 4, 2, _KEPT)) :]
        extreme = np.where(np.isfinite(top[-1]), top[-1], 0)
        top = np.where(np.isfinite(top), top, extreme)
        excess = (top - top[0]).sum(0) / max(len(top) - 1, 1)
        if self._may_be_heavy:
            excess = np.maximum(excess, extreme - top[-min(3, len(top))])
        hard = (top == extreme).sum(0) >= 4
        return extreme, np.where(hard, 0, reach * excess)
