"""The passes that run on a real program before it is calibrated and quantised to integers."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...errors import Error
from ...ir import Expr, Op, Program, Scan, Stage, Table, Type
from ...ir.expr import apply, load, lookup, replace_nodes, rewrite, select, substitute, to_int, walk
from ...ir.match import is_static
from ...passes.pipeline import Pass, record, run_passes
from .expressions import constant_value, is_integral

_LONGEST_PRODUCT = 256  # factors, since a product is written out as a tree of multiplications
_HALF_BYTE = 128
_LEAST_BASE = 1e-30  # keeps the logarithm of a power's base finite


def prepare(program: Program) -> tuple[Program, dict[str, int]]:
    """Return the program ready to quantise, and the offset added to each value that was moved."""
    passes: list[Pass] = [
        ("refuse_nan_constants", lambda p: p.map_stages(_refuse_nan_constants)),
        ("rewrite_for_integers", lambda p: p.map_stages(_rewrite_for_integers)),
    ]
    program, offsets = _make_bytes_unsigned(run_passes(program, passes))
    return record("make_bytes_unsigned", program), offsets


def _make_bytes_unsigned(program: Program) -> tuple[Program, dict[str, int]]:
    """Move a quantised model's int8 activations to 0..255, which processors unpack faster.

    Return the program, and the offset that each such value now has. Outputs and the values that a
    scan reads keep their codes.
    """
    offsets: dict[str, int] = {}
    pinned = {*program.sinks, *(n for s in program.nodes if isinstance(s, Scan) for n in s.reads)}

    def load_unsigned(node: Expr) -> Expr:
        return load(replace(node.load, fill=node.load.fill + _HALF_BYTE), Type.INT)

    def change(stage: Stage) -> Stage:
        reads = [node for node in stage.loads if node.load.source in offsets]
        root, free = stage.value, stage.name in program.values.keys() - pinned
        if free and reads and root in (reads[0], apply(Op.LARGEST, reads[0])):
            offsets[stage.name] = _HALF_BYTE
            return replace(stage, value=replace_nodes(root, {reads[0]: load_unsigned(reads[0])}))
        root = replace_nodes(root, {node: load_unsigned(node) - _HALF_BYTE for node in reads})
        makes_int8 = root.op is Op.TO_INT and root.limits == (-128, 127)
        if free and makes_int8 and is_integral(root.args[0]):
            offsets[stage.name] = _HALF_BYTE
            root = to_int(root.args[0] + _HALF_BYTE, 0, 255)
        if free and root.op is Op.LOOKUP and _holds_int8(root.table):
            offsets[stage.name] = _HALF_BYTE
            moved = Table(root.table.name, root.table.data + _HALF_BYTE, Type.INT)
            root = lookup(moved, root.args[0])
        return replace(stage, value=root)

    return program.map_stages(change), offsets


def _holds_int8(table: Table) -> bool:
    """Return whether a table holds bytes of which some are negative."""
    low, high = table.data.min(), table.data.max()
    return table.type is Type.INT and bool(-_HALF_BYTE <= low < 0 and high < _HALF_BYTE)


def _refuse_nan_constants(stage: Stage) -> Stage:
    for node in walk(stage.value):
        if not node.args and is_static(node) and np.isnan(constant_value(stage, node)).any():
            raise Error(
                f"{stage.layer} has a constant that is not a number",
                help="an integer format has no NaN; check the model's weights",
            )
    return stage


def _rewrite_for_integers(stage: Stage) -> Stage:
    """Replace powers, product reductions and `table / x`, which have no direct integer form."""

    def rule(node: Expr) -> Expr:
        if node.type is not Type.REAL or is_static(node):
            return node
        if node.op is Op.POW:
            return _expand_power(*node.args)
        if node.op is Op.DIV and node.args[0].op is not Op.CONST and is_static(node.args[0]):
            return node.args[0] * (1.0 / node.args[1])
        return _expand_product(stage, node.args[0]) if node.op is Op.PRODUCT else node

    changed = replace(stage, value=rewrite(stage.value, rule))
    return changed if changed.reductions else replace(changed, reduce_axes=())


def _expand_power(base: Expr, exponent: Expr) -> Expr:
    """Return `base ** exponent` in terms of unary functions, each of which can become a table."""
    if exponent.op is Op.CONST:
        return base * base if exponent.number == 2 else apply(Op.POW, base, exponent)
    if base.op is Op.CONST and base.number > 0:
        return apply(Op.POW, base, exponent)
    size = apply(Op.EXP, exponent * apply(Op.LOG, apply(Op.MAX, apply(Op.ABS, base), _LEAST_BASE)))
    odd = apply(Op.NE, apply(Op.FLOOR, exponent / 2) * 2, apply(Op.FLOOR, exponent))
    return select(apply(Op.LT, base, 0.0) & odd, -size, size)


def _expand_product(stage: Stage, term: Expr) -> Expr:
    """Return the product of `term` over the reduction axes, as a balanced tree."""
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
