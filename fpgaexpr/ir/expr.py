"""Hash-consed scalar expressions: equal expressions are the same object."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import Enum
from typing import ClassVar
from weakref import WeakValueDictionary

import numpy as np

from .affine import Affine, Axis, Binding
from .forest import Forest
from .load import Load, Table
from .types import Array, Type


class Op(Enum):
    """The operation of an expression node."""

    CONST = "const"
    LOAD = "load"
    INDEX = "index"  # an affine index as an integer value
    CELL = "cell"  # a named cell of a netlist, on any operands; never part of a program

    # Over all the stage's reduction axes, in row-major order. A sum starts from +0, a product
    # from 1, and the other two from their first term.
    SUM = "sum"
    PRODUCT = "product"
    LARGEST = "largest"
    SMALLEST = "smallest"

    # On every type. MIN and MAX give NaN if either side is NaN, and their first side on a tie.
    ADD = "add"
    SUB = "sub"
    MUL = "mul"
    NEG = "neg"
    ABS = "abs"
    MIN = "min"
    MAX = "max"
    LT = "lt"
    LE = "le"
    EQ = "eq"
    NE = "ne"
    SELECT = "select"  # the second argument where the first, an integer, is not 0; else the third
    LOOKUP = "lookup"  # the element of a one-dimensional table at a computed position
    # One column of a `Forest`'s value. The first argument, an integer, is the column. The others
    # are the features, which depend on no axis.
    FOREST = "forest"

    # On integers, as in Python. Shift counts are never negative, and SHR rounds down.
    SHL = "shl"
    SHR = "shr"
    AND = "and"
    OR = "or"
    XOR = "xor"
    BIT_LENGTH = "bit_length"  # of a value that is never negative

    # On all but integers. ROUND takes a tie to even.
    DIV = "div"
    SQRT = "sqrt"
    FLOOR = "floor"
    ROUND = "round"

    # Functions, which a number format replaces with the operations above.
    EXP = "exp"
    EXPM1 = "expm1"
    LOG = "log"
    LOG1P = "log1p"
    POW = "pow"
    TANH = "tanh"
    SIGMOID = "sigmoid"
    ERF = "erf"
    SIN = "sin"
    COS = "cos"
    TAN = "tan"
    ATAN = "atan"

    TO_FLOAT = "to_float"  # the nearest value of the node's type
    TO_INT = "to_int"  # towards zero, saturating to the node's limits; NaN gives the lower one
    TO_BITS = "to_bits"  # the encoding of a float32 or float64, as an unsigned integer
    FROM_BITS = "from_bits"


REDUCTIONS = {Op.SUM: Op.ADD, Op.PRODUCT: Op.MUL, Op.LARGEST: Op.MAX, Op.SMALLEST: Op.MIN}
COMPARISONS = frozenset({Op.LT, Op.LE, Op.EQ, Op.NE})
INTEGER_ONLY = frozenset({Op.SHL, Op.SHR, Op.AND, Op.OR, Op.XOR, Op.BIT_LENGTH})
FUNCTIONS = frozenset(
    {Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.POW, Op.TANH, Op.SIGMOID, Op.ERF}
    | {Op.SIN, Op.COS, Op.TAN, Op.ATAN}
)
NEVER_INTEGER = FUNCTIONS | {Op.DIV, Op.SQRT, Op.FLOOR, Op.ROUND}

Detail = int | float | str | Load | Affine | Table | Forest | tuple[int, int] | None


class Expr:
    """One operation on its arguments. Python's arithmetic operators build more of them.

    `detail` holds what is no argument: a constant's number, a load's `Load`, an index's `Affine`, a
    lookup's table, a forest's trees, a conversion's limits or a cell's name.
    """

    __slots__ = ("__weakref__", "args", "axes", "detail", "op", "type")
    _interned: ClassVar[WeakValueDictionary[tuple[object, ...], Expr]] = WeakValueDictionary()

    op: Op
    type: Type
    args: tuple[Expr, ...]
    detail: Detail  # read it through the properties below
    axes: frozenset[Axis]  # every axis mentioned below this node, reduced ones included

    def __new__(
        cls, op: Op, type: Type, args: tuple[Expr, ...] = (), detail: Detail = None
    ) -> Expr:
        key = (op, type, args, detail.hex() if isinstance(detail, float) else detail)
        node = cls._interned.get(key)
        if node is None:
            node = cls._interned[key] = super().__new__(cls)
            node.op, node.type, node.args, node.detail = op, type, args, detail
            own = detail.axes if isinstance(detail, Load | Affine) else ()
            node.axes = frozenset(own).union(*(arg.axes for arg in args))
        return node

    def __reduce__(self) -> tuple[object, ...]:
        return Expr, (self.op, self.type, self.args, self.detail)

    @property
    def number(self) -> int | float:
        """Return the value of a CONST."""
        assert isinstance(self.detail, int | float)
        return self.detail

    @property
    def load(self) -> Load:
        """Return what a LOAD reads."""
        assert isinstance(self.detail, Load)
        return self.detail

    @property
    def affine(self) -> Affine:
        """Return the index of an INDEX."""
        assert isinstance(self.detail, Affine)
        return self.detail

    @property
    def table(self) -> Table:
        """Return the table of a LOOKUP."""
        assert isinstance(self.detail, Table)
        return self.detail

    @property
    def forest(self) -> Forest:
        """Return the trees of a FOREST."""
        assert isinstance(self.detail, Forest)
        return self.detail

    @property
    def limits(self) -> tuple[int, int]:
        """Return the inclusive range to which a TO_INT saturates."""
        assert isinstance(self.detail, tuple)
        return self.detail

    @property
    def reads_value(self) -> bool:
        """Return whether this node loads an input or a stage's value, as opposed to a table."""
        return isinstance(self.detail, Load) and isinstance(self.detail.source, str)

    @property
    def reads_table(self) -> bool:
        return isinstance(self.detail, Load) and isinstance(self.detail.source, Table)

    def with_args(self, args: Iterable[Expr]) -> Expr:
        """Return the same operation on other arguments."""
        return Expr(self.op, self.type, tuple(args), self.detail)

    def __add__(self, other: Operand) -> Expr:
        return apply(Op.ADD, self, other)

    def __radd__(self, other: Operand) -> Expr:
        return apply(Op.ADD, other, self)

    def __sub__(self, other: Operand) -> Expr:
        return apply(Op.SUB, self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return apply(Op.SUB, other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply(Op.MUL, self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return apply(Op.MUL, other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return apply(Op.DIV, self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return apply(Op.DIV, other, self)

    def __neg__(self) -> Expr:
        return apply(Op.NEG, self)

    def __lshift__(self, other: Operand) -> Expr:
        return apply(Op.SHL, self, other)

    def __rshift__(self, other: Operand) -> Expr:
        return apply(Op.SHR, self, other)

    def __and__(self, other: Operand) -> Expr:
        return apply(Op.AND, self, other)

    def __or__(self, other: Operand) -> Expr:
        return apply(Op.OR, self, other)

    def __repr__(self) -> str:
        if not self.args:
            return str(self.detail)
        return f"{self.op.value}({', '.join(map(repr, self.args))})"


Operand = Expr | int | float


def const(value: int | float, type: Type) -> Expr:
    """Return a constant node, with the value rounded to `type`."""
    return Expr(Op.CONST, type, (), _as_type(value, type))


def load(read: Load, type: Type) -> Expr:
    """Return the node that performs `read`. An unused fill is set to 0, so equal reads are one
    node.
    """
    fill = _as_type(read.fill if read.padded_dimensions else 0, type)
    return Expr(Op.LOAD, type, (), replace(read, fill=fill))


def element(table: Table, *index: Affine | Axis | int) -> Expr:
    """Return the node that reads `table[index]`."""
    return load(Load.of(table, table.shape, index), table.type)


def broadcast_constant(name: str, data: Array, axes: Sequence[Axis], type: Type) -> Expr:
    """Return a constant array as an expression over `axes`, to which it broadcasts as in NumPy.

    A single element becomes a number. Anything larger becomes a load from a new table called
    `name`.
    """
    if data.size == 1:
        return const(data.item(), type)
    pairs = zip(axes[len(axes) - data.ndim :], data.shape, strict=True)
    return element(Table(name, data.squeeze(), type), *(axis for axis, n in pairs if n > 1))


def index(value: Affine | Axis) -> Expr:
    """Return an affine index as an integer value."""
    affine = Affine.of(value)
    return Expr(Op.INDEX, Type.INT, (), affine) if affine.terms else const(affine.offset, Type.INT)


def apply(op: Op, *operands: Operand) -> Expr:
    """Return the node for `op` on operands of one type. Plain numbers take that type."""
    type, args = _unify(operands)
    if op in (NEVER_INTEGER if type is Type.INT else INTEGER_ONLY):
        raise TypeError(f"{op.value} does not apply to {type.value}")
    return Expr(op, Type.INT if op in COMPARISONS else type, args)


def select(condition: Expr, chosen: Operand, otherwise: Operand) -> Expr:
    """Return `chosen` where the integer `condition` is not 0, and `otherwise` elsewhere."""
    type, args = _unify((chosen, otherwise))
    return Expr(Op.SELECT, type, (condition, *args))


def select_by_position(axis: Axis, ends: Sequence[int], parts: Sequence[Expr]) -> Expr:
    """Return the first of `parts` whose end lies beyond the position along `axis`.

    It is a binary search, so the selects are log2(parts) deep.
    """
    if len(parts) == 1:
        return parts[0]
    half = (len(parts) + 1) // 2
    early = select_by_position(axis, ends[:half], parts[:half])
    late = select_by_position(axis, ends[half:], parts[half:])
    return select(apply(Op.LT, index(axis), ends[half - 1]), early, late)


def clamp(value: Expr, low: Operand, high: Operand) -> Expr:
    return apply(Op.MIN, apply(Op.MAX, value, low), high)


def lookup(table: Table, position: Expr) -> Expr:
    """Return the element of a one-dimensional table at a position that is computed at run time."""
    return Expr(Op.LOOKUP, table.type, (position,), table)


def forest_sum(forest: Forest, column: Expr, features: Sequence[Expr]) -> Expr:
    """Return one column of a forest's value. Features that no split tests are left out."""
    leaves = forest.leaves
    if not forest.split_count:
        totals = leaves.data[~forest.roots.data].sum(0)
        return lookup(Table(leaves.name, totals, leaves.type), column)
    used, numbers = np.unique(forest.features.data, return_inverse=True)
    forest = replace(forest, features=Table(forest.features.name, numbers, Type.INT))
    return Expr(Op.FOREST, leaves.type, (column, *(features[n] for n in used)), forest)


def to_float(value: Expr, type: Type) -> Expr:
    """Convert a value to the nearest one of a float or real type."""
    return value if value.type is type else Expr(Op.TO_FLOAT, type, (value,))


def to_int(value: Expr, low: int, high: int) -> Expr:
    """Convert a float to an integer, rounding towards zero and saturating to `low..high`."""
    return Expr(Op.TO_INT, Type.INT, (value,), (int(low), int(high)))


def walk(*roots: Expr, stop: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Yield each node under the roots once, after its arguments.

    A node for which `stop` holds is yielded, but its arguments are not visited.
    """
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if stop is None or not stop(node):
                stack += [(arg, False) for arg in reversed(node.args)]


def is_reduction(node: Expr) -> bool:
    return node.op in REDUCTIONS


def rewrite(root: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Apply `rule` to every node, leaves first, each with its arguments already rewritten."""
    done: dict[Expr, Expr] = {}
    for node in walk(root):
        done[node] = rule(node.with_args(done[arg] for arg in node.args))
    return done[root]


def replace_nodes(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """Replace subexpressions as the mapping says. The replacements are not searched in turn."""
    done = dict(replacements)
    for node in walk(root, stop=replacements.__contains__):
        if node not in replacements:
            done[node] = node.with_args(done[arg] for arg in node.args)
    return done[root]


def substitute(root: Expr, binding: Binding) -> Expr:
    """Replace axes with affine indices, in every load and index of an expression."""

    def bind(node: Expr) -> Expr:
        if node.op is Op.LOAD:
            return load(node.load.substitute(binding), node.type)
        return index(node.affine.substitute(binding)) if node.op is Op.INDEX else node

    return rewrite(root, bind)


def rename_loads(root: Expr, new_name: Callable[[str], str]) -> Expr:
    """Make each load of an input or a stage read `new_name(its present name)` instead."""

    def rename(node: Expr) -> Expr:
        if node.reads_value and (name := new_name(str(node.load.source))) != node.load.source:
            return load(replace(node.load, source=name), node.type)
        return node

    return rewrite(root, rename)


def _as_type(value: int | float, type: Type) -> int | float:
    """Return the Python number that a constant of this type holds for `value`."""
    if type is not Type.INT:
        return float(type.dtype.type(value))
    if value != int(value):
        raise TypeError(f"{value} is not an integer")
    return int(value)


def _unify(operands: tuple[Operand, ...]) -> tuple[Type, tuple[Expr, ...]]:
    """Return the one type of the operands, and the operands with plain numbers made constants."""
    types = {operand.type for operand in operands if isinstance(operand, Expr)} or {Type.INT}
    if len(types) > 1:
        raise TypeError(f"operands of different types: {sorted(t.value for t in types)}")
    type = types.pop()
    return type, tuple(o if isinstance(o, Expr) else const(o, type) for o in operands)
