"""Tiles of accumulators in registers: what each instruction set offers, and which is cheapest."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from .types import FLOAT32, FLOAT64, INT8, INT16, INT32, Range, Scalar, narrowest

VECTOR_BYTES = 64
PAIRED_SUM_LIMIT = 1 << 23  # the high lane's sum is found 8 bits up
PAIRING_CPUS = ("cortex-m4", "cortex-m0")

_MOST_PIXELS, _MOST_LANES = 12, 128


@dataclass(frozen=True)
class Kernel:
    """A dot-product primitive. A tile is `pixels` by `lanes` sums, and the lanes share each input.

    A `paired` kernel stores the weights of two lanes as `low + 256 * high`. It sums the products
    of that and of its low byte, and separates the two sums at the end.
    """

    name: str
    weight: Scalar
    fits: Callable[[int, int], bool] = field(compare=False)  # so many pixels and lanes
    granule: int = 1  # lanes come in multiples of this
    depth: int = 1  # terms that one instruction takes
    paired: bool = False
    operand: Scalar | None = None  # what inputs must first be copied to

    def tile(self, pixels: int, columns: int) -> tuple[int, int]:
        """The pixels and lanes that cover a row at least cost."""
        tiles = [
            (tall, lanes)
            for tall in range(1, min(pixels, _MOST_PIXELS) + 1)
            for lanes in range(self.granule, min(columns + self.granule, _MOST_LANES), self.granule)
            if self.fits(tall, lanes)
        ]
        return min(tiles, key=lambda tile: self.cost(pixels, columns, *tile))

    def cost(self, pixels: int, columns: int, tall: int, lanes: int) -> float:
        """Roughly the instructions that one term takes for each pixel of a row."""
        words, tiles = lanes // self.granule, math.ceil(pixels / tall)
        fetching = words * (2 if self.paired else 1) + 1
        return math.ceil(columns / lanes) * (2 * words + 1 + fetching * tiles / pixels)


def _within(registers: int, weights: int = 1, words: int = 1) -> Callable[[int, int], bool]:
    """Room for sums of so many words, an input for each pixel, and some weights."""
    return lambda pixels, lanes: pixels * lanes * words + pixels + weights <= registers


def float_kernel(cpu: str, scalar: Scalar) -> Kernel | None:
    if cpu == "host" and scalar in (FLOAT32, FLOAT64):
        width = VECTOR_BYTES // scalar.size

        def fits(pixels: int, lanes: int) -> bool:  # x86 before AVX-512 has 16 vector registers
            return (pixels + 1) * (lanes // width) <= 16 and pixels * lanes <= 12 * width

        return Kernel("vector", scalar, fits, granule=width)
    if cpu == "cortex-m4" and scalar is FLOAT32:
        return Kernel("vfp", scalar, lambda p, n: _within(30)(p, n) and (p > 1 or n <= 16))
    return None  # arithmetic in software dwarfs the loads


def integer_kernel(cpu: str, weights: Range, inputs: Range, sums: Range) -> Kernel | None:
    weight = narrowest(weights, (-1, 0))
    if cpu == "avr":
        return None
    if cpu == "host":
        return Kernel("portable", weight, lambda p, n: p <= 4 and n <= 32, granule=16)
    if INT16.holds(weights, inputs):
        short = max(-sums[0], sums[1]) < PAIRED_SUM_LIMIT
        pairs = short and weight is INT8 and weights[0] > -128  # low + 256 * high fits 16 bits
        if cpu == "cortex-m4":
            fits = _within(12, weights=2, words=1 if INT32.holds(sums) else 2)
            return Kernel("smlad", INT16, fits, 2 if pairs else 1, 2, pairs, INT16)
        if cpu == "cortex-m0" and pairs:
            return Kernel("thumb1", INT16, lambda p, n: p == 1 and n <= 8, 4, paired=True)
        if cpu == "rv32imc" and INT32.holds(sums):
            return Kernel("rv32", weight, _within(25))
    return Kernel("portable", weight, lambda p, n: p == 1 and n <= 4)
