"""Identifiers that are safe, and the same, in every generated language."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable

from .load import Table
from .program import Program

# No keyword of C, C++, Verilog or the formula language ends like this, so none needs listing.
VALUE_NAME = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*_(in|out)")
_LONGEST_STEM, _LONGEST_NAME = 32, 48  # some identifiers join two stems


def identifier(text: str) -> str:
    """Turn any text into lower-case ASCII words joined by underscores. It may be a keyword."""
    words = "_".join(re.findall("[a-z0-9]+", text.lower()))[-_LONGEST_STEM:].strip("_")
    return words if words[:1].isalpha() else f"layer{words}"


def shorten(name: str) -> str:
    """Keep the start of a long name, and end it with a digest, so that it stays distinct."""
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[: _LONGEST_NAME - 9].rstrip('_')}_{zlib.crc32(name.encode()):08x}"


def stem(name: str) -> str:
    """Return a value's name without its ending, `_in` or `_out`."""
    return re.sub("_(in|out)$", "", name)


def sanitise_comment(text: str) -> str:
    """Make the user's text safe to put in a comment of any generated language.

    Each character that could end the comment, continue it or start a directive becomes an
    underscore.
    """
    return re.sub(r"[^A-Za-z0-9_.,:()\[\]+=<> -]", "_", text)


class Namer:
    """A source of identifiers that differ from each other and from those already `taken`."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def input(self, hint: str) -> str:
        """Return a new name for an input, made from any text and ending in `_in`."""
        return self.fresh(identifier(hint).removesuffix("_in"), "_in")

    def value(self, hint: str) -> str:
        """Return a new name for a computed value, made from any text and ending in `_out`."""
        return self.fresh(identifier(hint).removesuffix("_out"), "_out")

    def derived(self, name: str, role: str) -> str:
        """Return a new name for a value that is made from the value `name`, and plays `role`."""
        return self.value(f"{stem(name)}_{role}")

    def fresh(self, start: str, suffix: str = "") -> str:
        """Return `start + suffix`, with a number between the two if that name is taken."""
        name = start + suffix
        while name in self._taken:
            self._counts[start] = self._counts.get(start, 1) + 1
            name = f"{start}_{self._counts[start]}{suffix}"
        self._taken.add(name)
        return name


def table_names(program: Program) -> dict[Table, str]:
    """Return a distinct identifier for each table. Prefix it wherever keywords matter."""
    namer = Namer(program.names())
    return {table: namer.fresh(identifier(table.name)) for table in program.tables()}
