"""Writes a complete `.fx` file: declarations, the formulas of each layer, and then the tables."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from textwrap import indent

import numpy as np

from ...errors import Error
from ...floats import recognise_functions
from ...ir import Array, Input, Layer, Program, Scan, Shape, Table, Type
from ...ir.expr import walk
from ...ir.names import Namer, table_names
from ...lowered import Encoding
from .notation import numerals
from .recurring import stage_formula

FORMAT = 1  # the version of the language
_NUMBERS_PER_LINE = 8


def plain_text(
    program: Program, inputs: Sequence[Encoding] = (), outputs: Sequence[Encoding] = ()
) -> str:
    """Return an `.fx` file with one indexed formula a stage.

    The encodings say what real values the integers at the ports stand for.
    """
    return Document(program, inputs, outputs).text()


def float_type(program: Program) -> Type:
    """Return the program's one float type, or REAL if it has only integers."""
    nodes = walk(*(recognise_functions(stage.value) for stage in program.stages()))
    types = {node.type for node in nodes} | {source.type for source in program.sources}
    types.discard(Type.INT)
    if len(types) > 1:
        mixed = " and ".join(sorted(type.value for type in types))
        raise Error(f"the program mixes {mixed}, and a formula file has one float format")
    return types.pop() if types else Type.REAL


class Document:
    """The writer of an `.fx` file. A subclass may write the formulas in another way."""

    syntax = "plain"

    def __init__(
        self, program: Program, inputs: Sequence[Encoding], outputs: Sequence[Encoding]
    ) -> None:
        self.program, self.type = program, float_type(program)
        self.encodings = {"input": inputs, "output": outputs}
        self.tables = table_names(program)
        self.namer = Namer([*program.names(), *self.tables.values()])

    def text(self) -> str:
        """Return the file. Its tables come last, since the declarations may add some."""
        lines = [f"format {FORMAT}", f"syntax {self.syntax}", f"number {self.type.value}", ""]
        for n, source in enumerate(self.program.inputs):
            lines.append(self.source("input", source, **self.scaling("input", n, source.name)))
        for state in self.program.states:
            source, initial = state.input, None
            if state.initial is not None:
                initial = self.array(f"{source.name}_initial", state.initial, source.type)
            lines.append(self.source("state", source, next=state.next, initial=initial))
        lines += [*self.body(), ""]
        for n, output in enumerate(self.program.outputs):
            scaling, label = self.scaling("output", n, output.source), _quote(output.label)
            lines.append(_declare("output", output.source, output.shape, **scaling, label=label))
        for table, name in self.tables.items():
            lines += ["", _table(name, table)]
        return "\n".join([*lines, ""])

    def body(self) -> Iterator[str]:
        """Yield the lines between the declarations of the inputs and those of the outputs."""
        return self.nodes(self.program)

    def nodes(self, program: Program) -> Iterator[str]:
        """Yield the formulas of a program or of a scan's step, under their layers' headings."""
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
        """Yield a scan's block, whose ports say which outer values they come from and go into."""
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
        """Return the declaration of an input or a state, with its integer limits if it has any."""
        if source.low is not None and source.high is not None:
            settings["low"] = self.array(f"{source.name}_low", source.low, Type.INT)
            settings["high"] = self.array(f"{source.name}_high", source.high, Type.INT)
        return _declare(keyword, source.name, source.shape, **settings, label=_quote(source.label))

    def scaling(self, port: str, n: int, name: str) -> dict[str, str]:
        """Return the settings for the scale and zero point of port `n`, if it has them."""
        if not self.encodings[port] or not self.encodings[port][n].is_integer:
            return {}
        encoding = self.encodings[port][n]
        return {
            "scale": self.array(f"{name}_scale", encoding.scale, Type.REAL),
            "zero": self.array(f"{name}_zero", encoding.zero_point, Type.INT),
        }

    def array(self, hint: str, values: Array, type: Type) -> str:
        """Return a setting's value: a number if all are equal, and otherwise a new table's name."""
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
    """Return the line `keyword name[shape] key=value ...`, without the settings that are None."""
    given = "".join(f" {key}={value}" for key, value in settings.items() if value is not None)
    return f"{keyword} {name}{list(shape) or ''}{given}"


def _table(name: str, table: Table) -> str:
    """Return a table's declaration and its numbers, with each row starting a line."""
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
