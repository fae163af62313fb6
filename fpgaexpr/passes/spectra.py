"""Makes a power spectrum one stage that reads an FFT's last pass, however it was written."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..ir import Expr, Op, Program, Stage
from ..ir.expr import rewrite, substitute
from ..ir.match import is_literal, is_square, literal_values
from .fuse import inline_producers

_PARTS = 2  # of a complex number


def simplify_spectra(program: Program) -> Program:
    """Inline the stage that orders an FFT's bins into elementwise readers, and simplify squares."""
    orderings = {stage.name: stage for stage in program.stages() if _orders_bins(stage)}

    def change(stage: Stage) -> Stage:
        if stage.reads and orderings.keys() >= set(stage.reads):
            stage = _write_out_pair(stage)
        if not stage.reductions:
            stage = inline_producers(stage, orderings.get)
        return replace(stage, value=rewrite(stage.value, _simplify_square))

    return program.map_outer_stages(change)


def _orders_bins(stage: Stage) -> bool:
    """Return whether the stage is a gather that at most changes signs."""
    if stage.value.op is not Op.MUL:
        return False
    read, signs = stage.value.args
    return read.reads_value and not read.load.is_affine and _is_sign(signs)


def _is_sign(node: Expr) -> bool:
    """Return whether the node is a literal that is 1 or -1 everywhere."""
    is_padded = node.op is Op.LOAD and node.load.padded_dimensions
    return is_literal(node) and not is_padded and bool(np.all(np.abs(literal_values(node)) == 1))


def _write_out_pair(stage: Stage) -> Stage:
    """Replace a sum over the two parts of a complex number with an addition."""
    sizes, kinds = [axis.size for axis in stage.reduce_axes], {n.op for n in stage.reductions}
    if sizes != [_PARTS] or kinds != {Op.SUM}:
        return stage
    first, second = ({stage.reduce_axes[0]: part} for part in range(_PARTS))
    sums = {
        n: substitute(n.args[0], first) + substitute(n.args[0], second) for n in stage.reductions
    }
    return replace(stage.replace_nodes(sums), reduce_axes=())


def _simplify_square(node: Expr) -> Expr:
    """Simplify the square of a signed value, or of a magnitude, which may have been scaled."""
    if node.op is Op.SUB and node.args[1].op is Op.MUL:  # as in the real part of `z * conj(z)`
        a, b = node.args[1].args
        if any(x.op is Op.NEG and x.args[0] is y for x, y in ((a, b), (b, a))):
            part = b if a.op is Op.NEG else a
            return node.args[0] + _simplify_square(part * part)
    if not is_square(node):
        return node
    base = node.args[0]
    if base.op is Op.SQRT and _is_never_negative(base.args[0]):
        return base.args[0]
    if base.op in (Op.MUL, Op.DIV):
        pairs = [base.args, base.args[::-1]] if base.op is Op.MUL else [base.args]
        for inner, factor in pairs:
            squared = _simplify_square(inner * inner)
            if _is_sign(factor):
                return squared
            if is_literal(factor) and squared is not inner * inner:
                return base.with_args([squared, factor * factor])
    return node


def _is_never_negative(node: Expr) -> bool:
    """Return whether the node is a sum of squares and of constants that are not negative."""
    if node.op in (Op.ADD, Op.SUM):
        return all(map(_is_never_negative, node.args))
    return node.number >= 0 if node.op is Op.CONST else is_square(node)
