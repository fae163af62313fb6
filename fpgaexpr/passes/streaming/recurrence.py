"""Runs a scan for the positions of one step, and keeps its states for the next."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ...errors import Error
from ...ir import Affine, Array, Axis, Input, Load, Program, Scan, Stage, State, Type
from ...ir.affine import numbered_axes
from ...ir.expr import load, select
from ...ir.names import Namer, stem
from .history import History, TappedNode
from .timeline import Timeline, refusal


@dataclass
class Recurrences:
    """The builder of a step's recurrences. `typical` has every value of the model on a few rows."""

    timeline: Timeline
    history: History
    typical: Mapping[str, Array]
    namer: Namer
    states: list[State] = field(default_factory=list)

    def build(self, scan: Scan) -> list[TappedNode]:
        """Return the nodes that advance a scan along time by one step of the stream."""
        _require_constant_start(self.timeline.program, scan)
        lead, row = self.timeline.leads[scan.name], Axis("t", self.timeline.per_step(scan.name))
        if lead > 0:
            raise refusal(scan.layer, "steps through padding before the first sample")
        before = self._align_sequences(scan, row, lead)
        sequences = tuple(each.node.name for each in before) or scan.sequences
        step = scan.step
        if lead < 0:
            flag = self.history.has_started(row, lead, scan.layer)
            started = Stage(self.namer.value("started"), (row,), (), flag, scan.layer)
            before.append(TappedNode(started))
            sequences, step = (*sequences, started.name), self._hold_until_started(scan)
        shorter = replace(scan, step=step, length=row.size, sequences=sequences)
        return [*before, TappedNode(self._carry(shorter))]

    def _align_sequences(self, scan: Scan, row: Axis, lead: int) -> list[TappedNode]:
        """Return a stage for each sequence, which delays it to be in step with the latest one."""
        aligned = []
        for slide in self.timeline.signals[scan.name].slides:
            name, read = slide.load.source, slide.load.load
            node = load(read, self.timeline.program.values[name].type)
            back = Affine.of(row) + (lead - row.size - self.timeline.leads[name])
            axes = row, Axis("i", read.view[1])
            stage = Stage(self.namer.derived(name, "step"), axes, (), node, scan.layer)
            aligned.append(TappedNode(stage, {node: self.history.tap(slide.load, back)}))
        return aligned

    def _hold_until_started(self, scan: Scan) -> Program:
        """Return the scan's step with one more input, which keeps the states still while it is 0.

        A convolution without padding gives nothing of use until it has seen a few samples.
        """
        flag = Input(self.namer.input("started"), (), Type.INT, np.array(0), np.array(1))
        nodes, states = list(scan.step.nodes), []
        for state in scan.step.states:
            shape, axes = state.input.shape, numbered_axes(state.input.shape)
            new, old = (
                load(Load.of(x, shape, axes), state.input.type)
                for x in (state.next, state.input.name)
            )
            value = select(load(Load.of(flag.name, (), ()), Type.INT), new, old)
            nodes.append(Stage(self.namer.derived(state.next, "held"), axes, (), value, scan.layer))
            states.append(replace(state, next=nodes[-1].name))
        return Program((*scan.step.inputs, flag), tuple(nodes), scan.step.outputs, tuple(states))

    def _carry(self, scan: Scan) -> Scan:
        """Return the scan starting from where it ended in the step before."""
        kept = []
        for state, first, last in zip(scan.step.states, scan.initial, scan.finals, strict=True):
            kept.append(
                replace(state.input, name=self.namer.input(f"{stem(state.input.name)}_kept"))
            )
            initial = self.typical[first][0].reshape(state.input.shape)
            self.states.append(State(kept[-1], last, initial))
        return replace(scan, initial=tuple(source.name for source in kept))


def _require_constant_start(program: Program, scan: Scan) -> None:
    """Refuse a scan whose first states depend on an input."""
    varying = program.dependents(source.name for source in program.inputs)
    if varying.intersection(scan.initial):
        raise Error(
            f"{scan.layer} takes its first state from an input, so it cannot reset itself",
            help="start from a constant, or tie that input to an output with `states`",
        )
