"""ONNX's convolution, pooling and resizing operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...ir import Array
from ...ir.types import strides
from ..layers import pointwise, reductions, resize, windows
from ..layers.movement import align, moveaxis, splice
from ..layers.windows import Slide
from ..tracer import Tracer, check_shape
from ..values import Unsupported
from .node import OnnxNode, Operator, apply_operator


def channels_last(operator: Operator, images: int = 1) -> Operator:
    """Return the operator whose result and first `images` inputs have their channels last."""

    def moved(node: OnnxNode) -> Tracer:
        first = [moveaxis(node[i], -1, 1) for i in range(images)]
        y = apply_operator(operator, node.with_inputs(*first, *node.inputs[images:]))
        return moveaxis(y, 1, -1)

    return moved


def _explicit_slides(node: OnnxNode, sizes: Sequence[int]) -> list[Slide]:
    """Return the slides for a window of these sizes, with the node's `pads` and no `auto_pad`."""
    rank = len(sizes)
    if node[0].ndim != rank + 2:
        raise ValueError(f"a window of {list(sizes)} does not suit an input of {node[0].shape}")
    pads = node.get("pads") or [0] * 2 * rank
    steps = [node.get(name) or [1] * rank for name in ("strides", "dilations")]
    columns = zip(sizes, *steps, pads[:rank], pads[rank:], strict=True)
    return [replace(Slide(*column), ceil=bool(node.get("ceil_mode"))) for column in columns]


def _auto_pad(node: OnnxNode) -> str:
    """Return the node's `auto_pad` mode, where an empty one means NOTSET."""
    modes = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")
    return str(node.choice("auto_pad", "NOTSET", {mode: mode or "NOTSET" for mode in modes}))


def slides_of(node: OnnxNode, x: Tracer, sizes: Sequence[int]) -> list[Slide]:
    """Return the slides for a window of these sizes over `x`, with `auto_pad` applied."""
    slides, mode = _explicit_slides(node, sizes), _auto_pad(node)
    if mode == "NOTSET":
        return slides
    if mode == "VALID":
        return [replace(slide, before=0, after=0) for slide in slides]
    pairs = zip(slides, x.shape[2:], strict=True)
    return [slide.same(length, odd_at_end=mode == "SAME_UPPER") for slide, length in pairs]


def convolve(node: OnnxNode, x: Tracer, weight: Tracer, bias: Tracer | None) -> Tracer:
    """Convolve the given operands with the strides, padding and groups of a node."""
    slides = slides_of(node, x, weight.shape[2:])
    return windows.convolve(x, weight, bias, slides, node.get("group", 1))


def _convolve_transposed(node: OnnxNode) -> Tracer:
    """Build ConvTranspose, whose padding may have to be worked out from the output's shape."""
    x, weight, mode = node[0], node[1], _auto_pad(node)
    rank = x.ndim - 2
    extras, wanted = node.get("output_padding") or [0] * rank, node.get("output_shape")
    slides = []
    for d, slide in enumerate(_explicit_slides(node, weight.shape[2:])):
        length = x.shape[2 + d]
        if wanted or mode.startswith("SAME"):
            unpadded = (length - 1) * slide.stride + slide.span + extras[d]
            margin = unpadded - (wanted[d - rank] if wanted else length * slide.stride)
            slide = slide.with_padding(max(margin, 0), odd_at_end=mode == "SAME_UPPER")
            slide = replace(slide, after=slide.after + min(margin, 0))
        slides.append(replace(slide, after=slide.after - extras[d]))
    return windows.convolve_transposed(x, weight, node.optional(2), slides, node.get("group", 1))


def _pool_slides(node: OnnxNode) -> list[Slide]:
    return slides_of(node, node[0], node.need("kernel_shape"))


def _max_pool(node: OnnxNode) -> list[Tracer]:
    """Build MaxPool. Return the maxima, and their positions in the flattened input."""
    x, slides = node[0], _pool_slides(node)
    steps = strides(x.shape)
    if node.get("storage_order"):
        steps = steps[:2] + strides(x.shape[:1:-1])[::-1]
    pooled = windows.max_pool(x, slides)
    return [pooled, windows.max_positions(x, pooled, slides, steps)]


def _average_pool(node: OnnxNode) -> Tracer:
    x, slides, count_padding = node[0], _pool_slides(node), bool(node.get("count_include_pad"))
    for slide, length in zip(slides, x.shape[2:], strict=True):
        is_dilated = slide.dilation > 1
        if count_padding and is_dilated and slide.cells_inside(length, True)[-1] < slide.size:
            raise Unsupported(
                "has a dilated window past the padding, which runtimes count differently",
                "set count_include_pad=0 or ceil_mode=0",
            )
    return windows.average_pool(x, slides, count_padding)


