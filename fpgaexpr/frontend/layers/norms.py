"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import Expr, Op
from ...ir.expr import apply
from ..tracer import Tracer
from . import pointwise as pw
from .movement import align
from .reductions import mean
from .windows import Slide, sum_pool


def _affine(x: Tracer, weight: Tracer | None, bias: Tracer | None) -> Tracer:
    """Return `x * weight + bias`, of which either may be missing."""
    return pw.add_bias(x if weight is None else pw.multiply(x, weight), bias)


def scale_channels(x: Tracer, weight: Tracer | None, bias: Tracer | None) -> Tracer:
    """Apply an optional weight and bias to each channel, which is axis 1."""
    weight, bias = (None if v is None else align(v, 1, x.ndim) for v in (weight, bias))
    return _affine(x, weight, bias)


def batch_norm(
    x: Tracer, weight: Tracer | None, bias: Tracer | None, stats: Sequence[Tracer], eps: float
) -> Tracer:
    """Normalise each channel by `stats`, its stored mean and variance, then scale and shift it."""

    def normalise(v: Expr, average: Expr, variance: Expr, gain: Expr) -> Expr:
        return (v - average) * (gain / apply(Op.SQRT, variance + eps))

    channels = [*stats, Tracer.constant(1.0) if weight is None else weight]
    y = pw.on_reals(normalise)(x, *(align(v, 1, x.ndim) for v in channels))
    return scale_channels(y, None, bias)


def inverse_rms(x: Tracer, dimensions: Sequence[int], eps: float) -> Tracer:
    """Return 1 / sqrt(mean(x^2) + eps) over the dimensions, which keep a length of 1."""
    squares = mean(pw.square(x), dimensions, True, "inverse_size")
    return pw.rsqrt(pw.add(squares, eps))


def layer_norm(
    x: Tracer, dimensions: Sequence[int], eps: float, weight: Tracer | None, bias: Tracer | None
) -> tuple[Tracer, Tracer, Tracer]:
    """Normalise over the dimensions. Return the result, the mean and 1 / standard deviation."""
    centre = mean(x, dimensions, True, "mean")
    centred = pw.elementwise(lambda v, m: v - m, pw.as_real(x), centre, role="centred")
    inverse = inverse_rms(centred, dimensions, eps)
    return _affine(pw.multiply(centred, inverse), weight, bias), centre, inverse


def rms_norm(x: Tracer, dimensions: Sequence[int], eps: float, weight: Tracer | None) -> Tracer:
    """Divide by the root mean square over the dimensions, and apply an optional weight."""
    return _affine(pw.multiply(x, inverse_rms(x, dimensions, eps)), weight, None)


def group_norm(
    x: Tracer, groups: int, eps: float, weight: Tracer | None, bias: Tracer | None
) -> Tracer:
    """Normalise each group of channels over space, and then scale and shift each channel."""
    grouped = x.reshape(x.shape[0], groups, -1, x.shape[2:])
    normalised, _, _ = layer_norm(grouped, range(2, grouped.ndim), eps, None, None)
    return scale_channels(normalised.reshape(x.shape), weight, bias)


def local_response_norm(x: Tracer, size: int, alpha: float, beta: float, bias: float) -> Tracer:
    """Divide by `(bias + alpha * m) ** beta`, where m is the mean square of `size` channels."""
    slides = [Slide(size).same(x.shape[1])] + [Slide(1)] * (x.ndim - 2)
    squares = sum_pool(pw.square(x).reshape(x.shape[0], 1, x.shape[1:]), slides).reshape(x.shape)
    return pw.multiply(x, pw.power(pw.add(pw.multiply(squares, alpha / size), bias), -beta))
