"""Ties outputs of a finished trace to its inputs, as the states that the option `states` names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..errors import Error
from ..ir import Array, Input, Layer, Load, Output, Program, Stage, State, Type
from ..ir.affine import numbered_axes
from ..ir.expr import clamp, load, to_float
from ..ir.names import Namer
from .options import LoadOptions, Port, require_name
from .traced import TracedModel


def tie_states(traced: TracedModel, options: LoadOptions) -> TracedModel:
    """Return the trace with each tied input as a state that starts at zero.

    A tied output is no longer a port, unless `outputs` names it.
    """
    program = traced.program
    input_names = [source.title for source in program.inputs]
    output_names = [output.title for output in program.outputs]
    ties = {
        _position(source, "input", input_names): _position(output, "output", output_names)
        for source, output in options.states.items()
    }
    if len(ties) < len(options.states):
        raise Error("states ties one input twice", help="name each input once")
    free = [i for i in range(len(input_names)) if i not in ties]
    shown = [
        i for i, x in enumerate(output_names) if i not in ties.values() or x in options.outputs
    ]
    if not free:
        raise Error("states leaves the model no input", help="tie only the inputs that hold state")
    if not shown:  # as for a recurrent cell, whose result is its state
        shown = list(range(len(output_names)))

    namer = Namer(program.names())
    stages = [
        _next_state(program, program.inputs[i], program.outputs[o], namer) for i, o in ties.items()
    ]
    sources = [program.inputs[i] for i in ties]
    zeros = [np.zeros(source.shape, source.type.dtype) for source in sources]
    states = map(State, sources, (stage.name for stage in stages), zeros)
    tied = Program(
        tuple(program.inputs[i] for i in free),
        (*program.nodes, *stages),
        tuple(program.outputs[i] for i in shown),
        (*program.states, *states),
    )
    loop = _ClosedLoop(traced, ties, free, shown)
    return replace(
        traced,
        program=tied,
        reference=loop.call if traced.reference else None,
        example=traced.example and tuple(traced.example[i] for i in free),
        reset_reference=loop.reset,
    )


def _position(port: Port, kind: str, names: Sequence[str]) -> int:
    """Return the position of an input or an output that is given by its name or its position."""
    if isinstance(port, str):
        require_name("states", port, kind, names)
        return names.index(port)
    if not -len(names) <= port < len(names):
        raise Error(
            f"states names {kind} {port}, and the model has {len(names)} {kind}(s)",
            help="count from 0, as in states={1: 1}, with nested tuples flattened",
        )
    return port % len(names)


def _next_state(program: Program, source: Input, output: Output, namer: Namer) -> Stage:
    """Return the stage that hands an output on to a state, in the state's shape and type."""
    name, given = source.title, program.values[output.source].type
    is_alike = [n for n in source.shape if n > 1] == [n for n in output.shape if n > 1]
    if not is_alike or (source.type is not given and source.type is not Type.REAL):
        raise Error(
            f"states ties the input {name!r}, {source.type.value} {source.shape}, to the output "
            f"{output.title!r}, {given.value} {output.shape}",
            help="tie each input to the output that has its next value",
        )
    axes = numbered_axes(source.shape)
    value = load(Load.of(output.source, source.shape, axes), given)
    if source.low is not None and source.high is not None:
        if source.low.max() > 0 or source.high.min() < 0:
            raise Error(f"the state {name!r} would start at 0, which its declared range leaves out")
        value = clamp(value, int(source.low.max()), int(source.high.min()))
    return Stage(
        namer.derived(source.name, "next"),
        axes,
        (),
        to_float(value, source.type),
        Layer(name, "State"),
    )


@dataclass
class _ClosedLoop:
    """The source model's runtime, with its tied outputs fed back to its inputs."""

    source: TracedModel
    ties: Mapping[int, int]  # the output that feeds each tied input
    free: Sequence[int]  # the inputs that are still ports
    shown: Sequence[int]  # and the outputs
    _kept: dict[int, Array] = field(default_factory=dict)

    def reset(self) -> None:
        self._kept.clear()
        if self.source.reset_reference is not None:
            self.source.reset_reference()

    def call(self, inputs: Sequence[Array]) -> Sequence[Array]:
        assert self.source.reference is not None
        sources, given = self.source.program.inputs, dict(zip(self.free, inputs, strict=True))
        for position in self.ties:
            shape = sources[position].shape
            given[position] = self._kept.get(position, np.zeros(shape)).reshape(shape)
        results = self.source.reference([given[position] for position in range(len(sources))])
        self._kept = {position: np.array(results[output]) for position, output in self.ties.items()}
        return [results[position] for position in self.shown]
