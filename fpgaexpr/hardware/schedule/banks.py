"""Spread a ring buffer over memories with one read port each, so that no two lanes collide."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from .window import Window

_MUX_INPUTS_PER_LUT = 3
_LUTS_PER_BANK = 8  # its address and its write enable
_BITS_PER_LUT = 64


@dataclass(frozen=True)
class Banks:
    """Word `w` of the stream is in bank `w % count`. Each of `copies` is a full set of banks, and
    lists the words that it supplies, counted from the window's base."""

    word: int  # elements
    count: int
    stride: int  # the base is always a multiple of this many words, modulo `count`
    copies: tuple[tuple[int, ...], ...]

    @property
    def phases(self) -> int:
        """The ways in which the banks can line up with the lanes."""
        return self.count // self.stride

    def rows(self, depth: int) -> int:
        """The length of each bank in a ring of at least `depth` elements."""
        return max(-(-depth // (self.word * self.count)), 2)

    def used(self, copy: tuple[int, ...]) -> list[int]:
        residues = {word % self.stride for word in copy}
        return [bank for bank in range(self.count) if bank % self.stride in residues]

    def elements(self, depth: int) -> int:
        return sum(len(self.used(copy)) for copy in self.copies) * self.word * self.rows(depth)

    def cost(self, depth: int, bits: int) -> float:
        """In LUTs, roughly."""
        muxes = sum(map(len, self.copies)) * self.word * bits * (self.phases - 1)
        banks = len(self.copies) * self.count
        memory = self.elements(depth) * bits / _BITS_PER_LUT
        return muxes / _MUX_INPUTS_PER_LUT + banks * _LUTS_PER_BANK + memory


def choose_banks(window: Window, beat: int, short_beat: int, bits: int) -> Banks:
    """For a source that writes `beat` neighbouring elements at a time, or sometimes fewer."""
    moves = [window.size, *(step for _, step in window.base.terms)]
    moves += [stride for _, stride in window.jumps]
    word = math.gcd(beat, short_beat, *moves)
    words = np.unique(window.offsets // word)

    def arranged(count: int) -> Banks:
        by_bank: dict[int, list[int]] = {}
        for offset in words.tolist():
            by_bank.setdefault(offset % count, []).append(offset)
        layers = itertools.zip_longest(*by_bank.values())
        copies = tuple(tuple(w for w in layer if w is not None) for layer in layers)
        return Banks(word, count, math.gcd(count, *(move // word for move in moves)), copies)

    written = beat // word
    counts = itertools.count(-(-len(words) // written) * written, written)
    apart = (count for count in counts if len(np.unique(words % count)) == len(words))
    options = [arranged(count) for count in itertools.islice(apart, 4)]
    # A second copy of a line buffer costs more block RAM than any rotation costs logic.
    if window.span * bits <= 2048:
        options.append(arranged(written))
    return min(options, key=lambda banks: banks.cost(window.span, bits))
