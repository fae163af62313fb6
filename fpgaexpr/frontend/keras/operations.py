"""The operations of `keras.ops`, by the names of their classes.

Most follow NumPy, and so reuse the entries of the NumPy front end.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..layers import activations as act
from ..layers import indexing, movement, norms, ranking, reductions
from ..layers import pointwise as pw
from ..layers.softmax import log_softmax, logsumexp, softmax
from ..numpy.functions import FUNCTIONS, VIEWS
from ..tracer import Tracer, as_tracer
from ..values import Unsupported
from .call import Builder, LayerCall, each_of
from .spatial import SPATIAL_OPERATIONS

EPSILON = 1e-7  # Keras's default, with which it guards divisions


def _with_settings(function: Callable[..., Any], *settings: str) -> Builder:
    """Return a builder that passes the operands, and then the operation's named attributes."""
    return lambda c: function(as_tracer(c.x), *c.args[1:], *(getattr(c.layer, s) for s in settings))


def _as_in_numpy(names: str, *settings: str) -> dict[str, Builder]:
    """Return builders for operations that pass the attributes `settings` to NumPy by keyword."""

    def build(function: Callable[..., Any], call: LayerCall) -> Any:
        if getattr(call.layer, "initial", None) is not None:
            raise Unsupported("reduces from an initial value")
        return function(*call.args, **{name: getattr(call.layer, name) for name in settings})

    functions = FUNCTIONS | VIEWS
    return {
        name: partial(build, functions[re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()])
        for name in names.split()
    }


def relu(call: LayerCall) -> Tracer:
    """Build Keras's general ReLU, which may leak, have a ceiling, and start at a threshold."""
    x, layer = pw.as_real(call.x), call.layer
    slope, start = layer.negative_slope, layer.threshold
    if slope and not start and layer.max_value is None:
        return act.leaky_relu(x, slope)
    y = pw.clip(act.threshold(x, start, 0) if start else act.relu(x), None, layer.max_value)
    if start < 0 and layer.max_value is not None:
        y = act.relu(y)
    return pw.add(y, pw.multiply(pw.minimum(pw.subtract(x, start), 0), slope)) if slope else y


def softmax_over(x: Tracer, axis: Any) -> Tracer:
    """Return the softmax over one axis or several, or over all for None."""
    axes = list(range(x.ndim)) if axis is None else np.atleast_1d(axis).tolist()
    if len(axes) == 1:
        return softmax(x, axes[0])
    order = [d for d in range(x.ndim) if d not in map(x.axis, axes)] + sorted(map(x.axis, axes))
    moved = x.transpose(order)
    y = softmax(moved.reshape(moved.shape[: -len(axes)], -1), -1)
    return y.reshape(moved.shape).transpose(np.argsort(order))


def normalise(x: Tracer, axis: Any, order: int = 2, epsilon: float | None = None) -> Tracer:
    """Divide by the norm along an axis, which counts as at least `epsilon`."""
    return pw.divide(x, pw.maximum(reductions.norm(x, axis, True, order), epsilon or EPSILON))


def along_axes(x: Tracer, axis: Any, *weights: Tracer | None) -> list[Any]:
    """Return some axes of `x` as a list, and then weights shaped to broadcast along them."""
    axes = sorted(map(x.axis, np.atleast_1d(axis)))
    shape = [size if d in axes else 1 for d, size in enumerate(x.shape)][axes[0] :]
    return [axes, *(None if weight is None else weight.reshape(shape) for weight in weights)]


def layer_norm(call: LayerCall, gamma: Tracer | None, beta: Tracer | None) -> Tracer:
    """Build the layer normalisation that a layer or an operation describes."""
    x, layer = call.x, call.layer
    axes, gamma, beta = along_axes(x, layer.axis, gamma, beta)
    y, _, inverse = norms.layer_norm(x, axes, layer.epsilon or EPSILON, gamma, beta)
    if layer.rms_scaling:  # despite its name, this divides by the standard deviation
        return pw.multiply(pw.multiply(x, inverse), 1 if gamma is None else gamma)
    return y


def rms_norm(call: LayerCall, scale: Tracer | None) -> Tracer:
    """Build the RMS normalisation that a layer or an operation describes."""
    axes, scale = along_axes(call.x, call.layer.axis, scale)
    return norms.rms_norm(call.x, axes, call.layer.epsilon or EPSILON, scale)


def _convert(call: LayerCall) -> Tracer:
    dtype = call.layer.dtype or call.x.dtype
    return pw.cast(call.x, np.float32 if dtype == "bfloat16" else dtype)


def _filled_like(call: LayerCall, value: float) -> Tracer:
    return Tracer.constant(np.full(call.x.shape, value, call.layer.dtype or call.x.dtype))


def _pad(call: LayerCall) -> Tracer:
    fill = call.get("constant_values")
    padded: Tracer = FUNCTIONS["pad"](
        call.x, call.layer.pad_width, call.layer.mode, 0 if fill is None else fill
    )
    return padded


def _subscript(call: LayerCall) -> Tracer:
    """Build `x[key]`. A list stands for a tuple, which a saved model does not keep."""
    key = call.get("key")
    return indexing.subscript(call.x, tuple(key) if isinstance(key, list) else key)


def _one_hot(call: LayerCall) -> Tracer:
    positions = movement.unsqueeze(call.x, [call.layer.axis])
    return pw.as_real(indexing.one_hot(positions, call.layer.num_classes, call.layer.axis))


def _moments(x: Tracer, axes: Any, keep: bool) -> tuple[Tracer, Tracer]:
    return reductions.mean(x, axes, keep), reductions.variance(x, axes, keep)


