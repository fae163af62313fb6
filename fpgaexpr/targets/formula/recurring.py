"""Writes one stage as an indexed formula, which recurs for every element."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...floats import recognise_functions
from ...ir import Affine, Axis, Expr, Indirect, Op, Shape, Stage, Table
from ...ir.expr import is_reduction
from ...ir.load import Index
from ...ir.names import Namer, identifier
from .notation import ATOM, SIGN, SUM, Form, numeral, plain_form, shared_nodes, spell

_REDUCTIONS = {Op.SUM: "sum", Op.PRODUCT: "product", Op.LARGEST: "max", Op.SMALLEST: "min"}


def stage_formula(
    stage: Stage, table_names: Mapping[Table, str], shapes: Mapping[str, Shape] | None = None
) -> str:
    """Return a stage's formula, with a `where` line for each shared part.

    It holds no text of the user's. Without the `shapes` of the values that the stage reads, it
    leaves out their reshaping.
    """
    notation = StageNotation(stage, table_names, shapes or {})
    value, parts = notation.equations()
    head = f"{stage.name}[{notation.ranges(stage.axes)}]" if stage.axes else stage.name
    return "\n    where ".join([f"{head} = {value}", *(f"{n} = {text}" for n, text in parts)])


class StageNotation:
    """The plain notation for one stage. A subclass may write any part of it differently."""

    brackets = ("(", ")")

    def __init__(
        self, stage: Stage, table_names: Mapping[Table, str], shapes: Mapping[str, Shape]
    ) -> None:
        self.stage, self.table_names, self.shapes = stage, table_names, shapes
        self.namer = Namer([*stage.reads, "pi", "inf", "nan"])
        self.axes = {
            axis: Axis(self.namer.fresh(identifier(axis.name)), axis.size) for axis in stage.domain
        }
        self.named: dict[Expr, str] = {}

    def equations(self) -> tuple[str, list[tuple[str, str]]]:
        """Return the right-hand side, and the name and text of each part that is used twice."""
        value = recognise_functions(self.stage.value)
        parts = []
        for count, node in enumerate(shared_nodes(value), 1):
            text = self.text(node)
            self.named[node] = self.part_name(count)
            parts.append((self.named[node], text))
        return self.text(value), parts

    def text(self, root: Expr) -> str:
        return "".join(map(str, spell(root, self.form, brackets=self.brackets)))

    def form(self, node: Expr) -> Form:
        """Return how a node is written, which is by its name if it is a shared part."""
        if node in self.named:
            return Form(self.named[node])
        if node.op is Op.CONST:
            return self.constant(numeral(node.number, node.type))
        if node.op is Op.INDEX:
            text = self.index(node.affine)
            return Form(text, ATOM if text.isidentifier() else SUM)
        if node.op is Op.LOAD:
            return Form(self.load(node))
        return self.reduction(node) if is_reduction(node) else self.operation(node)

    def part_name(self, count: int) -> str:
        return self.namer.fresh(f"t{count}")

    def constant(self, text: str) -> Form:
        return Form(text, SIGN if text[0] == "-" else ATOM)

    def operation(self, node: Expr) -> Form:
        return plain_form(node, self.table_names)

    def reduction(self, node: Expr) -> Form:
        ranges = self.ranges(self.stage.reduce_axes or [Axis(self.namer.fresh("once"), 1)])
        return Form(f"{_REDUCTIONS[node.op]}({ranges}: @0)")

    def ranges(self, axes: Sequence[Axis]) -> str:
        """Return the axes with their sizes, as in `i < 3, j < 4`."""
        return ", ".join(f"{self.axes.get(axis, axis).name} < {axis.size}" for axis in axes)

    def index(self, index: Index) -> str:
        """Return an index, with its terms in the order of the stage's axes."""
        if isinstance(index, Indirect):
            return f"{self.table_names[index.table]}[{self.index(index.position)}]"
        order = list(self.axes)
        terms = sorted(index.terms, key=lambda term: order.index(term[0]))
        return str(Affine(tuple((self.axes[axis], step) for axis, step in terms), index.offset))

    def source(self, node: Expr) -> tuple[str, bool]:
        """Return the name of what a load reads, and whether the load reshapes it."""
        source, view = node.load.source, node.load.view
        if isinstance(source, Table):
            name, shape = self.table_names[source], source.shape
        else:
            name, shape = source, self.shapes.get(source, view)
        return name, view not in (shape, tuple(size for size in shape if size > 1))

    def load(self, node: Expr) -> str:
        """Return a load, as in `x[i - 1 else 0]`, where `else` gives the padding."""
        read, (name, reshaped) = node.load, self.source(node)
        if reshaped:
            name = f"reshape({', '.join([name, *map(str, read.view)])})"
        elif node.reads_value and not read.index:
            return name
        outside = f" else {numeral(read.fill, node.type)}" if read.padded_dimensions else ""
        return f"{name}[{', '.join(map(self.index, read.index))}{outside}]"
