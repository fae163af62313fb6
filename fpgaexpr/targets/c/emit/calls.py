"""The body of the entry function: it names each value's memory and calls the stages in order."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ....ir import Program, Scan, Stage, Table
from ...manifest import ArrayProbe
from ..plan.fit import CpuPlan
from ..plan.rows import RowPipeline
from ..plan.types import Scalar
from .stages import Function
from .text import Text, plus
from .unit import TranslationUnit


def _each_element(count: int) -> str:
    return f"for (int element = 0; element < {count}; element++)"


class Calls:
    """Values live in one arena, a union with an array for each type."""

    def __init__(
        self, unit: TranslationUnit, fitted: CpuPlan, functions: Mapping[str, Function]
    ) -> None:
        self.unit, self.plan, self.functions = unit, fitted.plan, functions
        self.offsets = fitted.arena.offsets
        self.text = Text()
        self.members: dict[Scalar, None] = {}  # of the union
        self.probes: list[ArrayProbe] = []  # how to read what each probe sees

    def declare(self, name: str) -> None:
        self.text.line(self.declaration(name))

    def declaration(self, name: str) -> str:
        scalar = self.plan.buffers[name].scalar
        return f"{self.unit.type_name(scalar)} *const {name} = {self.at(name, scalar)};"

    def feed(self, name: str, sequence: str, position: str) -> None:
        """Make the input of a step stand for one position of a sequence."""
        scalar = self.plan.buffers[name].scalar
        self.text.line(
            f"const {self.unit.type_name(scalar)} *const {name} = {sequence} + {position};"
        )
        self.text.line(f"(void){name};")

    def pointer(self, array: str) -> str:
        stage, _, scratch = array.partition(".")
        return self.at(array, self.plan.nests[stage].scratch[scratch][0]) if scratch else array

    def at(self, array: str, scalar: Scalar) -> str:
        self.members[scalar] = None
        return plus(f"arena->as.{scalar.dtype}s", self.offsets[array] // scalar.size)

    def finished(self, name: str) -> None:
        """Let a probe see a value of the outermost program, or its newest row."""
        if name not in self.plan.orders:
            return
        buffer, order = self.plan.buffers[name], self.plan.orders[name]
        extents, starts = list(buffer.extents), [before for before, _ in buffer.margins]
        shown = buffer.count // (buffer.rows or 1)
        if buffer.rows:
            extents[0], starts[0] = self.plan.firings[name].calls, 0
        where, size = plus(name, buffer.count - shown), f"{shown} * sizeof *{name}"
        self.text.line(f"{self.unit.helper('watch')}({len(self.probes)}, {where}, {size});")
        self.probes.append(
            ArrayProbe(
                name=name,
                dtype=buffer.scalar.dtype,
                extents=tuple(extents),
                starts=tuple(starts),
                sizes=buffer.shape,
                shape=order.shape,
                axes=order.axes,
            )
        )

    def nodes(self, program: Program, depth: int = 0) -> None:
        streams = {f.stage: stream for stream in self.plan.streams for f in stream.firings}
        for node in program.nodes:
            for name in node.writes:
                if name not in self.plan.in_place:
                    self.declare(name)
            if isinstance(node, Stage) and node in streams:
                if node is streams[node].firings[-1].stage:
                    self._stream(streams[node])
                continue
            if isinstance(node, Scan):
                self._scan(node, depth)
                read = {*program.sinks, *(name for later in program.nodes for name in later.reads)}
                self.text.lines(f"(void){name};" for name in node.writes if name not in read)
            else:
                self._call(node)
            for name in node.writes if depth == 0 else ():
                self.finished(name)

    def copy(self, to: str, source: str, scalar: Scalar | None = None, start: str = "0") -> None:
        """Copy the value `source`. A destination that is no value of the plan needs `scalar`."""
        given, scalar = self.plan.buffers[source], scalar or self.plan.buffers[to].scalar
        cast = f"({self.unit.type_name(scalar)})" if scalar != given.scalar else ""
        at = "element" if start == "0" else f"{start} + element"
        self.text.line(f"{_each_element(given.count)} {to}[{at}] = {cast}{source}[element];")

    def run(self, outputs: Sequence[str]) -> None:
        """One inference, into arrays with these names."""
        plan, program = self.plan, self.plan.program
        self.nodes(program)
        for i, (array, output) in enumerate(zip(outputs, program.outputs, strict=True)):
            if plan.in_place.get(output.source) != i:
                self.copy(array, output.source, plan.outputs[i])
        self.advance_states(program)

    def reset_lines(self) -> Iterator[str]:
        """Give each state its first value."""
        for state in self.plan.program.states:
            source, buffer = state.input, self.plan.buffers[state.input.name]
            assert state.initial is not None
            data = np.broadcast_to(state.initial, source.shape).astype(source.type.dtype)
            if data.tobytes() == np.full_like(data, data.flat[0]).tobytes():
                value = self.unit.literal(data.flat[0].item(), buffer.scalar)
            else:
                table = Table(f"{source.name}_initial", data, source.type)
                cast = f"({self.unit.type_name(buffer.scalar)})"
                value = cast + self.unit.read(table, "element")[0]
            yield f"{_each_element(buffer.count)} {source.name}[element] = {value};"

    def advance_states(self, program: Program) -> None:
        for state in program.states:
            self.copy(state.input.name, state.next)

    def _call(self, stage: Stage, *row: str) -> None:
        function = self.functions[stage.name]
        self.text.invoke(function.symbol, [*map(self.pointer, function.arrays), *row])

    def _scan(self, scan: Scan, depth: int) -> None:
        step, position = scan.step, f"step{depth}"
        for state, initial in zip(step.states, scan.initial, strict=True):
            self.declare(state.input.name)
            self.copy(state.input.name, initial)
        forward = f"int {position} = 0; {position} < {scan.length}; {position}++"
        backward = f"int {position} = {scan.length - 1}; {position} >= 0; {position}--"
        with self.text.block(f"for ({backward if scan.reverse else forward})"):
            for source, sequence in zip(step.inputs, scan.sequences, strict=True):
                self.feed(source.name, sequence, f"{math.prod(source.shape)} * {position}")
            self.nodes(step, depth + 1)
            for result, output in zip(scan.results, step.outputs, strict=True):
                self.copy(result, output.source, start=f"{math.prod(output.shape)} * {position}")
            self.advance_states(step)
        for final, state in zip(scan.finals, step.states, strict=True):
            self.copy(final, state.input.name)

    def _stream(self, stream: RowPipeline) -> None:
        self.text.line("/* These stages take turns, a row at a time. */")
        with self.text.loops([("tick", stream.ticks)]):
            for firing in stream.firings:
                start, period, name = firing.start, firing.period, firing.stage.name
                since = f"tick - {start}" if start else "tick"
                end = start + period * (firing.calls - 1) + 1
                tests = [f"tick >= {start}"] * (start > 0) + [f"tick < {end}"] * (
                    end < stream.ticks
                )
                if period > 1:
                    tests.append(f"tick % {period} == {start % period}")
                    since = f"({since}) / {period}" if start else f"tick / {period}"
                with self.text.block(f"if ({' && '.join(tests)})" if tests else ""):
                    self._call(firing.stage, since)
                    if name in stream.windows:
                        self.finished(name)
        for firing in stream.firings:
            if firing.stage.name not in stream.windows:
                self.finished(firing.stage.name)

    def unused(self, names: Sequence[str]) -> list[str]:
        """Casts that tell a compiler which of these names nothing needs."""
        words = set(re.findall(r"\w+", str(self.text)))
        return [f"(void){name};" for name in names if name not in words]
