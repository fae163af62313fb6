"""Any function of one integer, as a table or as polynomials over segments."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ...ir import Array, Expr, Op, Table, Type
from ...ir.expr import apply, lookup
from ...ir.types import bit_width
from .linear import WORD, Integers, shifted

Function = Callable[[Array], Array]

_TABLE_BITS = 1 << 13  # the largest plain table
_MOST_SEGMENTS = 1024
_GUARD = 3  # bits below the result's step
_MULTIPLY = 64  # as dear as this many table entries
_GOOD = 0.75  # in steps, before the result is rounded
_NODES = (1 - np.cos(np.linspace(0, np.pi, 17))) / 2


def survey(function: Function, first: float, last: float) -> tuple[float, float, float]:
    """Where between two limits a function moves, and the least distance in which it moves by 1."""
    for _ in range(3):
        near = (last - first) * np.exp2(np.linspace(-48, 0, 769))
        points = np.concatenate([np.linspace(first, last, 4097), first + near, near, -near])
        points = np.unique(np.clip(points, first, last))
        values = function(points)
        defined = ~np.isnan(values)
        points, values = points[defined], values[defined]
        if not len(values) or np.ptp(values) < 0.5:
            return first, first, last - first or 1.0
        start = np.argmax(np.abs(values - values[0]) > 0.2)
        stop = len(values) - np.argmax(np.abs(values[::-1] - values[-1]) > 0.2)
        first, last = points[start - 1], points[stop]
    moved = np.concatenate([[0], np.cumsum(np.abs(np.diff(values)))])
    distances = np.interp(moved + 1, moved, points, right=np.inf) - points
    return first, last, float(min(distances.min(), last - first))


@dataclass(frozen=True, eq=False)
class Pieces:
    """Segments of `2**width` positions each; or, with `octave`, `2**octave` to each doubling,
    which follows a function that is steep near position 0."""

    width: int
    octave: int | None
    coefficients: Array  # (degree + 1, segments), for a variable that runs from 0 to 1
    error: float

    @property
    def cost(self) -> int:
        multiplies = len(self.coefficients) - 1 + (self.octave is not None)
        return self.coefficients.size + _MULTIPLY * multiplies


def approximate(
    integers: Integers, function: Function, count: int, low: int, high: int, insist: bool
) -> Callable[[Expr], Expr] | None:
    """A builder of `clip(function(position), low, high)` for positions below `count`.

    Unless `insist`, None where it cannot be done to within about 1.
    """
    span = high - low + 1

    def tame(positions: Array) -> Array:
        values = function(positions)
        values = np.where(np.isnan(values), function(np.clip(positions, 1, count - 2)), values)
        return np.asarray(np.clip(np.nan_to_num(values, nan=low), low - span, high + span))

    if count * bit_width(low, high) <= _TABLE_BITS:
        values = np.clip(np.rint(tame(np.arange(count))), low, high)
        table = Table(integers.name("curve"), values, Type.INT)
        return lambda position: lookup(table, position)
    candidates = list(_candidates(tame, count, low, high))
    good = [pieces for pieces in candidates if pieces.error <= _GOOD]
    if not good and not insist:
        return None
    best = min(good, key=lambda p: p.cost) if good else min(candidates, key=lambda p: p.error)
    return lambda position: integers.clamp(_horner(integers, best, position), low, high)


def leading(integers: Integers, value: Expr, length: Expr, bits: int) -> Expr:
    """The low `length` bits of a value as a fraction of `bits` bits, by shifts that stay narrow."""
    lengths, mask = integers.range(length), (1 << bits) - 1
    if lengths.high > bits:
        value = value >> apply(Op.MAX, length - bits, 0)
    if lengths.low < bits:
        value = (value & mask) << apply(Op.MAX, bits - length, 0)
    return value & mask


def _candidates(function: Function, count: int, low: int, high: int) -> Iterator[Pieces]:
    """For each degree and kind of segment, the fewest segments that do, or else the most."""
    bits = (count - 1).bit_length()
    for degree in (1, 2, 3):
        for octaves in (False, True):
            pieces = None
            for split in range(bits):
                starts, widths = _segments(count, split, octaves)
                if len(starts) > _MOST_SEGMENTS:
                    break
                coefficients, error = _fit(function, starts, widths, degree, count, (low, high))
                width = int(widths.max()).bit_length() - 1
                pieces = Pieces(width, split if octaves else None, coefficients, error)
                if error <= _GOOD:
                    break
            if pieces is not None:
                yield pieces


def _segments(count: int, split: int, octaves: bool) -> tuple[Array, Array]:
    bits = (count - 1).bit_length()
    if octaves:
        exponents = np.repeat(np.arange(-1, bits - split).clip(0), 1 << split)
    else:
        exponents = np.full(1 << split, bits - split)
    widths = 1 << exponents
    starts = np.cumsum(widths) - widths
    return starts[starts < count], widths[starts < count]


def _fit(
    function: Function,
    starts: Array,
    widths: Array,
    degree: int,
    count: int,
    limits: tuple[int, int],
) -> tuple[Array, float]:
    offsets = np.rint(_NODES * (widths[:, None] - 1))
    positions = starts[:, None] + offsets
    wanted = function(positions)
    powers = (offsets / widths[:, None])[..., None] ** np.arange(degree + 1)
    _, first, kind = np.unique(widths, return_index=True, return_inverse=True)
    coefficients = (np.linalg.pinv(powers[first], 1e-9)[kind] @ wanted[..., None])[..., 0]
    found = (powers @ coefficients[..., None])[..., 0]
    errors = np.abs(np.clip(found, *limits) - np.clip(wanted, *limits))
    return coefficients.T, float(errors[positions < count].max())


def _horner(integers: Integers, pieces: Pieces, position: Expr) -> Expr:
    whole = np.rint(pieces.coefficients * (1 << _GUARD))
    whole[0] += 1 << _GUARD - 1
    # No more bits of the fraction than the steepest segment can feel.
    rise = int(np.abs(whole[1:]).sum(0).max()).bit_length()
    width = min(pieces.width, rise, WORD - 1 - rise)
    if pieces.octave is None:
        segment = position >> pieces.width
        fraction = shifted(position, pieces.width - width) & (1 << width) - 1
    else:
        exponent = apply(Op.MAX, apply(Op.BIT_LENGTH, position) - (pieces.octave + 1), 0)
        segment = shifted(exponent, -pieces.octave) + (position >> exponent)
        segment = integers.clamp(segment, 0, whole.shape[1] - 1)
        fraction = leading(integers, position, exponent, width)
    terms = [
        lookup(Table(integers.name(f"curve{power}"), row, Type.INT), segment)
        for power, row in enumerate(whole)
    ]
    total = terms.pop()
    while terms:
        total = terms.pop() + shifted(total * fraction, width)
    return total >> _GUARD
