"""Memories, and the pieces in which a deep one is written.

For AMD's 7 series, Vivado rounds the depth of a memory up to a power of two. That can nearly
double its block RAMs, so a deep memory is written as a few pieces whose depths are powers of two.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

# The depth of an 18-kilobit block RAM, by its width.
BLOCK_DEPTHS = {1: 16384, 2: 8192, 4: 4096, 9: 2048, 18: 1024, 36: 512}
_MOST_PIECES = 4  # that one LUT can choose between


@dataclass(frozen=True)
class Memory:
    depth: int
    width: int
    writable: bool
    readers: int = 1
    variety: float = 1  # the share of its contents that would need a LUT, if it is built of logic
    can_split: bool = True  # whether the back end writes it in `pieces`


@dataclass(frozen=True)
class Piece:
    """The rows from `start`, which is a multiple of `depth`. The pieces get smaller, so an address
    lies in the first piece whose `address_bits` number a 0 bit of it, or else in the last."""

    start: int
    depth: int

    @property
    def address_bits(self) -> int:
        return self.depth.bit_length() - 1


def rounded_depth(depth: int) -> int:
    return 1 << (depth - 1).bit_length()


def vivado_blocks(depth: int, width: int) -> int:
    """Return the block RAMs that Vivado takes for one memory on a 7-series part."""
    return min(
        math.ceil(rounded_depth(depth) / rows) * math.ceil(width / bits)
        for bits, rows in BLOCK_DEPTHS.items()
    )


def split_memory(depth: int, width: int) -> list[Piece]:
    """Return the fewest pieces that take the fewest block RAMs. One piece is the whole memory."""
    return min(_splits(depth), key=lambda split: sum(vivado_blocks(p.depth, width) for p in split))


def _splits(depth: int) -> Iterator[list[Piece]]:
    """Round the depth up to ever finer steps. Each set bit of the result is a piece."""
    step = rounded_depth(depth)
    yield [Piece(0, step)]
    while (step := step // 2) >= min(BLOCK_DEPTHS.values()):
        total = math.ceil(depth / step) * step
        sizes = [1 << n for n in reversed(range(total.bit_length())) if total >> n & 1]
        if len(sizes) <= _MOST_PIECES:
            yield [Piece(sum(sizes[:n]), size) for n, size in enumerate(sizes)]
