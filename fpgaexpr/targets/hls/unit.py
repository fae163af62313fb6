"""The translation unit, with the types and the pragmas that only HLS has."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np

from ...hardware.netlist.graph import full_range
from ...ir import Array, Program, Type
from ...ir.names import Namer, identifier
from ...ir.types import bit_width
from ...passes.layout import Order
from ..c.emit.expressions import Code
from ..c.emit.text import WIDTH, Text, call
from ..c.emit.unit import TranslationUnit
from ..c.plan.types import FLOATS, Range, Scalar, narrowest
from ..manifest import ArrayProbe
from .roms import HlsRom, RomShape


@dataclass(frozen=True)
class Element:
    """The type of a stored number. `name` is an `ap_int` of `bits`, or else `scalar`."""

    name: str
    scalar: Scalar
    bits: int

    def code(self, text: str) -> Code:
        """Arithmetic is C's, since an `ap_int` drops what is shifted out of it."""
        return Code(text, None if self.scalar.limits else self.scalar)


class HlsUnit(TranslationUnit):
    """`orders` has the values that a probe can see."""

    def __init__(
        self, name: str, program: Program, orders: Mapping[str, Order], splits_memories: bool
    ) -> None:
        super().__init__(name, "hls", program)
        self.orders, self.splits_memories = orders, splits_memories
        self.namer = Namer(program.names())
        self.widths: dict[str, tuple[str, str]] = {}  # each typedef's exact and plain types
        self.probes: list[ArrayProbe] = []

    def element(self, held: Range | Type) -> Element:
        scalar = FLOATS[held] if isinstance(held, Type) else narrowest(full_range(*held))
        if isinstance(held, Type) or scalar.size > 8:
            return Element(self.type_name(scalar), scalar, 8 * scalar.size)
        kind, bits = "int" if held[0] < 0 else "uint", bit_width(*held)
        name = f"{self.name}_{kind}{bits}_t"
        self.widths[name] = f"ap_{kind}<{bits}>", self.type_name(scalar)
        return Element(name, scalar, bits)

    def counter(self, most: int) -> str:
        return self.type_name(narrowest((0, most)))

    def rom(self, text: Text, hint: str, words: Array, type: Type = Type.INT) -> HlsRom:
        """Print a table with a row for each address and a column for each lane. The columns are
        reshaped into one wide word, so that all the lanes share a memory and its address."""
        shape = RomShape.of(words, type, self.splits_memories)
        padded = np.pad(words, [(0, 0), (0, -words.shape[1] % shape.columns)])
        symbols = []
        for piece in shape.pieces:
            symbols.append(f"{self.name}_{self._namer.fresh(identifier(hint), '_table')}")
            own = padded[piece.start : piece.start + piece.depth]
            self._table(text, symbols[-1], np.split(own, shape.groups, 1), shape.scalar)
        return HlsRom(shape, symbols)

    def _table(self, text: Text, symbol: str, groups: Sequence[Array], scalar: Scalar) -> None:
        """Its type is plain, since a compiler takes minutes over a large array of `ap_int`."""
        (rows, columns), is_grouped = groups[0].shape, len(groups) > 1
        extents = f"[{len(groups)}]" * is_grouped + f"[{rows}][{columns}]"
        text.line(f"static const {self.type_name(scalar)} {symbol}{extents} = {{")
        for words in groups:
            listed = ["\n     ".join(map(str.strip, self.rows(word, scalar))) for word in words]
            braced = [f"{{{word.removesuffix(',')}}}," for word in listed]
            step = max((WIDTH - 8) // (max(map(len, braced)) + 1), 1)
            lines = [f"    {' '.join(braced[i : i + step])}" for i in range(0, rows, step)]
            text.lines(["{", *lines, "},"] if is_grouped else lines)
        text.line("};")
        if rows == 1:
            text.lines([partition(symbol)] * (columns > 1))
        else:
            text.lines([partition(symbol, 1)] * is_grouped)
            text.lines([reshape(symbol, 2 + is_grouped)] * (columns > 1))

    def function(
        self,
        heading: Sequence[str],
        symbol: str,
        parameters: Iterable[str],
        body: Text,
        inlined: bool = False,
    ) -> None:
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
        """Show part of a value. All its parts make rows of `extents`, with `run` real elements."""
        if value not in self.orders:
            return []
        order = self.orders[value]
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
    """Split an array along a dimension, counted from 1, or into registers."""
    return f"#pragma HLS ARRAY_PARTITION variable={array} type=complete dim={dimension}"


def reshape(array: str, dimension: int) -> str:
    """Join the elements along a dimension, counted from 1, into one word."""
    return f"#pragma HLS ARRAY_RESHAPE variable={array} type=complete dim={dimension}"


@contextmanager
def pipelined(text: Text, steps: int, clocks: int = 1, alone: bool = True) -> Iterator[None]:
    """A loop that starts a `step` every so many clocks. If it is `alone` in its function and has
    one step, the function itself is the pipeline."""
    loop = f"for (int step = 0; step < {steps}; step++)"
    with nullcontext() if alone and steps == 1 else text.block(loop):
        # Flushable, since a pipeline that stalls whole holds back results that others wait for.
        text.line(f"#pragma HLS PIPELINE II={clocks} style=flp")
        yield


@contextmanager
def unrolled(text: Text, counts: Iterable[tuple[str, int]]) -> Iterator[None]:
    with ExitStack() as stack:
        for variable, count in counts:
            if count > 1:
                stack.enter_context(text.loops([(variable, count)]))
                text.line("#pragma HLS UNROLL")
        yield


@contextmanager
def when(text: Text, conditions: Sequence[str]) -> Iterator[None]:
    with text.block(f"if ({' && '.join(conditions)})") if conditions else nullcontext():
        yield
