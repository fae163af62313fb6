"""ONNX's operators, as a table onto the layers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from ...ir import Op, Type
from ..layers import activations as act
from ..layers import norms
from ..layers import pointwise as pw
from ..layers import reductions as red
from ..layers.movement import along, swapaxes
from ..layers.softmax import log_softmax, logsumexp, softmax
from ..tensor import Tensor
from ..values import Unsupported
from .movement import MOVEMENT
from .node import OnnxNode, Operator, dtype_of, plain
from .quantised import QDQ
from .sequences import SEQUENCES
from .spatial import SPATIAL


def _variadic(function: Callable[..., Tensor]) -> Operator:
    return lambda node: reduce(function, node.tensors)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return pw.whole_quotient(a, b, pw.trunc) if a.type is Type.INT else pw.divide(a, b)


def _as_computed(x: Tensor) -> Tensor:
    """A size times a scale must be rounded as in the model's own float32 before it is cut off."""
    is_size = x.is_constant and x.type is Type.REAL and x.ndim <= 1
    return Tensor.constant(np.float32(x.value)) if is_size else x


def _cast(x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    if dtype.metadata and not x.is_constant:
        raise Unsupported(f"casts to {dtype.metadata['name']}", "use float32, or QuantizeLinear")
    return pw.cast(x if dtype.kind == "f" else _as_computed(x), dtype)


def _gelu(node: OnnxNode) -> Tensor:
    return act.gelu(node[0], approximate=node.get("approximate", "none"))


def _clip(node: OnnxNode) -> Tensor:
    if node.opset < 11:
        return pw.clip(node[0], node.get("min"), node.get("max"))
    return pw.clip(node[0], node.optional(1), node.optional(2))


def _is_infinite(node: OnnxNode) -> Tensor:
    signs = {"detect_positive": np.inf, "detect_negative": -np.inf}
    found = [pw.equal(node[0], value) for name, value in signs.items() if node.get(name, 1)]
    return reduce(pw.logical_or, found, pw.less(node[0], node[0]))


def _dropout(node: OnnxNode) -> list[Tensor]:
    ratio, training = node.optional(1), node.optional(2)
    if training is not None and training and (ratio is None or ratio):
        raise Unsupported("drops values at random", "export the model in eval mode")
    return [node[0], pw.logical_or(node[0], True)]


def _reducing(function: Callable[..., Tensor]) -> Operator:
    def operator(node: OnnxNode) -> Tensor:
        axes = node.listed("axes", 1) or ([] if node.get("noop_with_empty_axes") else None)
        return function(node[0], axes, bool(node.get("keepdims", 1)))

    return operator


def _position(op: Op, node: OnnxNode) -> Tensor:
    keep, last = bool(node.get("keepdims", 1)), bool(node.get("select_last_index"))
    return red.position_of(op, node[0], node.get("axis", 0), keep, last)


def _running(op: Op, node: OnnxNode) -> Tensor:
    flags = bool(node.get("reverse")), bool(node.get("exclusive"))
    return red.running(op, node[0], int(node[1]), *flags)


def _over_classes(function: Callable[[Tensor, int], Tensor]) -> Operator:
    """Before opset 13, these take all the axes from `axis` on as one."""

    def operator(node: OnnxNode) -> Tensor:
        x = node[0]
        if node.opset >= 13:
            return function(x, node.get("axis", -1))
        return function(x.reshape(x.shape[: x.axis(node.get("axis", 1))], -1), -1).reshape(x.shape)

    return operator


def _hardmax(x: Tensor, axis: int) -> Tensor:
    places = along(Tensor.constant(np.arange(x.shape[axis])), axis, x.ndim)
    return pw.as_real(pw.equal(red.position_of(Op.LARGEST, x, axis, True), places))


def _gemm(node: OnnxNode) -> Tensor:
    a = swapaxes(node[0], -1, -2) if node.get("transA") and node[0].ndim > 1 else node[0]
    b = node[1].T if node.get("transB") else node[1]
    y, bias = pw.multiply(red.matmul(a, b), node.get("alpha", 1)), node.optional(2)
    return y if bias is None else pw.add(y, pw.multiply(bias, node.get("beta", 1)))


def _epsilon(node: OnnxNode) -> float:
    return float(node.get("epsilon", np.float32(1e-5)))


def _batch_norm(node: OnnxNode) -> Tensor:
    if node.get("training_mode") or not node.get("spatial", 1):
        raise Unsupported("takes its statistics from the batch", "export the model in eval mode")
    return norms.batch_norm(node[0], node[1], node[2], node[3], node[4], _epsilon(node))


def _trailing(node: OnnxNode) -> range:
    return range(node[0].axis(node.get("axis", -1)), node[0].ndim)


def _group_norm(node: OnnxNode) -> Tensor:
    x, groups = node[0], node.need("num_groups")
    # Opset 18 has one scale and bias for each group, and later ones have them for each channel.
    weight, bias = (np.repeat(node[i].value, x.shape[1] // node[i].size) for i in (1, 2))
    return norms.group_norm(
        x, groups, _epsilon(node), Tensor.constant(weight), Tensor.constant(bias)
    )


def _lp_normalise(node: OnnxNode) -> Tensor:
    size = red.norm(node[0], [node.get("axis", -1)], True, node.get("p", 2))
    return pw.divide(node[0], pw.where(pw.equal(size, 0), 1.0, size))


def _standardise(node: OnnxNode) -> Tensor:
    x, axes = node[0], node.get("axes", [0, 2, 3])
    deviation = pw.add(pw.sqrt(red.variance(x, axes, True)), 1e-9)
    return pw.divide(pw.subtract(x, red.mean(x, axes, True)), deviation)


_SAME_NAME = "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Expm1 Log Log1p Reciprocal Sign Sin"
_SAME_NAME += " Sinh Sqrt Tan Tanh Add Equal Greater Less Where"

ELEMENTWISE: dict[str, Operator] = {
    **{name: plain(getattr(pw, name.lower())) for name in _SAME_NAME.split()},
    "Abs": plain(pw.absolute),
    "And": plain(pw.logical_and),
    "Cast": lambda n: _cast(n[0], dtype_of(n.need("to"))),
    "Ceil": lambda n: pw.ceil(_as_computed(n[0])),
    "CastLike": lambda n: _cast(n[0], n[1].dtype),
    "Clip": _clip,
    "Div": plain(_divide),
    "Dropout": _dropout,
    "Floor": lambda n: pw.floor(_as_computed(n[0])),
    "GreaterOrEqual": plain(pw.greater_equal),
    "Identity": lambda n: n[0],
    "IsInf": _is_infinite,
    "IsNaN": plain(pw.isnan),
    "LessOrEqual": plain(pw.less_equal),
    "Max": _variadic(pw.maximum),
    "Mean": lambda n: pw.divide(reduce(pw.add, n.tensors), len(n.tensors)),
    "Min": _variadic(pw.minimum),
    "Mod": lambda n: pw.remainder(n[0], n[1], pw.trunc if n.get("fmod") else pw.floor),
    "Mul": plain(pw.multiply),
    "Neg": plain(pw.negative),
    "Not": plain(pw.logical_not),
    "Or": plain(pw.logical_or),
    "Pow": lambda n: pw.cast(pw.power(n[0], n[1]), n[0].dtype),
    "Round": plain(pw.rint),
    "Sub": plain(pw.subtract),
    "Sum": _variadic(pw.add),
    "Xor": plain(pw.logical_xor),
}

ACTIVATIONS: dict[str, Operator] = {
    "Celu": lambda n: act.elu(n[0], alpha=n.get("alpha", 1), input_scale=1 / n.get("alpha", 1)),
    "Elu": lambda n: act.elu(n[0], alpha=n.get("alpha", 1)),
    "GeGLU": lambda n: pw.multiply(_gelu(n), n[1]),
    "Gelu": _gelu,
    "HardSigmoid": lambda n: act.hard_sigmoid(
        n[0], slope=n.get("alpha", 0.2), offset=n.get("beta", 0.5)
    ),
    "HardSwish": plain(act.hard_swish),
    "Hardmax": _over_classes(_hardmax),
    "LeakyRelu": lambda n: act.leaky_relu(n[0], n.get("alpha", 0.01)),
    "LogSoftmax": _over_classes(log_softmax),
    "Mish": plain(act.mish),
    "PRelu": plain(act.leaky_relu),
    "Relu": plain(act.relu),
    "Selu": lambda n: act.elu(
        n[0], alpha=n.get("alpha", act.SELU_ALPHA), scale=n.get("gamma", act.SELU_SCALE)
    ),
    "Shrink": lambda n: act.shrink(n[0], limit=n.get("lambd", 0.5), bias=n.get("bias", 0)),
    "Sigmoid": plain(act.sigmoid),
    "Softmax": _over_classes(softmax),
    "Softplus": plain(act.softplus),
    "Softsign": plain(act.softsign),
    "SwiGLU": lambda n: pw.multiply(act.swish(n[0], alpha=n.get("alpha", 1)), n[1]),
    "Swish": lambda n: act.swish(n[0], alpha=n.get("alpha", 1)),
    "ThresholdedRelu": lambda n: act.threshold(n[0], n.get("alpha", 1), 0),
}

REDUCTIONS: dict[str, Operator] = {
    "ArgMax": partial(_position, Op.LARGEST),
    "ArgMin": partial(_position, Op.SMALLEST),
    "CumProd": partial(_running, Op.PRODUCT),
    "CumSum": partial(_running, Op.SUM),
    "Einsum": lambda n: red.einsum(n.need("equation"), n.tensors),
    "Gemm": _gemm,
    "MatMul": plain(red.matmul),
    "ReduceL1": _reducing(partial(red.norm, order=1)),
    "ReduceL2": _reducing(red.norm),
    "ReduceLogSum": _reducing(lambda *args: pw.log(red.total(*args))),
    "ReduceLogSumExp": _reducing(logsumexp),
    "ReduceMax": _reducing(red.largest),
    "ReduceMean": _reducing(lambda x, *args: pw.cast(red.mean(x, *args), x.dtype)),
    "ReduceMin": _reducing(red.smallest),
    "ReduceProd": _reducing(red.product),
    "ReduceSum": _reducing(red.total),
    "ReduceSumSquare": _reducing(lambda x, *args: red.total(pw.square(x), *args)),
}

NORMS: dict[str, Operator] = {
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": lambda n: norms.group_norm(
        n[0], n[0].shape[1], _epsilon(n), n[1], n[2]
    ),
    "LayerNormalization": lambda n: norms.layer_norm(
        n[0], _trailing(n), _epsilon(n), n[1], n.optional(2)
    ),
    "LpNormalization": _lp_normalise,
    "LRN": lambda n: norms.local_response_norm(
        n[0], n.need("size"), n.get("alpha", 1e-4), n.get("beta", 0.75), n.get("bias", 1)
    ),
    "MeanVarianceNormalization": _standardise,
    "RMSNormalization": lambda n: norms.rms_norm(n[0], _trailing(n), _epsilon(n), n[1]),
}

FAMILIES = {
    "Elementwise": ELEMENTWISE,
    "Activations": ACTIVATIONS,
    "Products and reductions": REDUCTIONS,
    "Convolution, pooling and resizing": SPATIAL,
    "Normalisation": NORMS,
    "Shapes and movement": MOVEMENT,
    "Recurrence and attention": SEQUENCES,
    "Quantisation": QDQ,
}
OPERATORS = {name: operator for family in FAMILIES.values() for name, operator in family.items()}
