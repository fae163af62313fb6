"""Leaves out the zeros of a banded matrix, such as a mel filter bank.

Each row of such a matrix is zero outside one run of columns. Neighbouring rows form a *group*,
whose runs all fit a window that moves by a fixed stride from row to row. A group is then one stage
with affine indices, like a convolution whose weights are not shared.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..ir import Affine, Array, Axis, Expr, Load, Program, Stage, Type
from ..ir.domain import gather
from ..ir.expr import element, load, select_by_position, substitute
from ..ir.load import Table
from ..ir.match import sum_of_products
from ..ir.names import Namer

_FEWEST_WEIGHTS, _MOST_ROWS = 256, 1024  # of a matrix that is worth searching
_LEAST_SAVING = 2  # the factor by which the groups must be cheaper than the whole matrix
# A stage of its own is taken to cost as much as this many weights, or this share of those in use.
_STAGE_WEIGHTS, _STAGE_SHARE = 24, 1 / 12


@dataclass(frozen=True)
class _Group:
    """Rows of a matrix, of which the `i`th uses `width` columns from `start + i * stride` on."""

    rows: range
    start: int
    stride: int
    width: int


def skip_zero_bands(program: Program) -> Program:
    """Split each product with a banded matrix into a stage for each group, and one to join them."""
    namer = Namer(program.names())
    return program.map_stages(lambda stage: _split_stage(stage, namer))


def _split_stage(stage: Stage, namer: Namer) -> list[Stage]:
    if len(stage.reductions) != 1 or len(stage.reduce_axes) != 1:
        return [stage]
    total, column = stage.reductions[0], stage.reduce_axes[0]
    factors = sum_of_products(total, Type.REAL, lambda factor: factor.reads_table)
    if factors is None or len(own := factors[0].axes - {column}) != 1 or own & factors[1].axes:
        return [stage]
    (row,), (weight, operand), table = own, factors, factors[0].load.source
    assert isinstance(table, Table)
    if column not in weight.axes or row.size * column.size < _FEWEST_WEIGHTS:
        return [stage]
    matrix = gather(weight.load, table.data[None], [row, column])[0]
    groups = _find_groups(matrix != 0)
    if not groups:
        return [stage]

    stages: list[Stage] = []
    parts: list[Expr] = []
    for group in groups:
        i, k = Axis(row.name, len(group.rows)), Axis(column.name, group.width)
        columns = group.start + group.stride * np.arange(i.size)[:, None] + np.arange(k.size)
        kept = Table(table.name, np.take_along_axis(matrix[group.rows], columns, 1), Type.REAL)
        window = substitute(operand, {column: Affine.of(i) * group.stride + k + group.start})
        axes = tuple(i if axis == row else axis for axis in stage.axes)
        value = total.with_args([element(kept, i, k) * window])
        stages.append(Stage(namer.derived(stage.name, "bands"), axes, (k,), value, stage.layer))
        at = [Affine.of(a) - (group.rows.start if a == row else 0) for a in stage.axes]
        parts.append(load(Load.of(stages[-1].name, stages[-1].shape, at), Type.REAL))
    joined = select_by_position(row, [group.rows.stop for group in groups], parts)
    return [*stages, replace(stage.replace_nodes({total: joined}), reduce_axes=())]


def _find_groups(used: Array) -> list[_Group]:
    """Return the cheapest groups that cover the weights in use, or none if they save too little.

    This is dynamic programming over where each group starts.
    """
    count, columns = used.shape
    is_empty = ~used.any(1)
    starts = np.where(is_empty, np.inf, used.argmax(1))
    stops = np.where(is_empty, -np.inf, columns - used[:, ::-1].argmax(1))
    spanned = (stops - starts)[~is_empty].sum()
    if count > _MOST_ROWS or not 0 < spanned * _LEAST_SAVING <= used.size:
        return []
    penalty = max(_STAGE_WEIGHTS, _STAGE_SHARE * spanned)
    strides = np.unique([0, *np.diff(starts[~is_empty]).clip(0)]).astype(int)[:, None]
    costs = np.full(count + 1, np.inf)  # of covering the rows before each position
    costs[0] = 0
    last: dict[int, _Group] = {}
    for first in range(count):
        # These are by stride, and by the group's last row.
        moved = strides * np.arange(count - first)
        low = np.minimum.accumulate(starts[first:] - moved, 1)
        high = np.maximum.accumulate(stops[first:] - moved, 1)
        width = np.maximum(high - low, 1)
        fits = (low >= 0) & (high + moved <= columns)  # each window lies inside the matrix
        width = np.where(fits & (high > low) | (moved == 0), width, np.inf)
        totals = costs[first] + penalty + width.min(0) * np.arange(1, count - first + 1)
        for n in np.flatnonzero(totals < costs[first + 1 :]).tolist():
            best, stop = width[:, n].argmin(), first + n + 1
            start = int(low[best, n]) if np.isfinite(low[best, n]) else 0
            costs[stop] = totals[n]
            last[stop] = _Group(range(first, stop), start, strides[best, 0], int(width[best, n]))
    if costs[-1] * _LEAST_SAVING > used.size:
        return []
    groups = [last[count]]
    while groups[0].rows.start:
        groups.insert(0, last[groups[0].rows.start])
    return groups
