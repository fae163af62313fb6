"""The quantisers of ONNX's QDQ form, and those of QONNX."""

from __future__ import annotations

import numpy as np

from ..layers import pointwise
from ..layers.movement import align, take
from ..layers.quantise import ROUNDINGS, bipolar, code_limits, dequantise, quantise
from ..layers.reductions import matmul
from ..tracer import Tracer
from ..values import Unsupported
from .node import OnnxNode, Operator, dtype_of
from .spatial import convolve

QONNX_DOMAINS = ("qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas")


def _broadcast(node: OnnxNode, parameter: Tracer | None) -> Tracer:
    """Shape a scale or zero point to broadcast against the node's input. A missing one is 0.

    It may hold one value for the whole tensor, one for each channel, or one for each block.
    """
    x, axis = node[0], node.get("axis", 1)
    if parameter is None:
        return Tracer.constant(0)
    if block := node.get("block_size"):
        return take(parameter, np.arange(x.shape[axis]) // block, axis)
    return align(parameter, axis, max(x.ndim, 1))


def _codes(x: Tracer, scale: Tracer, zero: Tracer, dtype: np.dtype[np.generic]) -> Tracer:
    """Quantise `x` to the full range of an integer type."""
    if dtype.kind not in "iu":
        raise Unsupported(f"quantises to {dtype}", "quantise to integers")
    limits = code_limits(8 * dtype.itemsize, dtype.kind == "i")
    codes = quantise(x, scale, zero, *(dtype.metadata["limits"] if dtype.metadata else limits))
    return Tracer(codes.source, codes.shape, dtype)


def _quantise(node: OnnxNode) -> Tracer:
    """Build QuantizeLinear, whose type is `output_dtype`, or the zero point's, or uint8."""
    zero, wanted = node.optional(2), node.get("output_dtype")
    default = np.dtype(np.uint8) if zero is None else zero.dtype
    dtype = dtype_of(wanted) if wanted else default
    return _codes(node[0], _broadcast(node, node[1]), _broadcast(node, zero), dtype)


def _dequantise(node: OnnxNode) -> Tracer:
    return dequantise(node[0], _broadcast(node, node[1]), _broadcast(node, node.optional(2)))


def _qlinear_conv(node: OnnxNode) -> Tracer:
    """Build QLinearConv: dequantise the operands, convolve them, and quantise the result."""
    x = dequantise(node[0], node[1], node[2])
    weight = dequantise(node[3], align(node[4], 0, x.ndim), align(node[5], 0, x.ndim))
    bias = node.optional(8)
    if bias is not None:
        bias = pointwise.multiply(bias, pointwise.multiply(node[1], node[4]))
    return _codes(convolve(node, x, weight, bias), node[6], node[7], node[7].dtype)


def _qlinear_matmul(node: OnnxNode) -> Tracer:
    """Build QLinearMatMul: dequantise the operands, multiply them, and quantise the result."""
    if node[1].ndim == 1 and node[1].size > 1:
        raise Unsupported("has a scale for each row")
    a, b = (dequantise(node[i], node[i + 1], node[i + 2]) for i in (0, 3))
    return _codes(matmul(a, b), node[6], node[7], node[7].dtype)


def _qonnx_quant(node: OnnxNode) -> Tracer:
    """Build QONNX's Quant, which quantises to any width and returns the dequantised reals."""
    x, scale, zero = node[0], node[1], node[2]
    widths = np.unique(node[3].value)
    if len(widths) > 1 or widths[0] != int(widths[0]) or not 1 <= widths[0] <= 32:
        raise Unsupported(f"has a width of {widths.tolist()} bits", "use one whole width up to 32")
    bits, signed = int(widths[0]), bool(node.get("signed", 1))
    rounding = node.get("rounding_mode", "ROUND").upper()
    if rounding not in ROUNDINGS:
        raise Unsupported(f"rounds in mode {rounding!r}")
    # Unlike ONNX, QONNX adds the zero point before it rounds.
    if np.any(zero.value):
        x = pointwise.add(x, pointwise.multiply(zero, scale))
    if bits == 1 and signed:
        return dequantise(bipolar(x), scale, zero)
    low, high = code_limits(bits, signed, bool(node.get("narrow", 0)))
    return dequantise(quantise(x, scale, Tracer.constant(0), low, high, rounding), scale, zero)


QDQ: dict[str, Operator] = {
    "DequantizeLinear": _dequantise,
    "QLinearConv": _qlinear_conv,
    "QLinearMatMul": _qlinear_matmul,
    "QuantizeLinear": _quantise,
}

QONNX: dict[str, Operator] = {
    "BipolarQuant": lambda n: dequantise(bipolar(n[0]), n[1], Tracer.constant(0)),
    "IntQuant": _qonnx_quant,
    "Quant": _qonnx_quant,
}
