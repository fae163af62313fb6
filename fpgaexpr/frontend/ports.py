"""Applies to a finished trace the load options that its front end did not apply itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..errors import Error
from ..ir import Array, Input, Layer, Stage
from ..ir.affine import numbered_axes
from ..ir.expr import broadcast_constant
from .options import LoadOptions
from .ties import tie_states
from .traced import TracedModel


def apply_options(traced: TracedModel, options: LoadOptions) -> TracedModel:
    """Return a trace with the ports that the options ask for."""
    inputs = {source.title: source for source in traced.program.inputs}
    options.require_inputs(inputs)
    for name, shape in options.shapes.items():
        if shape != inputs[name].shape:
            raise Error(
                f"shapes gives {name!r} the shape {shape}, and it is fixed at {inputs[name].shape}",
                help="leave it out, or make the model again with that shape",
            )
    if options.states:
        traced = tie_states(traced, options)
    if options.constants:
        traced = _fix_inputs(traced, options)
    return _keep_outputs(traced, options) if options.outputs else traced


def _fix_inputs(traced: TracedModel, options: LoadOptions) -> TracedModel:
    """Replace each input that `constants` names with a stage that holds its value."""
    program, whole = traced.program, traced.reference
    fixed = {
        position: options.constant_for(name, source.shape, np.dtype(source.type.dtype))
        for position, source in enumerate(program.inputs)
        if (name := source.title) in options.constants
    }
    free = [position for position in range(len(program.inputs)) if position not in fixed]
    if not free:
        raise Error("constants leaves the model no input")

    def reference(inputs: Sequence[Array]) -> Sequence[Array]:
        assert whole is not None
        values = fixed | dict(zip(free, inputs, strict=True))
        return whole([values[position] for position in sorted(values)])

    stages = [_constant_stage(program.inputs[position], data) for position, data in fixed.items()]
    inputs = tuple(program.inputs[position] for position in free)
    return replace(
        traced,
        program=replace(program, inputs=inputs, nodes=(*stages, *program.nodes)),
        reference=reference if whole else None,
        example=traced.example and tuple(traced.example[position] for position in free),
    )


def _constant_stage(source: Input, data: Array) -> Stage:
    """Return a stage that takes the place, and the name, of an input."""
    label = source.title
    if source.low is not None and np.any((data < source.low) | (data > source.high)):
        raise Error(f"the constant {label!r} lies outside the range that its input declares")
    axes = numbered_axes(source.shape)
    value = broadcast_constant(label, data, axes, source.type)
    return Stage(source.name, axes, (), value, Layer(label, "Constant"))


def _keep_outputs(traced: TracedModel, options: LoadOptions) -> TracedModel:
    """Keep the outputs that `outputs` names."""
    program, whole = traced.program, traced.reference
    labels = [output.title for output in program.outputs]
    options.require_outputs(labels)
    kept = [labels.index(name) for name in options.outputs]

    def reference(inputs: Sequence[Array]) -> Sequence[Array]:
        assert whole is not None
        results = whole(inputs)
        return [results[position] for position in kept]

    outputs = tuple(program.outputs[position] for position in kept)
    return replace(
        traced, program=replace(program, outputs=outputs), reference=reference if whole else None
    )
