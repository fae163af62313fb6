"""The quantisers of ONNX's QDQ form, and those of QONNX."""

from __future__ import annotations

import numpy as np

from ..layers import pointwise as pw
from ..layers import quantise as q
from ..layers.movement import along, take
from ..layers.reductions import matmul
from ..tensor import Tensor
from ..values import Unsupported
from .node import OnnxNode, Operator, dtype_of
from .spatial import convolve

QONNX_DOMAINS = ("qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas")


def _spread(node: OnnxNode, parameter: Tensor | None) -> Tensor:
    """A scale or zero point for the whole tensor, for each channel, or for each block."""
    x, axis = node[0], node.get("axis", 1)
    if parameter is None:
        return Tensor.constant(0)
    if block := node.get("block_size"):
        return take(parameter, np.arange(x.shape[axis]) // block, axis)
    return along(parameter, axis, max(x.ndim, 1))


def _codes(x: Tensor, scale: Tensor, zero: Tensor, dtype: np.dtype[np.generic]) -> Tensor:
    if dtype.kind not in "iu":
        raise Unsupported(f"quantises to {dtype}", "quantise to integers")
    whole = q.limits(8 * dtype.itemsize, dtype.kind == "i")
    codes = q.quantise(x, scale, zero, *(dtype.metadata["limits"] if dtype.metadata else whole))
    return Tensor.over(codes.source, codes.shape, dtype)


def _quantise(node: OnnxNode) -> Tensor:
    zero, wanted = node.optional(2), node.get("output_dtype")
    dtype = dtype_of(wanted) if wanted else np.dtype(np.uint8) if zero is None else zero.dtype
    return _codes(node[0], _spread(node, node[1]), _spread(node, zero), dtype)


def _dequantise(node: OnnxNode) -> Tensor:
    return q.dequantise(node[0], _spread(node, node[1]), _spread(node, node.optional(2)))


def _linear_convolution(node: OnnxNode) -> Tensor:
    x = q.dequantise(node[0], node[1], node[2])
    weight = q.dequantise(node[3], along(node[4], 0, x.ndim), along(node[5], 0, x.ndim))
    bias = node.optional(8)
    if bias is not None:
        bias = pw.multiply(bias, pw.multiply(node[1], node[4]))
    return _codes(convolve(node, x, weight, bias), node[6], node[7], node[7].dtype)


def _linear_product(node: OnnxNode) -> Tensor:
    if node[1].ndim == 1 and node[1].size > 1:
        raise Unsupported("has a scale for each row")
    a, b = (q.dequantise(node[i], node[i + 1], node[i + 2]) for i in (0, 3))
    return _codes(matmul(a, b), node[6], node[7], node[7].dtype)


def _quant(node: OnnxNode) -> Tensor:
    x, scale, zero = node[0], node[1], node[2]
    widths = np.unique(node[3].value)
    if len(widths) > 1 or widths[0] != int(widths[0]) or not 1 <= widths[0] <= 32:
        raise Unsupported(f"has a width of {widths.tolist()} bits", "use one whole width up to 32")
    bits, signed = int(widths[0]), bool(node.get("signed", 1))
    rounding = node.get("rounding_mode", "ROUND").upper()
    if rounding not in q.ROUNDINGS:
        raise Unsupported(f"rounds in mode {rounding!r}")
    # Unlike ONNX, QONNX adds the zero point before it rounds.
    if np.any(zero.value):
        x = pw.add(x, pw.multiply(zero, scale))
    if bits == 1 and signed:
        return q.dequantise(q.bipolar(x), scale, zero)
    low, high = q.limits(bits, signed, bool(node.get("narrow", 0)))
    return q.dequantise(q.quantise(x, scale, Tensor.constant(0), low, high, rounding), scale, zero)


QDQ: dict[str, Operator] = {
    "DequantizeLinear": _dequantise,
    "QLinearConv": _linear_convolution,
    "QLinearMatMul": _linear_product,
    "QuantizeLinear": _quantise,
}

QONNX: dict[str, Operator] = {
    "BipolarQuant": lambda n: q.dequantise(q.bipolar(n[0]), n[1], Tensor.constant(0)),
    "IntQuant": _quant,
    "Quant": _quant,
}
