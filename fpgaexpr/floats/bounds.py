"""Guaranteed ranges of a real program's outputs, by interval arithmetic that rounds outward."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np

from ..errors import Error
from ..ir import Affine, Array, Expr, Op, Program, Stage, Type
from ..ir.arithmetic import operate
from ..ir.evaluate import at_point, leaf_values
from ..ir.expr import COMPARISONS, FUNCTIONS, is_reduction, substitute, walk
from ..ir.unroll import unroll_scans

Range = tuple[Array, Array]

_EPSILON = 2.0**-52
_LIBRARY_ERROR = 32 * _EPSILON  # allowed to NumPy's and SciPy's functions, which keep to a few ulp
_ELEMENTS_AT_ONCE = 1 << 20
_EXACT = (Op.NEG, Op.MIN, Op.MAX, Op.FLOOR, Op.ROUND, Op.LT, Op.LE)
_CODOMAINS = {
    **dict.fromkeys([Op.TANH, Op.ERF, Op.SIN, Op.COS], (-1, 1)),
    **dict.fromkeys([Op.EXP, Op.SQRT], (0, math.inf)),
    Op.SIGMOID: (0, 1),
}
_DOMAIN_STARTS = {Op.SQRT: 0, Op.LOG: 0, Op.LOG1P: -1}


def bound_outputs(
    program: Program, lows: Sequence[Array], highs: Sequence[Array]
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    """Return the lowest and the highest value of each output, for inputs in `lows..highs`.

    The limits of each input are arrays that broadcast to its shape. The bounds hold for the exact
    result and for its evaluation in float64, unless that is NaN.
    """
    ranges: dict[str, Array] = {}  # the two ends, as a batch of two rows
    for source, *ends in zip(program.sources, lows, highs, strict=True):
        name = source.title
        try:
            low, high = (np.broadcast_to(np.asarray(end, float), source.shape) for end in ends)
        except ValueError as error:
            raise Error(f"the bounds of input {name!r} do not fit {source.shape}") from error
        if not np.all(low <= high):
            raise Error(f"a bound of input {name!r} is NaN, or the lower one is above the upper")
        ranges[source.name] = np.stack([low, high])
    stages = {stage.name: stage for stage in unroll_scans(program).stages()}
    may_be_nan: set[str] = set()
    with np.errstate(all="ignore"):
        for name, stage in stages.items():
            if may_be_nan.intersection(stage.reads):
                may_be_nan.add(name)
            ranges[name] = _bound_stage(
                stage, ranges, stages, _StageArithmetic(stage.name, may_be_nan)
            )
    found = [ranges[output.source].reshape(2, *output.shape) for output in program.outputs]
    return tuple(ends[0, ...] for ends in found), tuple(ends[1, ...] for ends in found)


def _bound_stage(
    stage: Stage,
    ranges: Mapping[str, Array],
    stages: Mapping[str, Stage],
    operation: _StageArithmetic,
) -> Array:
    """Return the lower and upper bounds of a stage as two rows, given those of what it reads."""
    known = {}
    for node in walk(stage.value):
        if not node.args:
            ends = leaf_values(node, stage, ranges).astype(float, copy=False)
            known[node] = ends[:1], ends[-1:]
    for node in stage.reductions:
        known[node] = _bound_reduction(node, stage, known, operation)
    for node in walk(stage.value, stop=is_reduction):
        if node not in known:
            known[node] = operation(node, [known[arg] for arg in node.args])
            if _is_softmax_quotient(node, stage, stages):
                known[node] = _clip(known[node], 0, 1 + _EPSILON)
    shape = (1, *stage.shape) + (1,) * len(stage.reduce_axes)
    both = np.concatenate([np.broadcast_to(end, shape) for end in known[stage.value]])
    return both.reshape(2, *stage.shape)


def _is_softmax_quotient(node: Expr, stage: Stage, stages: Mapping[str, Stage]) -> bool:
    """Return whether the node is an exponential over a sum that includes it, so lies in 0..1.

    Plain interval arithmetic would miss that, since it takes the two as independent.
    """
    if node.op not in (Op.DIV, Op.MUL) or not node.args[1].reads_value:
        return False
    part, read = node.args[0], node.args[1].load
    total = stages.get(str(read.source))
    if not total or len(total.reductions) != 1 or len(total.reduce_axes) != 1:
        return False
    (summed,), (axis,) = total.reductions, total.reduce_axes
    indices = [index for index in read.index if isinstance(index, Affine)]
    if total.value is not (summed if node.op is Op.DIV else 1.0 / summed) or read.padded_dimensions:
        return False
    if summed.op is not Op.SUM or read.view != total.shape or not read.is_affine:
        return False
    source = stages.get(str(part.load.source)) if part.reads_value else None
    positive = (source.value if source and not part.load.padded_dimensions else part).op is Op.EXP
    binding = dict(zip(total.axes, indices, strict=True))
    return positive and any(
        substitute(summed.args[0], {**binding, axis: own}) is part
        for own in stage.axes
        if own.size == axis.size
    )


def _bound_reduction(
    node: Expr, stage: Stage, known: Mapping[Expr, Range], operation: _StageArithmetic
) -> Range:
    """Bound a reduction, stepping through as many leading axes as memory requires."""
    first, sizes = 1 + len(stage.axes), [axis.size for axis in stage.reduce_axes]
    stepped = len(sizes) if node.op is Op.PRODUCT else 0
    while stepped < len(sizes) and math.prod([*stage.shape, *sizes[stepped:]]) > _ELEMENTS_AT_ONCE:
        stepped += 1
    rest = tuple(range(first + stepped, first + len(sizes)))
    combine = {Op.LARGEST: np.maximum, Op.SMALLEST: np.minimum}.get(node.op, np.add)
    totals: list[Array] = []
    for point in np.ndindex(*sizes[:stepped]):
        here: dict[Expr, Range] = {}
        for part in walk(node.args[0]):
            if part.args:
                here[part] = operation(part, [here[arg] for arg in part.args])
            else:
                low, high = (at_point(end, first, point) for end in known[part])
                here[part] = low, high
        low, high = here[node.args[0]]
        if node.op is Op.PRODUCT:
            if totals:
                low, high = _corners(Op.MUL, [(totals[0], totals[1]), (low, high)])
            totals = [low, high]
            continue
        if node.op is Op.SUM:
            # Summing n terms in any order errs by less than n * epsilon times their magnitudes.
            low, high = _widen((low, high), (math.prod(sizes) + 2) * _EPSILON)
        shape = (1, *stage.shape, *[1] * stepped, *sizes[stepped:])
        ends = [combine.reduce(np.broadcast_to(x, shape), rest, keepdims=True) for x in (low, high)]
        totals = list(map(combine, totals, ends)) if totals else ends
    operation.note_infinities(totals)
    return _nan_to_unbounded((totals[0], totals[1]))


@dataclass(frozen=True)
class _StageArithmetic:
    """Interval arithmetic for the stage `name`, which keeps track of possible NaNs.

    A range says nothing of NaN, which a comparison can turn into a number. So once a stage may hold
    one, its comparisons and those of its readers can go either way.
    """

    name: str
    may_be_nan: set[str]  # the names of such stages, shared by them all

    def __call__(self, node: Expr, args: Sequence[Range]) -> Range:
        low, high = _bound_operation(node, args)
        self.note_infinities([end for ends in (*args, (low, high)) for end in ends])
        if np.any(args[0][0] < _DOMAIN_STARTS.get(node.op, -math.inf)):
            self.may_be_nan.add(self.name)
        floats_to_integer = node.type is Type.INT and node.args[0].type is not Type.INT
        if floats_to_integer and self.name in self.may_be_nan:
            if node.op in COMPARISONS:
                return np.zeros_like(low), np.ones_like(high)
            if node.op is Op.TO_INT:
                return np.full_like(low, node.limits[0]), high
        return low, high

    def note_infinities(self, ends: Sequence[Array]) -> None:
        """Mark the stage if a bound is not finite, since infinities can make a NaN."""
        if self.name not in self.may_be_nan and not all(np.isfinite(end).all() for end in ends):
            self.may_be_nan.add(self.name)


def _bound_operation(node: Expr, args: Sequence[Range]) -> Range:
    """Bound one operation, allowing for the library's error, within the function's codomain."""
    low, high = _nan_to_unbounded(_raw_bounds(node, args))
    if node.op in FUNCTIONS:
        low, high = _widen((low, high), _LIBRARY_ERROR)
    if node.type is Type.INT:
        return np.ceil(low), np.floor(high)
    return _clip((low, high), *_CODOMAINS[node.op]) if node.op in _CODOMAINS else (low, high)


def _raw_bounds(node: Expr, args: Sequence[Range]) -> Range:
    """Bound one operation from its arguments' ranges. An end that is unknown may be NaN."""
    op, (low, high), (other_low, other_high) = node.op, args[0], args[-1]
    if op is Op.TO_FLOAT:
        return low, high
    if op is Op.ABS or (op is Op.MUL and node.args[0] is node.args[1]):
        size = np.maximum(np.maximum(low, -high), 0), np.maximum(-low, high)
        return size if op is Op.ABS else _clip(_corners(op, [size, size]), 0, math.inf)
    if op is Op.SELECT:
        always, never = (low > 0) | (high < 0), (low == 0) & (high == 0)
        pairs = list(zip(args[1], args[2], strict=True))
        return _hull([np.where(c, *pair) for pair in pairs for c in (always, ~never)])
    if op in (Op.EQ, Op.NE):
        certain = (low == other_high) & (high == other_low)
        possible = (low <= other_high) & (other_low <= high)
        return (1.0 * certain, 1.0 * possible) if op is Op.EQ else (1.0 - possible, 1.0 - certain)
    if op is Op.TO_INT:
        return _clip((np.trunc(low), np.trunc(high)), *node.limits)
    if op is Op.LOOKUP:
        return np.full_like(low, node.table.data.min()), np.full_like(low, node.table.data.max())
    if op in (Op.SHL, Op.SHR):
        scale = np.exp2(other_low), np.exp2(other_high)
        low, high = _corners(Op.MUL if op is Op.SHL else Op.DIV, [args[0], scale])
        return np.floor(low), np.floor(high)
    if op in (Op.SIN, Op.COS):
        crest = math.pi / 2 if op is Op.SIN else 0
        ends = _corners(op, args)
        trough, peak = (_may_contain(args[0], at, 2 * math.pi) for at in (crest + math.pi, crest))
        return np.where(trough, -1, ends[0]), np.where(peak, 1, ends[1])
    if op is Op.TAN:
        return _unbounded_where(_may_contain(args[0], math.pi / 2, math.pi), _corners(op, args))
    if op is Op.DIV:
        return _unbounded_where((other_low <= 0) & (other_high >= 0), _corners(op, args))
    if op is Op.POW:
        is_integer = (other_low == other_high) & (other_low == np.floor(other_low))
        middle = np.clip(0, low, high)
        ends = _hull([*_corners(op, args), *_corners(op, [(middle, middle), args[1]])])
        return _unbounded_where((low < 0) & ~(is_integer & ((other_low >= 0) | (high < 0))), ends)
    if op in (Op.AND, Op.OR, Op.XOR, Op.BIT_LENGTH, Op.TO_BITS, Op.FROM_BITS):
        natural = (low >= 0) & (other_low >= 0) & (op not in (Op.TO_BITS, Op.FROM_BITS))
        return _unbounded_where(~natural, (np.zeros_like(low), 2 * np.maximum(high, other_high)))
    if op in _DOMAIN_STARTS:
        args = [_clip(args[0], _DOMAIN_STARTS[op], math.inf)]
    return _corners(op, args)