def _divide_or_zero(a: Tracer, b: Any) -> Tracer:
    is_zero = pw.equal(b, 0)
    return pw.where(is_zero, 0, pw.divide(a, pw.where(is_zero, 1, b)))


_ELEMENTWISE = """
    Absolute Add Arccos Arccosh Arcsin Arcsinh Arctan Arctan2 Arctanh Ceil Copy Cos Cosh Deg2rad
    Divide Equal Erf Erfc Exp Exp2 Expm1 Floor FloorDivide Greater GreaterEqual Hypot Less LessEqual
    Log Log10 Log1p Log2 Logaddexp LogicalAnd LogicalNot LogicalOr LogicalXor Maximum Minimum
    Multiply Negative NotEqual Power Rad2deg Reciprocal Sign Sin Sinh Sqrt Square Subtract Tan Tanh
    Trunc Where
"""

OPERATIONS: dict[str, Builder] = {
    **SPATIAL_OPERATIONS,
    **_as_in_numpy(_ELEMENTWISE),
    **_as_in_numpy("Dot Hstack Inner Matmul Outer Ravel Vstack"),
    **_as_in_numpy(
        "All Amax Amin Any Argmax Argmin Max Mean Min Prod Std Sum Var", "axis", "keepdims"
    ),
    **_as_in_numpy("Concatenate Cumprod Cumsum ExpandDims Flip Squeeze Stack Take", "axis"),
    **_as_in_numpy("ArraySplit Split", "indices_or_sections", "axis"),
    **_as_in_numpy("BroadcastTo", "shape"),
    **_as_in_numpy("Diff", "n", "axis"),
    **_as_in_numpy("Moveaxis", "source", "destination"),
    **_as_in_numpy("Repeat", "repeats", "axis"),
    **_as_in_numpy("Roll", "shift", "axis"),
    **_as_in_numpy("Round", "decimals"),
    **_as_in_numpy("Tensordot Transpose", "axes"),
    **_as_in_numpy("Tril Triu", "k"),
    **each_of("Cast ConvertToTensor", _convert),
    "Abs": _with_settings(pw.absolute),
    "Celu": _with_settings(act.celu, "alpha"),
    "Clip": _with_settings(pw.clip, "x_min", "x_max"),
    "DivideNoNan": _with_settings(_divide_or_zero),
    "Einsum": lambda c: reductions.einsum(c.layer.subscripts, [*map(as_tracer, c.x)]),
    "Elu": lambda c: act.elu(c.x, alpha=c.layer.alpha),
    "Gelu": lambda c: act.gelu(c.x, approximate="tanh" if c.layer.approximate else "none"),
    "GetItem": _subscript,
    "Glu": _with_settings(act.glu, "axis"),
    "HardShrink": lambda c: act.shrink(c.x, limit=c.layer.threshold, bias=0),
    "HardSigmoid": lambda c: act.hard_sigmoid(c.x, slope=1 / 6, offset=0.5),
    "HardSilu": _with_settings(act.hard_swish),
    "HardTanh": lambda c: pw.clip(c.x, -1, 1),
    "LayerNorm": lambda c: layer_norm(c, c.get("gamma"), c.get("beta")),
    "LeakyRelu": _with_settings(act.leaky_relu, "negative_slope"),
    "LogSigmoid": _with_settings(act.log_sigmoid),
    "LogSoftmax": _with_settings(log_softmax, "axis"),
    "Logsumexp": _with_settings(logsumexp, "axis", "keepdims"),
    "Mish": _with_settings(act.mish),
    "Mod": _with_settings(pw.remainder),
    "Moments": _with_settings(_moments, "axes", "keepdims"),
    "Norm": _with_settings(FUNCTIONS["linalg.norm"], "ord", "axis", "keepdims"),
    "Normalize": _with_settings(normalise, "axis", "order", "epsilon"),
    "OneHot": _one_hot,
    "OnesLike": partial(_filled_like, value=1),
    "Pad": _pad,
    "RMSNorm": lambda c: rms_norm(c, c.get("scale")),
    "ReLU": relu,
    "Relu": _with_settings(act.relu),
    "Relu6": lambda c: pw.clip(c.x, 0, 6),
    "Reshape": _with_settings(Tracer.reshape, "newshape"),
    "Rsqrt": _with_settings(pw.rsqrt),
    "Selu": lambda c: act.elu(c.x, alpha=act.SELU_ALPHA, scale=act.SELU_SCALE),
    "Sigmoid": _with_settings(act.sigmoid),
    "Silu": _with_settings(act.swish),
    "SoftShrink": lambda c: act.shrink(c.x, limit=c.layer.threshold, bias=c.layer.threshold),
    "Softmax": _with_settings(softmax_over, "axis"),
    "Softplus": _with_settings(act.softplus),
    "Softsign": _with_settings(act.softsign),
    "StopGradient": lambda c: c.x,
    "Swapaxes": _with_settings(movement.swapaxes, "axis1", "axis2"),
    "TakeAlongAxis": _with_settings(indexing.gather_elements, "axis"),
    "TanhShrink": lambda c: pw.subtract(c.x, pw.tanh(c.x)),
    "Threshold": _with_settings(act.threshold, "threshold", "default_value"),
    "Tile": _with_settings(FUNCTIONS["tile"], "repeats"),
    "TopK": _with_settings(ranking.top_k, "k"),
    "TrueDivide": _with_settings(pw.divide),
    "Unstack": lambda c: movement.unstack(movement.moveaxis(c.x, c.layer.axis, 0)),
    "ZerosLike": partial(_filled_like, value=0),
}
