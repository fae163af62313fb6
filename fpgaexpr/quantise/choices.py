"""Everything that a search may decide about an integer design. `apply` does the rest."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from ..ir import Array


@dataclass(frozen=True, eq=False)
class FixedFormat:
    """`real = step * (stored - zero)`, with `stored` saturating at `low` and `high`.

    All four broadcast to the value's shape. Steps are positive. A value that is read with padding
    needs one `zero` for all its elements.
    """

    step: Array
    zero: Array
    low: Array
    high: Array

    @staticmethod
    def of(step: ArrayLike, zero: ArrayLike, low: ArrayLike, high: ArrayLike) -> FixedFormat:
        return FixedFormat(np.asarray(step, np.float64), *map(np.asarray, (zero, low, high)))

    def encode(self, real: ArrayLike) -> Array:
        stored = np.clip(np.rint(real / self.step) + self.zero, self.low, self.high)
        return np.asarray(stored).astype(np.int64)

    def decode(self, stored: ArrayLike) -> Array:
        return np.asarray(self.step * (stored - self.zero))


@dataclass(frozen=True, eq=False)
class Weights:
    """A stage's `WeightedSum`, bias included, as `scale * (integers @ stored + bias)`.

    `integers` is `(groups, outputs, terms)`; the others are `(groups, outputs)`. Where `scale` is
    the stage's own step over a power of two, requantising is a shift that rounds half up.
    """

    integers: Array
    scale: Array
    bias: Array


@dataclass(frozen=True, eq=False)
class Choices:
    """By the name of a value or stage. A stage without a format keeps that of what it reads."""

    formats: Mapping[str, FixedFormat]
    weight_bits: Mapping[str, int]  # sign included; `apply` rounds these with error feedback
    weights: Mapping[str, Weights] = field(default_factory=dict)  # in place of `weight_bits`
    notes: tuple[str, ...] = ()  # for the summary
