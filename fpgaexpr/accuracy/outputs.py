"""What a model's structure says about its outputs: their channels, sigmoids and argmaxes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ..ir import Array, Expr, Op, Output, Program, Stage, Type
from ..ir.expr import COMPARISONS, const, rewrite, walk
from .streams import run_streams

_QUANTISED_ERROR = 0.02  # by which a quantiser after a sigmoid may move 0 and 1


def class_axis(program: Program, output: Output) -> int | None:
    """Return the dimension along which an output's scores lie, or None if it has one element.

    In a map it is the first or the last, whichever is as long as some layer has outputs. Where that
    does not tell, an image has its classes along the shorter, and a sequence along the last.
    """
    return next(iter(_channel_axes(program, output)), None)


def column_axes(program: Program, output: Output) -> tuple[int, ...]:
    """Return the dimensions that tell an output's columns apart. Where either end of a map may
    hold its channels, both do, so that no channel is judged by the spread of another."""
    return tuple(sorted(d for d in _channel_axes(program, output) if output.shape[d] > 1))


def _channel_axes(program: Program, output: Output) -> list[int]:
    """Return the dimensions that may hold the channels, the likelier first."""
    shape = output.shape
    long = [d for d, size in enumerate(shape) if size > 1]
    if len(long) < 2:
        return long
    first, last = int(shape[0] == 1), len(shape) - 1
    is_image = last - first > 1
    widths = {1} if is_image else set()
    for stage in program.stages():
        weights = [node for node in walk(*stage.reductions) if node.reads_table]
        widths |= {axis.size for axis in stage.axes if any(axis in n.axes for n in weights)}
    ends = sorted((last, first), key=lambda d: (shape[d] not in widths, is_image and shape[d]))
    return ends[:1] if (shape[first] in widths) != (shape[last] in widths) else ends


def sigmoid_elements(program: Program, samples: Sequence[Array]) -> list[Array]:
    """Mark, in each output, the elements that are a sigmoid's result.

    Every sigmoid is held at 0 and then at 1, and an element that follows is one. That sees through
    views, joins, averages and quantisers, and is not misled by a sigmoid that is scaled to a unit.
    """
    if not any(map(_is_sigmoid, walk(*(stage.value for stage in program.stages())))):
        return [np.zeros(output.shape, bool) for output in program.outputs]
    rows = [x[:2] for x in samples]
    held = (program.map_stages(partial(_with_sigmoids_at, level)) for level in (0.0, 1.0))
    return [
        np.all(np.abs(low) + np.abs(high - 1.0) <= _QUANTISED_ERROR, 0)
        for low, high in zip(*(run_streams(each, rows, 1) for each in held), strict=True)
    ]


def _with_sigmoids_at(level: float, stage: Stage) -> Stage:
    value = rewrite(stage.value, lambda n: const(level, n.type) if _is_sigmoid(n) else n)
    return replace(stage, value=value)


def _is_sigmoid(node: Expr) -> bool:
    """Recognise the operation itself, and `1 / (1 + exp(x))` as NumPy code spells it."""
    if node.op is not Op.DIV:
        return node.op is Op.SIGMOID
    one, (above, below) = const(1, node.type), node.args
    ops = {arg.op for arg in below.args if arg is not one}
    return above is one and below.op is Op.ADD and one in below.args and ops == {Op.EXP}


def argmax_scores(program: Program) -> Output | None:
    """Return the scores behind the first output, if that is the position of the largest."""
    stages = {node.name: node for node in program.nodes if isinstance(node, Stage)}
    position = stages.get(program.outputs[0].source)
    if position is None or position.type is not Type.INT or len(position.reads) != 2:
        return None
    best = next((stages[n] for n in position.reads if n in stages and _is_largest(stages[n])), None)
    if best is None or set(position.reads) != {best.name, *best.reads}:
        return None
    # It may only compare, so that no scale or zero point of the scores matters.
    real = {node for node in walk(position.value) if node.type is Type.REAL}
    only_loads = all(node.reads_value and not node.load.padded_dimensions for node in real)
    only_compares = all(n.op is Op.LE for n in walk(position.value) if real & set(n.args))
    if not (real and only_loads and only_compares):
        return None
    (name,) = best.reads
    shape = program.values[name].shape
    is_vector = math.prod(best.shape) == 1
    return Output(name, (math.prod(shape),) if is_vector else shape, "scores")


def starts_with_label(program: Program) -> bool:
    """Return whether the first output is one class, which scores in a later output go with."""
    first = program.values[program.outputs[0].source]
    stage = next((x for x in program.stages() if x.name == program.outputs[0].source), None)
    if stage is None or len(program.outputs) < 2 or (first.size, first.type) != (1, Type.INT):
        return False
    return any(node.op in COMPARISONS for node in walk(stage.value))


def _is_largest(stage: Stage) -> bool:
    root = stage.value
    return (
        root.op is Op.LARGEST
        and root.args[0].reads_value
        and not root.args[0].load.padded_dimensions
    )
