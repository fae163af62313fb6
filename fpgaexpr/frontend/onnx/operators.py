"""ONNX's operators, as a table onto the layers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from ...ir import Type
from ..layers import activations, indexing, norms, pointwise, ranking
from ..layers import reductions as red
from ..layers.activations import SELU_ALPHA, SELU_SCALE
from ..layers.movement import swapaxes
from ..layers.softmax import log_softmax, logsumexp, softmax
from ..tracer import Tracer
from ..values import Unsupported
from .indices import INDICES
from .movement import MOVEMENT
from .node import Items, OnnxNode, Operator, dtype_of, plain
from .quantised import QDQ
from .sequences import SEQUENCES
from .signals import SIGNALS
from .spatial import SPATIAL


def _variadic(function: Callable[..., Tracer]) -> Operator:
    """Return the operator that folds a binary layer over any number of inputs."""
    return lambda node: reduce(function, node.tensors)


def _divide(a: Tracer, b: Tracer) -> Tracer:
    """Build Div, which truncates towards zero for integers."""
    return pointwise.trunc_divide(a, b) if a.type is Type.INT else pointwise.divide(a, b)


def _round_to_float32(x: Tracer) -> Tracer:
    """Round a constant scalar or vector of reals to float32, and leave anything else as it is.

    Such a constant may be a size times a scale, which must floor as it does in the model's runtime.
    """
    is_size = x.is_constant and x.type is Type.REAL and x.ndim <= 1
    return Tracer.constant(np.float32(x.value)) if is_size else x


def _cast(x: Tracer, dtype: np.dtype[Any]) -> Tracer:
    """Cast to one of ONNX's types. Only a constant may take a type that NumPy lacks."""
    if dtype.metadata and not x.is_constant:
        raise Unsupported(f"casts to {dtype.metadata['name']}", "use float32, or QuantizeLinear")
    return pointwise.cast(x if dtype.kind == "f" else _round_to_float32(x), dtype)


def _gelu(node: OnnxNode) -> Tracer:
    return activations.gelu(node[0], approximate=node.get("approximate", "none"))


def _selu(node: OnnxNode) -> Tracer:
    alpha, scale = node.get("alpha", SELU_ALPHA), node.get("gamma", SELU_SCALE)
    return activations.elu(node[0], alpha=alpha, scale=scale)


def _clip(node: OnnxNode) -> Tracer:
    """Build Clip, whose limits are attributes before opset 11 and inputs from then on."""
    if node.opset < 11:
        return pointwise.clip(node[0], node.get("min"), node.get("max"))
    return pointwise.clip(node[0], node.optional(1), node.optional(2))


def _is_infinite(node: OnnxNode) -> Tracer:
    signs = {"detect_positive": np.inf, "detect_negative": -np.inf}
    found = [pointwise.equal(node[0], value) for name, value in signs.items() if node.get(name, 1)]
    # `x < x` is false everywhere, and has the right shape.
    return reduce(pointwise.logical_or, found, pointwise.less(node[0], node[0]))


def _dropout(node: OnnxNode) -> list[Tracer]:
    """Build Dropout as in inference: return the input, and a mask that keeps everything."""
    ratio, training = node.optional(1), node.optional(2)
    if training is not None and training and (ratio is None or ratio):
        raise Unsupported("drops values at random", "export the model in eval mode")
    return [node[0], pointwise.logical_or(node[0], True)]


def _reducing(function: Callable[..., Tracer]) -> Operator:
    """Return the operator that applies a reduction over the node's axes."""

    def operator(node: OnnxNode) -> Tracer:
        axes = node.values("axes", 1) or ([] if node.get("noop_with_empty_axes") else None)
        return function(node[0], axes, bool(node.get("keepdims", 1)))

    return operator


def _position(function: Callable[..., Tracer], node: OnnxNode) -> Tracer:
    """Build ArgMax or ArgMin from the layer of that name."""
    keep, last = bool(node.get("keepdims", 1)), bool(node.get("select_last_index"))
    return function(node[0], node.get("axis", 0), keep, last)


def _top_k(node: OnnxNode) -> tuple[Tracer, Tracer]:
    """Build TopK. Its results are always sorted, which `sorted=0` allows too."""
    (k,) = np.ravel(node.values("k", 1))
    return ranking.top_k(node[0], k, node.get("axis", -1), bool(node.get("largest", 1)))


def _cumulative(function: Callable[..., Tracer], node: OnnxNode) -> Tracer:
    """Build CumSum or CumProd from the layer of that name."""
    return function(node[0], int(node[1]), bool(node.get("reverse")), bool(node.get("exclusive")))


