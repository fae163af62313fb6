"""Memories, and the pieces in which a deep one is written.

For AMD's 7 series, Vivado rounds the depth of a memory up to a power of two. That can nearly
double its block RAMs, so a deep memory is written as a few pieces whose depths are powers of two.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

# The depth of an 18-kilobit block RAM, by its width.
BLOCK_DEPTHS = {1: 16384, 2: 8192, 4: 4096, 9: 2048, 18: 1024, 36: 512}
_MOST_PIECES = 4  # that one LUT can choose between


@dataclass(frozen=True)
class Memory:
    """A RAM or a ROM of `depth` words of `width` bits."""

    depth: int
    width: int
    writable: bool
    readers: int = 1
    variety: tuple[float, float] = 1, 1  # the share that needs LUTs: four-input, and six-input

    def as_written(self, is_split: bool) -> list[Memory]:
        """Return the memory's pieces if a back end splits it, and otherwise the memory itself."""
        split = split_memory(self.depth, self.width) if is_split else []
        return [replace(self, depth=piece.depth) for piece in split] if len(split) > 1 else [self]


@dataclass(frozen=True)
class Piece:
    """The `depth` rows of a memory from `start`, which is a multiple of `depth`.

    Each piece is smaller than the one before. So an address lies in the first piece for which its
    bit number `address_bits` is 0, or else in the last piece.
    """

    start: int
    depth: int

    @property
    def address_bits(self) -> int:
        return self.depth.bit_length() - 1


def _next_power_of_two(depth: int) -> int:
    return 1 << (depth - 1).bit_length()


def vivado_blocks(depth: int, width: int) -> int:
    """Return the block RAMs that Vivado takes for one memory on a 7-series part."""
    return min(
        math.ceil(_next_power_of_two(depth) / rows) * math.ceil(width / bits)
        for bits, rows in BLOCK_DEPTHS.items()
    )


def split_memory(depth: int, width: int) -> list[Piece]:
    """Return the fewest pieces that take the fewest block RAMs. One piece is the whole memory."""
    return min(_splits(depth), key=lambda split: sum(vivado_blocks(p.depth, width) for p in split))


def _splits(depth: int) -> Iterator[list[Piece]]:
    """Yield ever finer splits. Each rounds the depth up, and has a piece for each set bit."""
    step = _next_power_of_two(depth)
    yield [Piece(0, step)]
    while step > min(BLOCK_DEPTHS.values()):
        step //= 2
        total = math.ceil(depth / step) * step
        sizes = [1 << n for n in reversed(range(total.bit_length())) if total >> n & 1]
        if len(sizes) <= _MOST_PIECES:
            yield [Piece(sum(sizes[:n]), size) for n, size in enumerate(sizes)]
