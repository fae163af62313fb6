"""Keras's convolution, pooling, padding and resizing layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..layers import movement, reductions, resize, windows
from ..layers import pointwise as pw
from ..layers.windows import Slide
from ..tracer import Tracer
from ..values import Unsupported, current_layer
from .call import Builder, LayerCall, each_of, each_rank


def _is_channels_last(layer: Any) -> bool:
    return getattr(layer, "data_format", None) != "channels_first"


def _space(call: LayerCall) -> range:
    """Return the spatial axes of the layer's input."""
    return range(1, call.x.ndim - 1) if _is_channels_last(call.layer) else range(2, call.x.ndim)


def _channels_first(build: Callable[[LayerCall, Tracer], Tracer]) -> Builder:
    """Adapt a builder that works on `(batch, channel, *space)` to the layer's own data format."""

    def adapted(call: LayerCall) -> Tracer:
        if not _is_channels_last(call.layer):
            return build(call, pw.as_real(call.x))
        y = build(call, movement.moveaxis(pw.as_real(call.x), -1, 1))
        return movement.moveaxis(y, 1, -1)

    return adapted


def _activated(build: Builder) -> Builder:
    return lambda call: call.activate(build(call))


def _slides(layer: Any, x: Tracer, window: Any) -> list[Slide]:
    """Return the window along each spatial axis, with the layer's strides, dilation and padding."""
    settings = window, layer.strides or window, getattr(layer, "dilation_rate", 1)
    sizes = np.transpose([np.broadcast_to(setting, x.ndim - 2) for setting in settings])
    slides = [Slide(*axis) for axis in sizes.tolist()]
    if layer.padding == "same":
        return [slide.same(length) for slide, length in zip(slides, x.shape[2:], strict=True)]
    if layer.padding == "causal":
        return [replace(slide, before=slide.span - 1) for slide in slides]
    return slides


def _last_two_first(kernel: Any) -> tuple[int, ...]:
    """Return the order of axes that turns a kernel of `(*window, a, b)` into `(b, a, *window)`."""
    return (-1, -2, *range(len(kernel.shape) - 2))


def _convolve(call: LayerCall, x: Tracer) -> Tracer:
    layer = call.layer
    weight = call.weight(layer.kernel, order=_last_two_first(layer.kernel))
    slides = _slides(layer, x, layer.kernel_size)
    return windows.convolve(x, weight, call.optional(layer.bias), slides, layer.groups)


