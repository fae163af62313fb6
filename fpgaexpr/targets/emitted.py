"""What every back end is given, and what it returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..ir import Array


@dataclass(frozen=True, eq=False)
class Vectors:
    """Stored inputs and the stored outputs that they must give, each `(rows, *shape)`."""

    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...]


@dataclass(frozen=True, eq=False)
class Emitted:
    files: Mapping[str, str | bytes]  # by relative path: sources, vectors, bench and Makefile
    top: str
    sources: tuple[str, ...]
    manifest: Mapping[str, Any] = field(default_factory=dict)  # the target's own keys
    usage: str = ""  # Markdown for the folder's README
    cost: tuple[tuple[str, str], ...] = ()  # the summary's rows: what, and how much
    warnings: tuple[str, ...] = ()
