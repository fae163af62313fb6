"""Constant folding within one stage, and the folding of scales into weights and biases."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from ..ir import Array, Expr, Op, Stage, Table, Type
from ..ir.affine import extent
from ..ir.evaluate import evaluate_stage
from ..ir.expr import COMPARISONS, const, element, is_reduction, replace_nodes, rewrite, walk
from ..ir.match import is_literal, is_position_test, literal_values, sum_of_products
from .codes import match_decoding

_NEVER_ROUND = COMPARISONS | {Op.NEG, Op.ABS, Op.MIN, Op.MAX, Op.SELECT, Op.FLOOR, Op.ROUND}
_NEUTRAL = {Op.ADD: 0, Op.SUB: 0, Op.MUL: 1, Op.DIV: 1}
_SMALL_TABLE = 1024  # elements; folding makes no larger table than this or than one that it reads
_PADDING_GROWTH = 8  # allowed to a transposed convolution's kernel, padded to equal phases
_SAFE_DIVISORS = 1e-30, 1e30  # between these, the reciprocal is a normal number in float32 too


def may_round(root: Expr) -> bool:
    """Return whether evaluating an expression in float64 may lose digits."""
    if root.type is Type.INT:
        return False
    return any(n.args and n.type is not Type.INT and n.op not in _NEVER_ROUND for n in walk(root))


def _tables(root: Expr) -> list[Table]:
    sources = [node.load.source for node in walk(root) if node.op is Op.LOAD]
    return [source for source in sources if isinstance(source, Table)]


def table_name(root: Expr, stage: Stage) -> str:
    """Return a name for the table that replaces a constant expression of this stage.

    It is that of the largest table in the expression, weights and biases first, or else the
    layer's.
    """
    tables = _tables(root)
    own = [table for table in tables if table.name.endswith(("weight", "bias"))]
    if not tables:
        return f"{stage.layer.name}.constant"
    return max(own or tables, key=lambda table: table.data.size).name


def _tabulate(root: Expr, stage: Stage, name: str = "") -> Expr:
    """Evaluate a constant expression into a number, or a table in the order of the stage's axes.

    Integers too large for a table are left as they are.
    """
    axes = tuple(axis for axis in stage.domain if axis in root.axes)
    data: Array = evaluate_stage(Stage("", axes, (), root, stage.layer), {}, 1)[0, ...]
    if data.dtype == object:
        return root
    if np.all(data == data.flat[0]):
        return const(data.flat[0].item(), root.type)
    return element(Table(name or table_name(root, stage), data, root.type), *axes)


def _stays_small(root: Expr) -> bool:
    """Return whether a constant expression's table would be small enough to be worth storing."""
    capacity = max([_SMALL_TABLE, *(table.data.size for table in _tables(root))])
    if root.op is Op.LOAD and root.load.padded_dimensions:
        capacity *= _PADDING_GROWTH
    return extent(root.axes) <= capacity


def _simplify_identities(node: Expr) -> Expr:
    """Simplify `x + 0`, `x * 1` and the like, and selects and position tests that are decided."""
    if node.op is Op.SELECT:
        condition, chosen, otherwise = node.args
        if condition.op is Op.CONST:
            return chosen if condition.number else otherwise
        return chosen if chosen is otherwise else node
    if node.op in _NEUTRAL and node.type in (Type.REAL, Type.INT):  # in IEEE, -0 + 0 is not -0
        left, right = node.args
        if right.op is Op.CONST and right.number == _NEUTRAL[node.op]:
            return left
        if node.op in (Op.ADD, Op.MUL) and left.op is Op.CONST and left.number == _NEUTRAL[node.op]:
            return right
    if is_position_test(node):
        position, edge = node.args[0].affine, node.args[1].number
        if position.high < edge or position.low >= edge:
            return const(int(position.high < edge), Type.INT)
    return node


def fold_constants(stage: Stage, exact: bool) -> Stage:
    """Replace each largest constant subexpression with a number or a table."""
    value = stage.value
    # Quantised weights stay integers wherever they may yet be multiplied in a sum.
    in_terms = set(walk(*stage.reductions)) if stage.reads else set(walk(value))
    constant_nodes: set[Expr] = set()
    for node in walk(value):
        quantised = node in in_terms and match_decoding(node) is not None
        varies = node.reads_value or node.op is Op.INDEX or is_reduction(node)
        if not (varies or quantised) and constant_nodes.issuperset(node.args):
            constant_nodes.add(node)

    def folds(node: Expr) -> bool:
        return node in constant_nodes and _stays_small(node) and not (exact and may_round(node))

    roots = [node for node in walk(value, stop=folds) if folds(node) and node.op is not Op.CONST]
    folded = {node: _tabulate(node, stage) for node in roots if not _is_tabulated(node, stage)}
    value = rewrite(replace_nodes(value, folded), _simplify_identities)
    still_reduces = any(map(is_reduction, walk(value)))
    return replace(stage, value=value, reduce_axes=stage.reduce_axes if still_reduces else ())


def _is_tabulated(node: Expr, stage: Stage) -> bool:
    """Return whether `_tabulate` would give this node back, so that it can be skipped."""
    if node.op is not Op.LOAD or not isinstance(table := node.load.source, Table):
        return False
    axes = [axis for axis in stage.domain if axis in node.axes]
    if tuple(axis.size for axis in axes) != table.shape or node is not element(table, *axes):
        return False
    return bool(np.any(table.data != table.data.flat[0]))


