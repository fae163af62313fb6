"""Finds the sums of a stage that a dot product can take, and how it is to read their operands."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ....ir import Axis, Expr, Op, Stage, Table, Type
from ....ir.affine import extent
from ....ir.expr import walk
from .buffers import Buffer
from .nest import Contraction, Dot, Nest, Steps, factors
from .tiles import Kernel, float_kernel, integer_kernel
from .types import FLOATS, narrowest

_MOST_NESTED_STEPS = 4
_FEWEST_COLUMNS = 2


def with_dots(nest: Nest, cpu: str, buffers: Mapping[str, Buffer]) -> Nest | None:
    """The nest with every reduction as a contraction, if they all can be."""
    stage = nest.stage
    pairs = [pair for node in stage.reductions if (pair := factors(node))]
    if not pairs or len(pairs) < len(stage.reductions) or nest.row in stage.reduce_axes:
        return None
    columns = [a for a in nest.loops if all(a in w.axes and a not in x.axes for w, x in pairs)]
    pixels = [a for a in nest.loops if all(a not in w.axes for w, _ in pairs)]
    if extent(columns) < _FEWEST_COLUMNS:
        return None
    kernels = [
        _kernel(nest, cpu, node, *pair) for node, pair in zip(stage.reductions, pairs, strict=True)
    ]
    if kernels[0] is None or None in kernels:
        return None

    def cost(axis: Axis, kernel: Kernel = kernels[0]) -> float:
        return kernel.cost(axis.size, extent(columns), *kernel.tile(axis.size, extent(columns)))

    pixel = min(reversed(pixels), key=cost, default=None)
    loops = tuple(axis for axis in nest.loops if axis not in columns and axis != pixel)
    nest = replace(nest, loops=loops, pixel=pixel, columns=tuple(columns))
    alike = len({(k, nest.accumulator(n)) for k, n in zip(kernels, stage.reductions, strict=True)})
    tall = pixel.size if pixel and alike == 1 else 1  # siblings must agree on their pixels
    found = [
        _contraction(nest, node, *pair, kernel, kernel.tile(tall, extent(columns)), buffers)
        for node, pair, kernel in zip(stage.reductions, pairs, filter(None, kernels), strict=True)
    ]
    return replace(nest, contractions=tuple(found))


def _kernel(nest: Nest, cpu: str, node: Expr, weight: Expr, operand: Expr) -> Kernel | None:
    if node.type is Type.INT:
        return integer_kernel(cpu, *(nest.ranges[n] for n in (weight, operand, node)))
    return float_kernel(cpu, FLOATS[node.type])


def _contraction(
    nest: Nest,
    node: Expr,
    weight: Expr,
    operand: Expr,
    kernel: Kernel,
    tile: tuple[int, int],
    buffers: Mapping[str, Buffer],
) -> Contraction:
    integer, order = node.type is Type.INT, nest.inner
    terms = -(-extent(order) // kernel.depth) * kernel.depth
    copied = kernel.operand or (narrowest(nest.ranges[operand]) if integer else FLOATS[node.type])
    from_zero = not integer and _shows_sign_of_zero(node, nest.stage)
    calls = extent(nest.stage.axes) // (extent(nest.columns) * tile[0])
    blocks = math.ceil(extent(nest.columns) / tile[1])
    total = nest.accumulator(node)
    dot = Dot(kernel, *tile, blocks, ((terms, 1),), terms, copied, total, from_zero, calls)
    load = nest.reads[operand] if operand.reads_value else None
    if load is None or load.overhangs or not load.is_affine:
        return Contraction(node, weight, operand, order, dot, patched=True)

    address, stored = load.address, buffers[str(load.source)].scalar
    if integer:  # only a float sum has an order of its own
        order = tuple(sorted(order, key=lambda axis: -abs(address.step(axis))))
    steps = _merged([(axis.size, address.step(axis)) for axis in order])
    in_place = kernel.operand is None and len(steps) <= _MOST_NESTED_STEPS
    if in_place and (not integer or stored.size <= copied.size):
        stride = address.step(nest.pixel) if nest.pixel else 0
        dot = replace(dot, steps=steps, pixel_stride=stride, operand=stored)
        return Contraction(node, weight, operand, order, dot, patched=False)
    widens = kernel.operand and stored.size == 1 and steps[-1][1] == 1 and steps[-1][0] >= 4
    return Contraction(node, weight, operand, order, dot, True, steps if widens else ())


def _shows_sign_of_zero(total: Expr, stage: Stage) -> bool:
    """False if the sum is only added to a bias with no -0, after which both zeros are alike."""
    users = [node for node in walk(stage.value) if total in node.args]
    for user in users:
        bias = user.args[user.args[0] is total] if user.op is Op.ADD else user
        if not bias.reads_table or bias.load.overhangs:
            return True
        assert isinstance(bias.load.source, Table)
        if np.signbit(bias.load.source.data[bias.load.source.data == 0]).any():
            return True
    return not users


def _merged(steps: Sequence[tuple[int, int]]) -> Steps:
    """The same walk, with each loop that continues the one inside it joined to that one."""
    merged = [(1, 1)]
    for size, stride in reversed(steps):
        inner, inner_stride = merged[0]
        if inner == 1:
            merged[0] = size, stride
        elif stride == inner * inner_stride:
            merged[0] = size * inner, inner_stride
        elif size > 1:
            merged.insert(0, (size, stride))
    return tuple(merged)
