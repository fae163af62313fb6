"""Softmax and its relatives, which subtract the largest element so that nothing overflows."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ...ir import Expr, Op, Stage, Table
from ...ir.expr import apply
from ..tracer import Tracer, compute
from ..values import Value
from . import pointwise as pw
from .movement import full
from .reductions import Dimensions, any_true, largest, smallest, total

_MASKING = -1e4  # among zeros, a constant this low in front of a softmax hides its element
_SWAMPING = -1e9  # and one this low also hides the differences between hidden elements


def _exponentials(x: Tracer, dimensions: Dimensions) -> tuple[Tracer, Tracer]:
    """Return the maximum over the dimensions, and `exp(x - maximum)`."""
    x = pw.as_real(x)
    top = largest(x, dimensions, True, "max")
    return top, pw.elementwise(lambda v, most: apply(Op.EXP, v - most), x, top, role="exp")


def softmax(x: Tracer, axis: int) -> Tracer:
    """Return the softmax along an axis.

    Attention hides scores by adding a huge negative constant, and no fixed-point format spans both
    that and the scores. So such a mask is found, taken off `x`, and applied after the exponential.
    """
    mask = _find_mask(x)
    if mask is not None:
        empty = pw.logical_not(any_true(mask.kept, axis, True))
        never_empty = empty.is_constant and not np.any(empty.value)
        if never_empty or mask.level <= _SWAMPING:
            # Hidden elements take the row's minimum, so that they cannot become its maximum.
            lowest = smallest(mask.values, axis, True, "min")
            _, powers = _exponentials(pw.where(mask.kept, mask.values, lowest), axis)
            # As in torch, a row with nothing kept is even for a finite mask, and else zero.
            even = not never_empty and mask.level > -math.inf
            powers = pw.where(pw.logical_or(mask.kept, empty) if even else mask.kept, powers, 0)
            divisor = total(powers, axis, True, "sum")
            return pw.divide(powers, divisor if never_empty else pw.maximum(divisor, 1))
    _, powers = _exponentials(x, axis)
    return pw.divide(powers, total(powers, axis, True, "sum"))


def log_softmax(x: Tracer, axis: int) -> Tracer:
    """Return the logarithm of the softmax along an axis, without forming the softmax."""
    top, powers = _exponentials(x, axis)
    return pw.subtract(pw.subtract(x, top), pw.log(total(powers, axis, True, "sum")))


def logsumexp(x: Tracer, dimensions: Dimensions = None, keep: bool = False) -> Tracer:
    """Return log(sum(exp(x))) over the dimensions."""
    top, powers = _exponentials(x, dimensions)
    summed = total(powers, dimensions, keep, "sum")
    return pw.add(pw.log(summed), top.reshape(summed.shape))


@dataclass(frozen=True)
class _Mask:
    """A tensor that is `values` where `kept`, and at about `level` or below elsewhere."""

    values: Tracer
    kept: Tracer
    level: float


def _source_of(read: Expr) -> Tracer:
    """Return the whole array that a load reads, in the shape in which it views it."""
    assert isinstance(read.load.source, Value | Table)
    return Tracer(read.load.source, read.load.view, read.type.dtype)


def _find_mask(x: Tracer, depth: int = 8) -> _Mask | None:
    """Split `x` into its unmasked values and a mask, or return None if it has no mask.

    The search goes back through at most `depth` sums, choices and views for a masking constant. The
    same stages are then replayed on the unmasked values and on the mask.
    """
    if x.is_constant:
        is_pure = np.all(np.isin(x.value, [0, np.min(x.value)]))  # as no trained bias is
        hidden = x.value <= (_MASKING if is_pure else _SWAMPING)
        if not np.any(hidden):
            return None
        shown = Tracer.constant(np.where(hidden, 0.0, x.value))
        return _Mask(shown, Tracer.constant(~hidden), float(np.max(x.value[hidden])))
    stage = x.source.origin if isinstance(x.source, Value) else None
    if not depth or not isinstance(stage, Stage):
        return None
    root = stage.value
    reads = root.args if root.op in (Op.ADD, Op.SELECT) else (root,)
    if any(read.op is not Op.LOAD or read.load.padded_dimensions for read in reads):
        return None

    def replay(read: Expr, source: Tracer) -> Tracer:
        """Return what one of the stage's loads would read from another source of the same shape."""
        assert isinstance(stage, Stage)
        element = source.reshape(read.load.view).at(*read.load.index)
        return compute(stage.axes, element, dtype=source.dtype).reshape(x.shape)

    sources = list(map(_source_of, reads))
    masks = [_find_mask(source, depth - 1) for source in sources[-2:]]
    if not any(masks):
        return None
    values, kept = [], []
    for read, source, mask in zip(reads[-2:], sources[-2:], masks, strict=True):
        values.append(replay(read, mask.values if mask else source))
        kept.append(replay(read, mask.kept) if mask else full(x.shape, True))
    level = max(mask.level for mask in masks if mask)
    if root.op is Op.ADD:
        return _Mask(pw.add(*values), pw.logical_and(*kept), level)
    if root.op is Op.SELECT:
        condition = replay(reads[0], sources[0])
        return _Mask(pw.where(condition, *values), pw.where(condition, *kept), level)
    return _Mask(values[0], kept[0], level)
