"""Numbers as lists of wires, so that shifting, masking and extending them takes no logic.

The datapath works on these, and turns them into Verilog only where an operator reads them.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...hardware.netlist.graph import Range
from ...ir.types import bit_width
from .signals import Expression
from .syntax import concatenation, part_select


@dataclass(eq=False)
class PipelineSignal:
    """A wire or register of a datapath, whose value belongs to one clock of the pipeline."""

    name: str
    width: int
    clock: int
    read_mask: int = 0  # has a 1 for each bit that `render` has printed

    @property
    def bits(self) -> Bits:
        return tuple(Bit(self, n) for n in range(self.width))

    def unread(self) -> list[Expression]:
        """Return the slices of this signal that no printed logic reads."""
        bits = [bit for bit in self.bits if not self.read_mask >> bit.position & 1]
        return [as_expression(run) for run in _runs(bits)]


class Bit(NamedTuple):
    """One bit of a signal, or a constant 0 if there is no signal. Either may be inverted."""

    signal: PipelineSignal | None
    position: int = 0
    inverted: bool = False

    def __invert__(self) -> Bit:
        return Bit(self.signal, self.position, not self.inverted)


Bits = tuple[Bit, ...]  # least significant first
ZERO = Bit(None)
ONE = ~ZERO


@dataclass(frozen=True)
class Number:
    """An integer on a list of wires: in two's complement if it is `signed`."""

    bits: Bits
    signed: bool

    @staticmethod
    def constant(value: int) -> Number:
        width = bit_width(value, value)
        return Number(tuple(ONE if value >> n & 1 else ZERO for n in range(width)), value < 0)

    @staticmethod
    def in_range(limits: Range, bits: Bits) -> Number:
        """Return a number that is known to lie within `limits`, on the low bits that it needs."""
        return Number(bits[: bit_width(*limits)], limits[0] < 0)

    @property
    def sign(self) -> Bit:
        return self.bits[-1] if self.signed else ZERO

    def resize(self, width: int) -> Bits:
        """Return exactly `width` bits, by dropping high bits or by repeating the sign."""
        return self.bits[:width] + (self.sign,) * (width - len(self.bits))

    def expression(self, width: int) -> Expression:
        """Return the number, resized to `width` bits, as an expression for control logic."""
        return as_expression(self.resize(width))


def render(bits: Sequence[Bit]) -> str:
    """Return unsigned Verilog that is exactly as wide as the list, and mark its bits as read."""
    parts = []
    for run in _runs(bits):
        signal, low, inverted = run[0]
        if signal is None:
            value = sum(1 << n for n, bit in enumerate(run) if bit == ONE)
            parts.append(f"{len(run)}'d{value}")
            continue
        width = run[-1].position - low + 1
        signal.read_mask |= ((1 << width) - 1) << low
        text = signal.name if width == signal.width else part_select(signal.name, low, width)
        if inverted:
            text = f"~{text}"
        parts.append(text if width == len(run) else f"{{{len(run)}{{{text}}}}}")
    return concatenation(parts)


def render_primary(bits: Sequence[Bit]) -> str:
    """Render bits so that they can follow a unary operator, which a bare `~` cannot."""
    text = render(bits)
    return f"({text})" if text.startswith("~") else text


def as_expression(bits: Sequence[Bit]) -> Expression:
    """Render bits as an expression that knows its width."""
    text = render(bits)
    return Expression(text, len(bits), operator="!" if text.startswith("~") else "")


def less_than_constant(value: Number, limit: int) -> str:
    """Return `value < limit` as ANDs and ORs, which take fewer LUTs than a carry chain.

    The condition grows from the least significant bit, by runs of equal bits in the limit. Over a
    run of ones, the value is less if it has any zero there, or else if its lower bits are less.
    Over a run of zeros, it is less only if it is all zeros there and its lower bits are less.
    """
    bits = value.bits
    if value.signed:  # adding half the range to both sides makes the comparison unsigned
        bits, limit = (*bits[:-1], ~bits[-1]), limit + (1 << (len(bits) - 1))
    if not 0 < limit < 1 << len(bits):
        return "1'b1" if limit > 0 else "1'b0"
    condition = ""
    for is_set, positions in itertools.groupby(range(len(bits)), key=lambda n: limit >> n & 1):
        run = [bits[n] for n in positions]
        if is_set or condition:  # the limit's trailing zeros decide nothing
            reduction, joiner = ("~&", "||") if is_set else ("~|", "&&")
            test = render([~run[0]]) if len(run) == 1 else reduction + render_primary(run)
            condition = f"({test} {joiner} {condition})" if condition else test
    return condition


def _runs(bits: Sequence[Bit]) -> list[list[Bit]]:
    """Group bits into runs that each print as one literal, one slice or one replication."""
    runs: list[list[Bit]] = []
    for bit in bits:
        if runs and _continues(runs[-1], bit):
            runs[-1].append(bit)
        else:
            runs.append([bit])
    return runs


def _continues(run: list[Bit], bit: Bit) -> bool:
    """Return whether a bit extends a run of constants, of neighbouring bits, or of one bit."""
    last = run[-1]
    if bit.signal is not last.signal or bit.signal is None:
        return bit.signal is last.signal
    stride = bit.position - last.position
    is_steady = len(run) == 1 or stride == last.position - run[-2].position
    return bit.inverted == last.inverted and stride in (0, 1) and is_steady
