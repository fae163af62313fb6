"""The expansion of elementary functions into arithmetic, and its inverse for the targets."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache

from ..ir import Expr, Load, Op, Type
from ..ir.expr import FUNCTIONS, apply, const, load, replace_nodes, rewrite, walk
from .functions import DEFINITIONS

# The operation at the root of each definition, so that a search fits few polynomials.
_ROOTS = {Op.EXP: Op.MUL, Op.SIGMOID: Op.DIV}  # the others end in a SELECT
_SMALLEST_DEFINITION = 20  # nodes; no function expands to fewer


def expand_functions(root: Expr) -> Expr:
    """Replace every function of floats with basic operations."""

    def rule(node: Expr) -> Expr:
        if node.op not in FUNCTIONS:
            return node
        if node.op is Op.POW and (simple := _simple_power(*node.args)):
            return simple
        parameters, body = _definition(node.op, node.type)
        return replace_nodes(body, dict(zip(parameters, node.args, strict=True)))

    return rewrite(root, rule)


def recognise_functions(root: Expr, functions: Collection[Op] = FUNCTIONS) -> Expr:
    """Undo `expand_functions`: wherever one of `functions` is spelt out, call it by name.

    The search runs from the root, so that an outer function wins over those in its definition.
    """
    calls: dict[Expr, tuple[Op, tuple[Expr, ...]]] = {}
    order, stack = {node: n for n, node in enumerate(walk(root))}, [root]
    if len(order) < _SMALLEST_DEFINITION:
        return root
    seen = {root}
    while stack:
        node = stack.pop()
        calls[node] = _recognise_call(node, functions) or (node.op, node.args)
        fresh = set(calls[node][1]) - seen
        seen |= fresh
        stack += fresh
    done: dict[Expr, Expr] = {}
    for node in sorted(calls, key=order.__getitem__):
        op, args = calls[node]
        done[node] = Expr(op, node.type, tuple(done[arg] for arg in args), node.detail)
    return done[root]


def _simple_power(x: Expr, y: Expr) -> Expr | None:
    """Return `x ** y` as a few operations if `y` is a small constant, and None otherwise."""
    if y.op is not Op.CONST:
        return None
    square = x * x
    known: dict[float, Expr] = {-1: 1 / x, 0: const(1, x.type), 0.5: apply(Op.SQRT, x), 1: x}
    return (known | {2: square, 3: square * x, 4: square * square}).get(y.number)


@cache
def _definition(op: Op, type: Type) -> tuple[tuple[Expr, ...], Expr]:
    """Return a function's parameters, as placeholder loads, and its body in terms of them."""
    names = "xy" if op is Op.POW else "x"
    parameters = tuple(load(Load.of(name, (), ()), type) for name in names)
    return parameters, DEFINITIONS[op](*parameters)


def _recognise_call(node: Expr, functions: Collection[Op]) -> tuple[Op, tuple[Expr, ...]] | None:
    """Return the function and its arguments if the node is the root of its expansion."""
    if node.type in (Type.INT, Type.REAL):
        return None
    for op in DEFINITIONS:
        if op in functions and node.op is _ROOTS.get(op, Op.SELECT):
            parameters, body = _definition(op, node.type)
            if bound := _match(body, node):
                return op, tuple(bound[parameter] for parameter in parameters)
    return None


def _match(pattern: Expr, node: Expr) -> dict[Expr, Expr] | None:
    """Return what each part of the pattern stands for in `node`, or None if they differ.

    The pattern's loads stand for anything.
    """
    bound: dict[Expr, Expr] = {}
    stack = [(pattern, node)]
    while stack:
        part, other = stack.pop()
        if part in bound:
            if bound[part] is not other:
                return None
            continue
        bound[part] = other
        if part.op is not Op.LOAD:
            if part.op is not other.op or part.with_args(other.args) is not other:
                return None
            stack += zip(part.args, other.args, strict=True)
    return bound
