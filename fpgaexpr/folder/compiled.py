"""What a design consists of, whatever its files: the record that `design.npz` stores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..accuracy.columns import ColumnLayout, Columns
from ..accuracy.decisions import Decision
from ..accuracy.goal import Goal
from ..accuracy.metrics import ClassCounts, ColumnErrors, LabelCounts, Metrics, Misses
from ..accuracy.promise import describe
from ..accuracy.record import Accuracy
from ..errors import Error
from ..ir import Array, Program, Type, storage
from ..lowered import Encoding, Lowered
from ..options import Request
from ..passes.stateful import run_steps
from ..samples.batch import label, refuse

STORED = "design.npz"


@dataclass(frozen=True, eq=False)
class Compiled:
    model: Program  # over the real numbers
    lowered: Lowered
    options: Request
    # A few inputs for the tests that ship, each (rows, *shape). They are synthetic, unless the
    # option `keep_samples` is set.
    samples: tuple[Array, ...]

    @staticmethod
    def read(folder: Path) -> Compiled:
        path = folder / STORED
        if not path.is_file():
            raise Error(f"{path} is missing", help="name a folder that `fpgaexpr compile` wrote")
        compiled = storage.load(path, _RECORDS, _MIGRATIONS)
        if not isinstance(compiled, Compiled):
            raise Error(f"{path} holds no design", help="compile the model again")
        return compiled

    @cached_property
    def goal(self) -> Goal:
        """What the design promises. One of format 1 stored no promise, so it demands nothing."""
        if self.lowered.accuracy is not None:
            return self.lowered.accuracy.goal
        return describe(self.model, self.samples, run_steps(self.model, self.samples)[0])

    def encode(self, real: Sequence[Array]) -> tuple[Array, ...]:
        """The stored form of a batch of real inputs."""
        for source, encoding, rows in zip(
            self.model.inputs, self.lowered.inputs, real, strict=True
        ):
            if encoding.is_integer:
                help = "integers have no NaN: leave the row out or fill it in"
                refuse(np.isnan(rows), f"input {label(source)!r}", "NaN", help)
        return self.lowered.encode(real)

    def decode(self, stored: Sequence[Array]) -> tuple[Array, ...]:
        """The real form of a batch of stored outputs. What the model gives as integers stays so."""
        whole = [self.model.values[o.source].type is Type.INT for o in self.model.outputs]
        real = map(Encoding.decode, self.lowered.outputs, stored)
        return tuple(
            np.rint(y).astype(np.int64) if w else y for y, w in zip(real, whole, strict=True)
        )


_RECORDS = (
    *(Compiled, Encoding, Lowered, Request),
    *(Accuracy, Goal, Columns, ColumnLayout, Decision),
    *(Metrics, ClassCounts, ColumnErrors, LabelCounts, Misses),
)


def _lowered_from_format_1(summary: tuple[str, ...], **fields: Any) -> Lowered:
    """Format 1 kept its figures of accuracy as sentences."""
    return Lowered(**fields, notes=summary)


def _compiled_from_format_1(**fields: Any) -> Compiled:
    """Format 1 always held rows of the user's samples."""
    compiled = Compiled(**fields)
    return replace(compiled, options=replace(compiled.options, keep_samples=True))


_MIGRATIONS: dict[int, dict[str, Callable[..., object]]] = {
    1: {"Lowered": _lowered_from_format_1, "Compiled": _compiled_from_format_1}
}
