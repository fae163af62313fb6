"""ONNX's own quantisers, and its operators on their codes."""

from __future__ import annotations

import numpy as np

from ...ir import Expr, Op
from ...ir.expr import apply, to_int
from ..layers import pointwise
from ..layers.movement import align, take
from ..layers.quantise import code_limits, dequantise, quantise
from ..layers.reductions import largest, matmul, smallest
from ..tracer import Tracer
from ..values import Unsupported
from .node import OnnxNode, Operator, dtype_of
from .spatial import convolve

_LARGEST_BYTE = 255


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


def to_codes(x: Tracer, scale: Tracer, zero: Tracer, dtype: np.dtype[np.generic]) -> Tracer:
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
    return to_codes(node[0], _broadcast(node, node[1]), _broadcast(node, zero), dtype)


def _dequantise(node: OnnxNode) -> Tracer:
    return dequantise(node[0], _broadcast(node, node[1]), _broadcast(node, node.optional(2)))


def _qlinear_conv(node: OnnxNode) -> Tracer:
    """Build QLinearConv: dequantise the operands, convolve them, and quantise the result."""
    x = dequantise(node[0], node[1], node[2])
    weight = dequantise(node[3], align(node[4], 0, x.ndim), align(node[5], 0, x.ndim))
    bias = node.optional(8)
    if bias is not None:
        bias = pointwise.multiply(bias, pointwise.multiply(node[1], node[4]))
    return to_codes(convolve(node, x, weight, bias), node[6], node[7], node[7].dtype)


def _qlinear_matmul(node: OnnxNode) -> Tracer:
    """Build QLinearMatMul: dequantise the operands, multiply them, and quantise the result."""
    if node[1].ndim == 1 and node[1].size > 1:
        raise Unsupported("has a scale for each row")
    a, b = (dequantise(node[i], node[i + 1], node[i + 2]) for i in (0, 3))
    return to_codes(matmul(a, b), node[6], node[7], node[7].dtype)


def quantise_dynamically(x: Tracer) -> tuple[Tracer, Tracer, Tracer]:
    """Return uint8 codes that span zero and the values of `x`, their scale and their zero point."""
    low, high = pointwise.minimum(smallest(x), 0.0), pointwise.maximum(largest(x), 0.0)
    span = pointwise.subtract(high, low)
    is_spread = pointwise.less(0.0, span)  # it is not if all are zero
    scale = pointwise.where(is_spread, pointwise.divide(span, _LARGEST_BYTE), 1.0)

    def code(value: Expr, step: Expr, offset: Expr) -> Expr:
        return to_int(apply(Op.ROUND, value / step) + pointwise.real(offset), 0, _LARGEST_BYTE)

    zero_point = pointwise.elementwise(code, pointwise.negative(low), scale, 0, dtype=np.uint8)
    codes = pointwise.elementwise(code, x, scale, zero_point, dtype=np.uint8, role="codes")
    return codes, scale, zero_point


def _centre(codes: Tracer, zero_point: Tracer | None, axis: int) -> Tracer:
    """Subtract any zero point from codes. A vector of them runs along `axis`."""
    if zero_point is None:
        return codes
    is_vector = zero_point.ndim == 1
    return pointwise.subtract(
        codes, align(zero_point, axis, codes.ndim) if is_vector else zero_point
    )


def integer_matmul(a: Tracer, b: Tracer, a_zero: Tracer | None, b_zero: Tracer | None) -> Tracer:
    """Multiply two matrices of codes, whose zero points may vary by row and by column."""
    return matmul(_centre(a, a_zero, -2), _centre(b, b_zero, -1))


def _conv_integer(node: OnnxNode) -> Tracer:
    x, weight = _centre(node[0], node.optional(2), 1), _centre(node[1], node.optional(3), 0)
    return convolve(node, x, weight, None)


QDQ: dict[str, Operator] = {
    "ConvInteger": _conv_integer,
    "DequantizeLinear": _dequantise,
    "DynamicQuantizeLinear": lambda n: quantise_dynamically(n[0]),
    "MatMulInteger": lambda n: integer_matmul(n[0], n[1], n.optional(2), n.optional(3)),
    "QLinearConv": _qlinear_conv,
    "QLinearMatMul": _qlinear_matmul,
    "QuantizeLinear": _quantise,
}
