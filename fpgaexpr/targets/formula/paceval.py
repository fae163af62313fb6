"""The folder of the white paper's authors: a file for each formula, in a chain of layers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...errors import Error
from ...ir import Array, Expr, Op, Program, Type
from ...ir.expr import COMPARISONS, FUNCTIONS
from ..target import Vectors
from .elements import Dialect, Series, element_formulas, element_names
from .naming import scalar_stages
from .notation import ATOM, LOOSE, Form, numerals

LISTS = ("paceval_variablesString.txt", "paceval_layerVariableNames.txt")
_MOST_EXAMPLES = 4

# The reader recognises the spellings of the last three functions, and of a choice.
_FORMS = {
    **{op: Form(f"{op.value}(@0)") for op in (Op.SIN, Op.COS, Op.TAN, Op.TANH, Op.EXP)},
    **{op: Form(f"{op.value}(@0)") for op in (Op.SQRT, Op.ABS)},
    **{op: Form(f"(@0{sign}@1)") for op, sign in {Op.ADD: "+", Op.MUL: "*", Op.DIV: "/"}.items()},
    **{
        op: Form(f"(@0{sign}@1)", needs=(ATOM, ATOM))
        for op, sign in {Op.POW: "^", Op.MIN: " min ", Op.MAX: " max "}.items()
    },
    **{
        op: Form(f"(@0{sign}@1)", needs=(LOOSE, ATOM))
        for op, sign in {Op.SUB: "-", Op.LT: "<", Op.LE: "<=", Op.EQ: "=", Op.NE: "<>"}.items()
    },
    Op.NEG: Form("(-(@0))"),
    Op.TO_FLOAT: Form("@0", needs=(ATOM,)),
    Op.LOG: Form("ln(@0)"),
    Op.SIGMOID: Form("(1/(1+exp(-(@0))))"),
    Op.LOG1P: Form("ln((1+@0))"),
    Op.EXPM1: Form("(exp(@0)-1)"),
}


def paceval_files(program: Program, vectors: Vectors) -> dict[str, str]:
    if program.states or any(source.type is Type.INT for source in program.inputs):
        lacking = "state" if program.states else "integer arithmetic"
        raise Error(f"paceval formulas have no {lacking}", "use --syntax plain or --syntax scalar")
    # What paceval lacks stays spelt out as its polynomial.
    program = scalar_stages(program, FUNCTIONS & _FORMS.keys(), _repeated)
    stages = {stage.name: stage for stage in program.stages()}
    levels = dict.fromkeys((source.name for source in program.inputs), 0)
    for stage in stages.values():
        levels[stage.name] = 1 + max((levels[name] for name in stage.reads), default=0)
    layers = [list(program.sinks)]
    for level in range(max(1, *(levels[name] for name in program.sinks)), 1, -1):
        needs = (stages[name].reads if levels[name] == level else [name] for name in layers[0])
        layers.insert(0, list(dict.fromkeys(name for names in needs for name in names)))

    def number(values: list[str], prefix: str) -> tuple[list[Array], str]:
        ends = np.cumsum([program.values[name].size for name in values], dtype=int)
        names = element_names(f"{prefix}_{{}}", int(ends.max(initial=0)))
        return np.split(names, ends)[:-1], " ".join(names) + "\n"

    values = [source.name for source in program.inputs]
    elements, line = number(values, "in")
    files = {LISTS[0]: line, LISTS[1]: ""}
    for level, layer in enumerate(layers, 1):
        before = dict(zip(values, elements, strict=True))
        elements, line = number(layer, "out" if level == len(layers) else f"l{level}")
        for name, own in zip(layer, elements, strict=True):
            computed = levels[name] == level
            texts = element_formulas(stages[name], _DIALECT, before) if computed else before[name]
            files.update((f"formulas/{n}.txt", f"{t}\n") for n, t in zip(own, texts, strict=True))
        files[LISTS[1]] += line
        values = layer
    return files | _examples(vectors)


def _form(node: Expr) -> Form | None:
    first = node.args[0]
    if node.op is Op.SELECT:
        truth = "@0" if first.op in COMPARISONS else "(@0<>0)"
        return Form(f"(({truth}*@1)+((1-{truth})*@2))")
    # The model's own sums keep their rounding, so they avoid the spellings of functions.
    if node.op is Op.ADD and _is_one(first):
        return Form("(@1+@0)")
    if node.op is Op.SUB and first.op is Op.EXP and _is_one(node.args[1]):
        return Form("(@0+-1)")
    return _FORMS.get(node.op)


def _is_one(node: Expr) -> bool:
    return node.op is Op.CONST and node.number == 1


def _repeated(node: Expr) -> tuple[Expr, ...]:
    if node.op is not Op.SELECT:
        return ()
    return node.args[0].args if node.args[0].op in COMPARISONS else node.args[:1]


def _examples(vectors: Vectors) -> dict[str, str]:
    inputs, outputs = map(flat_rows, (vectors.inputs, vectors.outputs))
    finite = np.flatnonzero(np.isfinite(inputs).all(1) & np.isfinite(outputs).all(1))
    files = {}
    for count, row in enumerate(finite[:_MOST_EXAMPLES], 1):
        stem = f"examples/x_{count}_cls_{outputs[row].argmax()}"
        files[f"{stem}.sample"] = ";".join(numerals(inputs[row], Type.REAL)) + "\n"
        files[f"{stem}.expected_output"] = ";".join(numerals(outputs[row], Type.REAL)) + "\n"
    return files


def flat_rows(ports: Sequence[Array]) -> Array:
    """Several ports side by side, as one row of floats a sample."""
    return np.hstack([x.reshape(len(x), math.prod(x.shape[1:])).astype(float) for x in ports])


_DIALECT = Dialect(
    "paceval",
    _form,
    {
        Op.SUM: Series("(0", "+", ")", leads=True),
        Op.PRODUCT: Series("(", "*", ")"),
        Op.LARGEST: Series("(", " max ", ")", needs=ATOM),
        Op.SMALLEST: Series("(", " min ", ")", needs=ATOM),
    },
    negative="(0-{})",
    specials={"inf": "(1/0)", "-inf": "(-1/0)", "nan": "(0/0)"},
)
