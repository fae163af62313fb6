"""Activation functions, each in a form whose intermediate values cannot overflow."""

from __future__ import annotations

import math

from ...ir import Expr, Op
from ...ir.expr import apply, clamp, select
from ..tracer import Tracer
from .movement import split
from .pointwise import below, multiply, on_numbers, on_reals, size

SELU_ALPHA = 1.6732632423543772848170429916717
SELU_SCALE = 1.0507009873554804934193349852946


def _positive_part(x: Expr) -> Expr:
    return apply(Op.MAX, x, 0)


def _softplus(x: Expr) -> Expr:
    """Return log(1 + exp(x)), in a form whose exponential never passes 1."""
    return _positive_part(x) + apply(Op.LOG1P, apply(Op.EXP, -size(x)))


relu = on_numbers(_positive_part)
sigmoid = on_reals(lambda x: apply(Op.SIGMOID, x))
log_sigmoid = on_reals(lambda x: -_softplus(-x))
mish = on_reals(lambda x: x * apply(Op.TANH, _softplus(x)))
softsign = on_reals(lambda x: x / (1 + size(x)))
hard_swish = on_reals(lambda x: x * clamp(x + 3, 0, 6) / 6)
leaky_relu = on_reals(lambda x, slope: select(below(x, 0), x * slope, x))
threshold = on_reals(lambda x, limit, otherwise: select(below(limit, x), x, otherwise))


@on_reals
def swish(x: Expr, *, alpha: float = 1) -> Expr:
    """Return `x * sigmoid(alpha * x)`, which is SiLU for an `alpha` of 1."""
    return x * apply(Op.SIGMOID, x * alpha)


@on_reals
def hard_sigmoid(x: Expr, *, slope: float, offset: float) -> Expr:
    return clamp(x * slope + offset, 0, 1)


@on_reals
def elu(x: Expr, *, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Expr:
    """Return the exponential linear unit. SELU and CELU are this with other constants."""
    return (_positive_part(x) + apply(Op.EXPM1, apply(Op.MIN, x, 0) * input_scale) * alpha) * scale


def celu(x: Tracer, alpha: float) -> Tracer:
    """Return the continuously differentiable ELU, `alpha * expm1(x / alpha)` below zero."""
    return elu(x, alpha=alpha, input_scale=1 / alpha)


@on_reals
def gelu(x: Expr, *, approximate: str = "none") -> Expr:
    """Return the Gaussian error linear unit, exactly or by Hendrycks and Gimpel's "tanh" fit."""
    if approximate == "tanh":
        near = clamp(x, -12, 12)  # beyond this the tanh is 1 in every format, and the cube is large
        erf = apply(Op.TANH, (near + near * near * near * 0.044715) * math.sqrt(2 / math.pi))
    else:
        erf = apply(Op.ERF, x * math.sqrt(0.5))
    return x * 0.5 * (1 + erf)


@on_reals
def softplus(x: Expr, *, beta: float = 1, linear_above: float = math.inf) -> Expr:
    """Return log(1 + exp(beta * x)) / beta, or just `x` where `beta * x` passes `linear_above`."""
    smooth = _softplus(x * beta) / beta
    return smooth if linear_above == math.inf else select(below(linear_above, x * beta), x, smooth)


@on_reals
def shrink(x: Expr, *, limit: float, bias: float) -> Expr:
    """Return zero within `limit` of zero, and elsewhere `x` moved towards zero by `bias`."""
    return select(below(x, -limit), x + bias, select(below(limit, x), x - bias, 0))


def glu(x: Tracer, axis: int) -> Tracer:
    """Return the gated linear unit: the first half of an axis times the sigmoid of the second."""
    value, gate = split(x, [x.shape[axis] // 2] * 2, axis)
    return multiply(value, sigmoid(gate))
