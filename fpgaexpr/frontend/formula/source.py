"""Formula text, and errors that point into it."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ...errors import Error

_MOST_CHARACTERS = 1 << 31


@dataclass(frozen=True)
class Source:
    """The text of a file, or an excerpt of it, with what is needed to locate errors."""

    path: str
    text: str
    parent: Source | None = None  # for an excerpt, the text that it was taken from
    start: int = 0  # for an excerpt, its offset in that text

    @staticmethod
    def read(path: Path | zipfile.Path) -> Source:
        """Read a UTF-8 file, which may lie in a zip archive."""
        try:
            if isinstance(path, Path):
                size = path.stat().st_size
            else:
                size = path.root.getinfo(path.at).file_size
            if size > _MOST_CHARACTERS:
                raise Error(f"{path} is larger than the limit of {_MOST_CHARACTERS >> 30} GiB")
            return Source(str(path), path.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError as error:
            raise Error(f"{path} is not UTF-8 text", "save it as UTF-8") from error
        except (OSError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            reason = getattr(error, "strerror", None) or error
            raise Error(f"cannot read {path}: {reason}") from error

    def excerpt(self, start: int, text: str) -> Source:
        """Return a source for `text`, whose errors point into this one from offset `start`."""
        return Source(self.path, text, self, start)

    def error(self, at: int, message: str, help: str | None = None) -> Error:
        """Return an error that gives the file, line and column of the offset `at`."""
        if self.parent:
            return self.parent.error(self.start + at, message, help)
        line, column = self.text.count("\n", 0, at) + 1, at - self.text.rfind("\n", 0, at)
        return Error(f"{self.path}:{line}:{column}: {message}", help)


class Fault(Exception):
    """A message and optional help, raised by code that does not know the place in the text."""


@contextmanager
def locating_faults(source: Source, at: int) -> Iterator[None]:
    """Turn a `Fault` in the body into an error that points at the offset `at`."""
    try:
        yield
    except Fault as fault:
        raise source.error(at, *fault.args) from None
