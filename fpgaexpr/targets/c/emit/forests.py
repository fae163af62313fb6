"""Prints a stage that holds forests, and for each the function that walks its trees."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from ....ir import Expr
from ....ir.affine import Binding
from ..plan.types import UINT32, Scalar, narrowest_type, table_type
from ..plan.walks import Walk
from .expressions import Code
from .stages import StageWriter
from .text import Text, call
from .tree_branches import TreeAssembler
from .unit import TranslationUnit

_LONGEST_STRING = 4095  # characters, which is all that C99 promises


class ForestWriter(StageWriter):
    """The printer of a stage that first sums all columns of its forests, and then reads them."""

    def body(self) -> None:
        for i, walk in enumerate(self.nest.walks):
            if walk.source is None:
                for place, feature in enumerate(walk.node.args[1:]):
                    value = self.printer.cast(super().print(feature, {}), walk.feature)
                    self.text.line(f"features{i}[{place}] = {value.text};")
            arrays = [walk.source or f"features{i}", f"totals{i}"]
            arrays += [f"copies{i}"] if walk.copied_words else []
            symbol = walk_symbol(self.unit.name, self.stage.name, i)
            _define_walk(self.unit, walk, symbol)
            self.text.invoke(symbol, arrays)
        super().body()

    def print(self, root: Expr, binding: Binding, known: Mapping[Expr, Code] | None = None) -> Code:
        totals = {
            walk.node: Code(
                f"totals{i}[{StageWriter.print(self, walk.node.args[0], binding).text}]", walk.sum
            )
            for i, walk in enumerate(self.nest.walks)
        }
        return super().print(root, binding, {**totals, **(known or {})})


def walk_symbol(design: str, stage: str, number: int) -> str:
    """Return the name of the function that walks one of a stage's forests."""
    return f"{design}_{stage}_trees{number}"


def _define_walk(unit: TranslationUnit, walk: Walk, symbol: str) -> None:
    """Print a walk as branches under a guard macro, if it has them, and through tables."""
    body = unit.body
    x, total = map(unit.type_name, (walk.feature, walk.sum))
    parameters = [f"const {x} *restrict x", f"{total} *restrict totals"]
    if walk.copied_words:
        parameters.append(f"{unit.type_name(UINT32)} *restrict copies")
    unit.defined.append(symbol)
    body.line(f"/* Sums the leaves of {walk.node.forest}. */")
    if walk.has_branches:
        assembler = TreeAssembler(walk, symbol)
        body.line(f"#if {unit.helper('thumb2')}" + ("" if walk.fields else " && defined(__ARM_FP)"))
        ignored = [f"__attribute__((unused)) {parameter}" for parameter in parameters]
        body.lines(call(f"{unit.helper('assembly')} void {symbol}", ignored))
        with body.block(""):
            for lines in _group_lines(assembler.function()):
                body.lines(["__asm__(", *(f'    "{line}\\n"' for line in lines), ");"])
        body.line("#else")
    table_bytes = unit.table_bytes
    loops = _table_walk(unit, walk)  # which prints its tables first
    body.lines([*call(f"{unit.linkage} void {symbol}", parameters), *str(loops).splitlines()])
    if walk.has_branches:
        body.line("#endif")
        unit.table_bytes = table_bytes  # the processor that the code is tuned for needs none
        unit.code_bytes += assembler.size
    body.line("")


def _group_lines(lines: Iterable[str]) -> Iterator[list[str]]:
    """Yield runs of lines that each fit in one string."""
    group, length = list[str](), 0
    for line in lines:
        length += len(line) + 1
        if length > _LONGEST_STRING:
            yield group
            group, length = [], len(line) + 1
        group.append(line)
    yield group


def _table_walk(unit: TranslationUnit, walk: Walk) -> Text:
    """Return the body of the function that walks the trees through their tables."""
    forest, tables, text = walk.node.forest, walk.tables, Text()
    columns = forest.leaves.shape[1]
    longest = max(table.data.size for table in tables.values())
    position = narrowest_type((-longest, longest), least=unit.cpu.word_bytes)
    compared, limits = walk.feature, table_type(tables["thresholds"]).limits
    if limits and compared.limits:
        compared = narrowest_type(limits, compared.limits)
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
        text.lines(["(void)copies;"] if walk.copied_words else [])
        text.line(f"for (int column = 0; column < {columns}; column++) totals[column] = 0;")
        with text.block(f"for ({index} tree = 0; tree < {forest.tree_count}; tree++)"):
            text.lines(
                [f"const {index} root = {read('roots', 'tree', position)};", f"{index} next = 0;"]
            )
            feature = f"({unit.type_name(compared)})x[{read('features', 'split', position)}]"
            threshold = read("thresholds", "split", compared)
            right = f"{feature} > {threshold}"
            if walk.compares_floats:  # every comparison with a NaN is false
                nan_goes_left = read("missing_left", "split", position)
                right = f"{nan_goes_left}\n        ? {right}\n        : !({feature} <= {threshold})"
            text.lines(
                [
                    "do {",
                    f"    const {index} split = ({index})(root + next);",
                    *f"    const int right = {right};".splitlines(),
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
