"""Samples in HDF5 and MATLAB files, which hold arrays by name."""

from __future__ import annotations

import math
import subprocess
import sys
from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from .. import containers
from ..errors import Error
from ..ir import Array, Shape
from .arrays import match_keys
from .columns import Row
from .reading import FEWER_ROWS, ReadOptions, SampleFile, require_cells
from .sheets import as_row

DATASET_SUFFIXES = (".h5", ".hdf5", ".mat")

_SAVE_AGAIN = "save the arrays again, and check that the whole file was copied"
_MATLAB_NUMBERS = {"double", "single", "logical"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_HDF5_MATLAB = b"MATLAB 7.3"  # how the files start that are HDF5 underneath
_MOST_ELEMENT_BYTES = 8

# This runs in a process of its own, since a wrong type code in the file crashes SciPy's reader.
_LOAD_MATRICES = """
import io, sys, numpy, scipy.io
path, *keys = sys.argv[1:]
matrices, saved = scipy.io.loadmat(path, variable_names=keys), io.BytesIO()
for key in keys:
    numpy.save(saved, matrices[key], allow_pickle=False)
sys.stdout.buffer.write(saved.getbuffer())
"""


def read_datasets(file: SampleFile, inputs: Mapping[str, Shape]) -> tuple[Array, ...]:
    """Return an array for each of the named inputs."""
    arrays = _read_named(file, list(inputs))
    for array in arrays:
        if array.dtype.names:
            help = f"pick its fields with --columns, such as {','.join(array.dtype.names[:3])}"
            raise Error(f"{file} holds a table of records", help)
    if file.suffix != ".mat":
        return arrays
    return tuple(_orient(file, x, shape) for x, shape in zip(arrays, inputs.values(), strict=True))


def read_matrix(file: SampleFile, width: int, reading: ReadOptions) -> tuple[list[str], list[Row]]:
    """Return a matrix or an array of records as a table, so that columns can be picked from it."""
    (array,) = _read_named(file, ["samples"])
    titles = list(array.dtype.names or ())
    if array.ndim != (1 if titles else 2) or not array.size:
        raise Error(f"{file} holds an array of shape {array.shape}, which has no columns to choose")
    require_cells(file.path, array.size * max(len(titles), 1))
    rows = [as_row(line, values) for line, values in enumerate(array.tolist(), 1)]
    if reading.header and not titles and len(rows) > 1:
        return rows[0].cells, rows[1:]
    return titles, rows


def _read_named(file: SampleFile, names: Sequence[str]) -> tuple[Array, ...]:
    """Return the arrays for some inputs, in the shapes that the program which saved them shows."""
    is_matlab = file.suffix == ".mat"
    with file.path.open("rb") as stream:
        is_hdf5 = not is_matlab or stream.read(len(_HDF5_MATLAB)) == _HDF5_MATLAB
    if not is_hdf5:
        return _read_matlab(file, names)
    arrays = _read_hdf5(file, names, is_matlab)
    return tuple(x.T for x in arrays) if is_matlab else arrays  # MATLAB stores the axes reversed


def _read_matlab(file: SampleFile, names: Sequence[str]) -> tuple[Array, ...]:
    """Read the numeric variables that are needed from a MATLAB file of version 7 or older."""
    from scipy.io import whosmat

    path = file.path
    with containers.reporting_damage(path, "a MATLAB file", _SAVE_AGAIN):
        shapes = {name: shape for name, shape, kind in whosmat(path) if kind in _MATLAB_NUMBERS}
        _require_matrices(path, shapes)
        keys = match_keys(file, list(shapes), names)
        size = _MOST_ELEMENT_BYTES * sum(math.prod(map(int, shapes[key])) for key in keys)
        containers.require_unpacked_size(path, size, FEWER_ROWS)
        command = [sys.executable, "-P", "-c", _LOAD_MATRICES, str(path), *keys]
        child = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
        if child.returncode:
            last_lines = child.stderr.decode(errors="replace").splitlines()[-1:]
            raise ValueError("".join(last_lines) or "SciPy cannot read it")
        arrays = BytesIO(child.stdout)
        return tuple(np.load(arrays) for _ in keys)


def _require_matrices(path: Path, found: Mapping[str, Any]) -> None:
    if not found:
        help = "save a plain matrix; table2array makes one from a table, and full from a sparse one"
        raise Error(f"{path} holds no numeric matrix outside structs, cells and tables", help)


def _read_hdf5(file: SampleFile, names: Sequence[str], is_matlab: bool) -> tuple[Array, ...]:
    """Read the datasets that are needed from an HDF5 file."""
    path, kind = file.path, "a MATLAB 7.3 file" if is_matlab else "an HDF5 file"
    h5py = containers.import_reader("h5py", path, kind)
    with (
        containers.reporting_damage(path, kind, _SAVE_AGAIN),
        h5py.File(path, locking=False) as root,
    ):
        found = containers.hdf5_datasets(path, root)
        if any("pandas_type" in data.parent.attrs for data in found.values()):
            raise Error(f"{path} is in pandas' own layout", "save it with to_parquet or to_csv")
        if is_matlab:
            found = {k: data for k, data in found.items() if _is_matlab_matrix(k, data)}
            _require_matrices(path, found)
        chosen = [found[key] for key in match_keys(file, list(found), names)]
        containers.require_unpacked_size(path, sum(data.nbytes for data in chosen), FEWER_ROWS)
        for data in chosen:
            if data.dtype.hasobject or not data.shape:
                raise Error(f"{path}: {data.name!r} is no array of numbers")
            containers.require_written(path, data, _SAVE_AGAIN)
        return tuple(data[()] for data in chosen)


def _is_matlab_matrix(name: str, data: Any) -> bool:
    """Return whether a dataset is a numeric variable. An empty one holds only its sizes."""
    kind = data.attrs.get("MATLAB_class", b"")
    is_numeric = (kind.decode() if isinstance(kind, bytes) else kind) in _MATLAB_NUMBERS
    return is_numeric and not name.startswith("#") and "MATLAB_empty" not in data.attrs


def _orient(file: SampleFile, array: Array, shape: Shape) -> Array:
    """Return a MATLAB array as rows of samples, and refuse one that has a sample in each column.

    MATLAB has no array of fewer than two axes, and drops the last ones if their size is 1.
    """
    sizes = tuple(size for size in shape if size != 1)
    if not sizes and min(array.shape) == 1 and array.ndim == 2:
        return array.reshape(-1, *shape)
    if len(sizes) == 1 and array.shape == sizes * 2:
        raise Error(
            f"{file} is a square matrix, so its samples could be its rows or its columns",
            help="save one sample a row, and leave one of them out",
        )
    if tuple(size for size in array.shape[1:] if size != 1) == sizes:
        return array.reshape(-1, *shape)
    if sizes and tuple(size for size in array.shape[:-1] if size != 1) == sizes:
        raise Error(
            f"{file} has shape {array.shape}, with the samples along its last axis",
            help="save them along the first: transpose a matrix, or use permute",
        )
    return array
