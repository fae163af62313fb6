"""Samples in NumPy's own files. Pickled data is never loaded."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError
from zipfile import BadZipFile, ZipFile
from zlib import error as BadStream

import numpy as np
from numpy.lib.npyio import NpzFile

from ..errors import Error
from ..ir import Array

MOST_BYTES = 2 << 30  # of the arrays in one file, once unpacked
_MAPPED_BYTES = 1 << 28  # a larger array stays mapped, since only some of its rows will be needed


def read_arrays(path: Path, names: Sequence[str]) -> tuple[Array, ...]:
    """Return an array for each of the named inputs, from an .npy or .npz file."""
    try:
        # Mapping the file checks its header against its length before anything is allocated.
        loaded = np.load(path, mmap_mode="r")
        if isinstance(loaded, NpzFile):
            with loaded, ZipFile(path) as archive:
                keys = _match_keys(path, loaded.files, names)
                _check_size(path, sum(entry.file_size for entry in archive.infolist()))
                return tuple(loaded[key] for key in keys)
    except (ValueError, EOFError, MemoryError, BadZipFile, BadStream, TokenError) as error:
        pickled = "pickle" in str(error) or "objects" in str(error)
        cause = "holds pickled objects, or is no NumPy file" if pickled else f"is damaged: {error}"
        raise Error(f"{path} {cause}", help="save an array of numbers with numpy.save") from None
    if len(names) > 1:
        raise Error(
            f"{path} holds one array, and the model has {len(names)} inputs",
            help=f"save an .npz file with the arrays {', '.join(names)}",
        )
    _check_size(path, loaded.nbytes)
    return (np.asarray(loaded) if loaded.nbytes > _MAPPED_BYTES else np.array(loaded),)


def _match_keys(path: Path, found: Sequence[str], names: Sequence[str]) -> Sequence[str]:
    """Return the archive's key for each input: its name, the only key, or arr_0 and so on."""
    if set(names) <= set(found):
        return names
    if len(found) == len(names) == 1 or found == [f"arr_{i}" for i in range(len(names))]:
        return found
    raise Error(
        f"{path} has the arrays {list(found)}, and {list(names)} are needed",
        help="name each array after its input: numpy.savez(file, NAME=array)",
    )


def _check_size(path: Path, size: int) -> None:
    if size > MOST_BYTES:
        raise Error(
            f"{path} holds {size:,} bytes, and the limit is {MOST_BYTES:,}",
            help="a few thousand rows are enough",
        )
