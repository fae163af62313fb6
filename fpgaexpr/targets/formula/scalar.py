"""An `.fx` file with one formula a neuron."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

from ...ir import Expr, Op, Program, Stage
from ...ir.expr import walk
from ...lowered import Encoding
from .closed import closed_formulas
from .elements import Dialect, Series, element_formulas, element_names
from .evident import with_evident_ranges
from .naming import scalar_stages
from .notation import PRODUCT, SIGN, SUM, Form, plain_form
from .plain import Document, layer_heading

_SERIES = {
    Op.SUM: Series("0", " + ", "", SUM, PRODUCT, leads=True),
    Op.PRODUCT: Series("", "*", "", PRODUCT, SIGN),
    Op.LARGEST: Series("max(", ", ", ")"),
    Op.SMALLEST: Series("min(", ", ", ")"),
}


def scalar_text(
    program: Program,
    inputs: Sequence[Encoding] = (),
    outputs: Sequence[Encoding] = (),
    closed: bool = False,
) -> str:
    document = _Closed if closed else _Scalar
    return document(with_evident_ranges(scalar_stages(program)), inputs, outputs).text()


class _Scalar(Document):
    syntax = "scalar"

    def __init__(
        self, program: Program, inputs: Sequence[Encoding], outputs: Sequence[Encoding]
    ) -> None:
        super().__init__(program, inputs, outputs)
        nodes = walk(*(stage.value for stage in program.stages()))
        self.tables = {n.table: f"{self.tables[n.table]}_table" for n in nodes if n.op is Op.LOOKUP}
        self.dialect = Dialect("scalar", self.form, _SERIES, float32=True)
        self.names = {
            name: element_names(f"{name}_{{}}", value.size)
            for name, value in program.values.items()
        }

    def form(self, node: Expr) -> Form:
        return plain_form(node, self.tables)

    def formulas(self, stage: Stage) -> Iterator[tuple[str, str]]:
        texts = element_formulas(stage, self.dialect, self.names)
        tidy = (text.replace(" + -", " - ") for text in texts)
        return zip(self.names[stage.name], tidy, strict=True)

    def body(self) -> Iterator[str]:
        for layer, stages in groupby(self.program.stages(), lambda stage: stage.layer):
            yield from ["", layer_heading(layer)]
            for stage in stages:
                yield from map(" = ".join, self.formulas(stage))


class _Closed(_Scalar):
    def body(self) -> Iterator[str]:
        formulas = dict(pair for stage in self.program.stages() for pair in self.formulas(stage))
        wanted = [name for sink in self.program.sinks for name in self.names[sink]]
        yield from ["", *map(" = ".join, closed_formulas(formulas, wanted).items())]