def _over_classes(function: Callable[[Tracer, int], Tracer]) -> Operator:
    """Return the operator for softmax or a relative.

    Before opset 13, these take all the axes from `axis` on as one.
    """

    def operator(node: OnnxNode) -> Tracer:
        x = node[0]
        if node.opset >= 13:
            return function(x, node.get("axis", -1))
        return function(x.reshape(x.shape[: x.axis(node.get("axis", 1))], -1), -1).reshape(x.shape)

    return operator


def _hardmax(x: Tracer, axis: int) -> Tracer:
    """Return 1 at the first maximum along an axis, and 0 elsewhere."""
    return pointwise.as_real(indexing.one_hot(red.argmax(x, axis, True), x.shape[axis], axis))


def _gemm(node: OnnxNode) -> Tracer:
    """Build Gemm, `alpha * A @ B + beta * C`, in which A and B may be transposed."""
    a = swapaxes(node[0], -1, -2) if node.get("transA") and node[0].ndim > 1 else node[0]
    b = node[1].T if node.get("transB") else node[1]
    y, bias = pointwise.multiply(red.matmul(a, b), node.get("alpha", 1)), node.optional(2)
    return y if bias is None else pointwise.add(y, pointwise.multiply(bias, node.get("beta", 1)))


def _epsilon(node: OnnxNode) -> float:
    """Return a normalisation's epsilon. The default is a float32, as a stored one would be."""
    return float(node.get("epsilon", np.float32(1e-5)))


def _batch_norm(node: OnnxNode) -> Tracer:
    if node.get("training_mode") or not node.get("spatial", 1):
        raise Unsupported("takes its statistics from the batch", "export the model in eval mode")
    return norms.batch_norm(node[0], node[1], node[2], (node[3], node[4]), _epsilon(node))


def _norm_axes(node: OnnxNode) -> range:
    """Return the axes that a layer norm covers, which run from `axis` to the last."""
    return range(node[0].axis(node.get("axis", -1)), node[0].ndim)


