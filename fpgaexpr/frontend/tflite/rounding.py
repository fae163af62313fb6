"""Rounds a quantised operator's result as LiteRT's reference kernels do.

A deep network magnifies any one code that differs, until the outputs are many steps apart. The
kernels' roundings differ from rounding to nearest only by a small offset, so that is added here.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from ...ir import Expr
from ..layers import pointwise
from ..tracer import Tracer
from .call import KernelCall, activation_limits
from .tensors import scale_of, zero_code

# A share of a step that moves a tie, and no other multiple of a ratio with this few fraction bits.
_TIE_BITS = 8
_TIE_OFFSET = 2.0 ** -(_TIE_BITS + 2)
_SHORT_MULTIPLIER_BITS = 15


def round_twice(call: KernelCall, y: Tracer, scale: ArrayLike) -> Tracer:
    """Prepare for the output's quantiser a result that the kernel holds as an integer.

    The integer has this `scale`, which may vary along the last axis. The kernel multiplies it by a
    factor from 1/2 to 1 and rounds. It then shifts right by `n` bits and rounds again, away from
    zero. That equals one rounding, once the value has moved away from zero by `2**-(n + 1)` steps.
    """
    _, exponent = np.frexp(scale / scale_of(call.output))
    return round_outwards(call, y, np.where(exponent < 0, np.ldexp(0.5, exponent), 0))


def has_wide_sum(call: KernelCall, bias: int) -> bool:
    """Return whether a kernel sums in 64 bits, as those for int16 do unless their bias has 32."""
    return call.output.type == "INT16" and not (call.has(bias) and call.input(bias).type == "INT32")


def shorten_multiplier(call: KernelCall, y: Tracer, scale: ArrayLike) -> Tracer:
    """Prepare a sum of 64 bits with this `scale`, whose kernel rounds its multiplier to 15 bits."""
    fraction, _ = np.frexp(scale / scale_of(call.output))
    full = 2**_SHORT_MULTIPLIER_BITS
    short = np.minimum(np.floor(fraction * full + 0.5), full - 1) / full
    return pointwise.multiply(
        y, np.divide(short, fraction, np.ones_like(short), where=fraction > 0)
    )


def round_ties_outwards(call: KernelCall, y: Tracer) -> Tracer:
    """Prepare a sum of the operator's inputs, whose ties the kernel rounds away from zero.

    Ties occur only if the scales differ by powers of two, so any other sum is left as it is.
    """
    scales = [scale_of(call.input(position)).item() for position in range(len(call))]
    ratios = np.divide(scales, scale_of(call.output))
    has_ties = np.any(ratios % 1) and not np.any(np.ldexp(ratios, _TIE_BITS) % 1)
    return round_outwards(call, y, _TIE_OFFSET) if has_ties else y


def round_outwards(call: KernelCall, y: Tracer, steps: ArrayLike, centre: float = 0) -> Tracer:
    """Move a result away from `centre`, by a share of its output's step."""
    offset = np.asarray(steps * scale_of(call.output))
    if not offset.any():
        return y
    least, _ = pointwise.integer_range(call.output.type.lower())
    is_rectified = zero_code(call.output) == least or activation_limits(call.activation)[0] == 0
    if is_rectified and centre <= 0:  # the offset then folds into the bias, and costs nothing
        return pointwise.add(y, offset)

    def move(value: Expr, by: Expr, back: Expr) -> Expr:
        return value + by - pointwise.real(pointwise.below(value, centre)) * back

    return pointwise.elementwise(move, y, offset, 2 * offset)
