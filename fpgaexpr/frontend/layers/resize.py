"""Nearest, linear and cubic resizing, one axis at a time."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ...ir import Affine, Array, Axis, Op
from ..tracer import Tracer, axes_for, compute
from ..values import current_layer
from .movement import pad, splice, take
from .pointwise import as_real
from .reductions import reduction

Kernel = Callable[[Array], Array]  # a weight for each distance

_MOST_PHASES = 16  # the longest period of weights that is looked for


def linear_kernel(distance: Array) -> Array:
    """Return the weights of linear interpolation, which fall from 1 to 0 over one cell."""
    return np.asarray(np.maximum(1 - distance, 0))


def cubic_kernel(distance: Array, a: float = -0.75) -> Array:
    """Return the weights of Keys' cubic convolution, whose slope at distance 1 is `a`."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def aligned_corners(length: int, count: int) -> Array:
    """Return `count` evenly spaced coordinates, from the first cell of an axis to its last."""
    return np.arange(count) * (length - 1) / max(count - 1, 1)


def take_clamped(x: Tracer, axis: int, positions: Array) -> Tracer:
    """Take cells along an axis, repeating the edge for positions beyond its ends."""
    return take(x, np.clip(positions, 0, x.shape[axis] - 1).astype(np.int64), axis)


def interpolate(
    x: Tracer,
    axis: int,
    coordinates: Array,
    kernel: Kernel = linear_kernel,
    stretch: float = 1,
    exclude_outside: bool = False,
) -> Tracer:
    """Sample an axis at real coordinates. A `stretch` above 1 widens the kernel, against aliasing.

    Cells beyond the ends repeat the edge, unless they are excluded.
    """
    length = x.shape[axis]
    if np.array_equal(coordinates, np.arange(length)):
        return x
    radius = math.ceil((1 if kernel is linear_kernel else 2) * stretch)
    cells = np.floor(coordinates).astype(np.int64)[:, None] + np.arange(1 - radius, radius + 1)
    weights = kernel(np.abs(cells - coordinates[:, None]) / stretch)
    if exclude_outside:
        weights = weights * ((cells >= 0) & (cells < length))
    weights = weights / weights.sum(axis=1, keepdims=True)

    x = as_real(x)
    for phases in range(1, min(len(cells) // 2, _MOST_PHASES) + 1):
        moves = cells[phases:] - cells[:-phases]
        repeats = np.allclose(weights[phases:], weights[:-phases], rtol=0, atol=1e-13)
        if len(cells) % phases == 0 and np.all(moves == moves[0, 0]) and repeats:
            blocks = len(cells) // phases
            return _polyphase(x, axis, cells[:phases], weights[:phases], blocks, int(moves[0, 0]))
    taps = take_clamped(x, axis, cells)
    axes = axes_for(splice(x.shape, axis, len(cells)))
    tap = Axis(f"k{axes[axis].name}", cells.shape[1])
    cell = taps.at(*splice(axes, axis, axes[axis], tap))
    term = _weight_table(weights).at(axes[axis], tap) * cell
    return compute(axes, reduction(Op.SUM, term), [tap])


def _polyphase(
    x: Tracer, axis: int, cells: Array, weights: Array, blocks: int, step: int
) -> Tracer:
    """Resize as a polyphase filter, whose loads are affine and need no table of positions.

    `cells` and `weights` have a row for each output of one period. The period comes `blocks` times,
    each `step` cells further on.
    """
    first, width = int(cells.min()), int(np.ptp(cells)) + 1
    dense = np.zeros((len(cells), width))
    np.put_along_axis(dense, cells - first, weights, axis=1)
    reached = [first, first + width - 1, first + (blocks - 1) * step]
    before = max(-min(reached), 0)
    after = max(max(reached[0], reached[2]) + width - x.shape[axis], 0)
    padded = pad(x, {axis: (before, after)}, "edge")
    axes = axes_for(splice(x.shape, axis, blocks))
    block = axes[axis]
    phase, tap = Axis(f"s{block.name}", len(cells)), Axis(f"k{block.name}", width)
    position = Affine.of(block) * step + tap + first + before
    term = _weight_table(dense).at(phase, tap) * padded.at(*splice(axes, axis, position))
    y = compute(splice(axes, axis, block, phase), reduction(Op.SUM, term), [tap])
    return y.reshape(splice(x.shape, axis, -1))


def _weight_table(weights: Array) -> Tracer:
    return Tracer.constant(weights, f"{current_layer().name}.weight")
