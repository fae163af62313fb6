"""What a DSP's signed multiplier can compute. `ports` has its two widths, the wider first."""

from __future__ import annotations

import math
from typing import NamedTuple

Ports = tuple[int, int]
_Range = tuple[int, int]


class Product(NamedTuple):
    """A multiplication, before it is known whether it gets a DSP."""

    widths: tuple[int, int]  # of the factors
    bits: int  # of the result

    @staticmethod
    def of(a: _Range, b: _Range) -> Product:
        """Return the product of factors in these ranges, which are both signed if either is."""
        unused_sign = 0 if min(a[0], b[0]) < 0 else 1
        first, second, result = (signed_bits(*r) - unused_sign for r in (a, b, product_range(a, b)))
        return Product((first, second), result)


def signed_bits(low: int, high: int) -> int:
    """Return the width of a signed port that takes every integer from `low` to `high`."""
    return 1 + max(-low - 1, high, 0).bit_length()


def multipliers_for(widths: tuple[int, int], ports: Ports) -> int:
    """Return the number of multipliers that tile the product of factors of these signed widths."""
    return math.ceil(max(widths) / ports[0]) * math.ceil(min(widths) / ports[1])


def product_range(a: _Range, b: _Range) -> _Range:
    """Return the least and the greatest product of factors in these ranges."""
    corners = [x * y for x in a for y in b]
    return min(corners), max(corners)


def packing_shift(packed: _Range, shared: _Range, ports: Ports) -> int | None:
    """Return the shift at which one multiplier gives two products, or None if there is none.

    The wide port takes `(high << shift) + low`, for two factors in the range `packed`, and the
    narrow port takes the factor that they share. A negative `low` borrows one from `high`, and the
    product of `low` must end below the shift.
    """
    shift = ports[0] - signed_bits(min(packed[0], 0) - 1, packed[1])
    fits = signed_bits(*shared) <= ports[1] and signed_bits(*product_range(packed, shared)) <= shift
    return shift if fits else None