@dataclass(frozen=True)
class _ScaledSum:
    """The value `total * scale + offset`, where `total` is a sum and the others are constant."""

    total: Expr
    scale: Expr
    offset: Expr


def rounding_operands(root: Expr) -> set[Expr]:
    """Return the nodes whose values are about to be rounded to integers.

    A division among them must not become a product with a reciprocal, since a quotient that is
    exactly an integer, or a tie, would then round differently.
    """
    found: set[Expr] = set()
    for node in reversed(list(walk(root))):
        passes_on = node in found and node.op in (Op.NEG, Op.ABS, Op.ADD, Op.SUB)
        if passes_on or node.op in (Op.ROUND, Op.FLOOR):
            found.update(node.args)
        elif node.op is Op.TO_INT and node.args[0].op is Op.DIV:
            found.add(node.args[0])
    return found


def fold_scales(stage: Stage, rounded_later: bool) -> Stage:
    """Multiply by reciprocals, and gather what scales and shifts a sum into weights and one bias.

    This is how a batch normalisation disappears. Only sums take part: `(x - mean) * gain` would
    lose digits if it were multiplied out. `rounded_later` says that another stage rounds this one's
    value.
    """
    rounded = rounding_operands(stage.value) | ({stage.value} if rounded_later else set())
    uses = Counter(arg for node in walk(stage.value) for arg in node.args)
    linear: dict[Expr, _ScaledSum] = {}
    done: dict[Expr, Expr] = {}

    def rebuild(node: Expr) -> Expr:
        return _absorb_scale(linear[node], stage) if node in linear else done[node]

    for node in walk(stage.value):
        if node.type is Type.REAL and _is_sum(node):
            total = node.with_args(map(rebuild, node.args))
            linear[node] = _ScaledSum(total, const(1, node.type), const(0, node.type))
            continue
        stays = node.type is not Type.REAL or (node.op is Op.DIV and node in rounded)
        inner = [arg for arg in node.args if arg in linear and uses[arg] == 1]
        if inner and not stays and (further := _extend(linear[inner[0]], inner[0], node)):
            linear[node] = further
        elif node.op is Op.DIV and not stays and _has_reciprocal(node.args[1]):
            done[node] = rebuild(node.args[0]) * (1 / node.args[1])
        else:
            done[node] = node.with_args(map(rebuild, node.args))
    return fold_constants(replace(stage, value=rebuild(stage.value)), exact=False)


def _is_sum(node: Expr) -> bool:
    """Return whether the node is a sum, or a sum that is converted to a float."""
    return (node.args[0] if node.op is Op.TO_FLOAT else node).op is Op.SUM


def _has_reciprocal(node: Expr) -> bool:
    """Return whether the node is a literal by whose reciprocal it is safe to multiply."""
    if not is_literal(node) or (node.op is Op.LOAD and node.load.padded_dimensions):
        return False
    sizes = np.abs(literal_values(node))
    return bool(np.all((sizes > _SAFE_DIVISORS[0]) & (sizes < _SAFE_DIVISORS[1])))


def _extend(form: _ScaledSum, arg: Expr, node: Expr) -> _ScaledSum | None:
    """Return `node` as a scaled sum, given that its argument `arg` is the scaled sum `form`.

    Return None unless the node negates it, or shifts or scales it by a finite literal.
    """
    if node.op is Op.NEG:
        return _ScaledSum(form.total, -form.scale, -form.offset)
    if node.op not in _NEUTRAL:
        return None
    first = node.args[0] is arg
    other = node.args[1 if first else 0]
    if not is_literal(other) or not np.isfinite(literal_values(other)).all():
        return None
    scale, offset = form.scale, form.offset
    if node.op is Op.ADD or (node.op is Op.SUB and first):
        offset = node.with_args([offset, other])
    elif node.op is Op.SUB:
        scale, offset = -scale, other - offset
    elif node.op is Op.MUL or (first and _has_reciprocal(other)):
        scale = node.with_args([scale, other])
        offset = offset if offset is const(0, node.type) else node.with_args([offset, other])
    else:
        return None
    fits = _stays_small(scale) and _stays_small(offset)
    return _ScaledSum(form.total, scale, offset) if fits else None


def _absorb_scale(form: _ScaledSum, stage: Stage) -> Expr:
    """Return a scaled sum as an expression, with its scale in the weights where they allow it."""
    layer = stage.layer.name
    total, scale, offset = form.total, form.scale, form.offset
    if scale is not const(1, total.type):
        factors = sum_of_products(total)
        if factors and is_literal(factors[0]) and scale.axes <= factors[0].axes:
            weights = _tabulate(factors[0] * scale, stage, table_name(factors[0], stage))
            total = total.with_args([weights * factors[1]])
        else:
            total = total * _tabulate(scale, stage, f"{layer}.scale")
    if offset is const(0, total.type):
        return total
    plain = rewrite(offset, _simplify_identities)
    return total + (plain if is_literal(plain) else _tabulate(offset, stage, f"{layer}.bias"))
