"""The schedule of one stage on a processor: its loops, and the sums that go to dot products."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ....ir import Array, Axis, Expr, Load, Op, Stage, Table, Type
from ....ir.affine import extent
from ....ir.domain import gather
from .tiles import Kernel
from .types import FLOATS, Range, Scalar, narrowest

Steps = tuple[tuple[int, int], ...]  # nested loops, outermost first: each a count and a stride


@dataclass(frozen=True)
class Dot:
    """One instance of a kernel: `blocks * lanes` sums for each of `pixels` pixels."""

    kernel: Kernel
    pixels: int
    lanes: int
    blocks: int
    steps: Steps  # through one pixel's inputs
    pixel_stride: int
    operand: Scalar
    sum: Scalar
    from_zero: bool  # whether a sum must start from +0, or may start from its first product
    calls: int  # in one inference, roughly

    @property
    def terms(self) -> int:
        return math.prod(count for count, _ in self.steps)

    @property
    def sum_strides(self) -> tuple[int, int]:
        """Between the sums of neighbouring pixels, and of neighbouring columns."""
        by_pixel = self.kernel.name in ("vector", "portable")
        return (self.blocks * self.lanes, 1) if by_pixel else (1, self.pixels)


@dataclass(frozen=True)
class Contraction:
    """A sum of `weight * operand`, as a dot product over `order`.

    The dot product reads the operand in place, or else from a patch. A patch of bytes that lie in
    `runs` is widened four at a time, which swaps the middle two.
    """

    node: Expr
    weight: Expr
    operand: Expr
    order: tuple[Axis, ...]
    dot: Dot
    patched: bool
    runs: Steps = ()

    def weights(self, groups: Sequence[Axis], columns: Sequence[Axis]) -> Array:
        """The weights in the order that the kernel reads them, one row for each group."""
        dot, kernel, load = self.dot, self.dot.kernel, self.weight.load
        assert isinstance(load.source, Table)
        axes = [*groups, *columns, *self.order]
        data = np.broadcast_to(gather(load, load.source.data[None], axes)[0], _shape(axes))
        data = data.reshape(extent(groups), extent(columns), extent(self.order))
        if self.runs:
            run = self.runs[-1][0]
            place = np.arange(data.shape[2]).reshape(-1, run)
            whole = run // 4 * 4
            place[:, 1:whole:4] += 1
            place[:, 2:whole:4] -= 1
            data = data[:, :, place.ravel()]
        spare = (0, dot.blocks * dot.lanes - data.shape[1]), (0, dot.terms - data.shape[2])
        data = np.pad(data, ((0, 0), *spare))
        data = data.reshape(len(data), dot.blocks, dot.lanes, -1, kernel.depth)
        if kernel.paired:
            data = data[:, :, 0::2] + 256 * data[:, :, 1::2]
        return data.swapaxes(2, 3).reshape(len(data), -1)


@dataclass(frozen=True, eq=False)
class Nest:
    """`loops` are the output axes, outermost first, but for `row`, which the caller steps through.

    The innermost loop computes `lanes` elements together. With contractions, `pixel` and then
    `columns` run inside the loops.
    """

    stage: Stage
    ranges: Mapping[Expr, Range]  # of integer nodes; a reduction's covers its partial results
    reads: Mapping[Expr, Load]  # where in memory each load finds its element
    target: Load
    row: Axis | None
    loops: tuple[Axis, ...]
    unrolled: int = 0  # how many of the innermost reduction axes are written out
    lanes: int = 1
    contractions: tuple[Contraction, ...] = ()
    pixel: Axis | None = None
    columns: tuple[Axis, ...] = ()

    @property
    def inner(self) -> tuple[Axis, ...]:
        """The reduction axes that one call runs through."""
        return tuple(axis for axis in self.stage.reduce_axes if axis != self.row)

    @property
    def scratch(self) -> dict[str, tuple[Scalar, int]]:
        """The type and length of each working array."""
        arrays = {}
        for i, contraction in enumerate(self.contractions):
            dot = contraction.dot
            arrays[f"sums{i}"] = dot.sum, dot.pixels * dot.blocks * dot.lanes
            if contraction.patched:
                arrays[f"patch{i}"] = dot.operand, dot.pixels * dot.terms
        if self.row in self.stage.reduce_axes:
            for i, node in enumerate(self.stage.reductions):
                arrays[f"partial{i}"] = self.accumulator(node), extent(self.stage.axes)
        return arrays

    @property
    def scratch_bytes(self) -> int:
        return sum(scalar.size * length for scalar, length in self.scratch.values())

    def accumulator(self, node: Expr) -> Scalar:
        if node.type is not Type.INT:
            return FLOATS[node.type]
        return narrowest(self.ranges[node], self.ranges[node.args[0]], least=4)


def _shape(axes: Sequence[Axis]) -> tuple[int, ...]:
    return tuple(axis.size for axis in axes)


def factors(node: Expr) -> tuple[Expr, Expr] | None:
    """The weight and the operand of a sum of products."""
    term = node.args[0]
    if node.op is not Op.SUM or term.op is not Op.MUL:
        return None
    a, b = term.args
    return (a, b) if a.reads_table else (b, a) if b.reads_table else None
