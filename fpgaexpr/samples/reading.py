"""The options that say how to read a file of samples."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import Error

FEWER_ROWS = "a few thousand rows are enough"
_MOST_CELLS = 1 << 24  # of a table that is not text; each takes some 70 bytes while it is read
_WITH_PART = re.compile(r"(.+?\.(?:npz|xlsx|h5|hdf5|mat)):[/\\]?(.+)", re.IGNORECASE)


@dataclass(frozen=True)
class SampleFile:
    """A file or folder of samples, and any part of it that was named, as in `data.h5:x_test`."""

    path: Path
    part: str = ""  # a sheet, or the name of an array for each input with commas between them

    @staticmethod
    def named(name: str | os.PathLike[str]) -> SampleFile:
        """Split off the part, unless a file has the whole of this name."""
        match = None if os.path.exists(name) else _WITH_PART.fullmatch(os.fspath(name))
        if match is None:
            return SampleFile(Path(name))
        return SampleFile(Path(match[1]), match[2].replace(os.sep, "/"))

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    def __str__(self) -> str:
        return f"{self.path}:{self.part}" if self.part else str(self.path)


def require_cells(path: Path, count: int) -> None:
    """Refuse a table that has too many cells to read."""
    if count > _MOST_CELLS:
        raise Error(f"{path} has more than {_MOST_CELLS:,} cells, which is the limit", FEWER_ROWS)


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file of samples.

    A column is given by its title, by its number from 1, or as a range such as "2-5".
    """

    columns: tuple[str, ...] | None = None  # of a table, in the order of the model's inputs
    label_columns: tuple[str, ...] = ()
    header: bool | None = None  # whether a first row of numbers is a header
    pixel_range: tuple[float, float] | None = None  # what black and white become

    @staticmethod
    def of(columns: Any, label_column: Any, header: Any, pixel_range: Any) -> ReadOptions:
        """Validate the options as a user gave them, and return them in their standard form."""
        if header is not None and not isinstance(header, bool):
            raise Error(f"header is {header!r}, and must be True or False")
        ends = None
        if pixel_range is not None:
            try:
                black, white = map(float, pixel_range)
            except (TypeError, ValueError):
                black = white = np.nan
            if not np.isfinite(white - black) or black == white:
                raise Error(f"pixel_range is {pixel_range!r}, and must be two different numbers")
            ends = black, white
        chosen = None if columns is None else _column_names("columns", columns)
        labels = () if label_column is None else _column_names("label_column", label_column)
        return ReadOptions(chosen, labels, header, ends)

    @property
    def is_for_tables(self) -> bool:
        """Return whether any option is set that applies only to a table."""
        return self.columns is not None or bool(self.label_columns) or self.header is not None


def _column_names(option: str, given: Any) -> tuple[str, ...]:
    """Return an option's column or columns as a tuple of text, or refuse the option."""
    names = [given] if isinstance(given, str | int) else given
    try:
        if len(names) and all(isinstance(name, str | int | np.integer) for name in names):
            return tuple(str(name).strip() for name in names)
    except TypeError:
        pass
    raise Error(f"{option} is {given!r}, and must give columns by their titles or numbers")