def _convolve_operation(call: LayerCall, x: Tracer) -> Tracer:
    """Build `keras.ops.conv`, whose kernel is an operand."""
    kernel = call.get("kernel")
    weight = kernel.transpose(_last_two_first(kernel))
    slides = _slides(call.layer, x, weight.shape[2:])
    return windows.convolve(x, weight, None, slides, x.shape[1] // weight.shape[1])


def _depthwise(call: LayerCall, x: Tracer, kernel: Any, bias: Tracer | None, role: str) -> Tracer:
    """Convolve each channel with its own kernels, which are `(*window, channel, multiplier)`."""
    data = call.interpreter.array(kernel)
    window = data.shape[:-2]
    stacked = np.moveaxis(data.reshape(*window, -1), -1, 0)[:, None]
    weight = Tracer.constant(stacked, f"{current_layer().name}.{role}")
    return windows.convolve(x, weight, bias, _slides(call.layer, x, window), x.shape[1])


def _convolve_depthwise(call: LayerCall, x: Tracer) -> Tracer:
    return _depthwise(call, x, call.layer.kernel, call.optional(call.layer.bias), "weight")


def _convolve_separable(call: LayerCall, x: Tracer) -> Tracer:
    layer = call.layer
    x = _depthwise(call, x, layer.depthwise_kernel, None, "depthwise.weight")
    weight = call.weight(layer.pointwise_kernel, order=_last_two_first(layer.pointwise_kernel))
    return windows.convolve(x, weight, call.optional(layer.bias), [Slide(1)] * (x.ndim - 2))


def _convolve_transposed(call: LayerCall, x: Tracer) -> Tracer:
    """Build a transposed convolution, cropped or extended to the size that Keras gives it."""
    layer, slides = call.layer, []
    wanted = layer.compute_output_shape(call.x.shape)
    for slide, axis in zip(_slides(layer, x, layer.kernel_size), _space(call), strict=True):
        excess = (call.x.shape[axis] - 1) * slide.stride + slide.span - wanted[axis]
        before = max(excess, 0) // 2
        slides.append(replace(slide, before=before, after=excess - before))
    weight = call.weight(layer.kernel, order=_last_two_first(layer.kernel))
    return windows.convolve_transposed(x, weight, call.optional(layer.bias), slides)


def _pool(pool: Callable[[Tracer, Sequence[Slide]], Tracer]) -> Builder:
    return _channels_first(lambda call, x: pool(x, _slides(call.layer, x, call.layer.pool_size)))


def _average_pool(call: LayerCall) -> Any:
    """Build an average pool, in which padding does not count.

    Before version 3.16, Keras's torch backend repeats the edge where the padding is uneven. A model
    may have been trained either way, so it is refused where the running Keras would differ.
    """
    build = _pool(partial(windows.average_pool, count_padding=False))
    if call.layer.padding == "same":
        shape = [size if axis in _space(call) else 1 for axis, size in enumerate(call.x.shape)]
        trial = np.random.default_rng(0).random(shape, np.float32)
        ours = build(replace(call, arguments={"inputs": Tracer.constant(trial)})).value
        if not np.allclose(ours, call.interpreter.array(call.layer.call(trial)), atol=1e-5):
            raise Unsupported(
                "averages over uneven padding, which this Keras does unlike its other backends",
                "use Keras 3.16 or later, or padding='valid'",
            )
    return build(call)


def _pool_adaptively(call: LayerCall, x: Tracer, average: bool) -> Tracer:
    sizes = np.broadcast_to(call.layer.output_size, x.ndim - 2).tolist()
    return windows.adaptive_pool(x, sizes, average)


def _global_average(call: LayerCall) -> Tracer:
    """Average over space. A sequence's masked steps are left out."""
    axes, keep, mask = _space(call), call.layer.keepdims, call.get("mask")
    if mask is None:
        return reductions.mean(call.x, axes, keep)
    mask = movement.unsqueeze(mask, [2 if _is_channels_last(call.layer) else 1])
    count = reductions.total(pw.as_real(mask), axes, keep, "count")
    return pw.divide(reductions.total(pw.where(mask, call.x, 0), axes, keep), count)


def _pad(call: LayerCall, margins: Any, sign: int) -> Tracer:
    """Add margins of zeros to each spatial axis, or with a `sign` of -1, cut them off."""
    pairs = (sign * np.reshape(margins, (-1, 2))).tolist()
    return movement.pad(call.x, dict(zip(_space(call), pairs, strict=True)))


def _resample(call: LayerCall, sizes: Sequence[int], method: str) -> Tracer:
    """Resize the spatial axes, sampling at the centres of the new cells."""
    x: Tracer = call.x
    for axis, size in zip(_space(call), sizes, strict=True):
        centres = (np.arange(size) + 0.5) * x.shape[axis] / size
        if method == "nearest" and size % x.shape[axis] == 0:
            x = resize.take_clamped(x, axis, np.floor(centres))
        elif method == "bilinear":
            x = resize.interpolate(x, axis, centres - 0.5)
        else:
            help = "use bilinear interpolation, or nearest by a whole factor"
            raise Unsupported(f"resizes by {method!r}, on which Keras's backends disagree", help)
    return x


def _upsample(call: LayerCall) -> Tracer:
    sizes = np.multiply([call.x.shape[axis] for axis in _space(call)], call.layer.size)
    return _resample(call, sizes.tolist(), getattr(call.layer, "interpolation", "nearest"))


def _resize(call: LayerCall) -> Tracer:
    layer = call.layer
    for setting in ("crop_to_aspect_ratio", "pad_to_aspect_ratio", "antialias"):
        if getattr(layer, setting, False):
            raise Unsupported(f"resizes with {setting}", "resize the images in your application")
    return _resample(call, [layer.height, layer.width], layer.interpolation)


_MAX_POOL = _pool(windows.max_pool)

SPATIAL: dict[str, Builder] = {
    **each_rank("Conv{}", _activated(_channels_first(_convolve))),
    **each_rank("Conv{}Transpose", _activated(_channels_first(_convolve_transposed))),
    **each_of("DepthwiseConv1D DepthwiseConv2D", _activated(_channels_first(_convolve_depthwise))),
    **each_of("SeparableConv1D SeparableConv2D", _activated(_channels_first(_convolve_separable))),
    **each_rank("MaxPooling{}", _MAX_POOL),
    **each_rank("AveragePooling{}", _average_pool),
    **each_rank("AdaptiveMaxPooling{}", _channels_first(partial(_pool_adaptively, average=False))),
    **each_rank(
        "AdaptiveAveragePooling{}", _channels_first(partial(_pool_adaptively, average=True))
    ),
    **each_rank("GlobalAveragePooling{}", _global_average),
    **each_rank(
        "GlobalMaxPooling{}", lambda c: reductions.largest(c.x, _space(c), c.layer.keepdims)
    ),
    **each_rank("ZeroPadding{}", lambda c: _pad(c, c.layer.padding, 1)),
    **each_rank("Cropping{}", lambda c: _pad(c, c.layer.cropping, -1)),
    **each_rank("UpSampling{}", _upsample),
    "Resizing": _resize,
}

SPATIAL_OPERATIONS: dict[str, Builder] = {
    "AveragePool": _average_pool,
    "Conv": _channels_first(_convolve_operation),
    "MaxPool": _MAX_POOL,
}
