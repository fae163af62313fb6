"""Prints affine indices, and the tests that keep them within bounds."""

from __future__ import annotations

from collections.abc import Callable

from ....ir import Affine, Axis, Load
from ....ir.load import Index


def affine_text(value: Affine, variable: Callable[[Axis], str]) -> str:
    """Print an index with its longest step first. `variable` names each axis."""
    terms = sorted(value.terms, key=lambda term: -abs(term[1]))
    named = tuple((Axis(variable(axis), axis.size), step) for axis, step in terms)
    return str(Affine(named, value.offset)).replace("*", " * ")


def index_bound(value: Affine) -> int:
    """Return a bound on the magnitude of every partial sum of a printed index."""
    return abs(value.offset) + sum(abs(step) * axis.size for axis, step in value.terms)


def in_bounds_condition(load: Load, position: Callable[[Index], str]) -> str:
    """Return the condition under which a padded load reads its source, and not its fill."""
    tests = []
    for index, size in ((load.index[d], load.view[d]) for d in load.padded_dimensions):
        at = position(index)
        if index.low < 0:
            tests.append(f"{at} >= 0")
        if index.high >= size:
            tests.append(f"{at} < {size}")
    return " && ".join(tests)
