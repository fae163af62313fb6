"""Linear filters and medians of signals."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ...ir import Array, Op
from ...ir.expr import apply
from ..tracer import Tracer, axes_for, compute
from ..values import Unsupported, current_layer
from . import pointwise as pw
from .movement import concatenate, full, moveaxis, splice, take, take_range, unsqueeze
from .ranking import kth_smallest
from .recurrent import scan
from .reductions import matmul
from .windows import Slide, convolve

_LARGEST_NETWORK = 9  # elements; a longer median ranks them, which needs no more code as it grows


def lfilter(
    numerator: ArrayLike, denominator: ArrayLike, x: Tracer, initial: Tracer | None = None
) -> tuple[Tracer, Tracer]:
    """Filter the last axis as SciPy's `lfilter` does, and return the result and the final delays.

    It is in direct form I, a convolution and then a recursion, whose only states are past outputs.
    So no inner value is larger than the signals. `initial` and the final delays are nevertheless
    those of SciPy's transposed direct form II: what the past adds to each of the next outputs.
    """
    b, a = (np.atleast_1d(np.asarray(c, np.float64)) for c in (numerator, denominator))
    if b.ndim > 1 or a.ndim > 1 or not a[0]:
        raise ValueError("a filter's coefficients must be vectors, and a[0] must not be 0")
    b, a, length = b / a[0], a / a[0], x.shape[-1]
    now, later = range(length), range(length, length + max(len(a), len(b)) - 1)

    def drive(times: range) -> Tracer:
        total = _convolve_at(b, x, times)
        return total if initial is None else pw.add(total, take_range(initial, -1, times))

    y = _recurse(-np.trim_zeros(a, "b")[1:], drive(now))
    return y, pw.subtract(drive(later), _convolve_at(a, y, later))


def _convolve_at(taps: Array, x: Tracer, times: range) -> Tracer:
    """Return the full convolution of the last axis with `taps`, at consecutive times."""
    if len(taps) == 1 or not times:
        return pw.multiply(take_range(x, -1, times), taps[0])
    slide = Slide(len(taps), before=len(taps) - 1 - times.start, after=times.stop - x.shape[-1])
    weight = Tracer.constant(taps[None, None, ::-1], f"{current_layer().name}.weight")
    return convolve(x.reshape(-1, 1, x.shape[-1]), weight, None, [slide]).reshape(x.shape[:-1], -1)


def _recurse(feedback: Array, drive: Tracer) -> Tracer:
    """Return `y[t] = drive[t] + feedback[0] * y[t - 1] + ...` along the last axis, from rest."""
    if not len(feedback):
        return drive
    batch, older = drive.shape[:-1], len(feedback) - 1

    def cell(x: Tracer, states: Sequence[Tracer]) -> list[Tracer]:
        if not older:
            return [pw.add(x, pw.multiply(states[0], feedback[0]))]
        past = concatenate([unsqueeze(states[0], [-1]), states[1]], -1)
        weight = Tracer.constant(feedback, f"{current_layer().name}.feedback.weight")
        return [pw.add(x, matmul(past, weight)), take_range(past, -1, range(older))]

    rest = [full(batch, 0.0), *([full((*batch, older), 0.0)] if older else [])]
    return moveaxis(scan(cell, moveaxis(drive, -1, 0), rest)[0], 0, -1)


def median(x: Tracer, axis: int) -> Tracer:
    """Return the median along an axis. With an even length, it is the mean of the middle two."""
    length = x.shape[axis]
    upper = order_statistic(x, length // 2, axis)
    if length % 2:
        return pw.as_real(upper)
    return pw.multiply(pw.add(order_statistic(x, length // 2 - 1, axis), upper), 0.5)


def order_statistic(x: Tracer, rank: int, axis: int) -> Tracer:
    """Return the element that sorting an axis puts at `rank`.

    A short axis goes through a sorting network, of which only what leads to that element remains.
    """
    axis = x.axis(axis)
    if not x.shape[axis]:
        raise Unsupported("takes the median of no elements")
    if x.shape[axis] > _LARGEST_NETWORK:
        return take(kth_smallest(x, rank, axis)[0], 0, axis)
    axes = axes_for(splice(x.shape, axis))
    wires = [x.at(*axes[:axis], i, *axes[axis:]) for i in range(x.shape[axis])]
    for i, j in _comparators(len(wires)):
        wires[i], wires[j] = apply(Op.MIN, wires[i], wires[j]), apply(Op.MAX, wires[i], wires[j])
    return compute(axes, wires[rank], dtype=x.dtype)


def _comparators(count: int) -> Iterator[tuple[int, int]]:
    """Yield the pairs of wires that Batcher's odd-even merge sort compares, in order."""
    for level in range((count - 1).bit_length()):
        run = 1 << level
        for gap in (run >> shift for shift in range(level + 1)):
            for start, i in itertools.product(range(gap % run, count, 2 * gap), range(gap)):
                low, high = start + i, start + i + gap
                if high < count and low // (2 * run) == high // (2 * run):
                    yield low, high