def _corners(op: Op, args: Sequence[Range]) -> Range:
    """Bound an operation by trying every combination of its arguments' ends.

    That is sound if it is monotonic in each argument while the others are held. The bounds are then
    moved outward by one unit in the last place, unless the operation never rounds.
    """
    values = [np.asarray(operate(op, Type.REAL, *corner), float) for corner in product(*args)]
    if op is Op.MUL:
        values = [np.where(np.isnan(x), 0, x) for x in values]  # zero times an unbounded end
    low, high = _hull(values)
    return (low, high) if op in _EXACT else (np.nextafter(low, -np.inf), np.nextafter(high, np.inf))


def _hull(values: Sequence[Array]) -> Range:
    return reduce(np.minimum, values), reduce(np.maximum, values)


def _widen(ends: Range, relative_error: float) -> Range:
    """Move both ends outward by a fraction of their own magnitude."""
    low, high = ends
    up, down = 1 + relative_error, 1 - relative_error
    return low * np.where(low < 0, up, down), high * np.where(high < 0, down, up)


def _clip(ends: Range, lowest: float, highest: float) -> Range:
    return np.clip(ends[0], lowest, highest), np.clip(ends[1], lowest, highest)


def _unbounded_where(unbounded: Array, ends: Range) -> Range:
    return np.where(unbounded, -np.inf, ends[0]), np.where(unbounded, np.inf, ends[1])


def _nan_to_unbounded(ends: Range) -> Range:
    return np.fmax(ends[0], -np.inf), np.fmin(ends[1], np.inf)


def _may_contain(ends: Range, phase: float, period: float) -> Array:
    """Return whether the range may hold `phase` plus an integer number of periods."""
    low, high = _widen(((ends[0] - phase) / period, (ends[1] - phase) / period), _LIBRARY_ERROR)
    return np.asarray(np.ceil(low - _LIBRARY_ERROR) <= high + _LIBRARY_ERROR)
