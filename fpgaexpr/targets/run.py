"""What running a folder of generated code yields, on any target."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..ir import Array


@dataclass(frozen=True, eq=False)
class Run:
    outputs: tuple[Array, ...]  # stored values, each (rows, *shape)
    # On request: inner values by name, each (rows, size), in the lowered program's element order.
    probes: Mapping[str, Array] = field(default_factory=dict)
    measured: Mapping[str, int] = field(default_factory=dict)  # such as interval and latency
