"""Keras's layers, by the names of their classes, as a table onto the builder's layers."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from ..layers import activations as act
from ..layers import indexing, movement, norms, reductions
from ..layers import pointwise as pw
from ..tracer import Tracer
from . import operations
from .call import Builder, LayerCall, each_of, each_rank
from .sequences import SEQUENCES, einsum_dense
from .spatial import SPATIAL

_UNIT_EPSILON = 1e-12  # the least norm that UnitNormalization divides by


def _dense(call: LayerCall) -> Tracer:
    weight = call.weight(call.layer.kernel, order=(1, 0))
    return call.activate(reductions.linear(call.x, weight, call.optional(call.layer.bias)))


def _embedding(call: LayerCall) -> Tracer:
    return indexing.gather(call.weight(call.layer.embeddings), pw.cast(call.x, np.int32), 0)


def _masking(call: LayerCall) -> Tracer:
    kept = reductions.any_true(pw.not_equal(call.x, call.layer.mask_value), -1, True)
    return pw.where(kept, call.x, 0)


def _softmax(call: LayerCall) -> Tracer:
    mask = call.get("mask")
    x = call.x if mask is None else pw.where(pw.greater(mask, 0.5), call.x, -math.inf)
    return operations.softmax_over(x, call.layer.axis)


def _flatten(call: LayerCall) -> Tracer:
    """Flatten a sample with its channels last, whatever its data format."""
    moves = call.layer.data_format == "channels_first" and call.x.ndim > 1
    x: Tracer = movement.moveaxis(call.x, 1, -1) if moves else call.x
    return x.reshape(len(x), -1)


def _on_channels(call: LayerCall, normalise: Callable[..., Tracer]) -> Tracer:
    """Apply a normalisation that wants its channels on axis 1."""
    gamma, beta = call.layer.gamma, call.layer.beta
    y = normalise(
        movement.moveaxis(pw.as_real(call.x), call.layer.axis, 1),
        weight=call.optional(gamma, "weight"),
        bias=call.optional(beta),
        eps=call.layer.epsilon,
    )
    return movement.moveaxis(y, 1, call.layer.axis)


def _batch_norm(call: LayerCall) -> Tracer:
    layer = call.layer
    stats = [call.weight(layer.moving_mean, "mean"), call.weight(layer.moving_variance, "variance")]
    return _on_channels(call, partial(norms.batch_norm, stats=stats))


def _group_norm(call: LayerCall) -> Tracer:
    groups = call.layer.groups
    count = call.x.shape[call.layer.axis] if groups == -1 else groups
    return _on_channels(call, partial(norms.group_norm, groups=count))


def _layer_norm(call: LayerCall) -> Tracer:
    gamma, beta = call.optional(call.layer.gamma, "weight"), call.optional(call.layer.beta)
    return operations.layer_norm(call, gamma, beta)


def _standardise(call: LayerCall) -> Tracer:
    """Build a Normalization layer, from the statistics that it was given or adapted to."""
    layer = call.layer
    mean = call.weight(layer.mean, "mean")
    deviation = pw.maximum(pw.sqrt(call.weight(layer.variance, "variance")), operations.EPSILON)
    if layer.invert:
        return pw.add(pw.multiply(call.x, deviation), mean)
    return pw.divide(pw.subtract(call.x, mean), deviation)


def _rescale(call: LayerCall) -> Tracer:
    scaled = pw.multiply(pw.as_real(call.x), call.weight(call.layer.scale, "scale"))
    return pw.add(scaled, call.weight(call.layer.offset, "offset"))


def _aligned(call: LayerCall) -> list[Tracer]:
    """Return the inputs of a merging layer in one rank. Missing axes come after the batch."""
    rank = max(x.ndim for x in call.x)
    return [movement.unsqueeze(x, range(1, 1 + rank - x.ndim)) for x in call.x]


def _merge_unmasked(merge: pw.Pointwise, call: LayerCall) -> Tracer:
    """Merge by a product or an extreme, which passes over the inputs that are masked at a step."""
    masks = [call.interpreter.masks.get(x) for x in call.x]
    parts = _aligned(call)
    if all(mask is None for mask in masks):
        return reduce(merge, parts)
    kept = [Tracer.constant(True) if m is None else movement.unsqueeze(m, [-1]) for m in masks]
    y, seen = parts[0], kept[0]
    for x, counts in zip(parts[1:], kept[1:], strict=True):
        y = pw.where(counts, pw.where(seen, merge(y, x), x), y)
        seen = pw.logical_or(seen, counts)
    return pw.where(seen, y, 0) if merge is pw.multiply else y


def _dot(call: LayerCall) -> Tracer:
    """Build a Dot layer, which contracts one axis of each input for every sample of the batch."""
    pairs = zip(call.x, np.broadcast_to(call.layer.axes, 2).tolist(), strict=True)
    operands, labels = [], []
    for side, (x, axis) in zip("ab", pairs, strict=True):
        operands.append(operations.normalise(x, axis) if call.layer.normalize else x)
        names = ["n", *(f"{side}{d}" for d in range(1, x.ndim))]
        labels.append(movement.splice(names, x.axis(axis), "i"))
    kept = [name for name in labels[0] + labels[1][1:] if name != "i"]
    y = reductions.contract(operands, labels, kept)
    return y.reshape(-1, 1) if y.ndim == 1 else y


def _repeat_vector(call: LayerCall) -> Tracer:
    batch, width = call.x.shape
    return movement.broadcast_to(call.x.reshape(batch, 1, width), (batch, call.layer.n, width))


def _unchanged(call: LayerCall) -> Any:
    return call.x


# These act only in training.
_REGULARISERS = """
    ActivityRegularization AlphaDropout Dropout GaussianDropout GaussianNoise RandomBrightness
    RandomContrast RandomFlip RandomRotation RandomTranslation RandomZoom
