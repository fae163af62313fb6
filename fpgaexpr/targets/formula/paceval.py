"""Writes the folder that paceval reads: a file for each formula, in a chain of layers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...errors import Error
from ...ir import Array, Expr, Op, Program, Type
from ...ir.expr import COMPARISONS, FUNCTIONS
from ..target import Vectors
from .elements import Dialect, Series, element_formulas, element_names
from .intermediates import scalar_stages
from .notation import ATOM, LOOSE, Form, numerals

LISTS = ("paceval_variablesString.txt", "paceval_layerVariableNames.txt")
_MOST_EXAMPLES = 4
_CALLS = (Op.SIN, Op.COS, Op.TAN, Op.TANH, Op.EXP, Op.SQRT, Op.ABS)

# The reader recognises the spellings of the last three functions, and of a choice.
_FORMS = {
    **{op: Form(f"{op.value}(@0)") for op in _CALLS},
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
    """Return the folder's files by path: the two lists of names, the formulas and examples.

    A layer may read only the layer before it. So each stage goes in the layer of its depth from the
    inputs, and a value that is needed later is copied through the layers between.
    """
    if program.states or any(source.type is Type.INT for source in program.inputs):
        lacking = "state" if program.states else "integer arithmetic"
        raise Error(f"paceval formulas have no {lacking}", "use --syntax plain or --syntax scalar")
    # What paceval lacks stays spelt out as its polynomial.
    program = scalar_stages(program, FUNCTIONS & _FORMS.keys(), _repeated)
    stages = {stage.name: stage for stage in program.stages()}
    depths = dict.fromkeys((source.name for source in program.inputs), 0)
    for stage in stages.values():
        depths[stage.name] = 1 + max((depths[name] for name in stage.reads), default=0)
    layers = [list(program.sinks)]
    for depth in range(max(1, *(depths[name] for name in program.sinks)), 1, -1):
        needs = (stages[name].reads if depths[name] == depth else [name] for name in layers[0])
        layers.insert(0, list(dict.fromkeys(name for names in needs for name in names)))

    def name_elements(values: list[str], prefix: str) -> tuple[list[Array], str]:
        """Return a layer's variables, split by value, and the line that lists them."""
        ends = np.cumsum([program.values[name].size for name in values], dtype=int)
        names = element_names(prefix, int(ends.max(initial=0)))
        return np.split(names, ends)[:-1], " ".join(names) + "\n"

    values = [source.name for source in program.inputs]
    elements, line = name_elements(values, "in")
    files = {LISTS[0]: line, LISTS[1]: ""}
    for depth, layer in enumerate(layers, 1):
        before = dict(zip(values, elements, strict=True))
        elements, line = name_elements(layer, "out" if depth == len(layers) else f"l{depth}")
        for name, own in zip(layer, elements, strict=True):
            computed = depths[name] == depth
            texts = element_formulas(stages[name], _DIALECT, before) if computed else before[name]
            files.update((f"formulas/{n}.txt", f"{t}\n") for n, t in zip(own, texts, strict=True))
        files[LISTS[1]] += line
        values = layer
    return files | _examples(vectors)


def _form(node: Expr) -> Form | None:
    """Return how paceval writes a node, or None. It has no `if`, so a choice is arithmetic."""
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
    """Return the subexpressions that `_form` writes twice for a node."""
    if node.op is not Op.SELECT:
        return ()
    return node.args[0].args if node.args[0].op in COMPARISONS else node.args[:1]


def _examples(vectors: Vectors) -> dict[str, str]:
    """Return the files of the first few vectors that are finite throughout."""
    inputs, outputs = map(flat_rows, (vectors.inputs, vectors.outputs))
    finite = np.flatnonzero(np.isfinite(inputs).all(1) & np.isfinite(outputs).all(1))
    files = {}
    for count, row in enumerate(finite[:_MOST_EXAMPLES], 1):
        stem = f"examples/x_{count}_cls_{outputs[row].argmax()}"
        files[f"{stem}.sample"] = ";".join(numerals(inputs[row], Type.REAL)) + "\n"
        files[f"{stem}.expected_output"] = ";".join(numerals(outputs[row], Type.REAL)) + "\n"
    return files


def flat_rows(ports: Sequence[Array]) -> Array:
    """Join several ports side by side, as one row of floats a sample."""
    return np.hstack([x.reshape(len(x), math.prod(x.shape[1:])).astype(float) for x in ports])


_DIALECT = Dialect(
    "paceval",
    _form,
    {
        Op.SUM: Series("(0", "+", ")", separator_first=True),
        Op.PRODUCT: Series("(", "*", ")"),
        Op.LARGEST: Series("(", " max ", ")", needs=ATOM),
        Op.SMALLEST: Series("(", " min ", ")", needs=ATOM),
    },
    negative="(0-{})",
    specials={"inf": "(1/0)", "-inf": "(-1/0)", "nan": "(0/0)"},
)
