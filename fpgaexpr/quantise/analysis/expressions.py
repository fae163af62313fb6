"""Questions about the expressions of a real stage, and arrays over its domain."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from ...ir import Array, Axis, Expr, Load, Op, Shape, Stage, Table, Type
from ...ir.arithmetic import compute, constant
from ...ir.domain import gather
from ...ir.evaluate import node_values
from ...ir.expr import FUNCTIONS, is_reduction, walk

CURVES = FUNCTIONS | {Op.DIV, Op.SQRT}
_STEPS = frozenset({Op.FLOOR, Op.ROUND, Op.TO_INT})


def is_constant(node: Expr) -> bool:
    return not any(inner.reads_value for inner in walk(node))


def constant_value(stage: Stage, node: Expr) -> Array:
    """A constant node over the stage's domain."""
    return compact(node_values(replace(stage, value=node), {})[node][0].astype(np.float64))


def compact(array: ArrayLike) -> Array:
    """The same array for broadcasting, with length 1 along whatever it does not vary on."""
    array = np.asarray(array)
    for dimension in range(array.ndim):
        first = array.take([0], dimension)
        if array.shape[dimension] > 1 and np.all(array == first):
            array = first
    return array


def ranked(array: ArrayLike, rank: int) -> Array:
    array = np.asarray(array)
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def varying(array: Array) -> tuple[int, ...]:
    return tuple(d for d, size in enumerate(array.shape) if size > 1)


def reshaped(array: Array, shape: Shape, view: Shape) -> Array:
    """An array that broadcasts to `shape`, for the same elements seen as `view`."""
    if array.size == 1:
        return array.reshape((1,) * len(view))
    if shape == view:
        return ranked(array, len(view))
    return compact(np.broadcast_to(array, shape).reshape(view))


def through(load: Load, shape: Shape, array: Array, domain: Sequence[Axis]) -> Array:
    """Some property of the elements of a value of `shape`, at each point that reads them."""
    array = reshaped(array, shape, load.view)
    kept = varying(array)
    narrow = Load.of(
        load.source, array.squeeze().shape, [load.index[d] for d in kept], array.flat[0].item()
    )
    return compact(gather(narrow, array[None], domain)[0])


def peel_once(stage: Stage, node: Expr) -> tuple[Expr, Array, Array] | None:
    """`(inner, gain, offset)`, if the node is `gain * inner + offset` by one real operation."""
    one, zero = (np.full((1,) * len(stage.domain), value) for value in (1.0, 0.0))
    if node.type is not Type.REAL or node.op not in (Op.NEG, Op.ADD, Op.SUB, Op.MUL, Op.DIV):
        return None
    if node.op is Op.NEG:
        return node.args[0], -one, zero
    a, b = node.args
    if is_constant(b):
        value = constant_value(stage, b)
        if node.op in (Op.ADD, Op.SUB):
            return a, one, value if node.op is Op.ADD else -value
        return a, value if node.op is Op.MUL else 1 / value, zero
    if is_constant(a) and node.op is not Op.DIV:
        value = constant_value(stage, a)
        if node.op is Op.MUL:
            return b, value, zero
        return b, one if node.op is Op.ADD else -one, value
    return None


def peel(stage: Stage, node: Expr) -> tuple[Expr, Array, Array]:
    """The innermost `(inner, gain, offset)` with `node = gain * inner + offset`."""
    gain, offset = (np.full((1,) * len(stage.domain), value) for value in (1.0, 0.0))
    while (found := peel_once(stage, node)) is not None:
        node, gain, offset = found[0], gain * found[1], offset + gain * found[2]
    return node, gain, offset


def unclamp(node: Expr) -> tuple[Expr, float, float]:
    """`(inner, low, high)` with `node = clip(inner, low, high)`."""
    if node.op in (Op.MAX, Op.MIN):
        for inner, limit in (node.args, node.args[::-1]):
            if limit.op is Op.CONST:
                inner, *ends = unclamp(inner)
                pick = max if node.op is Op.MAX else min
                return inner, pick(ends[0], limit.number), pick(ends[1], limit.number)
    return node, -np.inf, np.inf


def is_curved(node: Expr) -> bool:
    """Whether the operation itself takes a table. Dividing by a constant does not."""
    return node.op in CURVES and not is_constant(node.args[-1] if node.op is Op.DIV else node)


def sole_variable(node: Expr) -> Expr | None:
    """The deepest real node of which this one is a curved function alone, if there is one."""

    def opaque(inner: Expr) -> bool:
        if inner.op is Op.CONST:
            return False
        return not inner.args or is_reduction(inner) or inner.op in _STEPS | {Op.TO_FLOAT}

    for variable in walk(node):
        if variable is node or variable.type is not Type.REAL or is_constant(variable):
            continue
        above = [n for n in walk(node, stop={variable}.__contains__) if n is not variable]
        if not any(map(opaque, above)):
            return variable if any(map(is_curved, above)) else None
    return None


def function_values(node: Expr, variable: Expr, points: Array) -> Array:
    """A node's values where its `sole_variable` is at `points`."""
    known = {variable: points}
    for inner in walk(node, stop={variable}.__contains__):
        if inner.op is Op.CONST:
            known[inner] = constant(inner.number, inner.type)
        elif inner is not variable:
            known[inner] = compute(inner, [known[arg] for arg in inner.args])
    return known[node]


def is_integral(node: Expr) -> bool:
    """Whether a real node only takes whole values."""
    if node.op is Op.CONST:
        return bool(np.rint(node.number) == node.number)
    if node.op is Op.LOAD:
        source = node.load.source
        return isinstance(source, Table) and np.array_equal(np.rint(source.data), source.data)
    if node.op in (Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.ABS, Op.MIN, Op.MAX):
        return all(map(is_integral, node.args))
    return node.op in (Op.ROUND, Op.FLOOR, Op.TO_FLOAT)


def moves_only(node: Expr) -> bool:
    """Whether every result is an element of one value, or zero: pooling, padding, a copy."""

    def moves(inner: Expr) -> bool:
        if inner.op in (Op.MAX, Op.MIN):
            kept = [arg for arg in inner.args if arg.op is not Op.CONST or arg.number]
            return all(map(moves, kept))
        if inner.op is Op.SELECT:
            return is_constant(inner.args[0]) and all(map(moves, inner.args[1:]))
        return moves(inner.args[0]) if inner.op in (Op.LARGEST, Op.SMALLEST) else inner.reads_value

    return moves(node) and len({n.load.source for n in walk(node) if n.reads_value}) == 1
