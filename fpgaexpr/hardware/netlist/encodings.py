"""In hardware a float is its encoding, held as a signed integer so that it fits NumPy's int64."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from ...floats import expand_functions
from ...ir import Array, Program, Scan, Stage, Type
from ...ir.evaluate import evaluate_stage
from ...ir.intervals import Interval, Intervals, prove_intervals
from .graph import Range


def to_encodings(values: ArrayLike, type: Type) -> Array:
    """Return values of `type` as int64: integers unchanged, and floats as their encodings."""
    array = np.asarray(values, type.dtype)
    return array.view(f"i{array.itemsize}").astype(np.int64)


def from_encodings(values: Array, bits: int) -> Array:
    """Return the floats of `bits` bits that have these encodings."""
    return values.astype(f"i{bits // 8}").view(f"f{bits // 8}")


def tabulate(stage: Stage) -> Array:
    """Evaluate a stage that reads only constants, and return its encoded values."""
    return to_encodings(
        evaluate_stage(replace(stage, value=expand_functions(stage.value)), {}, 1), stage.type
    )


def encoding_range(type: Type) -> Range:
    """Return the range of a float type's encodings, as signed integers."""
    half = 1 << (8 * type.dtype.itemsize - 1)
    return -half, half - 1


def wire_intervals(program: Program) -> Intervals:
    """Return the proved intervals, with the range of its encodings for each float value."""
    found, pending = prove_intervals(program), [program]
    for each in pending:
        pending += [node.step for node in each.nodes if isinstance(node, Scan)]
        for name, value in each.values.items():
            if value.type is not Type.INT:
                found.values[name] = Interval.of(*encoding_range(value.type))
    return found
