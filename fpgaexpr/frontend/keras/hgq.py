"""HGQ's quantiser, which has a fixed-point format for each element.

Most of HGQ's layers are written in `keras.ops` around this one, and so need no entry of their own.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ...ir import Array
from ..layers import pointwise as pw
from ..layers.quantise import dequantise, quantise
from ..tracer import Tracer
from ..values import Unsupported, current_layer
from .call import Builder, LayerCall

# The rounding modes of `ap_fixed`, each as a mode of `quantise` and an offset in steps.
_ROUNDINGS = {
    "TRN": ("FLOOR", 0.0),
    "RND": ("FLOOR", 0.5),
    "RND_CONV": ("HALF_EVEN", 0.0),
    "TRN_ZERO": ("DOWN", 0.0),
    "RND_ZERO": ("HALF_DOWN", 0.0),
    "RND_MIN_INF": ("CEIL", -0.5),
    "RND_INF": ("HALF_UP", 0.0),
}
_MOST_BITS = 24  # of a code; Keras computes in float32, which holds no more


def _uniform(values: Array) -> Array:
    """Return an array without the axes along which it is constant, so that it broadcasts."""
    for axis in range(values.ndim):
        if np.all(values == values.take([0], axis)):
            values = values.take([0], axis)
    return values.reshape(()) if values.size == 1 else values


def _fixed_point(call: LayerCall, x: Tracer, quantiser: Any) -> Tracer:
    """Round and limit each element to its own sign, integer and fraction bits."""
    settings = quantiser.stateless_quantizer
    overflow = settings.overflow_mode
    if overflow not in ("SAT", "SAT_SYM", "WRAP"):
        raise Unsupported(f"overflows in mode {overflow}", "use SAT, SAT_SYM or WRAP")
    signed, integer, fraction = (
        call.interpreter.array(quantiser.bw_mapper.bw_to_x(bits, x.shape)).astype(np.int64)
        for bits in quantiser.kif
    )
    is_live = signed + integer + fraction > 0  # training prunes an element by giving it no bits
    if not is_live.any():
        return Tracer.constant(np.zeros(x.shape))
    finest = int(fraction[is_live].max())
    signed, width = signed * is_live, np.maximum(integer + fraction, 0) * is_live
    fraction = np.where(is_live, fraction, finest)
    if np.max(width + finest - fraction) > _MOST_BITS:
        raise Unsupported(f"has formats that span more than {_MOST_BITS} bits", "train it further")

    high = 2**width - 1
    low = -signed * (high if overflow == "SAT_SYM" else high + 1)
    rounding, offset = _ROUNDINGS[settings.round_mode]
    step, zero = Tracer.constant(_uniform(2.0**-fraction)), Tracer.constant(0)
    x = pw.add(x, pw.multiply(step, offset)) if offset else x
    if overflow == "WRAP":
        codes = quantise(x, step, zero, -(1 << _MOST_BITS), 1 << _MOST_BITS, rounding)
        codes = pw.bitwise_and(pw.subtract(codes, _uniform(low)), _uniform(high - low))
        codes = pw.add(codes, _uniform(low))
    else:
        codes = quantise(x, step, zero, int(low.min()), int(high.max()), rounding)
        if np.ptp(low) or np.ptp(high):
            codes = pw.clip(codes, _uniform(low), _uniform(high))
    # On one grid, the codes of all the elements can be multiplied and summed as integers.
    if np.ptp(fraction):
        codes = pw.multiply(codes, _uniform(2 ** (finest - fraction)))
    return dequantise(codes, Tracer.constant(2.0**-finest), zero)


def _quantiser(call: LayerCall) -> Tracer:
    layer, x = call.layer, pw.as_real(call.x)
    kind, scale = type(layer.quantizer).__name__, layer.scaler
    if kind.startswith("FixedPointQuantizer"):
        x = _fixed_point(call, x if scale is None else pw.divide(x, scale), layer.quantizer)
        x = x if scale is None else pw.multiply(x, scale)
    elif kind != "DummyQuantizer":
        raise Unsupported(f"quantises with a {kind}", "use a fixed-point quantiser")
    return x if layer.affine is None else pw.add(pw.multiply(x, layer.affine[0]), layer.affine[1])


def with_quantisers(build: Builder) -> Builder:
    """Return a builder for an HGQ merge, which is one of Keras's own between two quantisers."""

    def quantised(call: LayerCall) -> Any:
        layer, run = call.layer, call.interpreter.run
        if layer.enable_iq:
            first = next(iter(call.arguments))
            call = replace(call, arguments={**call.arguments, first: run(layer.iq, call.x)})
        y = build(call)
        y = pw.multiply(y, layer._scale) if type(layer).__name__ == "QAveragePow2" else y
        return run(layer.oq, y) if layer.enable_oq else y

    return quantised


def as_codes(weight: Tracer) -> Tracer:
    """Return a constant that lies on a binary grid as integer codes times the grid's step."""
    if weight.dtype.kind != "f" or weight.size == 1 or not np.any(weight.value):
        return weight
    data = np.asarray(weight.value, np.float64)
    coarsest = -int(np.frexp(np.abs(data).max())[1])
    for fraction in range(coarsest, coarsest + _MOST_BITS):
        codes = np.ldexp(data, fraction)
        if np.array_equal(codes, np.rint(codes)):
            table = Tracer.constant(codes.astype(np.int32), f"{current_layer().name}.codes")
            return dequantise(table, Tracer.constant(2.0**-fraction), Tracer.constant(0))
    return weight


QUANTISERS: dict[str, Builder] = {"Quantizer": _quantiser}
