"""One translation unit: its names, its types, its tables and the helpers that it needs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ....errors import Error
from ....ir import Array, Program, Table, Type
from ....ir.names import Namer, identifier, table_names
from ..plan.nest import Dot
from ..plan.types import (
    FLOAT32,
    FLOAT64,
    FLOAT80,
    FLOAT128,
    INT32,
    INT64,
    INT128,
    Scalar,
    narrowest,
)
from .ports import Port
from .rendering import macros
from .text import WIDTH, Text

_LARGEST_AVR_ARRAY = 32767


class TranslationUnit:
    """`name` is the prefix of every symbol."""

    def __init__(self, name: str, cpu: str, program: Program) -> None:
        self.name, self.cpu = name, cpu
        self.table_names = table_names(program)
        self.dots: dict[Dot, str] = {}
        self.helpers: dict[str, str] = {}  # each after those that it uses
        self.body = Text()
        self.scalars: set[Scalar] = set()
        self.defined: list[str] = []  # the symbols of tables and functions, in order
        self.table_bytes = 0
        self.code_bytes = 0  # an estimate
        self._tables: dict[Table, tuple[str, Scalar]] = {}
        self._namer = Namer()

    @property
    def word(self) -> int:
        """The bytes of the narrowest type to compute in."""
        return 2 if self.cpu == "avr" else 4

    @property
    def linkage(self) -> str:
        """What a stage's definition starts with."""
        return self.helper("stage")

    def type_name(self, scalar: Scalar) -> str:
        self.scalars.add(scalar)
        if scalar is INT128 and self.cpu not in ("host", "hls"):
            raise Error(
                f"the design needs integers of more than 64 bits, which {self.cpu} does not have",
                help="loosen the accuracy goal, or use --number int16",
            )
        named = {FLOAT32: "float", FLOAT64: "double", FLOAT80: "long double"}
        own = scalar in (FLOAT128, INT128)
        return named.get(scalar) or f"{f'{self.name}_' if own else ''}{scalar.dtype}_t"

    def helper(self, kind: str, scalar: Scalar | None = None, **details: Any) -> str:
        """The name of a function or macro from helpers.c.j2, which is then part of the unit."""
        parts = [self.name, kind, *map(str, details.values()), *([scalar.dtype] if scalar else [])]
        symbol = "_".join(parts) if scalar else "_".join(parts).upper()
        if symbol not in self.helpers:
            typed = [scalar, self.type_name(scalar)] if scalar else []
            text = getattr(macros(), kind)(self, symbol, *typed, **details)
            self.helpers[symbol] = text.strip()
        return symbol

    def literal(self, value: int | float, scalar: Scalar) -> str:
        if isinstance(value, int) and scalar.limits:
            if not narrowest((value, value)).size <= 8 or (scalar is INT128 and value >> 63 > 0):
                high, low = self.literal(value >> 62, scalar), value & (1 << 62) - 1
                return f"(({self.type_name(scalar)}){high} * {1 << 62} + {low})"
            lowest = {-(1 << 31): INT32, -(1 << 63): INT64}.get(value)
            return (
                f"{lowest.dtype.upper()}_MIN" if lowest else f"{value}{'u' * (not scalar.signed)}"
            )
        if not math.isfinite(value):
            special = self.helper("nan" if math.isnan(value) else "infinity")
            return f"{'-' * (value < 0)}({self.type_name(scalar)}){special}"
        if scalar is FLOAT32:
            return f"{np.float32(value)!s}f"
        # Constants of the wide formats are doubles, and a suffix would make them other numbers.
        return f"{'' if scalar is FLOAT64 else f'({self.type_name(scalar)})'}{float(value)!r}"

    def read(self, table: Table, position: str) -> tuple[str, Scalar]:
        """An element of a table, and its type."""
        if table not in self._tables:
            if table.type is Type.INT:
                scalar = narrowest((int(table.data.min()), int(table.data.max())))
            else:
                scalar = FLOAT32 if table.type is Type.FLOAT32 else FLOAT64
            self._tables[table] = self.define(table.name, table.data, scalar), scalar
        symbol, scalar = self._tables[table]
        return self._element(symbol, scalar, position), scalar

    def vectors(self, port: Port, rows: Array) -> str:
        """Element `i` of row `row` of a port's test vectors. Wide floats are rounded to doubles."""
        scalar = port.scalar if port.scalar.size <= 8 else FLOAT64
        with np.errstate(over="ignore"):
            symbol = self.define(port.name, rows.astype(scalar.dtype), scalar)
        return self._element(symbol, scalar, f"{port.count} * row + i")

    def _element(self, symbol: str, scalar: Scalar, position: str) -> str:
        if self.cpu == "avr":
            return f"{self.helper('read', scalar)}(&{symbol}[{position}])"
        return f"{symbol}[{position}]"

    def packed(self, table: Table, scalar: Scalar, alignment: int) -> str:
        """The name of a table that a dot product reads."""
        if table not in self._tables or self._tables[table][1] != scalar:
            aligned = self.helper("aligned", to=alignment)
            self._tables[table] = self.define(table.name, table.data, scalar, aligned), scalar
        return self._tables[table][0]

    def define(self, hint: str, data: Array, scalar: Scalar, attribute: str = "") -> str:
        """Print a constant array, ahead of the function that is being written."""
        symbol = f"{self.name}_{self._namer.fresh(identifier(hint), '_table')}"
        self.defined.append(symbol)
        self.table_bytes += data.size * scalar.size
        if self.cpu == "avr":
            attribute = self.helper("flash")
            if data.size * scalar.size > _LARGEST_AVR_ARRAY or self.table_bytes >= 1 << 16:
                raise Error(
                    f"the table {hint!r} is beyond what an AVR's 16-bit pointers reach: "
                    "32 kB for one table and 64 kB for all",
                    help="use --number int8, a smaller model, or a 32-bit --cpu",
                )
        declaration = f"static const {self.type_name(scalar)} {symbol}[{data.size}]"
        self.body.line(f"{declaration} {attribute}".rstrip() + " = {")
        self.body.lines(self.rows(data, scalar))
        self.body.lines(["};", ""])
        return symbol

    def rows(self, data: Array, scalar: Scalar) -> list[str]:
        """The lines of an array's initialiser."""
        values = data.ravel().tolist()
        if scalar.limits and scalar.size < 4:
            items = list(map(str, values))
        else:
            items = [self.literal(value, scalar) for value in values]
        step = max((WIDTH - 4) // (max(map(len, items)) + 2), 1)
        return [f"    {', '.join(items[i : i + step])}," for i in range(0, len(items), step)]
