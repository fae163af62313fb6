"""The leaves of scalar formulas, their numbers and names, and loads that read many at once."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...ir import Affine, Array, Axis, Expr, Indirect, Load, Op, Table, Type
from ...ir.domain import positions
from ...ir.expr import apply, element, index, load, select
from ...ir.types import strides
from .assembly import Assembly, Axes
from .operations import CONSTANTS, Arithmetic
from .source import Fault

_FLOAT, _INTEGER, _TABLE = -1, -2, -3  # the origins of leaves that are not elements of a value


class Leaves(dict[str, int]):
    """Maps the text of each distinct leaf to its id, and knows what each id stands for.

    A leaf is a number, a table, or an element of a value. For an element, the "origin" is the
    value's position in `_values` and the "offset" is its own position within the value.
    """

    def __init__(self, arithmetic: Arithmetic, assembly: Assembly) -> None:
        self.arithmetic, self.assembly = arithmetic, assembly
        self.depths: list[int] = []  # the longest chain of formulas that leads to each
        self._constants: list[int | float | Table | None] = []
        self._values: list[str] = []
        self._joined: dict[tuple[str, ...], str] = {}

    def __missing__(self, text: str) -> int:
        """Give an id to a number on first sight. A name must have been added before."""
        if text.isidentifier() and text not in CONSTANTS:
            raise Fault(f"{text!r} is not defined", "a formula reads inputs and earlier formulas")
        return self.add(text, self.arithmetic.parse_number(text))

    def add(self, text: str, constant: int | float | Table | None, depth: int = 0) -> int:
        """Give an id to a new leaf, and return it. `constant` is None for an element of a value."""
        self[text] = len(self.depths)
        self.depths.append(depth)
        self._constants.append(constant)
        return self[text]

    def freeze(self) -> None:
        """Index the leaves in arrays. Call this after the last `add`, before the methods below."""
        kinds = {float: _FLOAT, int: _INTEGER, Table: _TABLE}
        self._origins = np.array([kinds.get(type(c), 0) for c in self._constants], np.int32)
        self._offsets = np.zeros(len(self._constants), np.int32)
        self._objects = np.array(self._constants, object)
        self._floats = np.where(self._origins == _FLOAT, self._objects, 0).astype(float)

    def place(self, leaves: Sequence[int], value: str) -> None:
        """Record that these leaves are the elements of a value, in order."""
        self._origins[leaves], self._offsets[leaves] = len(self._values), range(len(leaves))
        self._values.append(value)

    def kinds(self, leaves: Array) -> list[int]:
        """Classify each column of ids, so that columns of one class can be read by one load.

        The classes are floats, integers, tables, elements of real values and those of integer ones.
        """
        origins = self._origins[leaves].max(0)
        is_integer = [self.assembly.values[value].type is Type.INT for value in self._values]
        return [origin if origin < 0 else int(is_integer[origin]) for origin in origins.tolist()]

    def constant(self, leaves: Array) -> object:
        """Return the number or table that the ids stand for if all are equal, and else None."""
        return self._objects[leaves.flat[0]] if leaves.min() == leaves.max() else None

    def collect(self, leaves: Sequence[int]) -> str:
        """Return the name of a value that holds these leaves in order, adding a stage if needed."""
        axes = (Axis("i", len(leaves)),)
        value = self.read(np.array(leaves), axes)
        if value.reads_value:
            source = str(value.load.source)
            if value is self.assembly.element(source, axes):
                return source
        return self.assembly.add(axes, value)

    def read(self, leaves: Array, axes: Axes) -> Expr:
        """Return one expression that gives, at each index of `axes`, the leaf whose id is there.

        Axes along which the ids do not change are dropped. Numbers alone become a constant or a
        table. Otherwise the values that are read are laid end to end, and indexed by one load.
        """
        for d in reversed(range(len(axes))):
            if np.all(leaves == leaves.take([0], d)):
                leaves, axes = np.asarray(leaves.take(0, d)), axes[:d] + axes[d + 1 :]
        origins = np.asarray(self._origins[leaves])
        if np.any(origins == _TABLE):
            raise Fault("a scalar formula reads a table only through 'lookup'")
        if np.all(origins < 0):
            return self._numbers(leaves, axes)
        used = np.flatnonzero(np.bincount(origins[origins >= 0]))
        names = [self._values[origin] for origin in used]
        starts = np.cumsum([0, *(self.assembly.values[name].size for name in names)])
        at = np.asarray(starts[np.searchsorted(used, origins)] + self._offsets[leaves])
        numbers, which = np.unique(leaves[origins < 0], return_inverse=True)
        all_integers = all(self.assembly.values[name].type is Type.INT for name in names)
        fill = self._objects[numbers[0]] if len(numbers) == 1 else None
        # A single number among the elements is padding, read at position -1. Several numbers need a
        # value of their own, after the others.
        if fill is not None and isinstance(fill, int) == all_integers and not abs(fill) >= 1 << 63:
            at[origins < 0] = -1
        elif len(numbers):
            row = (Axis("i", len(numbers)),)
            names.append(self.assembly.add(row, self._numbers(numbers, row)))
            at[origins < 0], fill = starts[-1] + which, None
        source = self._concatenate(tuple(names))
        value = self.assembly.values[source]
        return load(Load.of(source, (value.size,), [_index(at, axes)], fill or 0), value.type)

    def _numbers(self, leaves: Array, axes: Axes) -> Expr:
        """Return the constant, or the element of a new table, for ids that are all numbers."""
        if not axes:
            return self.arithmetic.constant(self._objects[leaves])  # type: ignore[arg-type]
        if np.all(self._origins[leaves] == _FLOAT):
            return element(Table("numbers", self._floats[leaves], self.arithmetic.type), *axes)
        return element(self.arithmetic.table("numbers", self._objects[leaves]), *axes)

    def _concatenate(self, names: tuple[str, ...]) -> str:
        """Return the name of a value that holds the given values end to end."""
        if len(names) > 1 and names not in self._joined:
            values = [self.assembly.values[name] for name in names]
            starts = np.cumsum([0, *(value.size for value in values)]).tolist()
            i = Axis("i", starts[-1])
            loads = [
                load(Load.of(name, (value.size,), [Affine.of(i) - start]), value.type)
                for name, value, start in zip(names, values, starts, strict=False)
            ]
            *parts, joined = self.arithmetic.promote(loads)
            for part, end in reversed(list(zip(parts, starts[1:], strict=False))):
                joined = select(apply(Op.LT, index(i), end), part, joined)
            self._joined[names] = self.assembly.add((i,), joined)
        return self._joined.get(names, names[0])


def _index(at: Array, axes: Axes) -> Affine | Indirect:
    """Return an index that takes the positions `at` over the axes: affine, or else by a table."""
    first = int(at.flat[0])
    steps = [int(at.flat[stride]) - first for stride in strides(at.shape)]
    guess = _affine(axes, steps) + first
    if np.all(positions(guess, axes) == at):
        return guess
    return Indirect(Table("positions", at.ravel(), Type.INT), _affine(axes, strides(at.shape)))


def _affine(axes: Axes, steps: Sequence[int]) -> Affine:
    """Return the sum of each axis times its step."""
    return sum((Affine.of(axis) * step for axis, step in zip(axes, steps, strict=True)), Affine())
