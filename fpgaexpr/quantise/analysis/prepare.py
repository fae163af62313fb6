"""Rewrite the few real operations that have no direct integer form."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...errors import Error
from ...ir import Expr, Op, Program, Scan, Stage, Type
from ...ir.expr import apply, load, replace_nodes, rewrite, select, substitute, to_int, walk
from .expressions import constant_value, is_constant, is_integral

_LONGEST_PRODUCT = 256
_HALF_BYTE = 128


def prepare(program: Program) -> Program:
    return program.map_stages(_prepared)


def unsigned_codes(program: Program) -> tuple[Program, dict[str, int]]:
    """The program with its signed 8-bit activations moved to 0..255, which processors unpack
    faster, and the offset that each such value now has."""
    offsets: dict[str, int] = {}
    pinned = {*program.sinks, *(n for s in program.nodes if isinstance(s, Scan) for n in s.reads)}

    def moved(node: Expr) -> Expr:
        return load(replace(node.load, fill=node.load.fill + _HALF_BYTE), Type.INT)

    def change(stage: Stage) -> Stage:
        reads = [node for node in stage.loads if node.load.source in offsets]
        root, free = stage.value, stage.name in program.values.keys() - pinned
        if free and reads and root in (reads[0], apply(Op.LARGEST, reads[0])):
            offsets[stage.name] = _HALF_BYTE
            return replace(stage, value=replace_nodes(root, {reads[0]: moved(reads[0])}))
        root = replace_nodes(root, {node: moved(node) - _HALF_BYTE for node in reads})
        if (
            free
            and root.op is Op.TO_INT
            and root.limits == (-128, 127)
            and is_integral(root.args[0])
        ):
            offsets[stage.name] = _HALF_BYTE
            root = to_int(root.args[0] + _HALF_BYTE, 0, 255)
        return replace(stage, value=root)

    return program.map_stages(change), offsets


def _prepared(stage: Stage) -> Stage:
    def rule(node: Expr) -> Expr:
        if node.type is not Type.REAL or is_constant(node):
            return node
        if node.op is Op.POW:
            return _power(*node.args)
        if node.op is Op.DIV and node.args[0].op is not Op.CONST and is_constant(node.args[0]):
            return node.args[0] * (1.0 / node.args[1])
        return _product(stage, node.args[0]) if node.op is Op.PRODUCT else node

    for node in walk(stage.value):
        if not node.args and is_constant(node) and np.isnan(constant_value(stage, node)).any():
            raise Error(
                f"{stage.layer} has a constant that is not a number",
                help="an integer format has no NaN; check the model's weights",
            )
    changed = replace(stage, value=rewrite(stage.value, rule))
    return changed if changed.reductions else replace(changed, reduce_axes=())


def _power(base: Expr, exponent: Expr) -> Expr:
    if exponent.op is Op.CONST:
        return base * base if exponent.number == 2 else apply(Op.POW, base, exponent)
    if base.op is Op.CONST and base.number > 0:
        return apply(Op.POW, base, exponent)
    size = apply(Op.EXP, exponent * apply(Op.LOG, apply(Op.MAX, apply(Op.ABS, base), 1e-30)))
    odd = apply(Op.NE, apply(Op.FLOOR, exponent / 2) * 2, apply(Op.FLOOR, exponent))
    return select(apply(Op.LT, base, 0.0) & odd, -size, size)


def _product(stage: Stage, term: Expr) -> Expr:
    points = list(np.ndindex(*(axis.size for axis in stage.reduce_axes)))
    if len(points) > _LONGEST_PRODUCT:
        raise Error(
            f"{stage.layer} multiplies {len(points):,} values together, too many for integers",
            help="sum their logarithms, or choose a float format",
        )
    factors = [substitute(term, dict(zip(stage.reduce_axes, at, strict=True))) for at in points]
    while len(factors) > 1:
        factors = [*factors[2:], factors[0] * factors[1]]
    return factors[0]
