"""The integer program that a set of choices stands for."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...ir import Array, Input, Load, Node, Program, Scan, Shape, Stage, State, Type
from ...ir.affine import numbered_axes
from ...ir.expr import load
from ...ir.intervals import Intervals, add_stage, declared, intervals
from ...ir.names import Namer
from ...ir.types import bit_width
from ...lowered import Encoding, Lowered
from ...mode import Mode
from ...request import Requirements
from ..analysis.expressions import compact, peel, ranked, reshaped
from ..analysis.structure import Structure
from ..calibrate.observed import Observed
from ..choices import Choices, FixedFormat
from .products import Widths
from .stage import StageLowering, Surroundings


def apply_choices(
    structure: Structure,
    requirements: Requirements,
    mode: Mode,
    observed: Observed,
    choices: Choices,
) -> Lowered:
    lowering = _Lowering(structure, requirements, mode, observed, choices)
    real = structure.program
    program = lowering.program(real)
    return Lowered(
        program,
        requirements.number,
        tuple(lowering.encoding(source.name, source.shape) for source in real.inputs),
        tuple(lowering.encoding(output.source, output.shape) for output in real.outputs),
        {name: lowering.encoding(name, value.shape) for name, value in structure.values.items()},
    )


class _Lowering:
    def __init__(
        self,
        structure: Structure,
        requirements: Requirements,
        mode: Mode,
        observed: Observed,
        choices: Choices,
    ) -> None:
        self._mode = mode
        self._structure, self._requirements, self._choices = structure, requirements, choices
        self._shapes = {name: value.shape for name, value in structure.values.items()}
        self._formats = dict(choices.formats)
        for name, state in structure.tied.items():
            if state in self._formats:
                self._inherit(name, state)
        self._found = Intervals()
        self._around = Surroundings(self._shapes, self._formats, self._found, observed)
        self._namer = Namer(structure.values)

    def program(self, real: Program) -> Program:
        inputs = tuple(map(self._source, real.inputs))
        states = [(self._source(state.input), state) for state in real.states]
        nodes: list[Node] = []
        for node in real.nodes:
            nodes.append(self._stage(node) if isinstance(node, Stage) else self._scan(node, nodes))
        lowered = [
            State(source, self._handed(state.next, source, nodes), self._initial(state))
            for source, state in states
        ]
        return Program(inputs, tuple(nodes), real.outputs, tuple(lowered))

    def encoding(self, name: str, view: Shape) -> Encoding:
        found = self._found.values[name]
        low, high = found.low, found.high
        format = self._formats.get(name)
        if format is not None and name not in self._structure.inputs:
            low = min(low, int(format.low.min()))
        bits = next(size for size in (8, 16, 32, 64) if bit_width(low, high) <= size)
        dtype = f"{'' if low < 0 else 'u'}int{bits}"
        if format is None:
            return Encoding(dtype)
        shape = self._shapes[name]
        scale, zero = (_plain(reshaped(x, shape, view)) for x in (format.step, format.zero))
        return Encoding(dtype, scale, zero.astype(np.int64))

    def _source(self, source: Input) -> Input:
        if source.type is Type.REAL:
            format = self._formats[source.name]
            low, high = (_plain(x).astype(np.int64) for x in (format.low, format.high))
            source = replace(source, type=Type.INT, low=low, high=high)
        self._found.values[source.name] = declared(source)
        return source

    def _initial(self, state: State) -> Array | None:
        if state.initial is None or state.input.type is Type.INT:
            return state.initial
        return self._formats[state.input.name].encode(state.initial).reshape(state.initial.shape)

    def _inherit(self, name: str, origin: str) -> None:
        """Give a value the format of one that holds the same elements, once or at each step."""
        format, shape = self._formats[origin], self._shapes[name]
        step, zero = format.step, format.zero
        if step.size > 1 or zero.size > 1:
            step, zero = (reshaped(x, self._shapes[origin], (-1, *shape))[0] for x in (step, zero))
        else:
            step, zero = step.reshape(()), zero.reshape(())
        self._formats[name] = FixedFormat.of(step, zero, format.low.min(), format.high.max())

    def _stage(self, stage: Stage) -> Stage:
        name, structure = stage.name, self._structure
        lowering = StageLowering(
            stage,
            self._around,
            structure.sums.get(name, ()),
            Widths.of(
                structure,
                self._requirements,
                self._mode,
                name,
                self._choices.weight_bits.get(name, 16),
            ),
            self._choices.weights.get(name),
        )
        rank = len(stage.axes)
        if stage.type is Type.INT:
            value = lowering.whole(stage.value)
        elif name in structure.follows:
            target = lowering.format_of(stage.loads[0])
            value = lowering.stored(stage.value, target)
            step, zero = (x.reshape(x.shape[:rank]) for x in (target.step, target.zero))
            self._formats[name] = replace(target, step=step, zero=zero)
        elif name in self._formats:
            format, reduced = self._formats[name], (1,) * len(stage.reduce_axes)
            parts = (ranked(x, rank) for x in (format.step, format.zero, format.low, format.high))
            value = lowering.stored(
                stage.value, FixedFormat.of(*(x.reshape(x.shape + reduced) for x in parts))
            )
        else:
            gain = peel(stage, stage.value)[1]
            exact = lowering.linear(stage.value, gain)
            (value,), level = exact.terms, round(-exact.offset.item() / gain.item())
            found = lowering.integers.range(value)
            padding = [level + round(fill / gain.item()) for fill in (0, *structure.fills(name))]
            limits = min(found.low, *padding), max(found.high, *padding)
            self._formats[name] = FixedFormat.of(gain.item(), level, *limits)
        stage = replace(stage, value=value)
        if not stage.reductions:
            stage = replace(stage, reduce_axes=())
        add_stage(stage, self._shapes, self._found)
        return stage

    def _scan(self, scan: Scan, nodes: list[Node]) -> Scan:
        for source, sequence in zip(scan.step.inputs, scan.sequences, strict=True):
            if source.type is Type.REAL:
                self._inherit(source.name, sequence)
        step = self.program(scan.step)
        pairs = zip(scan.initial, step.states, strict=True)
        initial = tuple(self._handed(name, state.input, nodes) for name, state in pairs)
        scan = replace(scan, step=step, initial=initial)
        for name in scan.writes:
            if self._structure.values[name].type is Type.REAL:
                self._inherit(name, self._structure.follows[name])
        intervals(Program((), (scan,), ()), self._found)
        return scan

    def _handed(self, name: str, state: Input, nodes: list[Node]) -> str:
        """The name of the value in the state's format, which takes a stage unless it is so."""
        if name not in self._formats or self._structure.tied.get(name) == state.name:
            return name
        copy, shape = self._namer.value(name), self._shapes[name]
        axes = numbered_axes(shape)
        self._shapes[copy] = shape
        self._inherit(copy, state.name)
        value = load(Load.of(name, shape, axes), Type.REAL)
        nodes.append(self._stage(Stage(copy, axes, (), value, self._structure.layer(name))))
        return copy


def _plain(array: Array) -> Array:
    array = compact(array)
    return array.reshape(()) if array.size == 1 else array
