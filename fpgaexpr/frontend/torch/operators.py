"""ATen's operators, as a table onto the layers.

A key is an operator's name, or `name.overload` for just that overload. What is listed here stays
intact, and torch decomposes the rest into it. An operator from outside ATen has its namespace.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from ...ir import Op
from ..layers import activations, norms
from ..layers import pointwise as pw
from ..layers import reductions as red
from ..layers.movement import align, broadcast_to, unsqueeze
from ..layers.softmax import log_softmax, logsumexp, softmax
from ..tracer import Tracer
from ..values import Unsupported
from .call import Call, Operator, each, plain
from .movement import MOVEMENT
from .quantised import QUANTISERS, REFUSED
from .scatters import RANKING, SCATTERS
from .sequences import SEQUENCES
from .signals import SIGNALS
from .spatial import SPATIAL


def _scale(x: Tracer, factor: float) -> Tracer:
    """Multiply by a factor, unless it is 1."""
    return x if factor == 1 else pw.multiply(x, factor)


def _divide(call: Call) -> Tracer:
    rounded: dict[str, pw.Pointwise] = {"floor": pw.floor_divide, "trunc": pw.trunc_divide}
    return rounded.get(call.get("rounding_mode"), pw.divide)(call.x, call.other)


def _dropout(call: Call) -> Tracer:
    """Return the input, and refuse a dropout that is active."""
    if call.train is not False and call.p:
        raise Unsupported("drops values at random", "pass training=self.training to dropout")
    return call.x


def _rrelu(call: Call) -> Tracer:
    """Build RReLU as in inference: a leaky ReLU with the mean of the random slopes."""
    if call.training:
        raise Unsupported("draws random slopes", "pass training=self.training to rrelu")
    return activations.leaky_relu(call.x, (call.lower + call.upper) / 2)


def _dimensions(call: Call) -> red.Dimensions:
    """Return the axes that a call reduces. In torch, an empty list means all of them."""
    return None if call.get("dim") in ([], ()) else call.get("dim")


def _reducing(function: Callable[..., Tracer]) -> Callable[[Call], Tracer]:
    """Return the operator that applies a reduction over the call's axes."""
    return lambda call: function(call.x, _dimensions(call), call.get("keepdim", False))


def _extreme(op: Op, call: Call) -> list[Tracer]:
    """Return the largest or smallest elements along an axis, and their positions."""
    return [layer(op, call.x, call.dim, call.keepdim) for layer in (red.reduce, red.arg_extreme)]


def _variance(call: Call) -> Tracer:
    correction = call.get("correction", int(call.get("unbiased", True)))
    return red.variance(call.x, _dimensions(call), call.get("keepdim", False), correction)


def _addmm(call: Call) -> Tracer:
    """Build `addmm`, which is `alpha * mat1 @ mat2 + beta * x`."""
    return pw.add(_scale(red.matmul(call.mat1, call.mat2), call.alpha), _scale(call.x, call.beta))


def _bilinear(call: Call) -> Tracer:
    y = red.einsum("oij,...j,...i->...o", [call.weight, call.input2, call.input1])
    return pw.add_bias(y, call.bias)


def _distances(call: Call) -> Tracer:
    """Build `cdist` from the differences, since expanding the square would cancel digits."""
    differences = pw.subtract(unsqueeze(call.x1, [-2]), unsqueeze(call.x2, [-3]))
    return red.norm(differences, -1, order=call.p)


def _batch_norm(call: Call) -> Tracer:
    """Build a batch norm from its stored statistics, or from the input's if it uses none."""
    if call.get("training") or call.get("running_mean") is None:
        y, _, _ = norms.layer_norm(call.x, [0, *range(2, call.x.ndim)], call.eps, None, None)
        return norms.scale_channels(y, call.weight, call.bias)
    statistics = call.running_mean, call.running_var
    return norms.batch_norm(call.x, call.weight, call.bias, statistics, call.eps)


def _instance_norm(call: Call) -> Tracer:
    if not call.use_input_stats:
        return _batch_norm(call)
    return norms.group_norm(call.x, call.x.shape[1], call.eps, call.weight, call.bias)


def _norm_axes(call: Call) -> range:
    """Return the axes that a layer norm covers, which are the last few."""
    return range(-len(call.normalized_shape), 0)


def _rms_norm(call: Call) -> Tracer:
    eps = call.get("eps", np.finfo(np.promote_types(call.result_type, np.float32)).eps)
    return norms.rms_norm(call.x, _norm_axes(call), float(eps), call.weight)


# The operators that have the same name in ATen and in `layers.pointwise`.
_UNARY = """
    acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor isinf isnan log
    log10 log1p log2 logical_not reciprocal rsqrt sign sin sinh sqrt square tan tanh trunc
"""
_BINARY = """
    atan2 bitwise_and bitwise_or bitwise_xor fmod hypot logaddexp logical_and logical_or logical_xor
    maximum minimum remainder
"""

