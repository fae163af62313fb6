"""An `.fx` file with one formula a neuron."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

from ...ir import Op, Program, Stage
from ...ir.expr import walk
from ...lowered import Encoding
from .closed import closed_formulas
from .elements import Dialect, Series, element_formulas, element_names
from .intermediates import scalar_stages
from .notation import PRODUCT, SIGN, SUM, plain_form
from .plain import Document, layer_heading
from .range_guards import add_range_guards

_SERIES = {
    Op.SUM: Series("0", " + ", "", SUM, PRODUCT, separator_first=True),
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
    """Return an `.fx` file with one formula a neuron or, if `closed`, one an output element."""
    document = _Closed if closed else _Scalar
    return document(add_range_guards(scalar_stages(program)), inputs, outputs).text()


class _Scalar(Document):
    """A document with one formula a neuron. Weights are written inline, so only lookups have
    tables.
    """

    syntax = "scalar"

    def __init__(
        self, program: Program, inputs: Sequence[Encoding], outputs: Sequence[Encoding]
    ) -> None:
        super().__init__(program, inputs, outputs)
        nodes = walk(*(stage.value for stage in program.stages()))
        self.tables = {n.table: f"{self.tables[n.table]}_table" for n in nodes if n.op is Op.LOOKUP}
        self.dialect = Dialect(
            "scalar", lambda n: plain_form(n, self.tables), _SERIES, float32=True
        )
        self.names = {name: element_names(name, v.size) for name, v in program.values.items()}

    def formulas(self, stage: Stage) -> Iterator[tuple[str, str]]:
        """Return the name and the formula of each element of a stage."""
        texts = element_formulas(stage, self.dialect, self.names)
        tidy = (text.replace(" + -", " - ") for text in texts)
        return zip(self.names[stage.name], tidy, strict=True)

    def body(self) -> Iterator[str]:
        for layer, stages in groupby(self.program.stages(), lambda stage: stage.layer):
            yield from ["", layer_heading(layer)]
            for stage in stages:
                yield from map(" = ".join, self.formulas(stage))


class _Closed(_Scalar):
    """A document with one formula for each output element, in terms of the inputs alone."""

    def body(self) -> Iterator[str]:
        formulas = dict(pair for stage in self.program.stages() for pair in self.formulas(stage))
        wanted = [name for sink in self.program.sinks for name in self.names[sink]]
        yield from ["", *map(" = ".join, closed_formulas(formulas, wanted).items())]
