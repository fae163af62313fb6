"""Programs that keep a state from one call to the next, and how to get one from a recurrence.

A value is a *sequence* if it has one slice for each position in time. The step keeps only the
current slice. That is sound if a slice depends on nothing but the same slice of other sequences,
and if everything else reads only the last one. Any other use of time is refused.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..errors import Error
from ..ir import Affine, Array, Expr, Input, Node, Program, Scan, Shape, Stage, State
from ..ir.evaluate import Observer, all_values, evaluate
from ..ir.expr import load, replace_nodes
from ..ir.types import strides
from .renaming import redirect_reads, rename_values


def run_steps(
    program: Program,
    inputs: Sequence[Array],
    states: Sequence[Array] | None = None,
    observe: Observer | None = None,
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    """Run the rows as consecutive steps, and return every row's outputs and the final states.

    The first step starts from `states`, or else from a reset. Without states, this is `evaluate`.
    """
    if not program.states:
        return evaluate(program, inputs, observe), ()
    if states is None:
        states = [
            np.broadcast_to(np.asarray(s.initial), (1, *s.input.shape)) for s in program.states
        ]
    steps, count = [], len(program.outputs)
    for row in range(len(inputs[0])):
        results = evaluate(program, [*(x[row : row + 1] for x in inputs), *states], observe)
        steps.append(results[:count])
        states = results[count:]
    return tuple(np.concatenate(parts) for parts in zip(*steps, strict=True)), tuple(states)


@dataclass(frozen=True, eq=False)
class Step:
    """One step of a recurrent model, as a stateful program."""

    program: Program
    length: int  # of the sequences that the model was traced on
    time: tuple[int | None, ...]  # the dimension that each input has lost

    def rows(self, sequences: Sequence[Array]) -> tuple[Array, ...]:
        """Convert a batch of the traced model's inputs to steps, one sequence after another.

        An input that has no dimension of time is repeated at every step.
        """
        steps = (
            np.repeat(x, self.length, axis=0) if d is None else np.moveaxis(x, 1 + d, 1)
            for x, d in zip(sequences, self.time, strict=True)
        )
        return tuple(
            x.reshape(-1, *i.shape) for x, i in zip(steps, self.program.inputs, strict=True)
        )


def extract_step(program: Program) -> Step:
    """Turn a recurrent model into a program that takes one position a call and keeps its states.

    After `t` calls, the step has given what the model gives for a sequence of length `t`.
    """
    scans = program.scans
    if not scans:
        raise Error("stateful needs a recurrent layer, and the model has none", help="leave it out")
    for scan in scans:
        if scan.reverse or scan.length != scans[0].length:
            raise _refusal(scan, "runs backwards" if scan.reverse else "has another length")
    time = _TimeAxes(program, scans[0].length)
    initial = _initial_values(program)

    nodes: list[Node] = []
    states: list[State] = []
    aliases: dict[str, str] = {}
    for node in program.nodes:
        if isinstance(node, Stage):
            nodes.append(time.one_position(node))
            continue
        step = node.step
        given = {
            i.name: aliases.get(s, s) for i, s in zip(step.inputs, node.sequences, strict=True)
        }
        nodes += [redirect_reads(inner, given) for inner in step.nodes]
        aliases |= {w: given.get(s, s) for w, s in zip(node.writes, step.sinks, strict=True)}
        states += [
            State(s.input, given.get(s.next, s.next), initial[name].reshape(s.input.shape))
            for s, name in zip(step.states, node.initial, strict=True)
        ]
    time_dimensions = tuple(time.dimension(source.name, source.shape) for source in program.inputs)
    inputs = tuple(replace(i, shape=time.slice_shape(i.name, i.shape)) for i in program.inputs)
    outputs = tuple(replace(o, shape=time.slice_shape(o.source, o.shape)) for o in program.outputs)
    stepwise = rename_values(Program(inputs, tuple(nodes), outputs), aliases)
    return Step(replace(stepwise, states=tuple(states)), time.length, time_dimensions)


class _TimeAxes:
    """The values that are sequences, found outwards from those that the scans read and write."""

    def __init__(self, program: Program, length: int) -> None:
        self.length = length
        self._strides: dict[str, int] = {}  # between one position and the next
        if length == 1:
            return
        for node in reversed(program.nodes):
            if isinstance(node, Scan):
                for name in node.sequences + node.results:
                    self._strides[name] = program.values[name].size // length
            elif (d := self.dimension(node.name, node.shape)) is not None:
                self._mark_sources(node, Affine.of(node.axes[d]))
        at_the_end: set[str] = set()  # values that exist only once the sequence is over
        for node in program.nodes:
            if isinstance(node, Stage):
                self._mark_stage(node)
            repeated = isinstance(node, Scan) or node.name in self._strides
            if repeated and at_the_end & {*node.reads}:
                raise _refusal(node, "needs the end of the sequence at every step")
            if isinstance(node, Scan):
                at_the_end |= {*node.finals}
            elif not repeated and {*node.reads} & (at_the_end | self._strides.keys()):
                at_the_end.add(node.name)

    def dimension(self, name: str, shape: Shape) -> int | None:
        """Return the dimension of time when a value is viewed as `shape`, if it is a sequence."""
        if name not in self._strides:
            return None
        places = list(zip(shape, strides(shape), strict=True))
        if (self.length, self._strides[name]) not in places:
            raise Error(
                f"stateful needs an axis for time, and {name} is used in the shape {shape}",
                help="do not flatten the sequence",
            )
        return places.index((self.length, self._strides[name]))

    def slice_shape(self, name: str, shape: Shape) -> Shape:
        """Return the shape without its dimension of time, if it has one."""
        time = self.dimension(name, shape)
        return tuple(size for d, size in enumerate(shape) if d != time)

    def one_position(self, stage: Stage) -> Stage:
        """Return the stage for the current position, with time removed from it and its loads."""
        own = self.dimension(stage.name, stage.shape)
        now = Affine.of(self.length - 1 if own is None else stage.axes[own])
        slices: dict[Expr, Expr] = {}
        for node in stage.loads:
            read = node.load
            if (d := self.dimension(str(read.source), read.view)) is not None:
                if read.index[d] != now:
                    raise _refusal(stage, "reads other steps than the latest")
                kept = [other for other in range(len(read.view)) if other != d]
                slices[node] = load(read.keep_dimensions(kept), node.type)
        value = replace_nodes(stage.value, slices)
        if value.axes & {*now.axes}:
            raise _refusal(stage, "depends on the position in the sequence")
        return replace(stage, axes=tuple(a for a in stage.axes if a not in now.axes), value=value)

    def _mark_sources(self, stage: Stage, now: Affine) -> None:
        """Mark as a sequence each value that the stage indexes with its axis of time, `now`."""
        for read in (node.load for node in stage.loads):
            if now in read.index:
                stride = math.prod(read.view[read.index.index(now) + 1 :])
                self._strides.setdefault(str(read.source), stride)

    def _mark_stage(self, stage: Stage) -> None:
        """Mark the stage as a sequence if one of its axes runs along a source's time."""
        for read in (node.load for node in stage.loads):
            d = self.dimension(str(read.source), read.view)
            for axis, stride in zip(stage.axes, strides(stage.shape), strict=True):
                if d is not None and axis.size == self.length and read.index[d] == Affine.of(axis):
                    self._strides.setdefault(stage.name, stride)


def _initial_values(program: Program) -> dict[str, Array]:
    """Evaluate every value that depends on no input, among which the first states must be."""
    varying = {source.name for source in program.inputs}
    constant: list[Node] = []
    for node in program.nodes:
        if isinstance(node, Scan) and varying & {*node.initial}:
            raise Error(
                f"{node.layer} takes its first state from an input, so it cannot reset itself",
                help="start from a constant, or leave stateful out and pass the state yourself",
            )
        if isinstance(node, Scan) or varying & {*node.reads}:
            varying |= {*node.writes}
        else:
            constant.append(node)
    return all_values(Program((Input("none", ()),), tuple(constant), ()), [np.zeros(1)])


def _refusal(node: Node, why: str) -> Error:
    return Error(
        f"{node.layer} {why}, so the model cannot run one step at a time",
        help="leave stateful out to compile the whole sequence",
    )
