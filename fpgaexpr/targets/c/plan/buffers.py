"""How each value lies in a processor's memory, and where a load finds it there."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ....ir import Affine, Load, Shape
from ....ir.types import strides
from .types import Scalar

_MOST_GROWTH = 4  # a concatenation overhangs by whole operands, and is better tested than padded


@dataclass(frozen=True)
class Buffer:
    """A row-major array. Its `margins` hold `fill`, so that padded reads need no tests.

    With `rows`, it is a window: only that many rows of the first dimension, the newest last.
    """

    name: str
    shape: Shape
    scalar: Scalar
    margins: tuple[tuple[int, int], ...]
    fill: int | float = 0
    rows: int | None = None

    @staticmethod
    def plain(name: str, shape: Shape, scalar: Scalar) -> Buffer:
        return Buffer(name, shape, scalar, ((0, 0),) * len(shape))

    @property
    def extents(self) -> Shape:
        padded = [size + sum(margin) for size, margin in zip(self.shape, self.margins, strict=True)]
        return tuple(padded if self.rows is None else [self.rows, *padded[1:]])

    @property
    def count(self) -> int:
        return math.prod(self.extents)

    @property
    def size(self) -> int:
        return self.count * self.scalar.size

    def locate(self, load: Load, newest: Affine | None = None) -> Load:
        """The same read, of the array in memory. `newest` is the last row that a window holds."""
        view, index = list(load.view), list(load.index)
        for dimension, extent in enumerate(self.extents):
            shift = Affine.of(self.margins[dimension][0])
            if dimension == 0 and self.rows is not None:
                assert newest is not None
                shift = Affine.of(self.rows - 1) - newest
            elif extent == self.shape[dimension]:
                continue
            seen = seen_as(self.shape, dimension, load)
            assert seen is not None
            view[seen], index[seen] = extent, shift + affine_index(load, seen)
        return replace(load, view=tuple(view), index=tuple(index))


def seen_as(shape: Shape, dimension: int, load: Load) -> int | None:
    """Which dimension of the load's view is this one of the value, whole and read affinely."""
    wanted = shape[dimension], strides(shape)[dimension]
    for seen, found in enumerate(zip(load.view, strides(load.view), strict=True)):
        if found == wanted and wanted[0] > 1 and isinstance(load.index[seen], Affine):
            return seen
    return None


def affine_index(load: Load, dimension: int) -> Affine:
    index = load.index[dimension]
    assert isinstance(index, Affine)
    return index


def common_fill(loads: Sequence[Load]) -> int | float | None:
    """What all the loads find outside the value, or None if they differ."""
    fills = {repr(load.fill): load.fill for load in loads if load.overhangs}
    return None if len(fills) > 1 else next(iter(fills.values()), 0)


def with_margins(buffer: Buffer, loads: Sequence[Load]) -> Buffer:
    """The buffer, padded wherever one of its loads overhangs and all see the dimension whole."""
    fill = common_fill(loads)
    if fill is None:
        return buffer
    margins = []
    for dimension, size in enumerate(buffer.shape):
        seen = [(load, seen_as(buffer.shape, dimension, load)) for load in loads]
        indices = [load.index[d] for load, d in seen if d is not None]
        before = max([0, *(-index.low for index in indices)])
        after = max([0, *(index.high + 1 - size for index in indices)])
        usable = len(indices) == len(loads) and before + size + after <= _MOST_GROWTH * size
        margins.append((before, after) if usable else (0, 0))
    return replace(buffer, margins=tuple(margins), fill=fill)
