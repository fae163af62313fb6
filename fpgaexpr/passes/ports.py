"""What a design does at its ports: clamp integers, so that the proofs hold, and tidy NaNs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from ..ir import Array, Expr, Input, Layer, Load, Op, Program, Stage, Type
from ..ir.affine import numbered_axes
from ..ir.expr import apply, broadcast_constant, clamp, const, load, select
from ..ir.intervals import declared_interval
from ..ir.names import Namer
from .forests import split_limits
from .renaming import rename_values


def clamp_inputs(
    program: Program, carried: Sequence[tuple[ArrayLike, ArrayLike] | None]
) -> Program:
    """Clamp each integer input to its declared range, if its port can carry values outside it.

    `port_ranges` gives the lowest and highest value of each input's port, or None for a float. A
    clamped input takes the port's range as its own.
    """
    namer = Namer(program.names())
    inputs, clamps, names = [], [], {}
    for source, port in zip(program.inputs, carried, strict=True):
        if port is not None:
            low, high = map(np.asarray, port)
            limits = declared_interval(source)
            if np.any(low < limits.lows) or np.any(high > limits.highs):
                if not _is_only_split(program, source):
                    names[source.name] = namer.derived(source.name, "clamped")
                    clamps.append(_clamp_stage(source, names[source.name]))
                source = replace(source, low=low, high=high)
        inputs.append(source)
    clamped = rename_values(program, names)
    return replace(clamped, inputs=tuple(inputs), nodes=(*clamps, *clamped.nodes))


def _is_only_split(program: Program, source: Input) -> bool:
    """Return whether only forests read an input, at thresholds that no clamp could cross."""
    limits = split_limits(program, source.name)
    if limits is None:
        return False
    declared = declared_interval(source)
    return bool(np.all((declared.lows <= limits[0]) & (limits[1] < declared.highs)))


def canonicalise_nans(program: Program) -> Program:
    """Make every NaN that leaves the positive quiet one, so that outputs compare bit for bit."""
    namer, stages, outputs = Namer(program.names()), [], []
    for output in program.outputs:
        value = program.values[output.source]
        if value.type is not Type.INT:
            axes = numbered_axes(value.shape)
            x = load(Load.of(output.source, value.shape, axes), value.type)
            name = namer.derived(output.source, "sent")
            quiet = select(apply(Op.NE, x, x), math.nan, x)
            stages.append(Stage(name, axes, (), quiet, Layer(output.label or name, "output")))
            output = replace(output, source=name)
        outputs.append(output)
    return replace(program, nodes=(*program.nodes, *stages), outputs=tuple(outputs))


def _clamp_stage(source: Input, name: str) -> Stage:
    """Return the stage, called `name`, that clamps an input to its declared range."""
    kept = [d for d, size in enumerate(source.shape) if size > 1]
    axes = numbered_axes(source.shape[d] for d in kept)

    def limit(values: Array, role: str) -> Expr:
        if values.min() == values.max():
            return const(int(values.min()), Type.INT)
        shape = [values.shape[d] for d in kept]
        return broadcast_constant(f"{source.name}_{role}", values.reshape(shape), axes, Type.INT)

    limits = declared_interval(source)
    value = load(Load.of(source.name, tuple(axis.size for axis in axes), axes), Type.INT)
    clamped = clamp(value, limit(limits.lows, "min"), limit(limits.highs, "max"))
    return Stage(name, axes, (), clamped, Layer(source.title, "input clamp"))
