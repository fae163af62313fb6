"""The table of TFLite's builtin operators, with the arithmetic ones themselves."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from ...ir import Op, Table, Type
from ...ir.expr import lookup
from ..layers import activations, movement, ranking, reductions, softmax
from ..layers import pointwise as pw
from ..tracer import Tracer
from ..values import Unsupported, current_layer
from .call import Kernel, KernelCall
from .movement import MOVEMENT, SHAPES
from .rounding import round_ties_outwards, round_twice
from .sequences import SEQUENCES
from .spatial import SPATIAL
from .tensors import decode, encode, scale_of

WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV", *SEQUENCES)

_POLE = 1e20  # stands for infinity, and is beyond every quantiser
_LEAST_NORM = 1e-6  # by which L2_NORMALIZATION divides


def _unary(function: Callable[[Tracer], Tracer]) -> Kernel:
    return lambda call: function(call[0])


def _tabulated(function: Callable[[Tracer], Tracer]) -> Callable[[KernelCall], Tracer]:
    """Return the kernel of a costly function, which for a quantised byte is one exact table."""

    def kernel(call: KernelCall) -> Tracer:
        codes = call.stored(0)
        if codes.dtype.itemsize > 1 or not call.is_quantised:
            return function(call[0])
        lowest, highest = pw.integer_range(codes.dtype)
        every = decode(Tracer.constant(np.arange(lowest, highest + 1)), call.input(0))
        # Kernels fail outside the function's domain, and saturate at a pole.
        values = np.nan_to_num(function(every).value, posinf=_POLE, neginf=-_POLE)
        results = encode(Tracer.constant(values), call.output)
        table = Table(f"{current_layer().name}.table", results.value, Type.INT)
        return pw.elementwise(lambda code: lookup(table, code - lowest), codes, dtype=results.dtype)

    return kernel


def _binary(function: Callable[[Tracer, Tracer], Tracer]) -> Kernel:
    return lambda call: call.activate(function(call[0], call[1]))


def _sum_of_two(function: Callable[[Tracer, Tracer], Tracer]) -> Kernel:
    """Return the kernel of ADD or SUB."""

    def kernel(call: KernelCall) -> Tracer:
        y = function(call[0], call[1])
        return call.activate(round_ties_outwards(call, y) if call.is_quantised else y)

    return kernel


def _finish_product(call: KernelCall, y: Tracer) -> Tracer:
    """Prepare a product of the first two inputs, or a sum of such, for the output's quantiser."""
    return round_twice(call, y, call.sum_scale(call.input(0), 1)) if call.is_quantised else y


def _rescale(call: KernelCall, y: Tracer, shift: int = 0) -> Tracer:
    """Prepare a result that a kernel holds in its first input's scale, over `2**shift`."""
    if not call.is_quantised or call.input(0).quantisation is None:
        return y
    return round_twice(call, y, scale_of(call.input(0)) / 2**shift)


def _multiply(call: KernelCall) -> Tracer:
    y = pw.multiply(call[0], call[1])
    return call.activate(_finish_product(call, y))


def _divide(a: Tracer, b: Tracer) -> Tracer:
    return pw.trunc_divide(a, b) if a.type is Type.INT else pw.divide(a, b)


def _fully_connected(call: KernelCall) -> Tracer:
    """Build FULLY_CONNECTED, which takes its input as rows of the weights' width."""
    if call.option("WeightsFormat"):
        raise Unsupported("has shuffled weights", "convert the model with a current converter")
    x, weight = call[0], call.weights(1, lambda w: w.transpose(1, 0))
    rows = x if call.option("KeepNumDims") else x.reshape(-1, len(weight))
    y = pw.add_bias(reductions.matmul(rows, weight), call.bias(2, call.input(0), 1))
    return call.activate(y)  # unlike the convolutions, this kernel rounds only once


def _batch_matmul(call: KernelCall) -> Tracer:
    a, b = call[0], call.weights(1)
    a = movement.swapaxes(a, -1, -2) if call.option("AdjX") else a
    b = movement.swapaxes(b, -1, -2) if call.option("AdjY") else b
    return _finish_product(call, reductions.matmul(a, b))


def _reduce(
    function: Callable[[Tracer, list[int], bool], Tracer],
) -> Callable[[KernelCall], Tracer]:
    """Return the kernel of a reduction, whose axes are input 1."""

    def kernel(call: KernelCall) -> Tracer:
        axes = call.integers(1)
        return function(call[0], axes, bool(call.option("KeepDims"))) if axes else call[0]

    return kernel


