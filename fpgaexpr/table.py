"""Tables for the terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return aligned columns, with numbers to the right and a dash for None."""
    columns = []
    for title, *values in zip(header, *rows, strict=True):
        cells = [title, *map(cell, values)]
        numeric = any(isinstance(value, int | float) for value in values)
        width = max(map(len, cells))
        columns.append([text.rjust(width) if numeric else text.ljust(width) for text in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def cell(value: object) -> str:
    """Return one value as text. Control characters are escaped, since names come from
    model files."""
    if isinstance(value, float):
        return f"{value:.4g}"
    if type(value) is int:
        return f"{value:,}"
    text = "-" if value is None else str(value)
    return text if text.isprintable() else repr(text)
