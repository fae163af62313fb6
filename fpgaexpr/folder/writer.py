"""Writes a folder whole or not at all, and never over the user's own work."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from hashlib import sha256
from pathlib import Path

from ..errors import Error

# What was written, as `sha256sum` prints it. This is how a later run tells the user's edits apart.
CHECKSUMS = "fpgaexpr.sha256"
_SCRATCH = ".fpgaexpr-"
# In the scratch folder while files are being swapped: the checksums of the old ones and the new.
_JOURNAL = "swapping"
_HOUSEKEEPING = {".git", ".gitattributes", ".gitignore", ".gitkeep", ".DS_Store"}


def write_folder(folder: Path, files: Mapping[str, str | bytes], force: bool = False) -> None:
    """Replace an earlier output. Added files stay, and only `force` replaces edited ones."""
    try:
        ours = untouched_files(folder)
        lost = sorted(_in_the_way(folder, files, ours))
        if lost and not force:
            raise Error(
                f"{folder} holds files that were edited or added since it was written, and that "
                f"would be replaced: {', '.join(lost[:8])}",
                help="move them away, choose another folder, or replace them with --force",
            )
        _replace(folder, files, ours - files.keys())
    except OSError as error:
        raise Error(f"cannot write {folder}: {error.strerror}") from None


def untouched_files(folder: Path) -> set[str]:
    """Return the files of an earlier output that are as it left them. Refuse a folder that fpgaexpr
    did not write."""
    if not folder.exists():
        return set()
    if not folder.is_dir():
        raise Error(f"{folder} is a file", help="name a new or empty folder")
    if not (listing := _listing(folder)) and not (folder / CHECKSUMS).is_file():
        names = (entry.name for entry in folder.iterdir())
        if all(name.startswith(_SCRATCH) or name in _HOUSEKEEPING for name in names):
            return set()
        raise Error(
            f"{folder} is not empty, and fpgaexpr did not write it",
            help="name a new or empty folder",
        )
    lines = set(listing.splitlines())
    listed = {line.partition("  ")[2] for line in lines}
    return {
        name
        for name, entry in _entries(folder)
        if name in listed and f"{_stored_digest(entry)}  {name}" in lines
    }


def is_half_written(folder: Path) -> bool:
    """Return whether a write was killed while it swapped files, and left some of each output."""
    return bool(_journals(folder))


def _journals(folder: Path) -> list[Path]:
    return list(folder.glob(f"{_SCRATCH}*/{_JOURNAL}"))


def _listing(folder: Path) -> str:
    """Return the checksums of all that was written, or that a killed write was about to write."""
    paths = filter(Path.is_file, (folder / CHECKSUMS, *_journals(folder)))
    return "".join(path.read_text("utf-8", "replace") + "\n" for path in paths)


def _encoded(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def _stored_digest(entry: os.DirEntry[str]) -> str | None:
    if not entry.is_file(follow_symlinks=False):
        return None
    with open(entry.path, "rb") as file:
        return sha256(file.read()).hexdigest()


def _entries(folder: Path | str, prefix: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield everything below a folder, with its relative name. Links are not followed."""
    for entry in list(os.scandir(folder)) if os.path.isdir(folder) else ():
        yield prefix + entry.name, entry
        if entry.is_dir(follow_symlinks=False):
            yield from _entries(entry.path, f"{prefix}{entry.name}/")


def _in_the_way(folder: Path, files: Mapping[str, str | bytes], ours: set[str]) -> Iterator[str]:
    """Yield the user's files that stand where a different file or a folder is to go."""
    parents = {parent.as_posix() for name in _parents(files) for parent in Path(name, "_").parents}
    for name, entry in _entries(folder):
        if name in files and name not in ours:
            taken = _stored_digest(entry) != sha256(_encoded(files[name])).hexdigest()
        else:
            taken = name in parents and not entry.is_dir(follow_symlinks=False)
        if taken:
            yield name


def _parents(names: Iterable[str]) -> set[str]:
    return {name.rpartition("/")[0] for name in names}


def _write_all(folder: Path, files: Mapping[str, str | bytes]) -> None:
    """Write the files and their checksums. The loop avoids pathlib, which is slow for a paceval
    folder with a file for every neuron."""
    for parent in _parents(files):
        (folder / parent).mkdir(parents=True, exist_ok=True)
    listing = []
    for name in sorted(files):
        content = _encoded(files[name])
        with open(f"{folder}/{name}", "wb") as file:
            file.write(content)
        listing.append(f"{sha256(content).hexdigest()}  {name}\n")
    (folder / CHECKSUMS).write_bytes("".join(listing).encode())


def _replace(folder: Path, files: Mapping[str, str | bytes], stale: set[str]) -> None:
    """Write beside the old files, then swap by renaming. Any failure undoes every step, and
    after a kill the journal tells the next write which files are its own."""
    with ExitStack() as undo:
        for missing in [p for p in (folder, *folder.parents) if not p.exists()][::-1]:
            undo.callback(_remove_if_empty, missing)
            missing.mkdir(exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=folder))
        undo.callback(shutil.rmtree, scratch, ignore_errors=True)
        _write_all(scratch / "new", files)
        journal = _listing(folder) + _listing(scratch / "new")
        (scratch / _JOURNAL).write_text(journal, "utf-8")

        arrivals = list(_arrivals(scratch / "new", folder))
        replaced = [target for _, target in arrivals if os.path.lexists(target)]
        leaving = replaced + [folder / name for name in stale]
        departures = [(path, scratch / str(i)) for i, path in enumerate(leaving)]
        for source, target in departures + arrivals:
            undo.callback(_move_back, target, source)
            source.rename(target)
        undo.pop_all()
    for leftover in folder.glob(f"{_SCRATCH}*"):  # this write's, and those of any that were killed
        shutil.rmtree(leftover, ignore_errors=leftover != scratch)
    for parent in sorted(
        {p for name in _parents(stale) for p in Path(name, "_").parents}, reverse=True
    ):
        _remove_if_empty(folder / parent)


def _arrivals(new: Path, folder: Path) -> Iterator[tuple[Path, Path]]:
    """Yield the fewest renames that merge one tree into another."""
    for entry in new.iterdir():
        target = folder / entry.name
        if entry.is_dir() and target.is_dir() and not target.is_symlink():
            yield from _arrivals(entry, target)
        else:
            yield entry, target


def _move_back(target: Path, source: Path) -> None:
    if not os.path.lexists(source):
        target.rename(source)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
