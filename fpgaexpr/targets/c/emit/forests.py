"""Prints a stage that holds forests, and for each the function that walks its trees."""

from __future__ import annotations

from collections.abc import Mapping

from ....ir import Expr
from ....ir.affine import Binding
from ..plan.types import Scalar, narrowest_type, table_type
from ..plan.walks import Walk
from .expressions import Code
from .stages import StageWriter
from .text import Text, call
from .tree_branches import TreeAssembler
from .unit import TranslationUnit

_STATEMENT_LINES = 24  # of assembly, since C99 promises strings of only 4,095 characters


class ForestWriter(StageWriter):
    """The printer of a stage that first sums all columns of its forests, and then reads them."""

    def body(self) -> None:
        for i, walk in enumerate(self.nest.walks):
            if walk.source is None:
                for place, feature in enumerate(walk.node.args[1:]):
                    value = self.printer.cast(super().print(feature, {}), walk.feature)
                    self.text.line(f"features{i}[{place}] = {value.text};")
            arrays = [walk.source or f"features{i}", f"totals{i}"]
            self.text.invoke(_define_walk(self.unit, walk, f"{self.stage.name}_trees{i}"), arrays)
        super().body()

    def print(self, root: Expr, binding: Binding, known: Mapping[Expr, Code] | None = None) -> Code:
        totals = {
            walk.node: Code(
                f"totals{i}[{StageWriter.print(self, walk.node.args[0], binding).text}]", walk.sum
            )
            for i, walk in enumerate(self.nest.walks)
        }
        return super().print(root, binding, {**totals, **(known or {})})


def _define_walk(unit: TranslationUnit, walk: Walk, name: str) -> str:
    """Print a walk as branches under a guard macro, if it has them, and through tables."""
    symbol, body = f"{unit.name}_{name}", unit.body
    x, total = map(unit.type_name, (walk.feature, walk.sum))
    parameters = [f"const {x} *restrict x", f"{total} *restrict totals"]
    unit.defined.append(symbol)
    body.line(f"/* Sums the leaves of {walk.node.forest}. */")
    if walk.fields is not None:
        assembler = TreeAssembler(walk, symbol)
        body.line(f"#if {unit.helper('thumb2')}")
        ignored = [f"__attribute__((unused)) {parameter}" for parameter in parameters]
        body.lines(call(f"{unit.helper('assembly')} void {symbol}", ignored))
        code = [f'    "{line}\\n"' for line in assembler.function()]
        with body.block(""):
            for first in range(0, len(code), _STATEMENT_LINES):
                body.lines(["__asm__(", *code[first : first + _STATEMENT_LINES], ");"])
        body.line("#else")
    table_bytes = unit.table_bytes
    loops = _table_walk(unit, walk)  # which prints its tables first
    body.lines([*call(f"{unit.linkage} void {symbol}", parameters), *str(loops).splitlines()])
    if walk.fields is not None:
        body.line("#endif")
        unit.table_bytes = table_bytes  # the processor that the code is tuned for needs none
        unit.code_bytes += assembler.size
    body.line("")
    return symbol


def _table_walk(unit: TranslationUnit, walk: Walk) -> Text:
    """Return the body of the function that walks the trees through their tables."""
    forest, tables, text = walk.node.forest, walk.tables, Text()
    columns = forest.leaves.shape[1]
    longest = max(table.data.size for table in tables.values())
    position = narrowest_type((-longest, longest), least=unit.cpu.word_bytes)
    thresholds = table_type(tables["thresholds"])
    assert thresholds.limits and walk.feature.limits
    compared = narrowest_type(thresholds.limits, walk.feature.limits)
    symbols = {role: unit.define(t.name, t.data, table_type(t)) for role, t in tables.items()}
    index, total = unit.type_name(position), unit.type_name(walk.sum)

    def read(role: str, at: str, wanted: Scalar) -> str:
        stored = table_type(tables[role])
        cast = "" if stored == wanted else f"({unit.type_name(wanted)})"
        return cast + unit.element_of(symbols[role], stored, at)

    def add(column: str, leaf: str) -> None:
        term = read("leaves", leaf, walk.sum)
        text.line(f"totals[{column}] = ({total})(totals[{column}] + {term});")

    with text.block(""):
        text.line(f"for (int column = 0; column < {columns}; column++) totals[column] = 0;")
        with text.block(f"for ({index} tree = 0; tree < {forest.tree_count}; tree++)"):
            text.lines(
                [f"const {index} root = {read('roots', 'tree', position)};", f"{index} next = 0;"]
            )
            feature = f"({unit.type_name(compared)})x[{read('features', 'split', position)}]"
            text.lines(
                [
                    "do {",
                    f"    const {index} split = ({index})(root + next);",
                    f"    const int right = {feature} > {read('thresholds', 'split', compared)};",
                    f"    next = {read('children', '2 * split + right', position)};",
                    "} while (next > 0);",
                ]
            )
            if "columns" in tables:
                text.line(f"const {index} column = {read('columns', '-next', position)};")
                add("column", "-next")
            elif columns == 1:
                add("0", "-next")
            else:
                hint = unit.helper("unroll") if unit.cpu.epilogue_lanes > 1 else ""
                with text.loops([("column", columns)], hint):
                    add("column", f"column - {columns} * next")
    return text