"""

FAMILIES: dict[str, dict[str, Builder]] = {
    "Core": {
        "Dense": _dense,
        "EinsumDense": einsum_dense,
        "Embedding": _embedding,
        "Identity": _unchanged,
        "Masking": _masking,
    },
    "Activations": {
        "Activation": lambda c: c.activate(c.x),
        "ELU": lambda c: act.elu(c.x, alpha=c.layer.alpha),
        "LeakyReLU": lambda c: act.leaky_relu(c.x, c.layer.negative_slope),
        "PReLU": lambda c: act.leaky_relu(c.x, c.weight(c.layer.alpha)),
        "ReLU": operations.relu,
        "Softmax": _softmax,
    },
    "Convolution, pooling and resizing": SPATIAL,
    "Normalisation": {
        "BatchNormalization": _batch_norm,
        "GroupNormalization": _group_norm,
        "LayerNormalization": _layer_norm,
        "Normalization": _standardise,
        "RMSNormalization": lambda c: operations.rms_norm(c, c.weight(c.layer.scale)),
        "Rescaling": _rescale,
        "UnitNormalization": lambda c: operations.normalise(c.x, c.layer.axis, 2, _UNIT_EPSILON),
    },
    "Merging": {
        "Add": lambda c: reduce(pw.add, _aligned(c)),
        "Average": lambda c: pw.divide(reduce(pw.add, _aligned(c)), len(c.x)),
        "Concatenate": lambda c: movement.concatenate(c.x, c.layer.axis),
        "Dot": _dot,
        "Maximum": partial(_merge_unmasked, pw.maximum),
        "Minimum": partial(_merge_unmasked, pw.minimum),
        "Multiply": partial(_merge_unmasked, pw.multiply),
        "Subtract": lambda c: pw.subtract(*_aligned(c)),
    },
    "Reshaping": {
        "Flatten": _flatten,
        "Permute": lambda c: c.x.transpose(0, c.layer.dims),
        "RepeatVector": _repeat_vector,
        "Reshape": lambda c: c.x.reshape(len(c.x), c.layer.target_shape),
    },
    "Recurrence and attention": SEQUENCES,
    "Inactive outside training": {
        **each_of(_REGULARISERS, _unchanged),
        **each_rank("SpatialDropout{}", _unchanged),
    },
}

LAYERS = {name: builder for family in FAMILIES.values() for name, builder in family.items()}
