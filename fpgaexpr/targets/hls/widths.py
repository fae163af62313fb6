"""The limit that Vitis HLS sets on the width of a word."""

from __future__ import annotations

WIDEST_BEAT = 4096  # bits; a wider stream is the tool's error 214-256


def split_beat(count: int, bits: int) -> list[int]:
    """Return how many of `count` elements go in each of the fewest words that hold them all."""
    most = WIDEST_BEAT // bits
    return [min(most, count - first) for first in range(0, count, most)]
