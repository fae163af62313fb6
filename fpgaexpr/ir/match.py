"""Patterns in expressions that passes, quantisers and targets all look for."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .expr import Expr, Op, walk
from .load import Table
from .types import Array, Type


def sum_of_products(
    node: Expr, type: Type | None = None, weight: Callable[[Expr], object] | None = None
) -> tuple[Expr, Expr] | None:
    """Return the two factors if `node` is `SUM(a * b)`, and None otherwise.

    With `type`, only a sum of that type matches. With the predicate `weight`, a factor must satisfy
    it, and the first that does is returned first. Without it, the factors keep their order.
    """
    if node.op is not Op.SUM or node.args[0].op is not Op.MUL or type not in (None, node.type):
        return None
    a, b = node.args[0].args
    if weight is None or weight(a):
        return a, b
    return (b, a) if weight(b) else None


def is_literal(node: Expr) -> bool:
    """Return whether the node is a number or a load from a constant table."""
    return node.op is Op.CONST or node.reads_table


def literal_values(node: Expr) -> Array:
    """Return a literal's number, or the whole of the table that it reads."""
    if node.op is Op.CONST:
        return np.asarray(node.number)
    assert isinstance(node.load.source, Table)
    return node.load.source.data


def is_square(node: Expr) -> bool:
    return node.op is Op.MUL and node.args[0] is node.args[1]


def is_static(root: Expr) -> bool:
    """Return whether an expression reads no input and no stage, so is known at compile time."""
    return not any(node.reads_value for node in walk(root))


def is_position_test(node: Expr) -> bool:
    """Return whether the node is `index < constant`, by which a concatenation picks its part."""
    return node.op is Op.LT and [arg.op for arg in node.args] == [Op.INDEX, Op.CONST]
