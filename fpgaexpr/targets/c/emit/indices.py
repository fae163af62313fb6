"""Indices as C."""

from __future__ import annotations

from collections.abc import Callable

from ....ir import Affine, Axis, Load
from ....ir.load import Index


def affine_text(value: Affine, variable: Callable[[Axis], str]) -> str:
    """With the longest step first."""
    terms = sorted(value.terms, key=lambda term: -abs(term[1]))
    named = tuple((Axis(variable(axis), axis.size), step) for axis, step in terms)
    return str(Affine(named, value.offset)).replace("*", " * ")


def reach(value: Affine) -> int:
    """No partial sum of the printed index is larger."""
    return abs(value.offset) + sum(abs(step) * axis.size for axis, step in value.terms)


def inside(load: Load, position: Callable[[Index], str]) -> str:
    """The condition under which a load that overhangs reads its source."""
    tests = []
    for index, size in ((load.index[d], load.view[d]) for d in load.overhangs):
        at = position(index)
        tests += [f"{at} >= 0"] * (index.low < 0) + [f"{at} < {size}"] * (index.high >= size)
    return " && ".join(tests)
