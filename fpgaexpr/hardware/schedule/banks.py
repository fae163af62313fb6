"""Spreads a ring buffer over memories with one read port each, so that no two lanes collide."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from ...device.fpga import ULTRASCALE_PLUS
from .window import Window

_LUTS_PER_BANK = 8  # its address and its write enable
_BANK_COUNTS_TRIED = 4  # of those without a collision; a larger one may have fewer phases
# A second copy of a larger ring, such as a line buffer, costs more than any rotation's logic.
_MOST_COPIED_BITS = 2048


@dataclass(frozen=True)
class Banks:
    """A cyclic partition of a ring: word `w` of the stream is in bank `w % count`.

    Where a window needs two words of one bank at once, the ring is kept several times. Each of
    `copies` lists the words that one copy supplies, counted from the window's base.
    """

    word: int  # the elements at one address of a bank
    count: int  # the banks in one copy
    stride: int  # the base is always a multiple of this many words, modulo `count`
    copies: tuple[tuple[int, ...], ...]

    @property
    def phases(self) -> int:
        """Return the number of ways in which the banks can line up with the lanes."""
        return self.count // self.stride

    def rows(self, depth: int) -> int:
        """Return the length of each bank in a ring of at least `depth` elements."""
        return max(-(-depth // (self.word * self.count)), 2)

    def used(self, copy: tuple[int, ...]) -> list[int]:
        """Return the banks of a copy that are ever read. The others need not be built."""
        residues = {word % self.stride for word in copy}
        return [bank for bank in range(self.count) if bank % self.stride in residues]

    def stored_elements(self, depth: int) -> int:
        """Return the elements stored in all copies of a ring of at least `depth` elements."""
        return sum(len(self.used(copy)) for copy in self.copies) * self.word * self.rows(depth)

    def cost(self, depth: int, bits: int) -> float:
        """Return a rough count of six-input LUTs for a ring of `depth` elements of `bits` bits."""
        read_bits = sum(map(len, self.copies)) * self.word * bits
        banks = len(self.copies) * self.count
        memory = self.stored_elements(depth) * bits / ULTRASCALE_PLUS.lut_bits
        return (
            ULTRASCALE_PLUS.multiplexer_luts(read_bits, self.phases)
            + banks * _LUTS_PER_BANK
            + memory
        )


def choose_banks(window: Window, beat: int, short_beat: int, bits: int) -> Banks:
    """Return the cheapest banks from which a window can be read in one clock.

    The writer sends `beat` elements of `bits` bits at a time, and sometimes `short_beat` if that is
    not 0. A word is the largest group of elements that every write and every move of the window
    keeps together. The count of banks is a multiple of a beat's words, so writes never collide.
    """
    moves = [window.size, *(step for _, step in window.base.terms)]
    moves += [stride for _, stride in window.jumps]
    word = math.gcd(beat, short_beat, *moves)
    words = np.unique(window.offsets // word)

    def arrange(count: int) -> Banks:
        by_bank: dict[int, list[int]] = {}
        for offset in words.tolist():
            by_bank.setdefault(offset % count, []).append(offset)
        layers = itertools.zip_longest(*by_bank.values())
        copies = tuple(tuple(w for w in layer if w is not None) for layer in layers)
        return Banks(word, count, math.gcd(count, *(move // word for move in moves)), copies)

    written = beat // word
    counts = itertools.count(-(-len(words) // written) * written, written)
    collision_free = (count for count in counts if len(np.unique(words % count)) == len(words))
    options = [arrange(count) for count in itertools.islice(collision_free, _BANK_COUNTS_TRIED)]
    if window.span * bits <= _MOST_COPIED_BITS:
        options.append(arrange(written))
    return min(options, key=lambda banks: banks.cost(window.span, bits))
