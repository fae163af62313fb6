"""Permute every value so that row-major order is the order in which it is best streamed.

Images become channels-last: a window then needs a few rows, and not a whole frame.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ..ir import Affine, Array, Axis, Expr, Input, Load, Program, Shape, Stage, Type
from ..ir.affine import extent
from ..ir.expr import load, rewrite, walk
from ..ir.load import Index
from ..ir.names import Namer
from ..ir.types import strides
from .split import split_axis, straddling_axis

# How far inside a dimension belongs. A window slides along the outermost ones.
_WINDOW, _POSITION, _CHANNEL = range(3)


@dataclass(frozen=True)
class Order:
    """A permutation of elements: the new value is `old.reshape(shape).transpose(axes)`."""

    shape: Shape
    axes: tuple[int, ...]

    @staticmethod
    def unchanged(shape: Shape) -> Order:
        """Return the order that leaves a value of this shape as it is."""
        return Order(shape, tuple(range(len(shape))))

    @property
    def permuted_shape(self) -> Shape:
        return tuple(self.shape[d] for d in self.axes)

    def apply(self, rows: Array) -> Array:
        """Return a batch of old values as `(rows, size)`, in the new order."""
        moved = rows.reshape(len(rows), *self.shape).transpose(0, *(d + 1 for d in self.axes))
        return moved.reshape(len(rows), math.prod(self.shape))

    def undo(self, rows: Array) -> Array:
        """Return a batch of new values as `(rows, size)`, in the old order."""
        return Order(self.permuted_shape, tuple(np.argsort(self.axes).tolist())).apply(rows)

    def blocks(self) -> list[tuple[int, int]]:
        """Return the old stride and the size of each run of dimensions that stays together.

        They come in the new order. If there is at most one, no element moves.
        """
        found: list[tuple[int, int]] = []
        for d in self.axes:
            stride, size = strides(self.shape)[d], self.shape[d]
            if size > 1:
                if found and found[-1][0] == stride * size:
                    size *= found.pop()[1]
                found.append((stride, size))
        return found


@dataclass(frozen=True, eq=False)
class Layout:
    """A program with permuted values, and the permutation of each."""

    program: Program
    orders: Mapping[str, Order]  # of every value outside scans


class _CannotPermute(Exception):
    """A load of the named value is not affine in that value's new order."""


def channels_last(program: Program, pinned: Collection[str] = ()) -> Layout:
    """Permute the inputs and stages so that positions are outermost and channels innermost.

    Values in `pinned` keep their order, as do states, what scans read and write, and any value that
    a reader could not index affinely once it was permuted.
    """
    kept = {*pinned, *(name for s in program.states for name in (s.input.name, s.next))}
    kept.update(name for scan in program.scans for name in scan.reads + scan.writes)
    while True:
        try:
            return _lay_out(program, kept)
        except _CannotPermute as refusal:
            kept.add(refusal.args[0])


def _lay_out(program: Program, pinned: set[str]) -> Layout:
    """Permute every value that is not pinned, or raise `_CannotPermute` for one that must be."""
    orders = {name: Order.unchanged(value.shape) for name, value in program.values.items()}
    for source in program.inputs:
        if source.name not in pinned:
            depths = _dimension_depths(program, source.name)
            orders[source.name] = Order(source.shape, _argsort(depths))

    def permute(stage: Stage) -> Stage:
        stage = _permute_loads(stage, orders)
        axes = tuple(range(len(stage.axes))) if stage.name in pinned else _output_order(stage)
        orders[stage.name] = Order(stage.shape, axes)
        return replace(_sort_reduction_axes(stage), axes=tuple(stage.axes[d] for d in axes))

    nodes = program.map_outer_stages(permute).nodes
    inputs = tuple(_permute_input(source, orders[source.name]) for source in program.inputs)
    outputs = tuple(replace(o, shape=orders[o.source].permuted_shape) for o in program.outputs)
    return Layout(Program(inputs, nodes, outputs, program.states), orders)


def _argsort(keys: list[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(keys)), key=keys.__getitem__))


def _permute_input(source: Input, order: Order) -> Input:
    low, high = (
        None if limits is None else np.array(limits, ndmin=len(source.shape)).transpose(order.axes)
        for limits in (source.low, source.high)
    )
    return replace(source, shape=order.permuted_shape, low=low, high=high)


def _dimension_depths(program: Program, name: str) -> list[int]:
    """Return how far inside each dimension of a value belongs, as its first reader decides.

    A reader that reduces nothing passes the question on to its own readers.
    """
    shape = program.values[name].shape
    sizes = [size for size in shape if size > 1]
    for stage in (node for node in program.nodes if isinstance(node, Stage)):
        for node in stage.loads:
            index = [i for i, size in zip(node.load.index, node.load.view, strict=True) if size > 1]
            if node.load.source != name or [n for n in node.load.view if n > 1] != sizes:
                continue
            if stage.reduce_axes:
                found = [index_depth(stage, i) for i in index]
            else:
                later = dict(zip(stage.axes, _dimension_depths(program, stage.name), strict=True))
                found = [max((later[axis] for axis in i.axes), default=0) for i in index]
            return [found.pop(0) if size > 1 else 0 for size in shape]
    return [0] * len(shape)


