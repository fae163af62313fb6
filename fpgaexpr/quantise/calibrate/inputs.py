"""Recognises the quantisers that an already quantised model applies to its own inputs."""

from __future__ import annotations

import numpy as np

from ...ir import Array, Input, Op, Program, Stage
from ...ir.match import is_static
from ...lowered import Encoding
from ...passes.forests import split_limits
from ..analysis.expressions import all_integers, constant_value, peel_affine
from ..analysis.structure import Structure
from ..choices import FixedFormat

MOST_LEVELS = 1 << 16  # a quantiser with more is only a cast to a wide integer type
_SIGN_SCALE = 2.0**-60  # of an input that is compared with zero: every other value saturates


def clamps_itself(model: Program, name: str) -> bool:
    """Return whether only the model's own quantisers or trees read an input, which need no more."""
    if split_limits(model, name) is not None:
        return True
    readers = [stage for stage in model.stages() if name in stage.reads]
    grids = [_match_quantiser(stage) for stage in readers]
    return all(g is not None and np.all(g.high - g.low < MOST_LEVELS) for g in grids)


def on_own_levels(model: Program, name: str, rows: Array) -> Array:
    """Return the rows with each value near a rounding tie moved onto the level that float32 gives.

    This applies where one quantiser alone reads the input. The model's runtime divides in float32,
    and afterwards every number format takes the same level as it does.
    """
    readers = [node for node in model.nodes if name in node.reads]
    if len(readers) != 1 or name in model.sinks or not isinstance(stage := readers[0], Stage):
        return rows
    only_rounds = stage.value.op is Op.TO_INT and set(stage.reads) == {name}
    grid = _match_quantiser(stage) if only_rounds else None
    if grid is None or grid.scale.size > 1 or np.any(grid.high - grid.low >= MOST_LEVELS):
        return rows
    encoding = Encoding("int16", grid.scale.reshape(()))
    if not encoding.divides_in_float32 or not all_integers(grid.zero_point):
        return rows
    with np.errstate(invalid="ignore"):
        levels = encoding.nearest(rows)
        is_near_tie = np.abs(rows.astype(np.float64) / encoding.scale - levels) > 0.499
        is_moved = is_near_tie & (np.abs(levels) <= MOST_LEVELS)
    return np.where(is_moved, levels * encoding.scale, rows) if is_moved.any() else rows


def known_limits(
    structure: Structure, source: Input
) -> tuple[tuple[Array, Array] | None, FixedFormat | None]:
    """Return the limits beyond which the model cannot tell inputs apart, and a lossless format.

    The limits are known if the input is an integer, or if only quantisers read it. The format is
    known if there is just one quantiser, with one scale. What is not known is None.
    """
    if source.low is not None and source.high is not None:
        return (source.low, source.high), None
    grids = [_match_quantiser(stage) for stage, _ in structure.reads(source.name)]
    found = [grid for grid in grids if grid is not None]
    if not found or len(found) < len(grids):
        return None, None
    ends = [grid.decode(end) for grid in found for end in (grid.low, grid.high)]
    limits = np.array(min(end.min() for end in ends)), np.array(max(end.max() for end in ends))
    if all(np.all(grid.scale == _SIGN_SCALE) for grid in found):
        limits = np.array(-1.0), np.array(1.0)  # only the sign counts, so any size stands for all
    grid = found[0]
    if len(found) > 1 or any(x.size > 1 for x in grid.arrays) or not all_integers(grid.zero_point):
        return limits, None
    return limits, FixedFormat.of(
        grid.scale.item(), *(round(float(x.item())) for x in grid.arrays[1:])
    )


def _match_quantiser(stage: Stage) -> FixedFormat | None:
    """Return the format of a stage that only rounds or thresholds one value, or else None.

    Its zero point need not be an integer.
    """
    root = stage.value
    if root.op is Op.TO_INT:
        rounded, gain, zero = peel_affine(stage, root.args[0])
        if rounded.op is Op.ROUND and np.all(gain == 1):
            inner, gain, offset = peel_affine(stage, rounded.args[0])
            if inner.reads_value and np.all(gain > 0):
                return FixedFormat.of(1 / gain, offset + zero, *root.limits)
    if root.op is Op.SELECT and root.args[0].op is Op.LT and all(map(is_static, root.args[1:])):
        left, right = root.args[0].args
        inner, gain, offset = peel_affine(stage, left)
        if inner.reads_value and is_static(right) and np.all(gain > 0):
            threshold = (constant_value(stage, right) - offset) / gain
            if not threshold.any():
                return FixedFormat.of(_SIGN_SCALE, 0, -1, 1)
            # Rounding changes level halfway, and the threshold itself counts as above.
            just_below = threshold - np.abs(threshold) * 2.0**-22
            return FixedFormat.of(2 * np.abs(just_below), threshold < 0, 0, 1)
    return None
