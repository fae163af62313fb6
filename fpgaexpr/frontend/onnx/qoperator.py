"""The operators on integers that onnxruntime's quantisers write, in domain com.microsoft.

Each is built as it is defined: dequantise, apply the operator on reals, and quantise again.
Simplification then moves the sums back onto the integer codes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...ir import Array
from ..layers import pointwise
from ..layers.movement import align, swapaxes
from ..layers.quantise import dequantise
from ..layers.recurrent import Activation, Cell, Gate
from ..layers.reductions import linear
from ..tracer import Tracer
from ..values import Unsupported, current_layer
from .contrib import refuse_cache, self_attention
from .node import OnnxNode, Operator, Outputs, apply_operator
from .operators import OPERATORS
from .quantised import QDQ, integer_matmul, quantise_dynamically, to_codes
from .sequences import build_lstm, lstm_direction
from .spatial import channels_last

_ZERO = Tracer.constant(0, "zero_point")


def _zero_point(node: OnnxNode, position: int) -> Tracer:
    """Return the zero point at a position, which is 0 if it was left out."""
    given = node.optional(position)
    return _ZERO if given is None else given


def _reals(node: OnnxNode, position: int, axis: int = -1) -> Tracer:
    """Dequantise the input at a position with the two that follow it, which may vary on `axis`."""
    x = node[position]
    scale, zero_point = node[position + 1], _zero_point(node, position + 2)
    return dequantise(x, *(align(v, axis, max(x.ndim, 1)) for v in (scale, zero_point)))


def _codes(node: OnnxNode, y: Tracer, position: int, like: Tracer) -> Tracer:
    """Quantise with the scale at a position and the zero point after it, or else as `like` is."""
    given = node.optional(position + 1)
    scale, zero_point = (v.reshape(()) for v in (node[position], _zero_point(node, position + 1)))
    return to_codes(y, scale, zero_point, (like if given is None else given).dtype)


def _on_reals(name: str, operands: int, node: OnnxNode) -> Tracer:
    """Build a standard operator on quantised operands, which the result's scale follows."""
    reals = [_reals(node, 3 * i) for i in range(operands)]
    y = apply_operator(OPERATORS[name], node.with_inputs(*reals))
    return _codes(node, y, 3 * operands, node[0])


def _in_its_layout(operator: Operator) -> Operator:
    """Return an operator whose images have their channels last if its attribute says so."""
    return lambda node: (channels_last(operator) if node.get("channels_last") else operator)(node)


def _softmax(node: OnnxNode) -> Tracer:
    """Build QLinearSoftmax, which notes the opset that says what its axis means."""
    attributes = {"axis": -1} | node.attributes
    return _on_reals("Softmax", 1, replace(node, attributes=attributes, opset=node.need("opset")))


def _concat(node: OnnxNode) -> Tracer:
    reals = [_reals(node, position) for position in range(2, len(node.inputs), 3)]
    return _codes(node, apply_operator(OPERATORS["Concat"], node.with_inputs(*reals)), 0, node[2])


def _where(node: OnnxNode) -> Tracer:
    return _codes(node, pointwise.where(node[0], _reals(node, 1), _reals(node, 4)), 7, node[1])


def _gemm(node: OnnxNode) -> Tracer:
    """Build QGemm, whose bias is in units of the products. Without a last scale it gives reals."""
    a, b, bias = _reals(node, 0), _reals(node, 3, 0 if node.get("transB") else 1), node.optional(6)
    if bias is not None:
        unit = pointwise.multiply(pointwise.multiply(node[1], node[4]), node.get("alpha", 1))
        bias = pointwise.multiply(bias, unit)
    y = apply_operator(OPERATORS["Gemm"], node.with_inputs(a, b, bias))
    return y if node.optional(7) is None else _codes(node, y, 7, node[0])


def _matmul_to_float(node: OnnxNode) -> Tracer:
    """Build MatMulIntegerToFloat, whose inputs are two matrices, their scales and zero points."""
    product = integer_matmul(node[0], node[1], node.optional(4), node.optional(5))
    y = pointwise.multiply(product, pointwise.multiply(node[2], node[3]))
    return pointwise.add_bias(y, node.optional(6))