def _mean(call: KernelCall) -> Tracer:
    """Build MEAN, whose kernel divides by a shift and by a change to its multiplier."""
    y = _reduce(reductions.mean)(call)
    return _rescale(call, y, (call.stored(0).size // y.size).bit_length() - 1)


def _arg_extreme(op: Op) -> Kernel:
    """Return the kernel of ARG_MAX or ARG_MIN. Codes are in the same order as their values."""
    return lambda call: reductions.arg_extreme(op, call.stored(0), call.array(1).item())


def _cumsum(call: KernelCall) -> Tracer:
    axis = call.array(1).item()
    return reductions.cumsum(call[0], axis, call.option("Reverse"), call.option("Exclusive"))


def _l2_normalise(call: KernelCall) -> Tracer:
    x = call[0]
    return pw.divide(x, pw.maximum(reductions.norm(x, -1, True), _LEAST_NORM))


def _leaky_relu(call: KernelCall) -> Tracer:
    """Build LEAKY_RELU, whose quantised kernel has a multiplier for each side of zero."""
    slope = call.option("Alpha")
    if call.output.type not in ("INT8", "UINT8"):
        return activations.leaky_relu(call[0], slope)

    def function(x: Tracer) -> Tracer:
        scale = scale_of(call.input(0))
        sides = (round_twice(call, pw.multiply(x, gain), scale * gain) for gain in (slope, 1))
        return pw.where(pw.less(x, 0), *sides)

    return _tabulated(function)(call)


def _gelu(call: KernelCall) -> Tracer:
    form = "tanh" if call.option("Approximate") else "none"
    return _tabulated(partial(activations.gelu, approximate=form))(call)


_ARITHMETIC: dict[str, Kernel] = {
    "ABS": _unary(pw.absolute),
    "ADD": _sum_of_two(pw.add),
    "ADD_N": lambda c: reduce(pw.add, (c[i] for i in range(len(c)))),
    "ATAN2": _binary(pw.atan2),
    "CEIL": _unary(pw.ceil),
    "COS": _tabulated(pw.cos),
    "DIV": _binary(_divide),
    "EXP": _tabulated(pw.exp),
    "FLOOR": _unary(pw.floor),
    "FLOOR_DIV": _binary(pw.floor_divide),
    "FLOOR_MOD": _binary(pw.remainder),
    "LOG": _tabulated(pw.log),
    "MAXIMUM": lambda c: pw.maximum(c[0], c[1]),
    "MINIMUM": lambda c: pw.minimum(c[0], c[1]),
    "MUL": _multiply,
    "NEG": _unary(pw.negative),
    "POW": _binary(pw.power),
    "ROUND": _unary(pw.rint),
    "RSQRT": _tabulated(pw.rsqrt),
    "SIGN": _unary(pw.sign),
    "SIN": _tabulated(pw.sin),
    "SQRT": _tabulated(pw.sqrt),
    "SQUARE": _unary(pw.square),
    "SQUARED_DIFFERENCE": _binary(lambda a, b: pw.square(pw.subtract(a, b))),
    "SUB": _sum_of_two(pw.subtract),
}

_LOGIC: dict[str, Kernel] = {
    "EQUAL": _binary(pw.equal),
    "GREATER": _binary(pw.greater),
    "GREATER_EQUAL": _binary(pw.greater_equal),
    "LESS": _binary(pw.less),
    "LESS_EQUAL": _binary(pw.less_equal),
    "LOGICAL_AND": _binary(pw.logical_and),
    "LOGICAL_NOT": _unary(pw.logical_not),
    "LOGICAL_OR": _binary(pw.logical_or),
    "NOT_EQUAL": _binary(pw.not_equal),
}

_ACTIVATIONS: dict[str, Kernel] = {
    "ELU": _tabulated(activations.elu),
    "GELU": _gelu,
    "HARD_SWISH": _tabulated(activations.hard_swish),
    "L2_NORMALIZATION": _l2_normalise,
    "LEAKY_RELU": _leaky_relu,
    "LOG_SOFTMAX": lambda c: softmax.log_softmax(c[0], -1),
    # This stays a sigmoid, by which the accuracy goals know a probability.
    "LOGISTIC": _unary(activations.sigmoid),
    "PRELU": lambda c: activations.leaky_relu(c[0], c[1]),
    "RELU": _unary(activations.relu),
    "RELU6": lambda c: pw.clip(c[0], 0, 6),
    "RELU_0_TO_1": lambda c: pw.clip(c[0], 0, 1),
    "RELU_N1_TO_1": lambda c: pw.clip(c[0], -1, 1),
    "SOFTMAX": lambda c: softmax.softmax(pw.multiply(c[0], c.option("Beta")), -1),
    "TANH": _unary(pw.tanh),
}

_REDUCTIONS: dict[str, Kernel] = {
    "ARG_MAX": _arg_extreme(Op.LARGEST),
    "ARG_MIN": _arg_extreme(Op.SMALLEST),
    "BATCH_MATMUL": _batch_matmul,
    "CUMSUM": _cumsum,
    "FULLY_CONNECTED": _fully_connected,
    "MEAN": _mean,
    "REDUCE_ALL": _reduce(reductions.all_true),
    "REDUCE_ANY": _reduce(reductions.any_true),
    "REDUCE_MAX": _reduce(reductions.largest),
    "REDUCE_MIN": _reduce(reductions.smallest),
    "REDUCE_PROD": _reduce(reductions.product),
    "SUM": lambda c: _rescale(c, _reduce(reductions.total)(c)),
    "TOPK_V2": lambda c: ranking.top_k(c.stored(0), c.array(1).item()),
}

# The output's type does the work of these.
_CONVERSIONS: dict[str, Kernel] = {
    "CAST": lambda c: pw.cast(c.stored(0), c.output.type.lower()),
    "DEQUANTIZE": _unary(pw.as_real),
    "QUANTIZE": lambda c: _rescale(c, pw.as_real(c[0])),
}

FAMILIES: dict[str, dict[str, Kernel]] = {
    "Arithmetic": _ARITHMETIC,
    "Comparison and logic": _LOGIC,
    "Activations": _ACTIVATIONS,
    "Products and reductions": _REDUCTIONS,
    "Images": SPATIAL,
    "Sequences": SEQUENCES,
    "Shapes": SHAPES,
    "Movement": MOVEMENT,
    "Conversions": _CONVERSIONS,
}
OPERATORS = {name: kernel for family in FAMILIES.values() for name, kernel in family.items()}
