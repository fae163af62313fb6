"""How a table of constants is laid out in memories, and how a lane reads it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...device.memories import Memory, Piece, split_memory
from ...hardware.schedule.loops import Schedule
from ...ir import Array, Axis, Expr, Table, Type
from ...ir.domain import gather
from ..c.emit.expressions import ATOM, OTHER, Code
from ..c.plan.types import FLOATS, Scalar, narrowest_type
from .widths import split_beat


@dataclass(frozen=True)
class RomShape:
    """The memories of a table with a row for each address and a column for each lane.

    No word may be wider than Vitis allows, so the lanes are divided into `groups`, each of which
    reads one word of `columns` elements. The rows may be divided into `pieces` that fill whole
    block RAMs.
    """

    scalar: Scalar
    rows: int
    groups: int
    columns: int
    pieces: Sequence[Piece]

    @staticmethod
    def of(words: Array, type: Type, can_split: bool) -> RomShape:
        """Return the shape for `words`, in the narrowest C type that holds them."""
        is_integer = type is Type.INT
        scalar = (
            narrowest_type((int(words.min()), int(words.max()))) if is_integer else FLOATS[type]
        )
        (rows, lanes), bits = words.shape, 8 * scalar.size
        groups = len(split_beat(lanes, bits))
        columns = -(-lanes // groups)
        split = split_memory(rows, columns * bits) if can_split else [Piece(0, rows)]
        return RomShape(scalar, rows, groups, columns, split)

    @property
    def memories(self) -> list[Memory]:
        """Return the memories that the table takes. A single row is wired in, and takes none."""
        memory = Memory(self.rows, 8 * self.scalar.size * self.columns, writable=False)
        return memory.as_written(len(self.pieces) > 1) * self.groups if self.rows > 1 else []


@dataclass(frozen=True)
class HlsRom:
    """A table that has been printed, with the name of the array for each of its pieces."""

    shape: RomShape
    symbols: Sequence[str]  # of the pieces

    def read(self, row: str, lane: str) -> Code:
        """Return the C expression that reads one lane of a row, from the piece that holds it."""
        shape, group, column = self.shape, "", f"[{lane}]"
        if shape.groups > 1:
            group, column = (f"[({lane}) {operator} {shape.columns}]" for operator in "/%")
        choices = []
        for piece, symbol in zip(shape.pieces, self.symbols, strict=True):
            end, own = piece.start + piece.depth, f"{row} - {piece.start}" if piece.start else row
            test = f"{row} < {end} ? " if end < shape.rows else ""
            choices.append(f"{test}{symbol}{group}[{own}]{column}")
        return Code(" : ".join(choices), shape.scalar, OTHER if choices[1:] else ATOM)


def table_axes(node: Expr, schedule: Schedule) -> list[Axis]:
    """Return the stage's axes that a load from a table depends on."""
    return [axis for axis in schedule.stage.domain if axis in node.axes]


def table_words(node: Expr, table: Table, schedule: Schedule) -> Array:
    """Return what a load reads of a table: a row for each iteration, a column for each lane."""
    axes = table_axes(node, schedule)
    split = [part.size for axis in axes for part in (schedule.time_axis(axis), schedule.lane(axis))]
    values = gather(node.load, table.data[None], axes)[0, ...]
    if axes:
        values = np.pad(values, [(0, -a.size % schedule.lane(a).size) for a in axes], "edge")
    order = [*range(0, len(split), 2), *range(1, len(split), 2)]
    return np.asarray(values.reshape(split).transpose(order).reshape(-1, schedule.width(axes)))
