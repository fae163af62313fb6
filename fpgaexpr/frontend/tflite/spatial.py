"""Convolutions, pools and resizing. TFLite's images are channels last, and the layers' are not."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import tflite

from ...ir import Array
from ..layers import movement, pointwise, resize, windows
from ..layers.windows import Slide
from ..tracer import Tracer, check_shape
from .call import Kernel, KernelCall
from .rounding import has_wide_sum, round_outwards, round_twice, shorten_multiplier
from .tensors import decode, scale_of, zero_code


def _channels_first(x: Tracer) -> Tracer:
    return x.transpose(0, 3, 1, 2)


def _channels_last(x: Tracer) -> Tracer:
    return x.transpose(0, 2, 3, 1)


def _slides(call: KernelCall, window: Sequence[int], lengths: Sequence[int]) -> list[Slide]:
    """Return how a window slides down and across an image whose axes have these lengths."""
    slides = []
    for letter, size, length in zip("HW", window, lengths, strict=True):
        dilation = call.operator.options.get(f"Dilation{letter}Factor", 1)
        slide = Slide(size, call.option(f"Stride{letter}"), dilation)
        is_padded = call.option("Padding") == tflite.Padding.SAME
        slides.append(slide.same(length) if is_padded else slide)
    return slides


def _finish(call: KernelCall, y: Tracer, operand: int, bias: int) -> Tracer:
    """Finish a convolution whose weights are input 1, given the positions of the other two."""
    y = _channels_last(y)
    if call.is_quantised:
        prepare = shorten_multiplier if has_wide_sum(call, bias) else round_twice
        y = prepare(call, y, call.sum_scale(call.input(operand), 1))
    return call.activate(y)


def _convolve(call: KernelCall, order: Sequence[int]) -> Tracer:
    """Build a convolution whose weights `order` turns into `(outputs, inputs / groups, y, x)`."""
    x, weight = _channels_first(call[0]), call.weights(1, lambda w: w.transpose(order))
    slides = _slides(call, weight.shape[2:], x.shape[2:])
    groups = x.shape[1] // weight.shape[1]
    return _finish(
        call, windows.convolve(x, weight, call.bias(2, call.input(0), 1), slides, groups), 0, 2
    )


def _convolve_transposed(call: KernelCall) -> Tracer:
    """Build TRANSPOSE_CONV, the gradient of a convolution of an image in the shape of input 0."""
    x, weight = _channels_first(call[2]), call.weights(1, lambda w: w.transpose(3, 0, 1, 2))
    lengths = check_shape(call.integers(0))[1:3]
    slides = []
    for slide, length, given in zip(
        _slides(call, weight.shape[2:], lengths), lengths, x.shape[2:], strict=True
    ):
        after = (given - 1) * slide.stride + slide.span - slide.before - length
        slides.append(Slide(slide.size, slide.stride, before=slide.before, after=after))
    return _finish(
        call, windows.convolve_transposed(x, weight, call.bias(3, call.input(2), 1), slides), 2, 3
    )


def _pool(
    call: KernelCall, x: Tracer, reduce: Callable[[Tracer, Sequence[Slide]], Tracer]
) -> Tracer:
    window = call.option("FilterHeight"), call.option("FilterWidth")
    return _channels_last(reduce(_channels_first(x), _slides(call, window, x.shape[1:3])))


def _mean(x: Tracer, slides: Sequence[Slide]) -> Tracer:
    return windows.average_pool(x, slides, count_padding=False)


def _max_pool(call: KernelCall) -> Tracer:
    y = _pool(call, call.stored(0), windows.max_pool)
    return y if call.activation == "NONE" else call.activate(decode(y, call.output))


def _average_pool(call: KernelCall) -> Tracer:
    """Build AVERAGE_POOL_2D. On codes, the kernel rounds a tie away from the code 0."""
    y, cells = _pool(call, call[0], _mean), call.option("FilterHeight") * call.option("FilterWidth")
    has_ties = cells % 2 == 0 or call.option("Padding") == tflite.Padding.SAME
    if call.is_quantised and has_ties:
        # A mean that is no tie lies at least 1 / (2 * cells) steps from one.
        centre = -zero_code(call.output) * scale_of(call.output).item()
        y = round_outwards(call, y, 1 / (4 * cells), centre)
    return call.activate(y)


def _l2_pool(call: KernelCall) -> Tracer:
    return call.activate(pointwise.sqrt(_pool(call, pointwise.square(call[0]), _mean)))


def _coordinates(call: KernelCall, axis: int) -> Array:
    """Return where along an axis of the input each pixel of a resized image has its centre.

    They are in float32, as in the kernels, since that decides which pixel is the nearest.
    """
    length, count = call.stored(0).shape[axis], check_shape(call.integers(1))[axis - 1]
    spare = 1 if call.option("AlignCorners") and count > 1 else 0
    centres = np.arange(count, dtype=np.float32) + (0.5 if call.option("HalfPixelCenters") else 0)
    return centres * (np.float32(length - spare) / np.float32(count - spare))


def _resize_nearest(call: KernelCall) -> Tracer:
    x, half = call.stored(0), 0.5 if call.option("AlignCorners") else 0
    for axis in (1, 2):
        x = resize.take_clamped(x, axis, np.floor(_coordinates(call, axis) + half))
    return x


def _resize_bilinear(call: KernelCall) -> Tracer:
    x, half = call[0], 0.5 if call.option("HalfPixelCenters") else 0
    for axis in (1, 2):
        x = resize.interpolate(x, axis, _coordinates(call, axis).astype(np.float64) - half)
    return x


def _move_blocks(move: Callable[[Tracer, int, bool], Tracer]) -> Kernel:
    """Return the kernel that moves squares of pixels into channels, or out of them."""
    return lambda c: _channels_last(
        move(_channels_first(c.stored(0)), c.option("BlockSize"), False)
    )


SPATIAL: dict[str, Kernel] = {
    "AVERAGE_POOL_2D": _average_pool,
    "CONV_2D": lambda c: _convolve(c, (0, 3, 1, 2)),
    "DEPTH_TO_SPACE": _move_blocks(movement.depth_to_space),
    "DEPTHWISE_CONV_2D": lambda c: _convolve(c, (3, 0, 1, 2)),
    "L2_POOL_2D": _l2_pool,
    "MAX_POOL_2D": _max_pool,
    "RESIZE_BILINEAR": _resize_bilinear,
    "RESIZE_NEAREST_NEIGHBOR": _resize_nearest,
    "SPACE_TO_DEPTH": _move_blocks(movement.space_to_depth),
    "TRANSPOSE_CONV": _convolve_transposed,
}
