"""Constant tables, and the leaves that read tables and values."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from .affine import Affine, Axis, Binding
from .types import Array, Shape, Type, strides


class Table:
    """A read-only constant array, equal to another with the same name, type and bits."""

    def __init__(self, name: str, data: ArrayLike, type: Type) -> None:
        self.name, self.type = name, type
        self.data: Array = np.array(data, dtype=type.dtype, order="C")
        self.data.flags.writeable = False
        self._key = (name, type, self.data.shape, hashlib.sha256(self.data.data).digest())

    @property
    def shape(self) -> Shape:
        return self.data.shape

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Indirect:
    """An index that is not affine: `table[position]`, from a one-dimensional integer table."""

    table: Table
    position: Affine

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.position.axes

    @property
    def low(self) -> int:
        return int(self.table.data.min())

    @property
    def high(self) -> int:
        return int(self.table.data.max())

    def substitute(self, binding: Binding) -> Index:
        """Replace axes in the position. If that makes it constant, return the table's entry."""
        position = self.position.substitute(binding)
        if position.terms:
            return Indirect(self.table, position)
        return Affine.of(int(self.table.data[position.offset]))

    def __str__(self) -> str:
        return f"{self.table.name}[{self.position}]"


Index = Affine | Indirect


@dataclass(frozen=True, eq=False)
class Load:
    """A read of `source.reshape(view)[index]`, which gives `fill` where an index is out of range.

    `source` is a table, or the name of an input or of an earlier stage's value. The fill is how
    padding is expressed.
    """

    source: str | Table
    view: Shape
    index: tuple[Index, ...]
    fill: int | float = 0

    @staticmethod
    def of(
        source: str | Table, view: Shape, index: Iterable[Index | Axis | int], fill: int | float = 0
    ) -> Load:
        """Build a load from indices that may be plain axes or integers."""
        indices = tuple(i if isinstance(i, Indirect) else Affine.of(i) for i in index)
        return Load(source, tuple(map(int, view)), indices, fill)

    @property
    def axes(self) -> frozenset[Axis]:
        return frozenset(axis for index in self.index for axis in index.axes)

    @property
    def padded_dimensions(self) -> tuple[int, ...]:
        """Return the dimensions whose index can fall outside the view, and so read the fill."""
        pairs = enumerate(zip(self.index, self.view, strict=True))
        return tuple(d for d, (index, size) in pairs if index.low < 0 or index.high >= size)

    @property
    def is_affine(self) -> bool:
        return all(isinstance(index, Affine) for index in self.index)

    @property
    def address(self) -> Affine:
        """Return the element's row-major position in the view, leaving out indirect indices."""
        pairs = zip(self.index, strides(self.view), strict=True)
        return sum((i * stride for i, stride in pairs if isinstance(i, Affine)), Affine())

    def keep_dimensions(self, kept: Sequence[int]) -> Load:
        """Return the load with only these dimensions of its view and its index."""
        view, index = tuple(self.view[d] for d in kept), tuple(self.index[d] for d in kept)
        return replace(self, view=view, index=index)

    def substitute(self, binding: Binding) -> Load:
        """Replace axes in every index, as `binding` says."""
        return replace(self, index=tuple(index.substitute(binding) for index in self.index))

    def _key(self) -> tuple[object, ...]:
        return self.source, self.view, self.index, repr(self.fill)  # repr tells 0.0 from -0.0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Load) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __str__(self) -> str:
        return f"{self.source}[{', '.join(map(str, self.index))}]"
