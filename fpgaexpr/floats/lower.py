"""The lowering of a real program to an IEEE format."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np
from numpy.typing import ArrayLike

from ..errors import Error
from ..ir import Array, Expr, Input, Layer, Node, Op, Program, Scan, Table, Type
from ..ir.check import check_lowered
from ..ir.expr import const, load, lookup, rewrite, to_float
from ..ir.intervals import prove_intervals
from ..lowered import Encoding, Lowered
from ..passes.pipeline import record
from .expansion import expand_functions

_DTYPES = {Type.FLOAT80: "longdouble", Type.FLOAT128: "binary128"}


def lower_floats(program: Program, number: str) -> Lowered:
    """Lower a real program to the IEEE format `number`, and expand its functions to arithmetic."""
    type = Type(number)
    lowered = record(number, retype(program, type, expand_functions), check_lowered)
    has_integers = any(value.type is Type.INT for value in lowered.values.values())
    ranges = prove_intervals(lowered).values if has_integers else {}

    def encoding(name: str) -> Encoding:
        if name not in ranges:
            return Encoding(_DTYPES.get(type, number))
        fits = ranges[name].low >= -(1 << 31) and ranges[name].high < 1 << 31
        return Encoding("int32" if fits else "int64")

    return Lowered(
        lowered,
        number,
        tuple(encoding(source.name) for source in lowered.inputs),
        tuple(encoding(output.source) for output in lowered.outputs),
        {name: encoding(name) for name in lowered.names()},
    )


def retype(
    program: Program, type: Type, transform: Callable[[Expr], Expr] = lambda value: value
) -> Program:
    """Give every real value the type `type`, and apply `transform` to each stage's expression."""

    def source(given: Input) -> Input:
        return replace(given, type=type) if given.type is Type.REAL else given

    def node(given: Node) -> Node:
        if isinstance(given, Scan):
            return replace(given, step=retype(given.step, type, transform))
        table = cache(partial(_retype_table, type, given.layer))
        value = rewrite(given.value, partial(_retype_node, type, given.layer, table))
        return replace(given, value=transform(value))

    return Program(
        tuple(map(source, program.inputs)),
        tuple(map(node, program.nodes)),
        program.outputs,
        tuple(replace(state, input=source(state.input)) for state in program.states),
    )


def _retype_node(type: Type, layer: Layer, table: Callable[[Table], Table], node: Expr) -> Expr:
    """Return one node in the new type. Its arguments have been converted already."""
    if node.op is Op.TO_FLOAT:  # `to_float` drops a conversion that is no longer one
        return to_float(node.args[0], type if node.type is Type.REAL else node.type)
    if node.op is Op.FOREST:
        forest = node.forest
        leaves = table(forest.leaves) if node.type is Type.REAL else forest.leaves
        thresholds = _round_thresholds(forest.thresholds.data, type)
        return Expr(node.op, leaves.type, node.args, forest.with_values(thresholds, type, leaves))
    if node.type is not Type.REAL:
        return node
    if node.op is Op.CONST:
        _require_representable(node.number, type, layer)
        return const(node.number, type)
    if node.op is Op.LOAD:
        read = node.load
        _require_representable(read.fill, type, layer)
        source = table(read.source) if isinstance(read.source, Table) else read.source
        return load(replace(read, source=source), type)
    if node.op is Op.LOOKUP:
        return lookup(table(node.table), node.args[0])
    return Expr(node.op, type, node.args, node.detail)


def _round_thresholds(thresholds: Array, type: Type) -> Array:
    """Return, for each real threshold, the greatest float of this type that is to go left.

    A threshold from a model that casts its inputs lies between two floats' shares of the real line,
    and this is exact. Any other cuts through the share of its nearest float, which then goes where
    its shortest decimal does, since that is the number most likely to have been rounded to it.
    """
    if type.dtype == thresholds.dtype:
        return thresholds
    distinct, places = np.unique(thresholds, return_inverse=True)
    with np.errstate(over="ignore"):
        nearest = distinct.astype(type.dtype)
        below = np.nextafter(nearest, -np.inf)
    return np.where(nearest.astype(str).astype(np.float64) <= distinct, nearest, below)[places]


def _retype_table(type: Type, layer: Layer, table: Table) -> Table:
    _require_representable(table.data, type, layer)
    return Table(table.name, table.data, type)


def _require_representable(constants: ArrayLike, type: Type, layer: Layer) -> None:
    """Raise an error if a finite constant would overflow to infinity in `type`."""
    given = np.asarray(constants, np.float64)
    with np.errstate(over="ignore"):
        lost = given[np.isfinite(given) & np.isinf(given.astype(type.dtype))]
    if lost.size:
        raise Error(
            f"{layer} has the constant {lost[0]:g}, which is too large for {type.value}",
            "use --number float64, or rescale the layer",
        )