def index_depth(stage: Stage, index: Index) -> int:
    """Return whether a reducing stage's index slides a window, or picks a position or channel."""
    tables = [n for n in walk(*stage.reductions) if n.reads_table]
    moving = set(index.axes) & set(stage.axes)
    if not moving or any(moving & table.axes for table in tables):
        return _CHANNEL
    return _WINDOW if set(index.axes) & set(stage.reduce_axes) else _POSITION


def _axis_strides(stage: Stage) -> dict[Axis, int]:
    """Return how many elements a step of each axis moves through the stage's largest operand."""
    axis_strides: dict[Axis, int] = {}
    if stage.loads:
        main = max(stage.loads, key=lambda n: extent(n.axes)).load
        for index, stride in zip(main.index, strides(main.view), strict=True):
            for axis in index.axes:
                step = abs(index.step(axis)) if isinstance(index, Affine) else 1
                axis_strides[axis] = max(axis_strides.get(axis, 0), step * stride)
    return axis_strides


def _output_order(stage: Stage) -> tuple[int, ...]:
    """Return the order of the stage's axes that reads its largest operand most sequentially."""
    # An axis that the operand lacks stays behind its neighbour, or goes last if it leads.
    axis_strides, keys = _axis_strides(stage), [0]
    for axis in stage.axes:
        keys.append(-axis_strides[axis] if axis in axis_strides else keys[-1])
    return _argsort(keys[1:])


def _sort_reduction_axes(stage: Stage) -> Stage:
    """Order the axes of integer reductions so that they read the operand sequentially."""
    if any(node.type is not Type.INT for node in stage.reductions):
        return stage  # the order of a float reduction is part of its meaning
    axis_strides = _axis_strides(stage)
    ordered = sorted(stage.reduce_axes, key=lambda axis: -axis_strides.get(axis, 0))
    return replace(stage, reduce_axes=tuple(ordered))


def _permute_loads(stage: Stage, orders: Mapping[str, Order]) -> Stage:
    """Make a stage read its sources in their new orders, splitting its axes where needed."""
    while straddling := _axis_to_split(stage, orders):
        axis, size = straddling
        name = Namer(other.name for other in stage.domain).fresh(axis.name.rstrip("_0123456789"))
        stage, _ = split_axis(stage, axis, Axis(name, size))

    def permuted(node: Expr) -> Expr:
        if not node.reads_value:
            return node
        return load(_permute_load(node.load, orders[str(node.load.source)]), node.type)

    return replace(stage, value=rewrite(stage.value, permuted))


def _cuts(read: Load, dimension: int, order: Order) -> list[int]:
    """Return where one dimension of a load's view spans blocks that `order` moves apart.

    Each place is a number of elements of that dimension, and the smallest comes first.
    """
    stride, size = strides(read.view)[dimension], read.view[dimension]
    inside = sorted(cut for cut, _ in order.blocks() if stride < cut < stride * size)
    if any(cut % stride or stride * size % cut for cut in inside):
        raise _CannotPermute(read.source)
    return [cut // stride for cut in inside]


def _axis_to_split(stage: Stage, orders: Mapping[str, Order]) -> tuple[Axis, int] | None:
    """Return an axis that runs across a cut in some load, and the inner size to split it at."""
    for read in (node.load for node in stage.loads):
        for d, index in enumerate(read.index):
            for cut in _cuts(read, d, orders[str(read.source)]):
                if isinstance(index, Affine) and (found := straddling_axis(index, cut)):
                    return found
    return None


def _permute_load(read: Load, order: Order) -> Load:
    """Return the load of the same elements from the permuted source.

    Each dimension is divided at its cuts, and the pieces are sorted into the new order.
    """
    blocks = order.blocks()
    if len(blocks) <= 1:
        return read
    pieces: list[tuple[int, int, Index]] = []  # old stride, size and index of each new dimension
    for d, stride in enumerate(strides(read.view)):
        index, size, done = read.index[d], read.view[d], 1
        for cut in _cuts(read, d, order):
            if not isinstance(index, Affine):
                raise _CannotPermute(read.source)
            index, digit = divmod(index, cut // done)
            if digit.high >= cut // done:
                raise _CannotPermute(read.source)
            pieces.append((stride * done, cut // done, digit))
            done = cut
        pieces.append((stride * done, size // done, index))

    def place(piece: tuple[int, int, Index]) -> tuple[int, int]:
        holders = [n for n, (low, size) in enumerate(blocks) if low <= piece[0] < low * size]
        return (holders[0] if holders else -1), -piece[0]

    _, view, indices = zip(*sorted(pieces, key=place), strict=True)
    return replace(read, view=view, index=indices)
