"""Numbers as lists of wires. Shifting, masking and extending them takes no logic."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...hardware.netlist.graph import Range
from ...ir.types import bit_width
from .module import joined, part


@dataclass(eq=False)
class Signal:
    name: str
    width: int
    clock: int = 0
    read: int = 0  # a mask of the bits that were printed

    def bits(self) -> tuple[Bit, ...]:
        return tuple(Bit(self, n) for n in range(self.width))

    def unread(self) -> list[str]:
        left = [bit for bit in self.bits() if not self.read >> bit.place & 1]
        return [text(run) for run in _runs(left)]


class Bit(NamedTuple):
    signal: Signal | None  # None is a constant 0
    place: int = 0
    inverted: bool = False

    def __invert__(self) -> Bit:
        return Bit(self.signal, self.place, not self.inverted)


ZERO = Bit(None)
ONE = ~ZERO


@dataclass(frozen=True)
class Number:
    bits: tuple[Bit, ...]  # least significant first
    signed: bool

    @staticmethod
    def constant(value: int) -> Number:
        width = bit_width(value, value)
        return Number(tuple(ONE if value >> n & 1 else ZERO for n in range(width)), value < 0)

    @staticmethod
    def holding(limits: Range, bits: Sequence[Bit]) -> Number:
        return Number(tuple(bits[: bit_width(*limits)]), limits[0] < 0)

    @property
    def sign(self) -> Bit:
        return self.bits[-1] if self.signed else ZERO

    def low(self, width: int) -> tuple[Bit, ...]:
        """Cut or extended to a width."""
        return self.bits[:width] + (self.sign,) * (width - len(self.bits))


def text(bits: Sequence[Bit]) -> str:
    """An unsigned expression exactly as wide as the list."""
    parts = []
    for run in _runs(bits):
        signal, index, inverted = run[0]
        if signal is None:
            value = sum(bit.inverted << n for n, bit in enumerate(run))
            parts.append(f"{len(run)}'d{value}")
            continue
        width = run[-1].place - index + 1
        signal.read |= (1 << width) - 1 << index
        name = "~" * inverted + (
            signal.name if width == signal.width else part(signal.name, index, width)
        )
        parts.append(name if width == len(run) else f"{{{len(run)}{{{name}}}}}")
    return joined(parts)


def operand(bits: Sequence[Bit]) -> str:
    """As `text`, and safe behind a reduction operator."""
    printed = text(bits)
    return f"({printed})" if printed.startswith("~") else printed


def below(value: Number, limit: int) -> str:
    """`value < limit` in plain logic, which takes fewer LUTs than a carry chain."""
    bits = value.bits
    if value.signed:
        bits, limit = (*bits[:-1], ~bits[-1]), limit + (1 << len(bits) - 1)
    if not 0 < limit < 1 << len(bits):
        return f"1'b{int(limit > 0)}"
    condition = ""
    for is_set, places in itertools.groupby(range(len(bits)), key=lambda n: limit >> n & 1):
        run = [bits[n] for n in places]
        if is_set or condition:
            test = text([~run[0]]) if len(run) == 1 else ("~&" if is_set else "~|") + operand(run)
            condition = f"({test} {'||' if is_set else '&&'} {condition})" if condition else test
    return condition


def _runs(bits: Sequence[Bit]) -> list[list[Bit]]:
    """Constants, neighbouring bits of one signal, and copies of one bit."""
    runs: list[list[Bit]] = []
    for bit in bits:
        if runs and _continues(runs[-1], bit):
            runs[-1].append(bit)
        else:
            runs.append([bit])
    return runs


def _continues(run: list[Bit], bit: Bit) -> bool:
    last = run[-1]
    if bit.signal is not last.signal or bit.signal is None:
        return bit.signal is last.signal
    step = bit.place - last.place
    steady = len(run) == 1 or step == last.place - run[-2].place
    return bit.inverted == last.inverted and step in (0, 1) and steady
