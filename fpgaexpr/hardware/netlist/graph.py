"""A word-level netlist: scalar integer expressions, each with its range, and a few kinds of cell.

A cell is a LOAD node that is named after itself and has its operands as arguments.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...ir import Array, Expr, Load, Op, Type
from ...ir.expr import const
from ...ir.intervals import Interval, result_interval
from ...ir.types import bit_width

Range = tuple[int, int]
Moment = tuple[int, float]  # a clock, and the delay within it


@dataclass(frozen=True)
class Technology:
    """What the target part allows."""

    dsp: tuple[int, int]  # the widths of a signed multiplier's ports
    levels: float | None = None  # of logic in one clock, where the clock is known
    compresses: bool = False  # whether long sums go through `compressors`
    splits_memories: bool = False  # whether deep memories are written in `memories.pieces`

    def period(self, usual: float) -> float:
        return min(usual, self.levels or usual)


@dataclass(frozen=True)
class Timing:
    reads: Mapping[Expr, int]  # the clock in which each node takes its operands, in order
    ready: Mapping[Expr, Moment]

    def settled(self, nodes: Iterable[Expr]) -> int:
        """The first clock in which all the nodes can come straight from registers."""
        return max((self.ready[n][0] + (self.ready[n][1] > 0) for n in nodes), default=0)


@dataclass(frozen=True)
class ExternalSignal:
    """A signal from outside, ready `delay` into the netlist's clock number `clock`."""

    clock: int = 0
    delay: float = 0.0


@dataclass(frozen=True, eq=False)
class Column:
    """`values[address]`. The columns of one address form one ROM, read no sooner than `clock`."""

    values: Array
    label: str
    clock: int = 0


@dataclass(frozen=True)
class LowBits:
    """As many of the operand's low bits as this node's range takes."""


@dataclass(frozen=True, eq=False)
class Operator:
    """A pipelined netlist of its own, from the ports `a` and `b` to `result`."""

    name: str
    net: Netlist
    timing: Timing
    widths: tuple[int, ...]
    result: Expr
    range: Range

    @property
    def latency(self) -> int:
        return max(self.timing.settled([self.result]), 1)


@dataclass(frozen=True)
class OperatorCall:
    operator: Operator


@dataclass(frozen=True)
class Accumulator:
    """Of (term, enable, first), and a slot if it is a memory of `slots` accumulators.

    Floats go through an operator, and start from `initial`, or else from their first term.
    """

    op: Op
    slots: int = 1
    operator: Operator | None = None
    initial: int | None = None


class Wire(NamedTuple):
    """One bit of a node or of some full adders. Without a source it is a constant."""

    source: Expr | FullAdders | None
    place: int = 0
    inverted: bool = False
    is_carry: bool = False


LOW, HIGH = Wire(None), Wire(None, 0, True)


@dataclass(frozen=True, eq=False)
class FullAdders:
    """One for each place of three rows of bits. They are no node, and so never end in a register:
    they belong in the LUTs of the chains that read them."""

    rows: tuple[list[Wire], ...] = field(default_factory=lambda: ([], [], []))


@dataclass(frozen=True)
class Chain:
    """`plain + other + carry`, where the carry enters at the first place that `other` fills."""

    plain: tuple[Wire, ...]
    other: tuple[Wire, ...]
    carry: Wire = LOW

    @property
    def wires(self) -> tuple[Wire, ...]:
        return (*self.plain, *self.other, self.carry)

    @property
    def start(self) -> int | None:
        return next((place for place, wire in enumerate(self.other) if wire != LOW), None)

    @property
    def luts(self) -> int:
        return sum(wire != LOW for wire in self.other)


Cell = ExternalSignal | Column | LowBits | OperatorCall | Accumulator | Chain