ELEMENTWISE: dict[str, Operator] = {
    **{name: plain(getattr(pw, name)) for name in _UNARY.split()},
    **{name: plain(getattr(pw, name), 2) for name in _BINARY.split()},
    **each("alias clone detach lift_fresh_copy _to_copy", lambda c: c.x),
    **each("dropout native_dropout alpha_dropout feature_dropout feature_alpha_dropout", _dropout),
    "abs": plain(pw.absolute),
    "add": lambda c: pw.add(c.x, _scale(c.other, c.alpha)),
    "bitwise_not": plain(pw.invert),
    "clamp": lambda c: pw.clip(c.x, c.min, c.max),
    "copy": lambda c: broadcast_to(c.src, c.shape),
    "div": _divide,
    "eq": plain(pw.equal, 2),
    "ge": plain(pw.greater_equal, 2),
    "gt": plain(pw.greater, 2),
    "le": plain(pw.less_equal, 2),
    "lt": plain(pw.less, 2),
    "mul": plain(pw.multiply, 2),
    "ne": plain(pw.not_equal, 2),
    "neg": plain(pw.negative),
    "pow": plain(pw.power, 2),
    "round": lambda c: pw.round_to(c.x, c.get("decimals", 0)),
    "sub": lambda c: pw.subtract(c.x, _scale(c.other, c.alpha)),
    "where.self": plain(pw.where, 3),
}

ACTIVATIONS: dict[str, Operator] = {
    **each("softmax _softmax", lambda c: softmax(c.x, c.dim)),
    **each("log_softmax _log_softmax", lambda c: log_softmax(c.x, c.dim)),
    "celu": lambda c: activations.celu(c.x, c.alpha),
    "elu": lambda c: activations.elu(c.x, alpha=c.alpha, scale=c.scale, input_scale=c.input_scale),
    "gelu": lambda c: activations.gelu(c.x, approximate=c.approximate),
    "glu": lambda c: activations.glu(c.x, c.dim),
    "hardshrink": lambda c: activations.shrink(c.x, limit=c.lambd, bias=0),
    "hardsigmoid": lambda c: pw.divide(pw.clip(pw.add(c.x, 3), 0, 6), 6),
    "hardswish": plain(activations.hard_swish),
    "hardtanh": lambda c: pw.clip(c.x, c.min_val, c.max_val),
    "leaky_relu": plain(activations.leaky_relu, 2),
    "log_sigmoid": plain(activations.log_sigmoid),
    "mish": plain(activations.mish),
    "prelu": lambda c: activations.leaky_relu(c.x, align(c.weight, 1, max(c.x.ndim, 1))),
    "relu": plain(activations.relu),
    "rrelu": _rrelu,
    "sigmoid": plain(activations.sigmoid),
    "silu": plain(activations.swish),
    "softplus": lambda c: activations.softplus(c.x, beta=c.beta, linear_above=c.threshold),
    "softshrink": lambda c: activations.shrink(c.x, limit=c.lambd, bias=c.lambd),
    "threshold": plain(activations.threshold, 3),
}

REDUCTIONS: dict[str, Operator] = {
    **each("amax max.default", _reducing(red.largest)),
    **each("amin min.default", _reducing(red.smallest)),
    **each("bmm dot matmul mm mv", plain(red.matmul, 2)),
    **each("addmm _sparse_addmm", _addmm),
    **each("cdist _cdist_forward", _distances),
    "all": _reducing(red.all_true),
    "any": _reducing(red.any_true),
    "argmax": _reducing(red.argmax),
    "argmin": _reducing(red.argmin),
    "bilinear": _bilinear,
    "cumprod": lambda c: red.cumprod(c.x, c.dim),
    "cumsum": lambda c: red.cumsum(c.x, c.dim),
    "einsum": lambda c: red.einsum(c.equation, c.tensors),
    "linalg_vector_norm": lambda c: red.norm(c.x, _dimensions(c), c.keepdim, c.ord),
    "linear": lambda c: red.linear(c.x, c.weight, c.bias),
    "logsumexp": _reducing(logsumexp),
    "max.dim": partial(_extreme, Op.LARGEST),
    "mean": _reducing(red.mean),
    "min.dim": partial(_extreme, Op.SMALLEST),
    "prod": _reducing(red.product),
    "std": lambda c: pw.sqrt(_variance(c)),
    "std_mean": lambda c: [pw.sqrt(_variance(c)), _reducing(red.mean)(c)],
    "sum": _reducing(red.total),
    "var": _variance,
    "var_mean": lambda c: [_variance(c), _reducing(red.mean)(c)],
}

NORMS: dict[str, Operator] = {
    **each("_native_batch_norm_legit _native_batch_norm_legit_no_training", _batch_norm),
    "group_norm": lambda c: norms.group_norm(c.x, c.num_groups, c.eps, c.weight, c.bias),
    "instance_norm": _instance_norm,
    "layer_norm": lambda c: norms.layer_norm(c.x, _norm_axes(c), c.eps, c.weight, c.bias)[0],
    "native_group_norm": lambda c: norms.group_norm(c.x, c.group, c.eps, c.weight, c.bias),
    "native_layer_norm": lambda c: norms.layer_norm(c.x, _norm_axes(c), c.eps, c.weight, c.bias),
    "rms_norm": _rms_norm,
}

FAMILIES = {
    "Elementwise": ELEMENTWISE,
    "Activations": ACTIVATIONS,
    "Products and reductions": REDUCTIONS,
    "Convolution, pooling and resizing": SPATIAL,
    "Normalisation": NORMS,
    "Shapes and movement": MOVEMENT,
    "Writes at indices": SCATTERS,
    "Sorting": RANKING,
    "Quantisers": QUANTISERS,
    "Recurrence and attention": SEQUENCES,
    "Signals": SIGNALS,
}
OPERATORS = {name: operator for family in FAMILIES.values() for name, operator in family.items()}
OPERATORS |= REFUSED
