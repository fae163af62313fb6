"""A Python module of SymPy expressions, one a neuron."""

from __future__ import annotations

from collections.abc import Iterator
from importlib.util import find_spec
from itertools import groupby
from typing import Any

from ...errors import Error
from ...ir import Expr, Op, Program
from ...ir.names import sanitise_comment
from .closed import require_closable
from .elements import Dialect, Series, element_formulas, element_names
from .intermediates import scalar_stages
from .notation import ATOM, POWER, SIGN, Form, plain_form

_OPENING = '''\
"""The model as SymPy expressions.

`inputs` and `outputs` are lists of symbols, in row-major order. `definitions` gives every symbol
but the inputs in terms of earlier ones, and `closed()` gives the outputs in terms of the inputs.
"""

import sympy as sp


def declare(name, count):
    """The symbols `name_1` to `name_count`, each also a variable of this module."""
    symbols = sp.symbols(f"{name}_1:{count + 1}", real=True, seq=True)
    globals().update({symbol.name: symbol for symbol in symbols})
    return symbols


def truth(condition):
    return sp.Piecewise((1, condition), (0, True))


def nearest(x):
    """A tie goes to the even integer."""
    return sp.floor(x + sp.S.Half) - truth(sp.Eq(sp.Mod(x, 2), sp.S.Half))


def towards_zero(x):
    return sp.sign(x) * sp.floor(sp.Abs(x))


def closed():
    known = {}
    for symbol, expression in definitions.items():
        known[symbol] = sp.sympify(expression).xreplace(known)
    return [known.get(symbol, symbol) for symbol in outputs]


definitions = {}
'''

_CALLS = (Op.EXP, Op.LOG, Op.TANH, Op.ERF, Op.SIN, Op.COS, Op.TAN, Op.ATAN, Op.SQRT, Op.FLOOR)
_FORMS = {
    **{op: Form(f"sp.{op.value}(@0)") for op in _CALLS},
    **{op: Form(f"truth(sp.{op.value.title()}(@0, @1))") for op in (Op.LT, Op.LE, Op.EQ, Op.NE)},
    **{op: Form(f"sp.{op.value.title()}(@0, @1, evaluate=False)") for op in (Op.MIN, Op.MAX)},
    Op.ABS: Form("sp.Abs(@0)"),
    Op.POW: Form("@0**@1", POWER, (ATOM, ATOM)),
    Op.EXPM1: Form("(sp.exp(@0) - 1)"),
    Op.LOG1P: Form("sp.log(1 + (@0))"),
    Op.SIGMOID: Form("(1/(1 + sp.exp(-(@0))))"),
    Op.ROUND: Form("nearest(@0)"),
    Op.SELECT: Form("sp.Piecewise((@1, sp.Ne(@0, 0)), (@2, True))"),
    Op.TO_FLOAT: Form("@0", SIGN, (SIGN,)),
    Op.SHL: Form("(@0*2**@1)", needs=(SIGN, ATOM)),
    Op.SHR: Form("sp.floor(@0/sp.S(2)**@1)", needs=(SIGN, ATOM)),
}


def _form(node: Expr) -> Form | None:
    """Return how SymPy writes a node's operation, or None if it has no such operation."""
    if node.op is Op.TO_INT:
        return Form("sp.Min(sp.Max(towards_zero(@0), {}), {})".format(*node.limits))
    if node.op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG):
        return plain_form(node, {})
    return _FORMS.get(node.op)


_DIALECT = Dialect(
    "SymPy",
    _form,
    {
        Op.SUM: Series("sp.Add(", ", ", ")"),
        Op.PRODUCT: Series("sp.Mul(", ", ", ")"),
        Op.LARGEST: Series("sp.Max(", ", ", ", evaluate=False)"),
        Op.SMALLEST: Series("sp.Min(", ", ", ", evaluate=False)"),
    },
    specials={"inf": "sp.oo", "-inf": "-sp.oo", "nan": "sp.nan"},
)


def sympy_module(program: Program, closed: bool = False) -> str:
    """Return the module's source. With `closed`, refuse if its `closed()` would be too large."""
    return "\n".join(_lines(scalar_stages(program), closed)) + "\n"


def expressions(program: Program) -> list[Any]:
    """Return each output element as one SymPy expression of the input symbols."""
    if find_spec("sympy") is None:
        raise Error("SymPy is not installed", "pip install sympy")
    module: dict[str, Any] = {}
    exec(sympy_module(program, closed=True), module)  # holds none of the user's text but comments
    return list(module["closed"]())


def _lines(program: Program, closed: bool) -> Iterator[str]:
    """Yield the module's lines, for a program whose stages are already trees."""
    names = {n: element_names(n, value.size) for n, value in program.values.items()}
    formulas: dict[str, str] = {}

    yield _OPENING
    for source in program.sources:
        yield f'{source.name} = declare("{source.name}", {len(names[source.name])})'
    for layer, stages in groupby(program.stages(), lambda stage: stage.layer):
        yield f"\n# {sanitise_comment(layer.name)}"
        for stage in stages:
            yield f'{stage.name} = declare("{stage.name}", {len(names[stage.name])})'
            texts = element_formulas(stage, _DIALECT, names)
            for name, text in zip(names[stage.name], texts, strict=True):
                formulas[name] = text
                yield f"definitions[{name}] = {text}"
    if closed:
        require_closable(formulas, [name for sink in program.sinks for name in names[sink]])
    yield f"\ninputs = [{', '.join(f'*{source.name}' for source in program.sources)}]"
    yield f"outputs = [{', '.join(f'*{name}' for name in program.sinks)}]"