class Netlist:
    def __init__(self, technology: Technology) -> None:
        self.technology = technology
        self.ranges: dict[Expr, Range] = {}
        self.cells: dict[Expr, Cell] = {}
        self.rescalers: set[Expr] = set()  # the multipliers that no accumulation follows
        self._columns: dict[tuple[Expr, bytes], Expr] = {}

    def range(self, node: Expr) -> Range:
        return (int(node.number),) * 2 if node.op is Op.CONST else self.ranges[node]

    def bits(self, node: Expr) -> int:
        return bit_width(*self.range(node))

    def cell(self, name: str, cell: Cell, limits: Range, *operands: Expr) -> Expr:
        if limits[0] == limits[1]:
            return number(limits[0])
        if not isinstance(cell, ExternalSignal):
            name = f"{name}_{len(self.cells)}"
        node = Expr(Op.LOAD, Type.INT, operands, Load(name, (), ()))
        self.ranges[node], self.cells[node] = limits, cell
        return node

    def port(self, name: str, limits: Range, clock: int = 0, delay: float = 0.0) -> Expr:
        return self.cell(name, ExternalSignal(clock, delay), limits)

    def column(self, label: str, values: Array, address: Expr, clock: int = 0) -> Expr:
        low, high = self.range(address)
        reached = values[max(low, 0) : high + 1]
        key = address, np.asarray(reached, np.int64).tobytes()
        if key not in self._columns:
            limits = int(reached.min()), int(reached.max())
            cell = Column(values[: high + 1], label, clock)
            self._columns[key] = self.cell(label, cell, limits, address)
        return self._columns[key]

    def make(self, op: Op, *operands: Expr | int) -> Expr:
        """An operation, or something simpler where the operands' ranges decide it."""
        args = tuple(o if isinstance(o, Expr) else number(o) for o in operands)
        ranges = tuple(map(self.range, args))
        decided = _decided(op, args, ranges)
        if decided is not None:
            return decided
        node = Expr(op, Type.INT, args)
        if node not in self.ranges:
            self.ranges[node] = _result_range(op, ranges, args[0] is args[-1])
        return self.within(node, self.ranges[node])

    def within(self, node: Expr, limits: Range) -> Expr:
        """Take note of a range that was proved elsewhere."""
        low, high = self.range(node)
        low, high = max(low, limits[0]), min(high, limits[1])
        if low >= high:
            return node if node.op is Op.CONST else number(high)
        if node not in self.cells:
            self.ranges[node] = low, high
        return node


def number(value: int) -> Expr:
    return const(value, Type.INT)


def hull(ranges: Iterable[Range]) -> Range:
    ends = [end for limits in ranges for end in limits]
    return min(ends, default=0), max(ends, default=0)


def full_range(low: int, high: int) -> Range:
    """Everything that the bits of a range can hold."""
    bits = bit_width(low, high)
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if low < 0 else (0, (1 << bits) - 1)


def _decided(op: Op, args: tuple[Expr, ...], ranges: tuple[Range, ...]) -> Expr | None:
    if op in (Op.MIN, Op.MAX):
        for lesser, greater in ((0, 1), (1, 0)):
            if ranges[lesser][1] <= ranges[greater][0] or args[0] is args[1]:
                return args[lesser if op is Op.MIN else greater]
    if op is Op.SELECT:
        if ranges[0] == (0, 0) or args[1] is args[2]:
            return args[2]
        if not ranges[0][0] <= 0 <= ranges[0][1]:
            return args[1]
    if op in (Op.SHL, Op.SHR, Op.ADD, Op.SUB, Op.OR, Op.XOR) and ranges[1] == (0, 0):
        return args[0]
    if op is Op.ABS and ranges[0][0] >= 0:
        return args[0]
    if op in (Op.AND, Op.OR, Op.XOR) and all(arg.op is Op.CONST for arg in args):
        a, b = ranges[0][0], ranges[1][0]
        return number({Op.AND: a & b, Op.OR: a | b, Op.XOR: a ^ b}[op])
    if op is Op.AND:
        for kept, mask in ((0, 1), (1, 0)):
            if ranges[kept][0] >= 0 and ranges[mask] == (full_range(*ranges[kept])[1],) * 2:
                return args[kept]
    return None


@lru_cache(maxsize=1 << 16)
def _result_range(op: Op, ranges: tuple[Range, ...], squared: bool) -> Range:
    if op in (Op.SHL, Op.SHR, Op.BIT_LENGTH):  # proved never negative where it matters
        ranges = (*ranges[:-1], (max(ranges[-1][0], 0), max(ranges[-1][1], 0)))
    stand_ins = tuple(number(0 if squared else n) for n in range(len(ranges)))
    result = result_interval(Expr(op, Type.INT, stand_ins), [Interval.of(*r) for r in ranges])
    return result.low, result.high
