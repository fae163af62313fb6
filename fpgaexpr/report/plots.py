"""Lays out the SVG figures, which the templates then draw."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..ir import Program
from .overview import chain_depths, format_shape

_BOX_PITCH = (190, 66)


@dataclass(frozen=True)
class Scale:
    """Maps values onto 0..1, with round numbers as ticks."""

    low: float
    high: float
    logarithmic: bool = False

    @staticmethod
    def around(values: Sequence[float], logarithmic: bool = False) -> Scale:
        """Return a scale with a margin around the values. It is logarithmic only if they span a
        decade."""
        logarithmic = logarithmic and min(values) > 0 and max(values) >= 10 * min(values)
        low, high = (math.log10(v) if logarithmic else v for v in (min(values), max(values)))
        margin = 0.06 * (high - low) or 0.1 * abs(high) or 1
        return Scale(low - margin, high + margin, logarithmic)

    def __call__(self, value: float) -> float:
        value = math.log10(value) if self.logarithmic else value
        return (value - self.low) / (self.high - self.low)

    @property
    def ticks(self) -> list[float]:
        span = self.high - self.low
        if self.logarithmic and span < 3:
            decades = range(math.floor(self.low), math.ceil(self.high))
            return [v for d in decades for k in (1, 2, 5) if 0 <= self(v := k * 10.0**d) <= 1]
        unit = 10.0 ** math.floor(math.log10(span / 6))
        step = next(unit * k for k in (1, 2, 5, 10) if span / (unit * k) <= 6)
        step = math.ceil(step) if self.logarithmic else step
        marks = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [10.0 ** (k * step) if self.logarithmic else k * step for k in marks]


@dataclass(frozen=True)
class Box:
    """One input or stage in the drawing, with the position of its centre."""

    name: str
    title: str
    detail: str
    x: float
    y: float
    is_input: bool


@dataclass(frozen=True)
class Drawing:
    """The boxes and the arrows of a program's graph."""

    width: float
    height: float
    boxes: list[Box]
    edges: list[tuple[Box, Box]]


def stage_graph(program: Program) -> Drawing:
    """Lay out the stages with one row for each level, so those side by side can run in parallel."""
    level, rows = chain_depths(program), defaultdict(list)
    for source in program.sources:
        rows[0].append((source.name, source.title, format_shape(source.shape)))
    for node in program.nodes:
        shape = format_shape(program.values[node.writes[0]].shape)
        rows[level[node.name]].append((node.name, node.layer.name, f"{node.layer.kind} {shape}"))
    across, down = _BOX_PITCH
    width = across * (max(map(len, rows.values())) + 0.5)
    boxes = {}
    for depth, row in rows.items():
        for place, (name, title, detail) in enumerate(row):
            x = width / 2 + across * (place - (len(row) - 1) / 2)
            boxes[name] = Box(name, title, detail, x, down * (depth + 0.5), depth == 0)
    writer = boxes | {name: boxes[node.name] for node in program.nodes for name in node.writes}
    edges = [(writer[name], boxes[node.name]) for node in program.nodes for name in node.reads]
    return Drawing(width, down * (max(rows) + 1), list(boxes.values()), edges)
