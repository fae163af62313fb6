"""Fourier and cosine transforms, and the short-time transform of a signal.

An FFT is Stockham's form of the Cooley-Tukey algorithm, whose indices are all affine. Each pass is
one weighted sum, with its twiddle factors in the weights, so the quantiser and the hardware treat
it as any other layer. For floats, `passes.butterflies` turns those sums into butterflies.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from ...ir import Affine, Array, Axis, Indirect, Op, Table, Type
from ...ir.expr import element
from ..tracer import Tracer, axes_for, compute
from ..values import Unsupported, current_layer
from . import pointwise as pw
from .complex import Complex, Number, map_parts, multiply
from .movement import moveaxis, pad, take_range, unfold
from .reductions import matmul, reduction

# The first pass has no twiddle factors, so its table is small at any radix. A larger one there also
# leaves fewer bins that are computed twice for a real signal.
_LARGEST_FIRST_RADIX, _LARGEST_RADIX = 16, 8
_PASS_COST = 2  # of loading and storing, as an addition to the radix
_LONGEST_DENSE_DCT = 128  # and a dense one computes only the coefficients that are kept
_LEAST_ENVELOPE = 1e-11  # of overlapping squared windows, as in torch.istft


def fft(
    x: Number,
    length: int | None = None,
    axis: int = -1,
    scale: float = 1,
    *,
    inverse: bool = False,
    onesided: bool = False,
) -> Complex:
    """Return `scale` times the discrete Fourier transform along an axis.

    The axis is first cut or padded with zeros to `length`. `inverse` flips the sign of the
    exponent, and nothing else. `onesided` keeps only the bins up to `length // 2`.
    """
    length = x.shape[axis] if length is None else length
    if length < 1:
        raise ValueError(f"a Fourier transform cannot have {length} points")
    if isinstance(x, Complex):
        axis = x.real.axis(axis)
        values = moveaxis(take_range(x.as_pairs(), axis, range(length)), axis, -2)
    else:
        axis = x.axis(axis)
        values = moveaxis(take_range(pw.as_real(x), axis, range(length)), axis, -1)
        values = values.reshape(values.shape, 1)
    batch, parts = values.shape[:-2], values.shape[-1]
    values, bins, done = values.reshape(batch, 1, length, parts), np.zeros(1, int), 1
    for number, radix in enumerate(_choose_radices(length, parts == 1), 1):
        # A real signal's spectrum is conjugate-symmetric, so half of the first pass is enough.
        kept = radix // 2 + 1 if values.shape[-1] == 1 else radix
        bins, done = bins + done * np.arange(kept)[:, None], done * radix
        weights = _rotations(bins, radix, done, inverse) * (scale if number == 1 else 1)
        values, bins = _combine(values, weights, f"pass {number}"), bins.ravel()
    count = length // 2 + 1 if onesided else length
    spectrum = _order_bins(values.reshape(batch, len(bins), 2), bins, length, count)
    return Complex.from_pairs(moveaxis(spectrum, -2, axis))


def bin_multiplicities(length: int) -> Array:
    """Return, for each bin of a one-sided spectrum, 2 if it has a mirror image and otherwise 1."""
    return np.where(2 * np.arange(length // 2 + 1) % max(length, 1), 2.0, 1.0)


def irfft(x: Number, length: int, axis: int = -1, scale: float = 1) -> Tracer:
    """Return `scale` times the real signal of `length` points that has this one-sided spectrum.

    Each bin stands for itself and for its mirror image, whose imaginary parts cancel. So it is
    doubled, and the real part of the inverse transform is kept.
    """
    copies = Tracer.constant(scale * bin_multiplicities(length))
    x = map_parts(lambda part: take_range(moveaxis(part, axis, -1), -1, range(copies.size)), x)
    return moveaxis(fft(multiply(x, copies), length, inverse=True).real, -1, axis)


def fftn(
    x: Number,
    lengths: Sequence[int],
    axes: Sequence[int],
    scale: float = 1,
    *,
    inverse: bool = False,
    onesided: bool = False,
) -> Complex:
    """Return `fft` along several axes. Only the last of them is `onesided`."""
    result = fft(x, lengths[-1], axes[-1], scale, inverse=inverse, onesided=onesided)
    for length, axis in zip(lengths[:-1], axes[:-1], strict=True):
        result = fft(result, length, axis, inverse=inverse)
    return result


def irfftn(x: Number, lengths: Sequence[int], axes: Sequence[int], scale: float = 1) -> Tracer:
    """Return the real inverse transform along several axes, of which the last is one-sided."""
    if len(axes) > 1:
        x = fftn(x, lengths[:-1], axes[:-1], inverse=True)
    return irfft(x, lengths[-1], axes[-1], scale)


def _choose_radices(length: int, is_real: bool) -> list[int]:
    """Return the radix of each pass, for the least work.

    The later passes go from the largest radix to the smallest, since the last has the most twiddle
    factors. A prime factor above the largest radix takes one dense pass.
    """

    def divisors(number: int, most: int) -> Iterator[int]:
        found = [d for d in range(2, min(number, most) + 1) if number % d == 0]
        yield from found or [next(d for d in range(most, number + 1) if number % d == 0)]

    def work(plan: list[int]) -> int:
        return sum(plan) + _PASS_COST * len(plan)

    @cache
    def later(rest: int) -> list[int]:
        if rest == 1:
            return []
        plans = ([radix, *later(rest // radix)] for radix in divisors(rest, _LARGEST_RADIX))
        return sorted(min(plans, key=lambda plan: (work(plan), len(plan))), reverse=True)

    def cost(plan: list[int]) -> tuple[float, int]:
        share = (plan[0] // 2 + 1) / plan[0] if is_real else 1
        return share * (plan[0] / (4 if is_real else 1) + work(plan[1:])), len(plan)

    if length == 1:
        return [1]
    firsts = divisors(length, _LARGEST_FIRST_RADIX)
    return min(([first, *later(length // first)] for first in firsts), key=cost)


def _rotations(bins: Array, radix: int, length: int, inverse: bool) -> Array:
    """Return `exp(-2 pi i * bin * j / length)` for each `j` below `radix`, as 2x2 real matrices.

    The result has the shape `(*bins.shape, 2, radix, 2)`: the result's part, `j` and the operand's.
    """
    angles = 2 * np.pi * (bins[..., None] * np.arange(radix) % length) / length
    cos, sin = np.cos(angles), np.sin(angles) * (1 if inverse else -1)
    matrices = np.stack([np.stack([cos, -sin], -1), np.stack([sin, cos], -1)], -3)
    return np.where(np.abs(matrices) < 1e-15, 0.0, matrices)  # as cos(pi / 2) should be


def _combine(values: Tracer, weights: Array, role: str) -> Tracer:
    """Record one pass, which joins the transforms of interleaved subsequences into longer ones.

    `values` has the shape `(*batch, bins, subsequences, parts)`, and so has the result.
    """
    *batch, bins, subsequences, parts = values.shape
    kept, _, _, radix, _ = weights.shape
    rows = axes_for(batch)
    q, k, m = Axis("q", kept), Axis("k", bins), Axis("m", subsequences // radix)
    part, j, given = Axis("p", 2), Axis("r", radix), Axis("s", parts)
    name = f"{current_layer().name}.{role.replace(' ', '')}.weight"
    weight = element(Table(name, weights[..., :parts], Type.REAL), q, k, part, j, given)
    term = weight * values.at(*rows, k, Affine.of(j) * m.size + m, given)
    result = compute([*rows, q, k, m, part], reduction(Op.SUM, term), [j, given], role=role)
    return result.reshape(batch, kept * bins, m.size, 2)


def _order_bins(values: Tracer, bins: Array, length: int, count: int) -> Tracer:
    """Return the first `count` bins in order, from `values` of `(*batch, len(bins), 2)`.

    A bin that was not computed is the conjugate of its mirror image.
    """
    if np.array_equal(bins[:count], np.arange(count)):
        return take_range(values, -2, range(count))
    places, signs = np.zeros(length, int), np.ones((length, 2))
    places[-bins], signs[-bins, 1] = np.arange(len(bins)), -1
    places[bins], signs[bins, 1] = np.arange(len(bins)), 1
    rows, k, part = axes_for(values.shape[:-2]), Axis("k", count), Axis("p", 2)
    name = current_layer().name
    place = Indirect(Table(f"{name}.positions", places[:count], Type.INT), Affine.of(k))
    sign = element(Table(f"{name}.signs", signs[:count], Type.REAL), k, part)
    return compute([*rows, k, part], values.at(*rows, place, part) * sign, role="bins")


def dct(x: Tracer, matrix: Array, is_type_2: bool) -> Tracer:
    """Return `x @ matrix`, where the matrix is a cosine or sine transform of the last axis.

    A long DCT of type 2 is the real part of an FFT of twice the length, turned by half a sample.
    The matrix's first row then only says how each coefficient is normalised.
    """
    length = len(matrix)
    if length <= _LONGEST_DENSE_DCT or not is_type_2:
        return matmul(x, Tracer.constant(matrix, f"{current_layer().name}.weight"))
    angles = np.pi * np.arange(length) / (2 * length)
    spectrum = fft(x, 2 * length, onesided=True).map(lambda z: take_range(z, -1, range(length)))
    cosines, sines = matrix[0], matrix[0] * np.tan(angles)
    return pw.add(pw.multiply(spectrum.real, cosines), pw.multiply(spectrum.imag, sines))


def stft(
    x: Number, size: int, hop: int, window: Tracer | None, scale: float = 1, onesided: bool = True
) -> Complex:
    """Return the spectra of frames of the last axis, as `(..., frames, bins)`."""
    if hop < 1 or not 1 <= size <= x.shape[-1]:
        raise ValueError(f"frames of {size} at a hop of {hop} do not fit {x.shape[-1]} samples")
    frames = map_parts(lambda part: unfold(part, -1, size, hop), x)
    weighted = frames if window is None else multiply(frames, window)
    return fft(weighted, scale=scale, onesided=onesided)


def overlap_add(frames: Tracer, hop: int) -> Tracer:
    """Return the sum of `(..., frames, size)`, with each frame `hop` later than the one before."""
    *batch, count, size = frames.shape
    rows, k = axes_for(batch), Axis("k", math.ceil(size / hop))
    block, phase = Axis("t", count + k.size - 1), Axis("p", hop)
    term = frames.at(*rows, Affine.of(block) - k, Affine.of(k) * hop + phase)
    total = compute([*rows, block, phase], reduction(Op.SUM, term), [k]).reshape(batch, -1)
    return take_range(total, -1, range((count - 1) * hop + size))


def istft(frames: Tracer, hop: int, window: Tracer, kept: range) -> Tracer:
    """Return the samples `kept` of the signal that best fits these windowed frames.

    That is their weighted overlap-add, over the overlap-add of the squared window.
    """
    squares = np.broadcast_to(np.square(window.value), frames.shape[-2:])
    envelope = take_range(overlap_add(Tracer.constant(squares), hop), 0, kept, fill=1).value
    if envelope.min() < _LEAST_ENVELOPE:
        raise Unsupported("has windows that leave some samples out", "use a shorter hop")
    total = take_range(overlap_add(pw.multiply(frames, window), hop), -1, kept)
    return pw.multiply(total, 1 / envelope)


def centre_window(window: Tracer, size: int) -> Tracer:
    """Pad a window with zeros on both sides, to `size` points."""
    spare = size - window.size
    return pad(window, {0: (spare // 2, spare - spare // 2)})
