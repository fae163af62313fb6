"""ONNX's signal processing operators."""

from __future__ import annotations

from functools import partial

import numpy as np

from ...ir import Array
from ..layers import fourier
from ..layers.complex import Complex, Number
from ..layers.movement import take
from ..layers.pointwise import cast
from ..tracer import Tracer, check_shape
from .node import OnnxNode, Operator, dtype_of

_AXIS_AS_INPUT = 20  # the opset from which DFT's axis is an input, with another default


def _as_number(x: Tracer) -> Number:
    """Return a signal whose last axis holds a real number, or the two parts of a complex one."""
    return take(x, 0, -1) if x.shape[-1:] == (1,) else Complex.from_pairs(x)


def _dft(node: OnnxNode) -> Tracer:
    x = _as_number(node[0])
    given = node.values("axis", 2, -2 if node.opset >= _AXIS_AS_INPUT else 1)
    axis, onesided = node[0].axis(np.ravel(given)[0]), bool(node.get("onesided", 0))
    if not node.get("inverse", 0):
        (length,) = node.values("", 1, [x.shape[axis]])
        return fourier.fft(x, length, axis, onesided=onesided).as_pairs()
    (length,) = node.values("", 1, [2 * (x.shape[axis] - 1) if onesided else x.shape[axis]])
    if onesided:
        signal = fourier.irfft(x, length, axis, 1 / length)
        return signal.reshape(signal.shape, 1)
    return fourier.fft(x, length, axis, 1 / length, inverse=True).as_pairs()


def _stft(node: OnnxNode) -> Tracer:
    # torch's exporter leaves out the last axis of a real signal, and onnxruntime accepts that.
    x, window = node[0] if node[0].ndim == 2 else _as_number(node[0]), node.optional(2)
    (size,) = node.values("", 3, [x.shape[-1] if window is None else window.size])
    onesided = bool(node.get("onesided", 1))
    return fourier.stft(x, size, int(node[1]), window, onesided=onesided).as_pairs()


def _as_output(node: OnnxNode, table: Array) -> Tracer:
    """Return a table in the type that the node asks for, which is float32 by default."""
    return cast(Tracer.constant(table), dtype_of(node.get("output_datatype", 1)))


def _cosine_window(terms: tuple[float, ...], node: OnnxNode) -> Tracer:
    """Build a window that is a sum of cosines, with these amplitudes."""
    (size,) = check_shape([int(node[0])])
    angles = 2 * np.pi * np.arange(size) / max(size if node.get("periodic", 1) else size - 1, 1)
    return _as_output(node, np.cos(angles[:, None] * np.arange(len(terms))) @ terms)


def _mel_weight_matrix(node: OnnxNode) -> Tracer:
    """Build ONNX's triangular filters, whose corners are rounded down to whole bins."""
    bands, length, rate = (int(node[i]) for i in range(3))
    low, high = (2595 * np.log10(1 + float(node[i]) / 700) for i in (3, 4))
    check_shape([length // 2 + 1, bands])
    mels = low + (high - low) / (bands + 2) * np.arange(bands + 2)
    corners = (length + 1) * (700 * (10 ** (mels / 2595) - 1)) // rate
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    rising = (bins - left) / np.maximum(centre - left, 1)
    falling = (right - bins) / np.maximum(right - centre, 1)
    weights = np.where(bins < centre, rising, falling).clip(0)
    return _as_output(node, np.where(bins == centre, 1.0, weights))


SIGNALS: dict[str, Operator] = {
    "BlackmanWindow": partial(_cosine_window, (0.42, -0.5, 0.08)),
    "DFT": _dft,
    "HammingWindow": partial(_cosine_window, (25 / 46, -21 / 46)),
    "HannWindow": partial(_cosine_window, (0.5, -0.5)),
    "MelWeightMatrix": _mel_weight_matrix,
    "STFT": _stft,
}
