"""Quantisers that were trained into a model. Their codes are integers in the Program."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ...ir import Expr, Op
from ...ir.expr import apply, select, to_int
from ..tracer import Tracer
from .pointwise import as_real, below, elementwise, real


def _floor(x: Expr) -> Expr:
    return apply(Op.FLOOR, x)


def _on_magnitude(rounding: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """Return a rounding that treats a negative number as it does its absolute value."""
    return lambda x: select(below(x, 0), -rounding(-x), rounding(x))


# The rounding modes, by QONNX's names. UP and DOWN mean away from zero and towards it.
ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "ROUND": lambda x: apply(Op.ROUND, x),
    "HALF_EVEN": lambda x: apply(Op.ROUND, x),
    "FLOOR": _floor,
    "CEIL": lambda x: -_floor(-x),
    "DOWN": _on_magnitude(_floor),
    "UP": _on_magnitude(lambda x: -_floor(-x)),
    "HALF_UP": _on_magnitude(lambda x: _floor(x + 0.5)),
    "HALF_DOWN": _on_magnitude(lambda x: -_floor(0.5 - x)),
}


def code_limits(bits: int, signed: bool, narrow: bool = False) -> tuple[int, int]:
    """Return the lowest and highest code. A narrow range drops the code furthest from zero."""
    dropped = 1 if narrow else 0
    if signed:
        return dropped - 2 ** (bits - 1), 2 ** (bits - 1) - 1
    return 0, 2**bits - 1 - dropped


def quantise(
    x: Tracer, scale: Tracer, zero_point: Tracer, low: int, high: int, rounding: str = "ROUND"
) -> Tracer:
    """Return the integer codes `round(x / scale) + zero_point`, clamped to `low..high`."""
    if np.any(scale.value <= 0):
        raise ValueError("a quantiser's scale must be positive")
    if x.is_constant:  # in float32, as in training: a weight near a tie must land on the same side
        ratio = Tracer.constant(np.float32(x.value) / np.float32(scale.value))
        x, scale = ratio, Tracer.constant(1.0)

    def code(v: Expr, divisor: Expr, offset: Expr) -> Expr:
        return to_int(ROUNDINGS[rounding](v / divisor) + offset, low, high)

    return elementwise(code, *map(as_real, (x, scale, zero_point)), role="codes")


def bipolar(x: Tracer) -> Tracer:
    """Return the code -1 where `x` is negative, and 1 elsewhere."""
    return elementwise(lambda v: select(below(v, 0), -1, 1), x, role="codes")


def dequantise(codes: Tracer, scale: Tracer, zero_point: Tracer) -> Tracer:
    """Return the reals that integer codes stand for: `(codes - zero_point) * scale`."""
    operands = codes, as_real(scale), as_real(zero_point)
    return elementwise(lambda code, factor, offset: (real(code) - offset) * factor, *operands)