def _dynamic_matmul(node: OnnxNode) -> Tracer:
    codes, scale, zero_point = quantise_dynamically(node[0])
    operands = codes, node[1], scale, node[2], zero_point, node.optional(3), node.optional(4)
    return _matmul_to_float(node.with_inputs(*operands))


def _round_dynamically(x: Tracer) -> Tracer:
    """Return the reals that a dynamic quantiser leaves of `x`."""
    return dequantise(*quantise_dynamically(x))


def _dynamic_lstm(node: OnnxNode) -> Outputs:
    """Build DynamicQuantizeLSTM. It quantises its input as a whole, and its state at each step."""

    def weights(position: int, scales: int) -> Tracer:
        pair = (v.reshape(len(v), 1, -1) for v in (node[scales], node[scales + 1]))
        return swapaxes(dequantise(node[position], *pair), 1, 2)

    def direction(
        node: OnnxNode, d: int, gates: dict[str, Gate], functions: Sequence[Activation]
    ) -> Cell:
        cell = lstm_direction(node, d, gates, functions)
        return lambda x, states: cell(x, [_round_dynamically(states[0]), states[1]])

    operands = _round_dynamically(node[0]), weights(1, 8), weights(2, 10), *node.inputs[3:8]
    return build_lstm(direction, node.with_inputs(*operands))


def _attention(node: OnnxNode) -> Tracer:
    refuse_cache(node.optional(8))
    x = dequantise(node[0], node[3], _zero_point(node, 6))
    weight = dequantise(node[1], node[4], _zero_point(node, 7))
    return self_attention(node.with_inputs(x, weight, node[2], node.optional(5)))


def _unpack(packed: Tracer, rows: int, bits: int) -> Array:
    """Return the fields of each row of bytes, of which the lowest bits come first."""
    data = np.asarray(packed.value).reshape(rows, -1, 1)
    return np.asarray((data >> np.arange(0, 8, bits)) % (1 << bits)).reshape(rows, -1)


def _matmul_n_bits(node: OnnxNode) -> Tracer:
    """Build MatMulNBits, whose packed weights have a scale for each block of inputs."""
    inputs, outputs, bits = node.need("K"), node.need("N"), node.get("bits", 4)
    if node.optional(4) is not None or node.get("weight_prepacked") or bits not in (2, 4, 8):
        raise Unsupported("has reordered weights, or a width other than 2, 4 or 8 bits")
    codes = _unpack(node[1], outputs, bits)[:, :inputs]
    blocks, given = np.arange(codes.shape[1]) // node.need("block_size"), node.optional(3)
    if given is None:
        zero_points = 1 << (bits - 1)
    elif given.dtype.kind == "f":
        zero_points = given.value.reshape(outputs, -1)[:, blocks]
    else:
        zero_points = _unpack(given, outputs, bits)[:, blocks]
    weight = (codes - zero_points) * node[2].value.reshape(outputs, -1)[:, blocks]
    return linear(
        node[0], Tracer.constant(weight, f"{current_layer().name}.weight"), node.optional(5)
    )


QOPERATOR: dict[str, Operator] = {
    "DequantizeLinear": QDQ["DequantizeLinear"],
    "DynamicQuantizeLSTM": _dynamic_lstm,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "MatMulIntegerToFloat": _matmul_to_float,
    "MatMulNBits": _matmul_n_bits,
    "NhwcMaxPool": channels_last(OPERATORS["MaxPool"]),
    "QAttention": _attention,
    "QGemm": _gemm,
    "QLinearAdd": partial(_on_reals, "Add", 2),
    "QLinearAveragePool": _in_its_layout(partial(_on_reals, "AveragePool", 1)),
    "QLinearConcat": _concat,
    "QLinearConv": _in_its_layout(QDQ["QLinearConv"]),
    "QLinearGlobalAveragePool": _in_its_layout(partial(_on_reals, "GlobalAveragePool", 1)),
    "QLinearLeakyRelu": partial(_on_reals, "LeakyRelu", 1),
    "QLinearMul": partial(_on_reals, "Mul", 2),
    "QLinearSigmoid": partial(_on_reals, "Sigmoid", 1),
    "QLinearSoftmax": _softmax,
    "QLinearWhere": _where,
    "QuantizeLinear": QDQ["QuantizeLinear"],
}
