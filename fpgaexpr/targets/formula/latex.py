"""The recurring formulas as mathematics, for a document or a notebook."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ...ir import Expr, Op, Program, Scan, Shape, Table
from ...ir.load import Index
from ...ir.names import sanitise_comment, table_names
from .notation import (
    ATOM,
    BITS,
    LOOSE,
    NAMED_UNARY,
    POWER,
    PRODUCT,
    SIGN,
    SUM,
    Form,
    infix,
    numeral,
    plain_form,
)
from .recurring import StageNotation

_PREAMBLE = r"""\documentclass{article}
\usepackage[a4paper, landscape, margin=15mm]{geometry}
\usepackage{amsmath}
\allowdisplaybreaks
\begin{document}"""

_BIG_OPERATORS = {Op.SUM: r"\sum", Op.PRODUCT: r"\prod", Op.LARGEST: r"\max", Op.SMALLEST: r"\min"}
_FORMS = {
    **{
        op: Form(rf"\operatorname{{{op.value.replace('_', ' ')}}}\left(@0\right)")
        for op in NAMED_UNARY
    },
    **{op: Form(rf"\{op.value}\left(@0, @1\right)") for op in (Op.MIN, Op.MAX)},
    **{
        op: Form(rf"\left[@0 {sign} @1\right]")
        for op, sign in {Op.LT: "<", Op.LE: r"\le", Op.EQ: "=", Op.NE: r"\ne"}.items()
    },
    **{
        op: Form(rf"@0 \mathbin{{\mathrm{{{op.value}}}}} @1", BITS, (SIGN, SIGN))
        for op in (Op.AND, Op.OR, Op.XOR)
    },
    Op.MUL: infix(r" \cdot ", PRODUCT),
    Op.DIV: Form(r"\frac{@0}{@1}", POWER),
    Op.POW: Form("{@0}^{@1}", POWER, (ATOM, LOOSE)),
    Op.ABS: Form(r"\left|@0\right|"),
    Op.SQRT: Form(r"\sqrt{@0}"),
    Op.FLOOR: Form(r"\left\lfloor @0\right\rfloor "),
    Op.SHL: Form(r"@0 \cdot 2^{@1}", PRODUCT, (PRODUCT, LOOSE)),
    Op.SHR: Form(r"\left\lfloor\frac{@0}{2^{@1}}\right\rfloor "),
    Op.SELECT: Form(
        r"\left.\begin{cases} @1 & \text{if } @0 \\ @2 & \text{else}\end{cases}\right\}"
    ),
    Op.TO_FLOAT: Form("@0", SIGN, (SIGN,)),
}


def latex_document(program: Program) -> str:
    """Return a LaTeX document of the formulas. The tables' values are left to the `.fx` file."""
    rows = "\\\\\n".join(_rows(program, table_names(program)))
    return f"{_PREAMBLE}\n\\begin{{flalign*}}\n{rows} &\n\\end{{flalign*}}\n\\end{{document}}\n"


def notebook(program: Program) -> str:
    """Return the formulas as display mathematics, for a Jupyter notebook."""
    rows = "\\\\\n".join(_rows(program, table_names(program)))
    return f"$$\\begin{{aligned}}\n{rows}\n\\end{{aligned}}$$"


def _rows(program: Program, tables: Mapping[Table, str]) -> Iterator[str]:
    """Yield the rows of an aligned environment: the inputs, each layer's stages and the outputs."""
    shapes = {name: value.shape for name, value in program.values.items()}
    for source in program.sources:
        yield rf"& \text{{input }} {_name(source.name)} : {_shape(source.shape)}"
    layer = None
    for node in program.nodes:
        if node.layer != layer:
            layer = node.layer
            words = r"\_".join(
                rf"\texttt{{{word}}}" for word in sanitise_comment(layer.name).split("_")
            )
            yield rf"& \textbf{{layer }} {words}"
        if isinstance(node, Scan):
            yield from _scan_rows(node, tables)
        else:
            yield from _LatexNotation(node, tables, shapes).rows()
    for state in program.states:
        yield rf"& \text{{next }} {_name(state.input.name)} = {_name(state.next)}"
    for output in program.outputs:
        yield rf"& \text{{output }} {_name(output.source)} : {_shape(output.shape)}"


def _scan_rows(scan: Scan, tables: Mapping[Table, str]) -> Iterator[str]:
    given, left = (", ".join(map(_name, names)) for names in (scan.reads, scan.writes))
    order = "backward" if scan.reverse else "forward"
    yield rf"& \text{{for {scan.length} steps {order}, from }} {given} \text{{ to }} {left}:"
    yield from (row.replace("&", r"& \qquad", 1) for row in _rows(scan.step, tables))


def _name(name: str) -> str:
    return r"\mathrm{" + name.replace("_", r"\_") + "}"


def _shape(shape: Shape) -> str:
    return r" \times ".join(map(str, shape or (1,)))


class _LatexNotation(StageNotation):
    """The indexed formula of one stage, in LaTeX."""

    brackets = (r"\left(", r"\right)")

    def rows(self) -> Iterator[str]:
        """Yield the stage's equation, and then one for each of its shared parts."""
        value, parts = self.equations()
        axes = self.stage.axes
        head = _name(self.stage.name) + _subscript([self.axes[axis].name for axis in axes])
        yield rf"& \quad {head} = {value} \qquad {_escape_underscores(self.ranges(axes))}"
        yield from (rf"& \qquad \text{{where }} {name} = {text}" for name, text in parts)

    def part_name(self, count: int) -> str:
        return rf"\tau_{{{count}}}"

    def constant(self, text: str) -> Form:
        text = text.replace("inf", r"\infty ").replace("nan", r"\mathrm{NaN}")
        digits, _, exponent = text.partition("e")
        if exponent:
            return Form(rf"{digits} \cdot 10^{{{exponent}}}", PRODUCT)
        return super().constant(text)

    def operation(self, node: Expr) -> Form:
        if node.op is Op.LOOKUP:
            return Form(_name(self.table_names[node.table]) + r"\left[@0\right]")
        if node.op is Op.TO_INT:
            return Form(r"\operatorname{{int}}_{{{}}}^{{{}}}\left(@0\right)".format(*node.limits))
        return _FORMS.get(node.op) or plain_form(node, {})

    def reduction(self, node: Expr) -> Form:
        ranges = _escape_underscores(self.ranges(self.stage.reduce_axes))
        return Form(f"{_BIG_OPERATORS[node.op]}_{{{ranges}}} @0", SUM, (PRODUCT,))

    def index(self, index: Index) -> str:
        return _escape_underscores(super().index(index).replace("*", " "))

    def load(self, node: Expr) -> str:
        """Return a load with its indices as a subscript, and any reshaping as a superscript."""
        read, (name, reshaped) = node.load, self.source(node)
        text = _name(name)
        if reshaped and read.view:
            text = rf"{text}^{{({_shape(read.view)})}}"
        indices = list(map(self.index, read.index))
        if read.padded_dimensions:
            outside = self.constant(numeral(read.fill, node.type)).template
            indices[-1] += rf" \text{{ else }} {outside}"
        return text + _subscript(indices)


def _subscript(indices: list[str]) -> str:
    return f"_{{{_escape_underscores(', '.join(indices))}}}" if indices else ""


def _escape_underscores(text: str) -> str:
    """Make underscores print as characters, and not start subscripts."""
    return text.replace(r"\_", "_").replace("_", r"\_")
