"""ATen's convolution, pooling and resizing operators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ..layers import pointwise, resize, windows
from ..layers.windows import Slide
from ..tracer import Tracer
from .call import Call, Operator, each, for_ranks


def _per_axis(values: Sequence[int] | int, rank: int) -> list[int]:
    """Return a setting for each spatial axis, given one for each or one for all."""
    return [int(value) for value in np.broadcast_to(values, rank)]


def _slides(call: Call, sizes: Sequence[int], rank: int) -> list[Slide]:
    """Return the slides for a window of these sizes. An empty stride means the window's size."""
    settings = sizes, call.stride or sizes, call.get("dilation", 1), call.padding, call.padding
    columns = zip(*(_per_axis(values, rank) for values in settings), strict=True)
    return [replace(Slide(*column), ceil=call.get("ceil_mode", False)) for column in columns]


def _convolution(call: Call) -> Tracer:
    """Build an ordinary or a transposed convolution of any rank."""
    rank = call.weight.ndim - 2
    slides = _slides(call, call.weight.shape[2:], rank)
    if not call.transposed:
        return windows.convolve(call.x, call.weight, call.bias, slides, call.groups)
    extras = _per_axis(call.output_padding, rank)
    slides = [replace(s, after=s.after - extra) for s, extra in zip(slides, extras, strict=True)]
    return windows.convolve_transposed(call.x, call.weight, call.bias, slides, call.groups)


def _same_or_valid(call: Call) -> Tracer:
    """Build a convolution whose padding is "same" or "valid".

    torch's own decomposition would pad a copy of the input where the two ends differ.
    """
    rank = call.weight.ndim - 2
    bare = replace(call, arguments={**call.arguments, "padding": 0})
    slides = _slides(bare, call.weight.shape[2:], rank)
    if call.padding == "same":
        slides = [s.same(n) for s, n in zip(slides, call.x.shape[-rank:], strict=True)]
    x = _with_batch_axis(call.x, rank)
    return windows.convolve(x, call.weight, call.bias, slides, call.groups).reshape(call.shape)


def _with_batch_axis(x: Tracer, rank: int) -> Tracer:
    """Return `x` with one batch axis before its channels and `rank` spatial axes."""
    return x.reshape(-1, x.shape[-rank - 1 :])


def _max_pool(rank: int, call: Call) -> list[Tracer]:
    """Build a max pool. Return the maxima, and their positions within their channels."""
    x, slides = _with_batch_axis(call.x, rank), _slides(call, call.kernel_size, rank)
    pooled = windows.max_pool(x, slides)
    return [y.reshape(call.shape) for y in (pooled, windows.max_positions(x, pooled, slides))]


def _average_pool(rank: int, call: Call) -> Tracer:
    x, slides = _with_batch_axis(call.x, rank), _slides(call, call.kernel_size, rank)
    if divisor := call.get("divisor_override"):
        return pointwise.divide(windows.sum_pool(x, slides), divisor).reshape(call.shape)
    return windows.average_pool(x, slides, call.count_include_pad).reshape(call.shape)


def _adaptive_pool(rank: int, average: bool, call: Call) -> Tracer:
    """Build an adaptive average or max pool, to the sizes that torch inferred."""
    return windows.adaptive_pool(call.x, call.shape[-rank:], average)


def _resize(kernel: resize.Kernel | None, call: Call, centred: bool = True) -> Tracer:
    """Build an upsampling with this kernel, or by the nearest cell if there is none.

    `centred` measures nearness from the middles of cells, as torch's "nearest-exact" does.
    """
    x = call.x
    factors = call.scale_factors or [None] * (x.ndim - 2)
    for axis, (count, factor) in enumerate(zip(call.shape[2:], factors, strict=True), 2):
        length, at = x.shape[axis], np.arange(count)
        step = 1 / factor if factor else length / count
        if kernel is None:
            # Which cell is nearest depends on torch's own rounding, which is that of float32.
            exactly = not centred and count in (length, 2 * length)
            cells = (np.float32(at) + np.float32(0.5 if centred else 0)) * np.float32(step)
            x = resize.take_clamped(x, axis, at * length // count if exactly else np.floor(cells))
        elif count != length or kernel is not resize.linear_kernel:
            corners = resize.aligned_corners(length, count)
            coordinates = corners if call.align_corners else (at + 0.5) * step - 0.5
            x = resize.interpolate(x, axis, coordinates, kernel)
    return x


SPATIAL: dict[str, Operator] = {
    **each("convolution _convolution", _convolution),
    **each(for_ranks("conv{}d.padding"), _same_or_valid),
    **{f"max_pool{n}d_with_indices": partial(_max_pool, n) for n in (1, 2, 3)},
    **{f"max_pool{n}d": partial(_max_pool, n) for n in (1, 2, 3)},
    **{f"avg_pool{n}d": partial(_average_pool, n) for n in (1, 2, 3)},
    **{f"adaptive_avg_pool{n}d": partial(_adaptive_pool, n, True) for n in (1, 2, 3)},
    **{f"_adaptive_avg_pool{n}d": partial(_adaptive_pool, n, True) for n in (2, 3)},
    **{f"adaptive_max_pool{n}d": partial(_adaptive_pool, n, False) for n in (1, 2, 3)},
    **each(for_ranks("upsample_nearest{}d.vec"), partial(_resize, None, centred=False)),
    **each(for_ranks("_upsample_nearest_exact{}d.vec"), partial(_resize, None)),
    **each(
        "upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec",
        partial(_resize, resize.linear_kernel),
    ),
    "upsample_bicubic2d.vec": partial(_resize, resize.cubic_kernel),
}
