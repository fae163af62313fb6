"""The translation unit, with the types and the pragmas that only HLS has."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np

from ...device.cpu import HOST
from ...hardware.netlist.graph import full_range
from ...ir import Array, Program, Type
from ...ir.names import identifier
from ...ir.types import bit_width
from ...passes.layout import Order
from ..c.emit.expressions import Code
from ..c.emit.text import WIDTH, Text, call
from ..c.emit.unit import TranslationUnit
from ..c.plan.types import FLOATS, Range, Scalar, narrowest_type
from ..manifest import ArrayProbe
from .roms import HlsRom, RomShape


@dataclass(frozen=True)
class Element:
    """The type of a stored number: `name` in the C++, and `scalar` in arithmetic."""

    name: str
    scalar: Scalar
    bits: int
    exact: str = ""  # if `name` is a typedef, the `ap_int` that it stands for in synthesis

    def code(self, text: str) -> Code:
        """Return the code for a stored number. An integer must be cast before any arithmetic.

        That is because an `ap_int` drops the bits that are shifted out of it.
        """
        return Code(text, None if self.scalar.limits else self.scalar)


@dataclass(frozen=True, eq=False)
class UnitSettings:
    """What a plan fixes about its translation unit."""

    name: str  # the prefix of every symbol
    orders: Mapping[str, Order]  # of the values that have a debug tap
    splits_memories: bool  # whether deep tables are written in `memories.pieces`

    def element(self, held: Range | Type) -> Element:
        """Return the type that stores a range of integers, or a type of float."""
        if isinstance(held, Type):
            scalar = FLOATS[held]
            return Element("float" if held is Type.FLOAT32 else "double", scalar, 8 * scalar.size)
        scalar, bits = narrowest_type(full_range(*held)), bit_width(*held)
        if scalar.size > 8:
            return Element(f"{self.name}_{scalar.dtype}_t", scalar, 8 * scalar.size)
        kind = "int" if held[0] < 0 else "uint"
        return Element(f"{self.name}_{kind}{bits}_t", scalar, bits, f"ap_{kind}<{bits}>")


class HlsUnit(TranslationUnit):
    """The C++ file that is being printed, with the typedefs and debug taps that it has so far."""

    def __init__(self, settings: UnitSettings, program: Program) -> None:
        super().__init__(settings.name, HOST, program)  # HLS computes in the host's types
        self.settings = settings
        self.widths: dict[str, tuple[str, str]] = {}  # each typedef's exact and plain types
        self.probes: list[ArrayProbe] = []

    def declare(self, element: Element) -> Element:
        """Make sure that the file defines an element's type, and return the element."""
        plain = self.type_name(element.scalar)
        if element.exact:
            self.widths[element.name] = element.exact, plain
        return element

    def element(self, held: Range | Type) -> Element:
        """Declare and return the type that stores a range of integers, or a type of float."""
        return self.declare(self.settings.element(held))

    def counter(self, most: int) -> str:
        """Return the name of the narrowest C type that counts up to `most`."""
        return self.type_name(narrowest_type((0, most)))

    def rom(self, text: Text, hint: str, words: Array, type: Type = Type.INT) -> HlsRom:
        """Print a table with a row for each address and a column for each lane.

        The columns are reshaped into one wide word, so that all the lanes share a memory and its
        address.
        """
        shape = RomShape.of(words, type, self.settings.splits_memories)
        padded = np.pad(words, [(0, 0), (0, -words.shape[1] % shape.columns)])
        symbols = []
        for piece in shape.pieces:
            symbols.append(f"{self.name}_{self._namer.fresh(identifier(hint), '_table')}")
            own = padded[piece.start : piece.start + piece.depth]
            self._table(text, symbols[-1], np.split(own, shape.groups, 1), shape.scalar)
        return HlsRom(shape, symbols)

    def _table(self, text: Text, symbol: str, groups: Sequence[Array], scalar: Scalar) -> None:
        """Print one piece of a table, with its pragmas.

        Its type is a plain one, since a compiler takes minutes over a large array of `ap_int`.
        """
        (rows, columns), is_grouped = groups[0].shape, len(groups) > 1
        extents = f"[{len(groups)}][{rows}][{columns}]" if is_grouped else f"[{rows}][{columns}]"
        text.line(f"static const {self.type_name(scalar)} {symbol}{extents} = {{")
        for words in groups:
            listed = ["\n     ".join(map(str.strip, self.rows(word, scalar))) for word in words]
            braced = [f"{{{word.removesuffix(',')}}}," for word in listed]
            step = max((WIDTH - 8) // (max(map(len, braced)) + 1), 1)
            lines = [f"    {' '.join(braced[i : i + step])}" for i in range(0, rows, step)]
            text.lines(["{", *lines, "},"] if is_grouped else lines)
        text.line("};")
        if rows > 1 and is_grouped:
            text.line(partition(symbol, 1))
        if columns > 1:
            text.line(reshape(symbol, 3 if is_grouped else 2) if rows > 1 else partition(symbol))

    def function(
        self,
        heading: Sequence[str],
        symbol: str,
        parameters: Iterable[str],
        body: Text,
        inlined: bool = False,
    ) -> None:
        """Add a function to the file, below the comment `heading`."""
        self.body.lines([*heading, *call(f"static void {symbol}", parameters), "{"])
        self.body.line("#pragma HLS INLINE" if inlined else "#pragma HLS INLINE off")
        lines = str(body).splitlines()
        self.body.lines([*(line if line[0] == "#" else f"    {line}" for line in lines), "}", ""])

    def probe(
        self,
        value: str,
        array: str,
        scalar: Scalar,
        extents: Sequence[int],
        run: int,
        omitted: Sequence[int] = (),
    ) -> list[str]:
        """Register a debug tap on a value, and return the line that shows it `array` in simulation.

        All that the tap sees in one inference makes an array of `extents`, in which each row has
        `run` real elements and then padding. The elements at `omitted` are never computed.
        """
        if value not in self.settings.orders:
            return []
        order = self.settings.orders[value]
        self.probes.append(
            ArrayProbe(
                name=value,
                dtype=scalar.dtype,
                extents=tuple(extents),
                starts=(0, 0),
                sizes=(math.prod(order.shape) // run, run),
                shape=order.shape,
                axes=order.axes,
                omitted=tuple(omitted),
            )
        )
        number = len(self.probes) - 1
        return [f"{self.name.upper()}_PROBE({number}, {self.type_name(scalar)}, {array});"]


def partition(array: str, dimension: int = 0) -> str:
    """Return the pragma that splits an array along a dimension, from 1, or into registers."""
    return f"#pragma HLS ARRAY_PARTITION variable={array} type=complete dim={dimension}"


def reshape(array: str, dimension: int) -> str:
    """Return the pragma that joins the elements along a dimension, from 1, into one word."""
    return f"#pragma HLS ARRAY_RESHAPE variable={array} type=complete dim={dimension}"


@contextmanager
def pipelined_loop(text: Text, steps: int, clocks: int = 1, alone: bool = True) -> Iterator[None]:
    """Open a pipelined loop over `step`, with an initiation interval of `clocks`.

    If it is `alone` in its function and has one step, the function itself is the pipeline.
    """
    loop = f"for (int step = 0; step < {steps}; step++)"
    with nullcontext() if alone and steps == 1 else text.block(loop):
        # Flushable, since a pipeline that stalls outright holds back what others wait for.
        text.line(f"#pragma HLS PIPELINE II={clocks} style=flp")
        yield


@contextmanager
def unrolled_loops(text: Text, counts: Iterable[tuple[str, int]]) -> Iterator[None]:
    """Open an unrolled loop for each variable that takes more than one value."""
    with ExitStack() as stack:
        for variable, count in counts:
            if count > 1:
                stack.enter_context(text.loops([(variable, count)]))
                text.line("#pragma HLS UNROLL")
        yield


@contextmanager
def conditional_block(text: Text, conditions: Sequence[str]) -> Iterator[None]:
    """Open a block that runs if all the conditions hold. With none, open nothing."""
    with text.block(f"if ({' && '.join(conditions)})") if conditions else nullcontext():
        yield
