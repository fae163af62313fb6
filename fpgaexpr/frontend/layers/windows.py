"""Convolution and pooling, on tensors of `(batch, channel, *space)`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...ir import Affine, Array, Axis, Op, Shape, Type
from ...ir.expr import apply, index, select
from ...ir.types import strides as row_major
from ..tracer import Tracer, axes_for, check_shape, compute
from .movement import align, pad, splice, take, take_range
from .pointwise import add, divide, multiply, promote
from .reductions import largest, reduction, total


@dataclass(frozen=True)
class Slide:
    """The size, stride, dilation and padding of a sliding window along one axis."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0  # cells of padding at the start of the axis
    after: int = 0
    ceil: bool = False  # whether a last window may hang over the end of the padding

    def __post_init__(self) -> None:
        if min(self.size, self.stride, self.dilation) < 1:
            raise ValueError("a window's size, stride and dilation must be at least 1")

    @property
    def span(self) -> int:
        """Return how many cells the window covers from end to end, counting its gaps."""
        return (self.size - 1) * self.dilation + 1

    def with_padding(self, total: int, odd_at_end: bool = True) -> Slide:
        """Return this slide with `total` cells of padding, shared evenly between the two ends."""
        before = total // 2 if odd_at_end else total - total // 2
        return replace(self, before=before, after=total - before, ceil=False)

    def same(self, length: int, odd_at_end: bool = True) -> Slide:
        """Return this slide with "same" padding, which gives ceil(length / stride) windows."""
        last_start = (length - 1) // self.stride * self.stride
        return self.with_padding(max(last_start + self.span - length, 0), odd_at_end)

    def count(self, length: int) -> int:
        """Return the number of windows along an axis of this length."""
        travel = length + self.before + self.after - self.span
        count = (-(-travel // self.stride) if self.ceil else travel // self.stride) + 1
        # The last window may not start in the padding after the axis.
        if self.ceil and (count - 1) * self.stride >= length + self.before:
            count -= 1
        if count < 1:
            raise ValueError(f"a window of {self.span} does not fit an axis of length {length}")
        check_shape([count, self.size])
        return count

    def cells_inside(self, length: int, padding: bool) -> Array:
        """Count each window's cells that lie on the axis, or on it and its `padding`."""
        starts = np.arange(self.count(length)) * self.stride - self.before
        at = starts[:, None] + np.arange(self.size) * self.dilation
        low, high = (-self.before, length + self.after) if padding else (0, length)
        return np.asarray(((at >= low) & (at < high)).sum(axis=1))


def _image_axes(shape: Sequence[int]) -> list[Axis]:
    """Return axes for `(batch, channel, *space)`. A single spatial axis is named as time."""
    return list(map(Axis, "nct", shape)) if len(shape) == 3 else axes_for(shape)


def _window_axes(x: Tracer, slides: Sequence[Slide]) -> tuple[list[Axis], list[Axis], list[Affine]]:
    """Return the result's axes, the window's axes, and the position in space that they select."""
    counts = [slide.count(length) for slide, length in zip(slides, x.shape[2:], strict=True)]
    axes = _image_axes([*x.shape[:2], *counts])
    taps = [Axis(f"k{axis.name}", s.size) for axis, s in zip(axes[2:], slides, strict=True)]
    position = [
        Affine.of(axis) * slide.stride + Affine.of(tap) * slide.dilation - slide.before
        for axis, tap, slide in zip(axes[2:], taps, slides, strict=True)
    ]
    return axes, taps, position


def _channel_axes(groups: int, outputs: int, inputs: int) -> tuple[Axis, Axis, Axis]:
    """Return the axes of a group, of an output channel within it and of an input within it."""
    if groups < 1 or outputs % groups or inputs % groups:
        raise ValueError(f"{groups} groups do not divide {inputs} and {outputs} channels")
    group, within = ("c", "m") if outputs == groups else ("g", "c")
    return Axis(group, groups), Axis(within, outputs // groups), Axis("k", inputs // groups)


def _add_channel_bias(y: Tracer, bias: Tracer | None) -> Tracer:
    """Add an optional bias to each channel."""
    return y if bias is None else add(y, align(bias, 1, y.ndim))


def convolve(
    x: Tracer, weight: Tracer, bias: Tracer | None, slides: Sequence[Slide], groups: int = 1
) -> Tracer:
    """Return the grouped convolution with weights of `(outputs, inputs / groups, *window)`.

    As in every framework, it is a cross-correlation: the kernel is not flipped.
    """
    x, weight = promote(x, weight)
    (n, _, *space), taps, position = _window_axes(x, slides)
    g, c, k = _channel_axes(groups, weight.shape[0], x.shape[1])
    if weight.shape[1:] != (k.size, *(tap.size for tap in taps)):
        raise ValueError(f"weights of shape {weight.shape} do not fit an input of {x.shape}")
    factor = weight.at(Affine.of(g) * c.size + c, k, *taps)
    term = factor * x.at(n, Affine.of(g) * k.size + k, *position)
    y = compute([n, g, c, *space], reduction(Op.SUM, term), [k, *taps])
    return _add_channel_bias(y.reshape(n.size, -1, y.shape[3:]), bias)


def convolve_transposed(
    x: Tracer, weight: Tracer, bias: Tracer | None, slides: Sequence[Slide], groups: int = 1
) -> Tracer:
    """Return the transposed convolution with weights of `(inputs, outputs / groups, *window)`.

    A slide's padding is cut from the result, and negative padding extends it.

    Output `block * stride + phase` receives input `block - tap` through kernel cell `tap * stride +
    phase`. So each phase is an ordinary convolution with its own share of the kernel, and no zeros
    are inserted in the input or multiplied. Whole blocks are computed, and then cropped.
    """
    x, weight = promote(x, weight)
    if weight.shape[0] != x.shape[1] or weight.ndim != x.ndim:
        raise ValueError(f"weights of shape {weight.shape} do not fit an input of {x.shape}")
    n, _, *given = _image_axes(x.shape)
    g, c, k = _channel_axes(groups, weight.shape[1] * groups, x.shape[1])
    space, taps, position, kernel, kept = [], [], [], [], []
    for d, (axis, slide) in enumerate(zip(given, slides, strict=True), 2):
        length = (axis.size - 1) * slide.stride + slide.span - slide.before - slide.after
        if length < 1:
            raise ValueError("the padding leaves no output")
        skipped, start = divmod(slide.before, slide.stride)
        block = Axis(axis.name, -(-(start + length) // slide.stride))
        phase = Axis(f"s{axis.name}", slide.stride)
        if slide.stride == 1:
            tap = Axis(f"k{axis.name}", slide.size)
            position.append(Affine.of(block) + skipped - Affine.of(tap) * slide.dilation)
        else:
            weight = _dilate(weight, d, slide.dilation)
            tap = Axis(f"k{axis.name}", -(-slide.span // slide.stride))
            position.append(Affine.of(block) + skipped - tap)
        kernel.append(Affine.of(tap) * slide.stride + phase)
        space += [block, phase]
        taps.append(tap)
        kept.append((-start, start + length - block.size * phase.size))
    channel = Affine.of(g) * k.size + k
    term = weight.at(channel, c, *kernel) * x.at(n, channel, *position)
    y = compute([n, g, c, *space], reduction(Op.SUM, term), [k, *taps])
    sizes = [block.size * phase.size for block, phase in zip(space[::2], space[1::2], strict=True)]
    return pad(_add_channel_bias(y.reshape(n.size, -1, sizes), bias), dict(enumerate(kept, 2)))


def _dilate(x: Tracer, axis: int, factor: int) -> Tracer:
    """Insert `factor - 1` zeros after each element along an axis."""
    spaced = take_range(x.reshape(splice(x.shape, axis, x.shape[axis], 1)), axis + 1, range(factor))
    return spaced.reshape(splice(x.shape, axis, -1))


def _lowest(x: Tracer) -> float:
    """Return the lowest value of the type of `x`, which as padding never wins a maximum."""
    return -math.inf if x.type is Type.REAL else max(int(np.iinfo(x.dtype).min), -(1 << 31))


def max_pool(x: Tracer, slides: Sequence[Slide]) -> Tracer:
    """Return the maximum of each window, which padding never wins."""
    axes, taps, position = _window_axes(x, slides)
    term = x.at(*axes[:2], *position, fill=_lowest(x))
    return compute(axes, reduction(Op.LARGEST, term), taps, dtype=x.dtype)


def max_positions(x: Tracer, pooled: Tracer, slides: Sequence[Slide], steps: Shape = ()) -> Tracer:
    """Return the position of the first maximum in each window, given the maxima in `pooled`.

    A position is the sum of the element's index times `steps`. By default it is the row-major
    position within the element's own channel.
    """
    axes, taps, position = _window_axes(x, slides)
    cell = [*map(Affine.of, axes[:2]), *position]
    steps = steps or (0, 0, *row_major(x.shape[2:]))
    place = sum((i * step for i, step in zip(cell, steps, strict=True)), Affine())
    reached = apply(Op.LE, pooled.at(*axes), x.at(*cell, fill=_lowest(x)))
    term = select(reached, index(place), x.size)
    return compute(axes, reduction(Op.SMALLEST, term), taps, role="position")


def sum_pool(x: Tracer, slides: Sequence[Slide]) -> Tracer:
    """Return the sum of each window, in which padding counts as zero."""
    axes, taps, position = _window_axes(x, slides)
    return compute(axes, reduction(Op.SUM, x.at(*axes[:2], *position)), taps)


def average_pool(x: Tracer, slides: Sequence[Slide], count_padding: bool) -> Tracer:
    """Return the mean of each window, which counts its padding only if `count_padding`.

    A window's count is a product over the axes, so the divisors take a vector for each axis.
    """
    y, divisor = sum_pool(x, slides), 1
    for axis, slide in enumerate(slides, 2):
        cells = slide.cells_inside(x.shape[axis], count_padding)
        if np.all(cells == cells[0]):
            divisor *= int(cells[0])
        else:
            y = divide(y, align(Tracer.constant(cells), axis, x.ndim))
    return divide(y, divisor)


def adaptive_pool(x: Tracer, sizes: Sequence[int], average: bool) -> Tracer:
    """Pool the last axes down to the given sizes, with torch's choice of windows.

    Axes whose windows are evenly sized and spaced share an ordinary pool. Each other axis gathers
    its windows, repeating the last cell of a short one, and reduces them.
    """
    first = x.ndim - len(sizes)
    slides, uneven = [], []
    for axis, size in enumerate(sizes, first):
        starts = np.arange(size) * x.shape[axis] // size
        lengths = -(-np.arange(1, size + 1) * x.shape[axis] // size) - starts
        stride = int(starts[1]) if size > 1 else 1
        regular = stride and np.all(lengths == lengths[0]) and np.all(np.diff(starts) == stride)
        slides.append(Slide(int(lengths[0]), stride) if regular else Slide(1))
        if not regular:
            uneven.append((axis, starts, lengths))
    planes = x.reshape(1, -1, x.shape[first:])
    pooled = average_pool(planes, slides, True) if average else max_pool(planes, slides)
    x = pooled.reshape(x.shape[:first], pooled.shape[2:])
    for axis, starts, lengths in uneven:
        offsets = np.arange(lengths.max())
        cells = take(x, starts[:, None] + np.minimum(offsets, lengths[:, None] - 1), axis)
        if average:
            shares = (offsets < lengths[:, None]) / lengths[:, None]
            cells = multiply(shares.reshape(shares.shape + (1,) * (x.ndim - 1 - axis)), cells)
        x = (total if average else largest)(cells, [axis + 1])
    return x
