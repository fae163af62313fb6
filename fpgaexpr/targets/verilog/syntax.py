"""Small pieces of Verilog syntax, as unchecked text."""

from __future__ import annotations

from collections.abc import Iterable

_LIST_COLUMNS = 92  # leaves space for the indentation within 100 columns


def vector(width: int) -> str:
    """Return the range that declares a signal of this width. A single bit needs none."""
    return f"[{width - 1}:0] " if width > 1 else ""


def part_select(name: str, low: int, width: int) -> str:
    """Return the text that selects `width` bits of a signal, from bit `low` upwards."""
    return f"{name}[{low}]" if width == 1 else f"{name}[{low + width - 1}:{low}]"


def concatenation(parts: Iterable[str]) -> str:
    """Return the text that concatenates the parts, which are given least significant first."""
    listed = list(parts)[::-1]
    if len(listed) == 1:
        return listed[0]
    lines = wrap_list(listed)
    return f"{{{', '.join(listed)}}}" if len(lines) <= 2 else "\n".join(["{", *lines, "}"])


def wrap_list(items: Iterable[str]) -> list[str]:
    """Lay a comma-separated list out as indented lines, without breaking any item."""
    lines = [""]
    for item in items:
        if lines[-1] and len(lines[-1]) + len(item) > _LIST_COLUMNS:
            lines.append("")
        lines[-1] += f" {item},"
    lines[-1] = lines[-1].removesuffix(",")
    return [f" {line}" for line in lines]
