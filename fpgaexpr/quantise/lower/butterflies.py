"""Lowers a pass of an FFT to integer butterflies, in 32-bit arithmetic where the widths allow.

A processor then multiplies about a tenth as often as it would for the pass's weighted sum.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ...ir import Array, Expr, Op, Table, Type
from ...ir.expr import const, load, rewrite
from ...ir.match import is_literal
from ...passes.butterflies import Butterfly
from ..choices import FixedFormat
from .linear import WORD, IntegerBuilder, ScaledSum, shift_right

_WORD_LIMIT = 2**31
_GUARD_BITS = 3  # below the result's step, which absorb the truncation of the products
_HALF_WORD = 15  # bits; two factors this wide have a product that fits a signed word


def lower_butterfly(
    builder: IntegerBuilder, butterfly: Butterfly, source: FixedFormat, scale: Array, bits: int
) -> ScaledSum | None:
    """Return a butterfly to within about `scale`, with twiddle factors of `bits` bits.

    Return None unless its operands have one format, `source`, and its products fit 64 bits.
    """
    if source.scale.size > 1 or source.zero_point.size > 1:
        return None
    zero_point, unit = int(source.zero_point.item()), source.scale.item() * butterfly.gain
    size = max(int(source.high.max()) - zero_point, zero_point - int(source.low.min()), 1)
    # A complex term adds at most the root of 2 to a part, and proved intervals are looser still.
    largest, fraction = 2 * butterfly.radix * size, bits - 2  # a twiddle factor may be 1 or -1
    if largest.bit_length() + fraction > WORD:
        return None
    headroom = max(math.floor(math.log2(_WORD_LIMIT / largest)), 0)
    shift = int(np.clip(math.ceil(math.log2(unit / scale.min())) + _GUARD_BITS, 0, headroom))

    def to_integer(node: Expr) -> Expr:
        if node.type is Type.INT:
            return node
        if node.op is Op.CONST:
            return const(round(node.number * 2**fraction), Type.INT)
        if node.reads_value:
            fill = int(source.encode(node.load.fill).item())
            stored = load(replace(node.load, fill=fill), Type.INT)
            return shift_right(stored - zero_point if zero_point else stored, -shift)
        if node.op is Op.LOAD:
            table = node.load.source
            assert isinstance(table, Table)
            factors = Table(builder.name("twiddles"), np.rint(table.data * 2**fraction), Type.INT)
            return load(replace(node.load, source=factors), Type.INT)
        if node.op is Op.MUL:
            assert is_literal(node.args[1])
            return _multiply(builder, node.args[0], node.args[1], fraction)
        return Expr(node.op, Type.INT, node.args)

    return ScaledSum({rewrite(butterfly.value, to_integer): np.asarray(unit * 2.0**-shift)})


def _multiply(builder: IntegerBuilder, value: Expr, factor: Expr, fraction: int) -> Expr:
    """Return `(value * factor) >> fraction`, from two products of one word if it would take two.

    A processor with no long multiply calls a library for that, at ten times the cost.
    """
    if fraction > _HALF_WORD or builder.size(value).max() * 2**fraction < _WORD_LIMIT:
        return (value * factor) >> fraction
    return (value >> fraction) * factor + (((value & (1 << fraction) - 1) * factor) >> fraction)
