"""Samples in NumPy's own files. Pickled data is never loaded."""

from __future__ import annotations

from collections.abc import Sequence
from tokenize import TokenError
from zipfile import BadZipFile, ZipFile
from zlib import error as BadStream

import numpy as np
from numpy.lib.npyio import NpzFile

from ..containers import require_size
from ..errors import Error
from ..ir import Array
from .reading import FEWER_ROWS, SampleFile

_LISTED_ARRAYS = 20  # the most that an error shows
_MAPPED_BYTES = 1 << 28  # a larger array stays mapped, since only some of its rows will be needed


def read_arrays(file: SampleFile, names: Sequence[str]) -> tuple[Array, ...]:
    """Return an array for each of the named inputs, from an .npy or .npz file."""
    path = file.path
    try:
        # Mapping the file checks its header against its length before anything is allocated.
        loaded = np.load(path, mmap_mode="r")
        if isinstance(loaded, NpzFile):
            with loaded, ZipFile(path) as archive:
                keys = match_keys(file, loaded.files, names)
                require_size(path, sum(entry.file_size for entry in archive.infolist()), FEWER_ROWS)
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
    require_size(path, loaded.nbytes, FEWER_ROWS)
    return (np.asarray(loaded) if loaded.nbytes > _MAPPED_BYTES else np.array(loaded),)


def match_keys(file: SampleFile, found: Sequence[str], names: Sequence[str]) -> Sequence[str]:
    """Return the name of the array for each input.

    Unless the user named the arrays, it is the input's name, the only one, or arr_0 and so on.
    """
    wanted = file.part.split(",") if file.part else names
    if set(wanted) <= set(found) and len(wanted) == len(names):
        return wanted
    is_numbered = list(found) == [f"arr_{i}" for i in range(len(names))]
    if not file.part and (len(found) == len(names) == 1 or is_numbered):
        return found
    needed = wanted if len(wanted) == len(names) else names
    example = ",".join(found[: len(names)]) if len(found) >= len(names) else "NAME"
    raise Error(
        f"{file.path} has the arrays {list(found[:_LISTED_ARRAYS])}, and {list(needed)} are needed",
        help=f"name each array after its input, or pick them as in {file.path}:{example}",
    )
