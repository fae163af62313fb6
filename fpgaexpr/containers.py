"""Checks on zip and HDF5 files from elsewhere, made before anything in them is unpacked."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from .errors import Error

MOST_BYTES = 2 << 30  # of the contents of one file, once unpacked
_HARMLESS_BYTES = 32 << 20  # contents this small may be compressed by any factor
_MOST_COMPRESSION = 200  # a spreadsheet shrinks about 10 times, and a zip bomb about 1000


def import_reader(module: str, path: Path, kind: str) -> Any:
    """Import the optional library that reads a kind of file, or name what to install."""
    package = module.partition(".")[0]
    try:
        return import_module(module)
    except ImportError:
        raise Error(
            f"{path} is {kind}, and {package}, which reads it, is not installed",
            help=f"pip install {package}",
        ) from None


@contextmanager
def reporting_damage(path: Path, kind: str, help: str) -> Iterator[None]:
    """Turn whatever a library raises on a damaged file into an `Error`."""
    try:
        yield
    except (Error, PermissionError, FileNotFoundError):
        raise
    except Exception as error:  # the libraries let the errors of their parsers through
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise Error(f"{path} is damaged, or is not {kind}: {cause}", help) from None


def require_size(path: Path, size: int, help: str) -> None:
    """Refuse a file whose contents, by its own account, take too many bytes."""
    if size > MOST_BYTES:
        raise Error(f"{path} holds {size:,} bytes, and the limit is {MOST_BYTES:,}", help)


def require_unpacked_size(path: Path, size: int, help: str) -> None:
    """Refuse a file whose contents are too large, or out of all proportion to the file."""
    require_size(path, size, help)
    stored = path.stat().st_size
    if size > max(_HARMLESS_BYTES, _MOST_COMPRESSION * stored):
        raise Error(f"{path} has {stored:,} bytes, and claims to unpack to {size:,}", help)


def open_zip(path: Path, help: str) -> ZipFile:
    """Open an archive, unless it is too large. `zipfile` holds each member to its stated size."""
    archive = ZipFile(path)
    try:
        require_unpacked_size(path, sum(entry.file_size for entry in archive.infolist()), help)
    except Error:
        archive.close()
        raise
    return archive


def hdf5_datasets(path: Path, file: Any) -> dict[str, Any]:
    """Return the datasets of an open HDF5 file by name. Refuse one that refers to other files."""
    import h5py

    links: dict[str, Any] = {}
    file.visititems_links(links.__setitem__)  # which follows no link to another file
    help = "save the file again with all its data inside it"
    datasets = {}
    for name, link in links.items():
        if isinstance(link, h5py.ExternalLink):
            raise Error(f"{path} links {name!r} to another file", help)
        if isinstance(link, h5py.HardLink) and isinstance(item := file[name], h5py.Dataset):
            if item.external or item.is_virtual:
                raise Error(f"{path} keeps {name!r} in another file", help)
            datasets[name] = item
    return datasets


def require_written(path: Path, dataset: Any, help: str) -> None:
    """Refuse an HDF5 dataset that was not written in full, for which HDF5 would make up zeros."""
    if dataset.chunks:
        counts = (-(-size // n) for size, n in zip(dataset.shape, dataset.chunks, strict=True))
        is_written = dataset.id.get_num_chunks() >= math.prod(counts)
    else:
        is_written = not dataset.size or dataset.id.get_storage_size() > 0
    if not is_written:
        raise Error(f"{path} is incomplete: part of {dataset.name!r} was never written", help)