def _group_norm(node: OnnxNode) -> Tracer:
    x, groups = node[0], node.need("num_groups")
    # Opset 18 has one scale and bias for each group, and later ones have them for each channel.
    affine = (np.repeat(node[i].value, x.shape[1] // node[i].size) for i in (1, 2))
    return norms.group_norm(x, groups, _epsilon(node), *map(Tracer.constant, affine))


def _lp_normalise(node: OnnxNode) -> Tracer:
    """Divide by the p-norm along an axis, leaving a vector of zeros as it is."""
    size = red.norm(node[0], [node.get("axis", -1)], True, node.get("p", 2))
    return pointwise.divide(node[0], pointwise.where(pointwise.equal(size, 0), 1.0, size))


def _standardise(node: OnnxNode) -> Tracer:
    """Build MeanVarianceNormalization, with the 1e-9 that ONNX adds to the deviation."""
    x, axes = node[0], node.get("axes", [0, 2, 3])
    deviation = pointwise.add(pointwise.sqrt(red.variance(x, axes, True)), 1e-9)
    return pointwise.divide(pointwise.subtract(x, red.mean(x, axes, True)), deviation)


# The operators whose names, in lower case, are those of functions in `layers.pointwise`.
_SAME_NAME = "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Expm1 Log Log1p Reciprocal Sign Sin"
_SAME_NAME += " Sinh Sqrt Tan Tanh Add Equal Greater Less Where IsNaN"

ELEMENTWISE: dict[str, Operator] = {
    **{name: plain(getattr(pointwise, name.lower())) for name in _SAME_NAME.split()},
    "Abs": plain(pointwise.absolute),
    "And": plain(pointwise.logical_and),
    "BitwiseAnd": plain(pointwise.bitwise_and),
    "BitwiseOr": plain(pointwise.bitwise_or),
    "BitwiseXor": plain(pointwise.bitwise_xor),
    "Cast": lambda n: _cast(n[0], dtype_of(n.need("to"))),
    "Ceil": lambda n: pointwise.ceil(_round_to_float32(n[0])),
    "CastLike": lambda n: _cast(n[0], n[1].dtype),
    "Clip": _clip,
    "Div": plain(_divide),
    "Dropout": _dropout,
    "Floor": lambda n: pointwise.floor(_round_to_float32(n[0])),
    "GreaterOrEqual": plain(pointwise.greater_equal),
    "Identity": lambda n: n.sequence if isinstance(n.inputs[0], Items) else n[0],
    "IsInf": _is_infinite,
    "LessOrEqual": plain(pointwise.less_equal),
    "Max": _variadic(pointwise.maximum),
    "Mean": lambda n: pointwise.divide(reduce(pointwise.add, n.tensors), len(n.tensors)),
    "Min": _variadic(pointwise.minimum),
    "Mod": lambda n: (pointwise.fmod if n.get("fmod") else pointwise.remainder)(n[0], n[1]),
    "Mul": plain(pointwise.multiply),
    "Neg": plain(pointwise.negative),
    "Not": plain(pointwise.logical_not),
    "Or": plain(pointwise.logical_or),
    "Pow": lambda n: pointwise.cast(pointwise.power(n[0], n[1]), n[0].dtype),
    "Round": plain(pointwise.rint),
    "Sub": plain(pointwise.subtract),
    "Sum": _variadic(pointwise.add),
    "Xor": plain(pointwise.logical_xor),
}

ACTIVATIONS: dict[str, Operator] = {
    "Celu": lambda n: activations.celu(n[0], n.get("alpha", 1)),
    "Elu": lambda n: activations.elu(n[0], alpha=n.get("alpha", 1)),
    "GeGLU": lambda n: pointwise.multiply(_gelu(n), n[1]),
    "Gelu": _gelu,
    "HardSigmoid": lambda n: activations.hard_sigmoid(
        n[0], slope=n.get("alpha", 0.2), offset=n.get("beta", 0.5)
    ),
    "HardSwish": plain(activations.hard_swish),
    "Hardmax": _over_classes(_hardmax),
    "LeakyRelu": lambda n: activations.leaky_relu(n[0], n.get("alpha", 0.01)),
    "LogSoftmax": _over_classes(log_softmax),
    "Mish": plain(activations.mish),
    "PRelu": plain(activations.leaky_relu),
    "Relu": plain(activations.relu),
    "Selu": _selu,
    "Shrink": lambda n: activations.shrink(n[0], limit=n.get("lambd", 0.5), bias=n.get("bias", 0)),
    "Sigmoid": plain(activations.sigmoid),
    "Softmax": _over_classes(softmax),
    "Softplus": plain(activations.softplus),
    "Softsign": plain(activations.softsign),
    "SwiGLU": lambda n: pointwise.multiply(activations.swish(n[0], alpha=n.get("alpha", 1)), n[1]),
    "Swish": lambda n: activations.swish(n[0], alpha=n.get("alpha", 1)),
    "ThresholdedRelu": lambda n: activations.threshold(n[0], n.get("alpha", 1), 0),
}

REDUCTIONS: dict[str, Operator] = {
    "ArgMax": partial(_position, red.argmax),
    "ArgMin": partial(_position, red.argmin),
    "CumProd": partial(_cumulative, red.cumprod),
    "CumSum": partial(_cumulative, red.cumsum),
    "Einsum": lambda n: red.einsum(n.need("equation"), n.tensors),
    "Gemm": _gemm,
    "MatMul": plain(red.matmul),
    "ReduceL1": _reducing(partial(red.norm, order=1)),
    "ReduceL2": _reducing(red.norm),
    "ReduceLogSum": _reducing(lambda *args: pointwise.log(red.total(*args))),
    "ReduceLogSumExp": _reducing(logsumexp),
    "ReduceMax": _reducing(red.largest),
    "ReduceMean": _reducing(lambda x, *args: pointwise.cast(red.mean(x, *args), x.dtype)),
    "ReduceMin": _reducing(red.smallest),
    "ReduceProd": _reducing(red.product),
    "ReduceSum": _reducing(red.total),
    "ReduceSumSquare": _reducing(lambda x, *args: red.total(pointwise.square(x), *args)),
    "TopK": _top_k,
}

NORMS: dict[str, Operator] = {
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": lambda n: norms.group_norm(
        n[0], n[0].shape[1], _epsilon(n), n[1], n[2]
    ),
    "LayerNormalization": lambda n: norms.layer_norm(
        n[0], _norm_axes(n), _epsilon(n), n[1], n.optional(2)
    ),
    "LpNormalization": _lp_normalise,
    "LRN": lambda n: norms.local_response_norm(
        n[0], n.need("size"), n.get("alpha", 1e-4), n.get("beta", 0.75), n.get("bias", 1)
    ),
    "MeanVarianceNormalization": _standardise,
    "RMSNormalization": lambda n: norms.rms_norm(n[0], _norm_axes(n), _epsilon(n), n[1]),
}

FAMILIES = {
    "Elementwise": ELEMENTWISE,
    "Activations": ACTIVATIONS,
    "Products and reductions": REDUCTIONS,
    "Convolution, pooling and resizing": SPATIAL,
    "Normalisation": NORMS,
    "Shapes and movement": MOVEMENT,
    "Gathers and scatters": INDICES,
    "Recurrence and attention": SEQUENCES,
    "Signals": SIGNALS,
    "Quantisation": QDQ,
}
OPERATORS = {name: operator for family in FAMILIES.values() for name, operator in family.items()}
