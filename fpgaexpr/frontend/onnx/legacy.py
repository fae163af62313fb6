"""What ONNX's operators meant before opset 7, and the experimental ones that it has since dropped.

MATLAB, Caffe2, CNTK and early versions of torch wrote these.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx

from ..layers import activations, pointwise
from ..layers import movement as move
from ..layers.norms import scale_channels
from ..tracer import Tracer
from .node import OnnxNode, Operator, Outputs, dtype_of
from .operators import OPERATORS

_BINARY = ("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor")


def _from_axis(name: str) -> Operator:
    """Return a binary operator whose second operand lines up with the first from `axis` on."""

    def operator(node: OnnxNode) -> Outputs:
        a, b = node[0], node[1]
        if node.get("broadcast") and node.get("axis") is not None and b.size > 1:
            b = b.reshape(b.shape, [1] * (a.ndim - a.axis(node.get("axis")) - b.ndim))
        return OPERATORS[name](node.with_inputs(a, b))

    return operator


def _with_attributes(name: str, node: OnnxNode, **attributes: object) -> Outputs:
    """Build today's operator of this name, with attributes in the place of the node's own."""
    return OPERATORS[name](replace(node, attributes=node.attributes | attributes))


def _cast(node: OnnxNode) -> Outputs:
    """Build Cast, which before opset 6 gave its type by name."""
    to = node.need("to")
    to = onnx.TensorProto.DataType.Value(to) if isinstance(to, str) else to
    return _with_attributes("Cast", node, to=to)


def _gemm(node: OnnxNode) -> Outputs:
    """Build Gemm, whose matrices Caffe2 left with the axes that it flattened on the fly."""
    a, b = (x.reshape(len(x), -1) if x.ndim > 2 else x for x in (node[0], node[1]))
    return OPERATORS["Gemm"](node.with_inputs(a, b, node.optional(2)))


def _prelu(node: OnnxNode) -> Tracer:
    """Build PRelu, in which a vector of slopes has one for each channel."""
    x, slope = node[0], node[1]
    by_channel = slope.ndim == 1 and x.ndim > 1
    return activations.leaky_relu(x, move.align(slope, 1, x.ndim) if by_channel else slope)


def _upsample(node: OnnxNode) -> Outputs:
    """Build Upsample, which had one attribute for the height and one for the width."""
    scales = node.get("scales") or [1, 1, node.need("height_scale"), node.need("width_scale")]
    return _with_attributes("Upsample", node, scales=scales)


def _tile(node: OnnxNode) -> Tracer:
    """Build Tile, which before opset 6 took one count and one axis."""
    x, repeats = node[0], node.values("", 1)
    if node.optional(2) is not None:
        repeats = move.splice([1] * x.ndim, x.axis(int(node[2])), int(repeats[0]))
    return move.tile(x, repeats)


def _constant_fill(node: OnnxNode) -> Tracer:
    """Build ConstantFill, whose shape is an attribute, its input's values or its input's shape."""
    if node.optional(0) is None:
        shape = node.need("shape")
    else:
        shape = node.values("", 0) if node.get("input_as_shape") else node[0].shape
    value = np.array(node.get("value", 0), dtype_of(node.get("dtype", onnx.TensorProto.FLOAT)))
    return move.full([*shape, *node.get("extra_shape", [])], value)


def _crop(node: OnnxNode) -> Tracer:
    """Build Crop, which cuts a border from an image, or keeps `scale` pixels after the border."""
    x, (left, top, right, bottom) = node[0], node.need("border")
    height, width = node.get("scale") or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    x = move.take_slice(x, 2, slice(top, top + height))
    return move.take_slice(x, 3, slice(left, left + width))


def _image_scaler(node: OnnxNode) -> Tracer:
    scaled = pointwise.multiply(node[0], node.get("scale", 1.0))
    return scale_channels(scaled, None, Tracer.constant(node.get("bias", [0.0])))


def _rescaled(function: pointwise.Pointwise) -> Operator:
    """Return the operator `alpha * function(beta * x)`."""
    return lambda node: pointwise.multiply(
        function(pointwise.multiply(node[0], node.need("beta"))), node.need("alpha")
    )


BEFORE_OPSET_7: dict[str, Operator] = {
    **{name: _from_axis(name) for name in _BINARY},
    "Cast": _cast,
    "Concat": lambda n: _with_attributes("Concat", n, axis=n.get("axis", 1)),
    "Gemm": _gemm,
    "Pad": lambda n: _with_attributes("Pad", n, pads=n.get("pads") or n.need("paddings")),
    "PRelu": _prelu,
    "Tile": _tile,
    "Upsample": _upsample,
}

EXPERIMENTAL: dict[str, Operator] = {
    "Affine": lambda n: pointwise.add(
        pointwise.multiply(n[0], n.get("alpha", 1.0)), n.get("beta", 0.0)
    ),
    "ConstantFill": _constant_fill,
    "Crop": _crop,
    "DynamicSlice": OPERATORS["Slice"],
    "ImageScaler": _image_scaler,
    "ParametricSoftplus": _rescaled(activations.softplus),
    "Scale": lambda n: pointwise.multiply(n[0], n.get("scale", 1.0)),
    "ScaledTanh": _rescaled(pointwise.tanh),
}
