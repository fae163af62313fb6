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


def bounds(
    program: Program, lows: Sequence[Array], highs: Sequence[Array]
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    """The lowest and highest of each output, for inputs between arrays that broadcast to theirs.

    They hold for the exact result and for its evaluation in float64, unless that is NaN.
    """
    ranges: dict[str, Array] = {}  # the two ends, as a batch of two rows
    for source, *ends in zip(program.sources, lows, highs, strict=True):
        name = source.label or source.name
        try:
            low, high = (np.broadcast_to(np.asarray(end, float), source.shape) for end in ends)
        except ValueError as error:
            raise Error(f"the bounds of input {name!r} do not fit {source.shape}") from error
        if not np.all(low <= high):
            raise Error(f"a bound of input {name!r} is NaN, or the lower one is above the upper")
        ranges[source.name] = np.stack([low, high])
    stages = {stage.name: stage for stage in unroll_scans(program).stages()}
    doubtful: set[str] = set()
    with np.errstate(all="ignore"):
        for name, stage in stages.items():
            if doubtful.intersection(stage.reads):
                doubtful.add(name)
            ranges[name] = _stage(stage, ranges, stages, _Operations(stage.name, doubtful))
    found = [ranges[output.source].reshape(2, *output.shape) for output in program.outputs]
    return tuple(ends[0, ...] for ends in found), tuple(ends[1, ...] for ends in found)


def _stage(
    stage: Stage, ranges: Mapping[str, Array], stages: Mapping[str, Stage], operation: _Operations
) -> Array:
    known = {}
    for node in walk(stage.value):
        if not node.args:
            ends = leaf_values(node, stage, ranges).astype(float, copy=False)
            known[node] = ends[:1], ends[-1:]
    for node in stage.reductions:
        known[node] = _reduced(node, stage, known, operation)
    for node in walk(stage.value, stop=is_reduction):
        if node not in known:
            known[node] = operation(node, [known[arg] for arg in node.args])
            if _is_share(node, stage, stages):
                known[node] = _within(known[node], 0, 1 + _EPSILON)
    shape = (1, *stage.shape) + (1,) * len(stage.reduce_axes)
    both = np.concatenate([np.broadcast_to(end, shape) for end in known[stage.value]])
    return both.reshape(2, *stage.shape)


def _is_share(node: Expr, stage: Stage, stages: Mapping[str, Stage]) -> bool:
    """Whether this is softmax's quotient: an exponential over a sum that includes it."""
    if node.op not in (Op.DIV, Op.MUL) or not node.args[1].reads_value:
        return False
    part, read = node.args[0], node.args[1].load
    total = stages.get(str(read.source))
    if not total or len(total.reductions) != 1 or len(total.reduce_axes) != 1:
        return False
    (summed,), (axis,) = total.reductions, total.reduce_axes
    indices = [index for index in read.index if isinstance(index, Affine)]
    if total.value is not (summed if node.op is Op.DIV else 1.0 / summed) or read.overhangs:
        return False
    if summed.op is not Op.SUM or read.view != total.shape or not read.is_affine:
        return False
    source = stages.get(str(part.load.source)) if part.reads_value else None
    positive = (source.value if source and not part.load.overhangs else part).op is Op.EXP
    binding = dict(zip(total.axes, indices, strict=True))
    return positive and any(
        substitute(summed.args[0], {**binding, axis: own}) is part
        for own in stage.axes
        if own.size == axis.size
    )


def _reduced(
    node: Expr, stage: Stage, known: Mapping[Expr, Range], operation: _Operations
) -> Range:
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
            totals = (
                [*_corners(Op.MUL, [(totals[0], totals[1]), (low, high)])]
                if totals
                else [low, high]
            )
            continue
        if node.op is Op.SUM:
            # Each term makes room for its share of the rounding, whatever the order of summing.
            low, high = _widened((low, high), (math.prod(sizes) + 2) * _EPSILON)
        shape = (1, *stage.shape, *[1] * stepped, *sizes[stepped:])
        ends = [combine.reduce(np.broadcast_to(x, shape), rest, keepdims=True) for x in (low, high)]
        totals = list(map(combine, totals, ends)) if totals else ends
    operation.watch(totals)
    return _defined((totals[0], totals[1]))


@dataclass(frozen=True)
class _Operations:
    """Those of one stage. A range says nothing of NaN, which a comparison can turn into a number,
    so once a stage may hold one, its comparisons and those of its readers can go either way."""

    name: str
    doubtful: set[str]

    def __call__(self, node: Expr, args: Sequence[Range]) -> Range:
        low, high = _operation(node, args)
        self.watch([end for ends in (*args, (low, high)) for end in ends])
        if np.any(args[0][0] < _DOMAIN_STARTS.get(node.op, -math.inf)):
            self.doubtful.add(self.name)
        if (
            self.name in self.doubtful
            and node.type is Type.INT
            and node.args[0].type is not Type.INT
        ):
            if node.op in COMPARISONS:
                return np.zeros_like(low), np.ones_like(high)
            if node.op is Op.TO_INT:
                return np.full_like(low, node.limits[0]), high
        return low, high

    def watch(self, ends: Sequence[Array]) -> None:
        if self.name not in self.doubtful and not all(np.isfinite(end).all() for end in ends):
            self.doubtful.add(self.name)


def _operation(node: Expr, args: Sequence[Range]) -> Range:
    low, high = _defined(_unrounded(node, args))
    if node.op in FUNCTIONS:
        low, high = _widened((low, high), _LIBRARY_ERROR)
    if node.type is Type.INT:
        return np.ceil(low), np.floor(high)
    return _within((low, high), *_CODOMAINS[node.op]) if node.op in _CODOMAINS else (low, high)


def _unrounded(node: Expr, args: Sequence[Range]) -> Range:
    op, (low, high), (other_low, other_high) = node.op, args[0], args[-1]
    if op is Op.TO_FLOAT:
        return low, high
    if op is Op.ABS or (op is Op.MUL and node.args[0] is node.args[1]):
        size = np.maximum(np.maximum(low, -high), 0), np.maximum(-low, high)
        return size if op is Op.ABS else _within(_corners(op, [size, size]), 0, math.inf)
    if op is Op.SELECT:
        always, never = (low > 0) | (high < 0), (low == 0) & (high == 0)
        pairs = list(zip(args[1], args[2], strict=True))
        return _hull([np.where(c, *pair) for pair in pairs for c in (always, ~never)])
    if op in (Op.EQ, Op.NE):
        certain = (low == other_high) & (high == other_low)
        possible = (low <= other_high) & (other_low <= high)
        return (1.0 * certain, 1.0 * possible) if op is Op.EQ else (1.0 - possible, 1.0 - certain)
    if op is Op.TO_INT:
        return _within((np.trunc(low), np.trunc(high)), *node.limits)
    if op is Op.LOOKUP:
        return np.full_like(low, node.table.data.min()), np.full_like(low, node.table.data.max())
    if op in (Op.SHL, Op.SHR):
        scale = np.exp2(other_low), np.exp2(other_high)
        low, high = _corners(Op.MUL if op is Op.SHL else Op.DIV, [args[0], scale])
        return np.floor(low), np.floor(high)
    if op in (Op.SIN, Op.COS):
        crest = math.pi / 2 if op is Op.SIN else 0
        ends = _corners(op, args)
        trough, peak = (_reaches(args[0], at, 2 * math.pi) for at in (crest + math.pi, crest))
        return np.where(trough, -1, ends[0]), np.where(peak, 1, ends[1])
    if op is Op.TAN:
        return _unless(_reaches(args[0], math.pi / 2, math.pi), _corners(op, args))
    if op is Op.DIV:
        return _unless((other_low <= 0) & (other_high >= 0), _corners(op, args))
    if op is Op.POW:
        whole = (other_low == other_high) & (other_low == np.floor(other_low))
        middle = np.clip(0, low, high)
        ends = _hull([*_corners(op, args), *_corners(op, [(middle, middle), args[1]])])
        return _unless((low < 0) & ~(whole & ((other_low >= 0) | (high < 0))), ends)
    if op in (Op.AND, Op.OR, Op.XOR, Op.BIT_LENGTH, Op.TO_BITS, Op.FROM_BITS):
        natural = (low >= 0) & (other_low >= 0) & (op not in (Op.TO_BITS, Op.FROM_BITS))
        return _unless(~natural, (np.zeros_like(low), 2 * np.maximum(high, other_high)))
    if op in _DOMAIN_STARTS:
        args = [_within(args[0], _DOMAIN_STARTS[op], math.inf)]
    return _corners(op, args)


def _corners(op: Op, args: Sequence[Range]) -> Range:
    """For an operation that is monotonic in each argument while the others are held."""
    values = [np.asarray(operate(op, Type.REAL, *corner), float) for corner in product(*args)]
    if op is Op.MUL:
        values = [np.where(np.isnan(x), 0, x) for x in values]  # zero times an unbounded end
    low, high = _hull(values)
    return (low, high) if op in _EXACT else (np.nextafter(low, -np.inf), np.nextafter(high, np.inf))


def _hull(values: Sequence[Array]) -> Range:
    return reduce(np.minimum, values), reduce(np.maximum, values)


def _widened(ends: Range, share: float) -> Range:
    low, high = ends
    return (
        low * np.where(low < 0, 1 + share, 1 - share),
        high * np.where(high < 0, 1 - share, 1 + share),
    )


def _within(ends: Range, lowest: float, highest: float) -> Range:
    return np.clip(ends[0], lowest, highest), np.clip(ends[1], lowest, highest)


def _unless(unbounded: Array, ends: Range) -> Range:
    return np.where(unbounded, -np.inf, ends[0]), np.where(unbounded, np.inf, ends[1])


def _defined(ends: Range) -> Range:
    return np.fmax(ends[0], -np.inf), np.fmin(ends[1], np.inf)


def _reaches(ends: Range, phase: float, period: float) -> Array:
    """Whether the range may hold `phase` plus a whole number of periods."""
    low, high = _widened(((ends[0] - phase) / period, (ends[1] - phase) / period), _LIBRARY_ERROR)
    return np.asarray(np.ceil(low - _LIBRARY_ERROR) <= high + _LIBRARY_ERROR)
