"""Files of samples: NumPy arrays, tables of text, and folders of images."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ..errors import Error
from ..ir import Array, Shape
from .arrays import read_arrays
from .images import read_images
from .reading import ReadOptions
from .sounds import holds_sounds, read_sounds
from .text import read_label_columns, read_table

__all__ = ["ReadOptions", "read_labels", "read_samples"]

_NO_OPTIONS = ReadOptions()


def read_samples(
    path: str | os.PathLike[str], inputs: Mapping[str, Shape], reading: ReadOptions = _NO_OPTIONS
) -> tuple[Array, ...]:
    """Read one array of samples for each named input, from a file or a folder of images.

    NumPy's files keep the shapes that they were saved with. A table's columns fill the inputs in
    order.
    """
    path = Path(path)
    with _reading_errors(path, reading):
        if holds_sounds(path):
            if reading != _NO_OPTIONS:
                raise Error(f"{path} holds sound, so it has no columns, header or pixels")
            return (read_sounds(path, inputs),)
        if path.is_dir():
            if len(inputs) > 1:
                raise Error(
                    f"{path} is a folder of images, and the model has {len(inputs)} inputs",
                    help="save an .npz file with one array for each input",
                )
            return tuple(read_images(path, shape, reading.pixel_range) for shape in inputs.values())
        if _holds_arrays(path):
            return read_arrays(path, list(inputs))
        sizes = [math.prod(shape) for shape in inputs.values()]
        columns = read_table(path, sum(sizes), list(inputs), reading)
    parts = np.split(columns, np.cumsum(sizes)[:-1], axis=1)
    return tuple(x.reshape(-1, *shape) for x, shape in zip(parts, inputs.values(), strict=True))


def read_labels(path: str | os.PathLike[str], reading: ReadOptions = _NO_OPTIONS) -> Array:
    """Return a file of labels, or the columns of a table that `reading` names as the labels."""
    if not reading.label_columns:
        return read_samples(path, {"labels": ()})[0]
    with _reading_errors(Path(path), reading):
        return read_label_columns(Path(path), reading)


def _holds_arrays(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz")


@contextmanager
def _reading_errors(path: Path, reading: ReadOptions) -> Iterator[None]:
    """Refuse options that would have no effect on this file, and turn an `OSError` into ours."""
    if reading.is_for_tables and (path.is_dir() or _holds_arrays(path)):
        raise Error(f"{path} is no table, so it has no columns and no header to choose")
    if reading.pixel_range is not None and path.is_file():
        raise Error(f"{path} is no folder of images, so a pixel range does not apply to it")
    try:
        yield
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from None
