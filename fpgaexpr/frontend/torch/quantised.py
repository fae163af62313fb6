"""The quantisers in an exported graph: ATen's fake quantisation, and PT2E's pairs."""

from __future__ import annotations

import numpy as np

from ..layers import pointwise
from ..layers.movement import align
from ..layers.quantise import dequantise, quantise
from ..tracer import Tracer, as_tracer
from ..values import Unsupported
from .call import Call, Operator, each

DYNAMIC = "quantises dynamically, with a scale that it works out from each input"
DYNAMIC_HELP = (
    "trace the float model and compile it with number='int8', which fixes the scales from your "
    "samples; or use torch's static quantisation"
)


def _parameters(call: Call) -> tuple[Tracer, Tracer]:
    """Return the call's scale and zero point, shaped to broadcast against its input."""
    given = (
        call.get("scale", call.get("scales")),
        call.get("zero_point", call.get("zero_points", 0)),
    )
    if not all(as_tracer(parameter).is_constant for parameter in given):
        raise Unsupported(DYNAMIC, DYNAMIC_HELP)
    axis, rank = call.get("axis", 0), max(call.x.ndim, 1)
    scale = np.asarray(as_tracer(given[0]).value, np.float32)  # as torch's kernels take it
    return align(Tracer.constant(scale), axis, rank), align(as_tracer(given[1]), axis, rank)


def _codes(call: Call) -> Tracer:
    """Quantise the call's input to the codes from `quant_min` to `quant_max`."""
    x, (scale, zero_point) = call.x, _parameters(call)
    if np.any(zero_point.value != np.rint(zero_point.value)):  # then it is added before rounding
        x = pointwise.add(x, pointwise.multiply(zero_point, scale))
        zero_point = Tracer.constant(0)
    if x.is_constant and np.all(scale.value > 0):
        # A symmetric quantiser puts the largest weight right on a tie. To land on the same side,
        # multiply by the reciprocal in float32 as torch does.
        x = Tracer.constant(np.float32(x.value) * (np.float32(1) / np.float32(scale.value)))
        scale = Tracer.constant(1.0)
    return quantise(x, scale, zero_point, call.quant_min, call.quant_max)


def _quantise(call: Call) -> Tracer:
    if call.result_type.kind not in "iu":
        raise Unsupported(f"quantises to {call.dtype}", "quantise to integers")
    codes = _codes(call)
    return Tracer(codes.source, codes.shape, call.result_type)


def _refuse_dynamic(_: Call) -> Tracer:
    raise Unsupported(DYNAMIC, DYNAMIC_HELP)


QUANTISERS: dict[str, Operator] = {
    **each(
        "fake_quantize_per_tensor_affine fake_quantize_per_channel_affine",
        lambda c: dequantise(_codes(c), *_parameters(c)),
    ),
    **each(
        "quantized_decomposed::quantize_per_tensor quantized_decomposed::quantize_per_channel",
        _quantise,
    ),
    **each(
        "quantized_decomposed::dequantize_per_tensor quantized_decomposed::dequantize_per_channel",
        lambda c: dequantise(c.x, *_parameters(c)),
    ),
}

REFUSED: dict[str, Operator] = each(
    "quantized_decomposed::choose_qparams quantized_decomposed::choose_qparams_symmetric "
    "quantized_decomposed::choose_qparams_per_token_asymmetric torchao::choose_qparams_affine",
    _refuse_dynamic,
)
