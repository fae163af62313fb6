"""The calibrated sizes of a stage's real nodes, and formats that are just wide enough for them."""

from __future__ import annotations

import math

import numpy as np

from ...ir import Array, Expr, Stage
from ..analysis.expressions import compact, varying_dimensions, with_rank
from ..calibrate.statistics import CalibrationStatistics
from ..choices import FixedFormat

FACTOR_BITS = 30  # two such factors and their sign still fit a word
WIDEST_VALUE = 36  # bits, for such as a variance; its weights then get what a word has left
WIDEST_POWER = 46  # bits of a spectrum before its logarithm, which span 138 dB
_FAR_APART = 16  # the ratio between the scales of channels that are sized one by one


class Magnitudes:
    """Says how large each real node of one stage gets. These are estimates, and not proofs."""

    def __init__(self, stage: Stage, statistics: CalibrationStatistics) -> None:
        self._stage, self._statistics = stage, statistics

    def bounds(self, node: Expr) -> tuple[float, float]:
        return self._statistics.bounds(self._stage, node)

    def largest(self, node: Expr) -> float:
        """Return the node's largest magnitude, or 1 if it is always zero."""
        low, high = self.bounds(node)
        return max(-low, high) or 1.0

    def by_channel(self, node: Expr, scale: Array) -> Array:
        """Return the node's largest magnitude, for each channel if their scales are far apart.

        A tiny channel that was given the size of the others would need more bits than a word has.
        """
        if scale.max() < _FAR_APART * scale.min():
            return np.asarray(self.largest(node))
        channels = varying_dimensions(with_rank(scale, len(self._stage.domain)))
        return self._statistics.magnitudes(self._stage, node, channels)

    def covering_format(self, node: Expr, scale: Array, most: int = FACTOR_BITS) -> FixedFormat:
        """Return a format without a zero point that covers the node's range.

        It has the given scale, doubled as often as it takes to fit `most` bits of magnitude.
        """
        low, high = self.bounds(node)
        sizes = self.by_channel(node, scale) if low or high else np.asarray(1e-300)
        excess = np.ceil(np.log2(sizes / scale) - most).clip(0)
        scale = compact(scale * np.exp2(excess))
        bits = math.ceil(math.log2(np.max(sizes / scale) + 1))
        top = (1 << max(bits, 1)) - 1
        return FixedFormat.of(scale, 0, -top - 1 if low < 0 else 0, top)
