"""A whole `.fx` file: declarations, the formulas of each layer, and then the tables."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from textwrap import indent

import numpy as np

from ...errors import Error
from ...floats import with_functions
from ...ir import Array, Input, Layer, Program, Scan, Shape, Table, Type
from ...ir.expr import walk
from ...ir.names import Namer, table_names
from ...lowered import Encoding
from .notation import numerals
from .recurring import stage_formula

FORMAT = 1
_NUMBERS_PER_LINE = 8


def plain_text(
    program: Program, inputs: Sequence[Encoding] = (), outputs: Sequence[Encoding] = ()
) -> str:
    """The encodings say what real values the integers at the ports stand for."""
    return Document(program, inputs, outputs).text()


def float_type(program: Program) -> Type:
    """The type of all that is not an integer."""
    nodes = walk(*(with_functions(stage.value) for stage in program.stages()))
    types = {node.type for node in nodes} | {source.type for source in program.sources}
    types.discard(Type.INT)
    if len(types) > 1:
        mixed = " and ".join(sorted(type.value for type in types))
        raise Error(f"the program mixes {mixed}, and a formula file has one float format")
    return types.pop() if types else Type.REAL


class Document:
    syntax = "plain"

    def __init__(
        self, program: Program, inputs: Sequence[Encoding], outputs: Sequence[Encoding]
    ) -> None:
        self.program, self.type = program, float_type(program)
        self.encodings = {"input": inputs, "output": outputs}
        self.tables = table_names(program)
        self.namer = Namer([*program.names(), *self.tables.values()])

    def text(self) -> str:
        lines = [f"format {FORMAT}", f"syntax {self.syntax}", f"number {self.type.value}", ""]
        for n, source in enumerate(self.program.inputs):
            lines.append(self.source("input", source, **self.scaling("input", n, source.name)))
        for state in self.program.states:
            start = state.initial
            initial = (
                None
                if start is None
                else self.array(f"{state.input.name}_initial", start, state.input.type)
            )
            lines.append(self.source("state", state.input, next=state.next, initial=initial))
        lines += [*self.body(), ""]
        for n, output in enumerate(self.program.outputs):
            scaling = self.scaling("output", n, output.source)
            lines.append(
                _declare(
                    "output", output.source, output.shape, **scaling, label=_quote(output.label)
                )
            )
        for table, name in self.tables.items():
            lines += ["", _table(name, table)]
        return "\n".join([*lines, ""])

    def body(self) -> Iterator[str]:
        return self.nodes(self.program)

    def nodes(self, program: Program) -> Iterator[str]:
        shapes = {name: value.shape for name, value in program.values.items()}
        layer = None
        for node in program.nodes:
            if node.layer != layer:
                layer = node.layer
                yield from ["", layer_heading(layer)]
            if isinstance(node, Scan):
                yield from self.scan(node)
            else:
                yield stage_formula(node, self.tables, shapes)

    def scan(self, scan: Scan) -> Iterator[str]:
        step = scan.step
        lines = [
            self.source("input", source, of=name)
            for source, name in zip(step.inputs, scan.sequences, strict=True)
        ]
        for state, first, last in zip(step.states, scan.initial, scan.finals, strict=True):
            lines.append(self.source("state", state.input, of=first, next=state.next, into=last))
        lines += [*self.nodes(step), ""]
        for output, name in zip(step.outputs, scan.results, strict=True):
            lines.append(_declare("output", output.source, output.shape, into=name))
        order = "backward" if scan.reverse else "forward"
        yield _declare("scan", self.namer.fresh("steps"), (scan.length,), order=order)
        yield indent("\n".join(lines), "    ")
        yield "end"

    def source(self, keyword: str, source: Input, **settings: str | None) -> str:
        if source.low is not None and source.high is not None:
            settings["low"] = self.array(f"{source.name}_low", source.low, Type.INT)
            settings["high"] = self.array(f"{source.name}_high", source.high, Type.INT)
        return _declare(keyword, source.name, source.shape, **settings, label=_quote(source.label))

    def scaling(self, port: str, n: int, name: str) -> dict[str, str]:
        if not self.encodings[port] or not self.encodings[port][n].is_integer:
            return {}
        encoding = self.encodings[port][n]
        return {
            "scale": self.array(f"{name}_scale", encoding.scale, Type.REAL),
            "zero": self.array(f"{name}_zero", encoding.zero_point, Type.INT),
        }

    def array(self, hint: str, values: Array, type: Type) -> str:
        """A setting's value: a number, or the name of a new table."""
        data = np.asarray(values, type.dtype)
        if np.all(data == data.flat[0]):
            return numerals(data.flat[:1], type)[0]
        name = self.namer.fresh(hint)
        self.tables[Table(name, data, type)] = name
        return name


def layer_heading(layer: Layer) -> str:
    return _declare(
        "layer", json.dumps(layer.name), (), kind=_quote(layer.kind), line=_quote(layer.line)
    )


def _quote(text: str) -> str | None:
    return json.dumps(text) if text else None


def _declare(keyword: str, name: str, shape: Shape, /, **settings: str | None) -> str:
    given = "".join(f" {key}={value}" for key, value in settings.items() if value is not None)
    return f"{keyword} {name}{list(shape) or ''}{given}"


def _table(name: str, table: Table) -> str:
    """Each row starts a line."""
    texts = numerals(table.data, table.type)
    head = _declare("table", name, table.shape)
    if len(texts) <= _NUMBERS_PER_LINE and table.data.ndim < 2:
        return f"{head} {{ {' '.join(texts)} }}"
    row = table.shape[-1]
    lines = [
        " ".join(texts[start + at : start + min(at + _NUMBERS_PER_LINE, row)])
        for start in range(0, len(texts), row)
        for at in range(0, row, _NUMBERS_PER_LINE)
    ]
    return "\n  ".join([f"{head} {{", *lines]) + "\n}"
