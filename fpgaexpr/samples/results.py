"""Writes the outputs of a run to a NumPy file or a table of text."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..errors import Error
from ..ir import Array

_DELIMITERS = {".csv": ",", ".txt": ",", ".tsv": "\t"}


def is_text(path: Path) -> bool:
    """Return whether a file's suffix asks for a table of text."""
    return path.suffix.lower() in _DELIMITERS


def check_destination(path: Path, outputs: int) -> None:
    """Refuse a file whose suffix names no format that can hold this many outputs."""
    suffixes = [".npy", ".npz", *_DELIMITERS] if outputs == 1 else [".npz", *_DELIMITERS]
    if path.suffix.lower() not in suffixes:
        raise Error(
            f"cannot write {outputs} output(s) to {path}",
            help=f"end the name with one of {', '.join(suffixes)}",
        )


def write_results(path: Path, outputs: Mapping[str, Array], rows: int) -> None:
    """Write named outputs in the format that the suffix names, replacing the file atomically.

    A line of text holds one of the `rows` samples of every output, flattened.
    """
    suffix, buffer = path.suffix.lower(), io.BytesIO()
    if suffix == ".npy":
        np.save(buffer, next(iter(outputs.values())))
    elif suffix == ".npz":
        np.savez(buffer, allow_pickle=False, **outputs)
    else:
        for parts in zip(*(y.reshape(rows, -1).tolist() for y in outputs.values()), strict=True):
            line = _DELIMITERS[suffix].join(str(value) for part in parts for value in part)
            buffer.write(f"{line}\n".encode())
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(buffer.getvalue())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
