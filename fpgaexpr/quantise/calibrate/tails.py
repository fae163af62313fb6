"""Estimates how far a value goes beyond the extremes of a sample."""

from __future__ import annotations

import numpy as np

from ...ir import Array
from ...passes.masks import MASKED

_KEPT = 24  # the most extreme rows at each end
_TIES_AT_LIMIT = 4  # rows that share the extreme exactly, which shows a hard limit such as a clamp
_FEW_DRAWS = 16  # too few to believe in a hard limit


class TailEstimator:
    """Keeps the most extreme rows of each channel, at both ends, and extrapolates a range.

    This is the peaks-over-threshold method with an exponential tail, whose scale is the mean excess
    of the kept rows over the least of them. A *range margin* is counted in that unit, so each unit
    beyond the largest value seen makes an overflow e times rarer. A value with a hard limit gets no
    margin. If the tails `may_be_heavy`, the unit is at least the gap between the very largest
    values.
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
            signed = (np.where(counted, x, -np.inf) for x in (-value, value))
            ends = [x.max(others, keepdims=True) for x in signed]
        if self._top:
            ends = [np.concatenate(pair) for pair in zip(self._top, ends, strict=True)]
        self._top = [np.sort(end, axis=0)[-_KEPT:] for end in ends]
        self._rows, self._elements = self._rows + len(value), value[0].size

    def limits(
        self, margin: float, channels: tuple[int, ...], keep_sign: bool = False
    ) -> tuple[Array, Array]:
        """Return the low and high limits with this range margin, for each position on `channels`.

        `channels` is a subset of those that are tracked. With `keep_sign`, a value that never
        changed sign is extended towards zero by a ratio, and so never crosses it.
        """
        (low, below), (high, above) = (self._end(top, margin, channels) for top in self._top)
        low = -low
        # Few draws say little about a tail. Neighbours in a row are only partly independent.
        draws = self._rows * (self._elements / low.size) ** 0.5
        scarce = (high - low) * margin / draws
        at_limit = scarce if draws < _FEW_DRAWS else 0
        below, above = (np.where(x > 0, x + scarce, at_limit) for x in (below, above))
        if not keep_sign:
            return low - below, high + above
        with np.errstate(all="ignore"):
            lowest = np.where(low >= 0, np.nan_to_num(low * low / (low + below)), low - below)
            highest = np.where(high <= 0, np.nan_to_num(high * high / (high - above)), high + above)
        return lowest, highest

    def _end(self, top: Array, margin: float, channels: tuple[int, ...]) -> tuple[Array, Array]:
        """Return one end's extreme on `channels`, and the distance to add beyond it."""
        pooled = [d + 1 for d in self.channels if d not in channels]
        shape = [1 if d in pooled else size for d, size in enumerate(top.shape)][1:]
        merged = np.moveaxis(top, pooled, range(1, 1 + len(pooled))).reshape(-1, *shape)
        top = np.sort(merged, axis=0)[-int(np.clip(self._rows // 4, 2, _KEPT)) :]
        extreme = np.where(np.isfinite(top[-1]), top[-1], 0)
        top = np.where(np.isfinite(top), top, extreme)
        excess = (top - top[0]).sum(0) / max(len(top) - 1, 1)
        if self._may_be_heavy:
            excess = np.maximum(excess, extreme - top[-min(3, len(top))])
        hard = (top == extreme).sum(0) >= _TIES_AT_LIMIT
        return extreme, np.where(hard, 0, margin * excess)