def _lp_pool(node: OnnxNode) -> Tracer:
    """Build LpPool, the p-norm of each window."""
    order = node.get("p", 2)
    powers = pointwise.power(pointwise.absolute(node[0]), order)
    return pointwise.power(windows.sum_pool(powers, _pool_slides(node)), 1 / order)


def _global(function: Callable[..., Tracer]) -> Operator:
    """Return the operator that applies a reduction over all the spatial axes."""
    return lambda node: function(node[0], range(2, node[0].ndim), True)


def _resize_targets(node: OnnxNode, axes: Sequence[int]) -> list[tuple[float, int]]:
    """Return the scale and the new length of each resized axis, from whichever the node gives."""
    lengths = np.array([node[0].shape[axis] for axis in axes])
    sizes = node.values("", 3)
    if not sizes:
        scales = np.array(node.values("scales", 2 if len(node.inputs) > 2 else 1))
        counts = np.floor(np.float32(scales) * np.float32(lengths))
    else:
        policies = {"stretch": None, "not_larger": np.min, "not_smaller": np.max}
        common = node.choice("keep_aspect_ratio_policy", "stretch", policies)
        scales = np.full(len(axes), common(sizes / lengths)) if common else sizes / lengths
        counts = np.floor(scales * lengths + 0.5)
    return list(zip(scales.tolist(), check_shape(counts), strict=True))


def _coordinates(node: OnnxNode, length: int, scale: float, count: int, region: Array) -> Array:
    """Return where each of `count` new cells lies on an old axis of this length.

    `region` is the part of the axis, from 0 to 1, that mode tf_crop_and_resize keeps.
    """
    at = np.arange(count)
    centred = (at + 0.5) / scale - 0.5
    fraction = at / (count - 1) if count > 1 else np.array([0.5])
    modes = {
        "asymmetric": at / scale,
        "half_pixel": centred,
        "pytorch_half_pixel": centred if count > 1 else np.zeros(count),
        "half_pixel_symmetric": centred + (length - count / scale) / 2,
        "tf_half_pixel_for_nn": centred + 0.5,
        "align_corners": resize.aligned_corners(length, count),
        "tf_crop_and_resize": (region[0] + fraction * (region[1] - region[0])) * (length - 1),
    }
    default = "half_pixel" if node.opset >= 11 else "asymmetric"
    exact = node.choice("coordinate_transformation_mode", default, modes)
    # Division must not push a coordinate that is an integer, or a half, to the other side.
    halves = np.round(exact * 2) / 2
    return np.asarray(np.where(np.abs(exact - halves) < 1e-9, halves, exact))


_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _resize(node: OnnxNode) -> Tracer:
    """Build Resize or Upsample, one axis at a time."""
    x = node[0]
    axes = [x.axis(axis) for axis in node.get("axes", range(x.ndim))]
    cubic = partial(resize.cubic_kernel, a=node.get("cubic_coeff_a", -0.75))
    linear = resize.linear_kernel
    kernels = {"nearest": None, "linear": linear, "bilinear": linear, "cubic": cubic}
    kernel = node.choice("mode", "nearest", kernels)
    crops = node.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    regions = node[1].value.reshape(2, -1).T if crops else np.tile([0, 1], (len(axes), 1))
    outside = []
    targets = _resize_targets(node, axes)
    for axis, (scale, count), region in zip(axes, targets, regions, strict=True):
        check_shape(splice(x.shape, axis, count))
        at = _coordinates(node, x.shape[axis], scale, count, region)
        outside.append(align(Tracer.constant((at < 0) | (at > x.shape[axis] - 1)), axis, x.ndim))
        if kernel is None:
            early = "floor" if scale >= 1 else "ceil"
            default = "round_prefer_floor" if node.opset >= 11 else early
            x = resize.take_clamped(x, axis, node.choice("nearest_mode", default, _NEAREST)(at))
        else:
            stretch = max(1 / scale, 1) if node.get("antialias") else 1
            x = resize.interpolate(x, axis, at, kernel, stretch, bool(node.get("exclude_outside")))
    for mask in outside if crops else ():
        x = pointwise.where(mask, node.get("extrapolation_value", 0.0), x)
    return x


SPATIAL: dict[str, Operator] = {
    "AveragePool": _average_pool,
    "Conv": lambda n: convolve(n, n[0], n[1], n.optional(2)),
    "ConvTranspose": _convolve_transposed,
    "GlobalAveragePool": _global(reductions.mean),
    "GlobalLpPool": lambda n: _global(partial(reductions.norm, order=n.get("p", 2)))(n),
    "GlobalMaxPool": _global(reductions.largest),
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
    "Resize": _resize,
    "Upsample": _resize,
}
