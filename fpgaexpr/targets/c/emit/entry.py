"""The body of the entry function: it names each value's memory and calls the stages in order."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ....ir import Program, Scan, Stage, Table
from ...manifest import ArrayProbe
from ..plan.plans import CpuPlan
from ..plan.rings import Ring
from ..plan.row_pipelines import RowPipeline
from ..plan.types import Scalar
from .stages import StageFunction
from .text import Text, plus
from .unit import TranslationUnit


def _each_element(count: int) -> str:
    return f"for (int element = 0; element < {count}; element++)"


class EntryWriter:
    """The printer of the entry function. Values live in a union with an array for each type."""

    def __init__(
        self, unit: TranslationUnit, plan: CpuPlan, functions: Mapping[str, StageFunction]
    ) -> None:
        self.unit, self.plan, self.functions = unit, plan.loops, functions
        self.offsets = plan.arena.offsets
        self.text = Text()
        self.members: dict[Scalar, None] = {}  # of the union
        self.probes: list[ArrayProbe] = []  # how to read what each probe sees

    def declaration(self, name: str) -> str:
        """Return the line that declares a pointer to a value's place in the arena."""
        scalar = self.plan.buffers[name].scalar
        return f"{self.unit.type_name(scalar)} *const {name} = {self._arena_address(name, scalar)};"

    def _pointer(self, array: str) -> str:
        """Return the argument that passes a value or a scratch array to a stage."""
        stage, _, scratch = array.partition(".")
        return (
            self._arena_address(array, self.plan.nests[stage].scratch[scratch][0])
            if scratch
            else array
        )

    def _arena_address(self, array: str, scalar: Scalar) -> str:
        self.members[scalar] = None
        return plus(f"arena->as.{scalar.dtype}s", self.offsets[array] // scalar.size)

    def _probe(self, name: str) -> None:
        """Print the hook that shows a lowered value, or its newest row, to `verify`."""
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

    def _write_nodes(self, program: Program, depth: int = 0) -> None:
        """Print the calls of a program's stages. `depth` counts the scans around it."""
        pipelines = {
            f.stage: pipeline for pipeline in self.plan.pipelines for f in pipeline.firings
        }
        for node in program.nodes:
            if isinstance(node, Stage) and node.name in self.plan.rings:
                self._advance_ring(self.plan.rings[node.name])
                continue
            for name in node.writes:
                if name not in self.plan.in_place:
                    self.text.line(self.declaration(name))
            if isinstance(node, Stage) and node in pipelines:
                if node is pipelines[node].firings[-1].stage:
                    self._write_pipeline(pipelines[node])
                continue
            if isinstance(node, Scan):
                self._write_scan(node, depth)
                read = {*program.sinks, *(name for later in program.nodes for name in later.reads)}
                self.text.lines(f"(void){name};" for name in node.writes if name not in read)
            else:
                self._call(node)
            for name in node.writes if depth == 0 else ():
                self._probe(name)

    def _advance_ring(self, ring: Ring) -> None:
        """Print the call that adds a frame to a ring, and declare the line that its readers see."""
        name, function = ring.line.stage.name, self.functions[ring.line.stage.name]
        self.text.invoke(function.symbol, [ring.array, *function.arrays[1:]])
        kind = self.unit.type_name(self.plan.buffers[name].scalar)
        start = f"{ring.array} + *{ring.head}" if ring.is_mirrored else ring.array
        self.text.line(f"const {kind} *const {name} = {start};")

    def _copy(self, to: str, source: str, scalar: Scalar | None = None, start: str = "0") -> None:
        """Copy the value `source`. A destination that is no value of the plan needs `scalar`."""
        given, scalar = self.plan.buffers[source], scalar or self.plan.buffers[to].scalar
        cast = f"({self.unit.type_name(scalar)})" if scalar != given.scalar else ""
        at = "element" if start == "0" else f"{start} + element"
        self.text.line(f"{_each_element(given.count)} {to}[{at}] = {cast}{source}[element];")

    def write_inference(self, outputs: Sequence[str]) -> None:
        """Print one inference, whose results go to the arrays named `outputs`."""
        plan, program = self.plan, self.plan.program
        self._write_nodes(program)
        for i, (array, output) in enumerate(zip(outputs, program.outputs, strict=True)):
            if plan.in_place.get(output.source) != i:
                self._copy(array, output.source, plan.outputs[i])
        self._advance_states(program)

    def state_declarations(self) -> list[str]:
        """Return the lines that declare a pointer to each array that lasts from call to call."""
        names = [state.input.name for state in self.plan.program.states]
        return list(map(self.declaration, names + [ring.head for ring in self.plan.rings.values()]))

    def reset_lines(self) -> Iterator[str]:
        """Yield the lines that give each state its first value."""
        for state in self.plan.program.states:
            source, buffer = state.input, self.plan.buffers[state.input.name]
            assert state.initial is not None
            data = np.broadcast_to(state.initial, source.shape).astype(source.type.dtype)
            ring = self.plan.rings.get(state.next)
            data = data[-1:] if ring and ring.line.starts_evenly else data
            if data.tobytes() == np.full_like(data, data.flat[0]).tobytes():
                value = self.unit.literal(data.flat[0].item(), buffer.scalar)
            else:
                table = Table(f"{source.name}_initial", data, source.type)
                cast = f"({self.unit.type_name(buffer.scalar)})"
                value = cast + self.unit.read(table, "element")[0]
            yield f"{_each_element(data.size)} {source.name}[element] = {value};"
            if ring:
                yield from self._reset_ring(ring, data.size)

    def _reset_ring(self, ring: Ring, filled: int) -> Iterator[str]:
        """Yield the lines that repeat a ring's first elements through it, doubling them each time.

        A mirrored half needs no value, since each frame in it is written before it is read.
        """
        copy, array = self.unit.helper("copy"), ring.array
        while count := min(filled, ring.length - filled):
            yield f"{copy}({array} + {filled}, {array}, {count} * sizeof *{array});"
            filled += count
        yield f"*{ring.head} = 0;"

    def _advance_states(self, program: Program) -> None:
        for state in program.states:
            if state.next not in self.plan.rings:
                self._copy(state.input.name, state.next)

    def _call(self, stage: Stage, *row: str) -> None:
        function = self.functions[stage.name]
        self.text.invoke(function.symbol, [*map(self._pointer, function.arrays), *row])

    def _write_scan(self, scan: Scan, depth: int) -> None:
        """Print the loop that runs a scan's step at each position of its sequences."""
        step, position = scan.step, f"step{depth}"
        for state, initial in zip(step.states, scan.initial, strict=True):
            self.text.line(self.declaration(state.input.name))
            self._copy(state.input.name, initial)
        forward = f"int {position} = 0; {position} < {scan.length}; {position}++"
        backward = f"int {position} = {scan.length - 1}; {position} >= 0; {position}--"
        with self.text.block(f"for ({backward if scan.reverse else forward})"):
            for source, sequence in zip(step.inputs, scan.sequences, strict=True):
                type = self.unit.type_name(self.plan.buffers[source.name].scalar)
                start = f"{sequence} + {math.prod(source.shape)} * {position}"
                self.text.line(f"const {type} *const {source.name} = {start};")
                self.text.line(f"(void){source.name};")
            self._write_nodes(step, depth + 1)
            for result, output in zip(scan.results, step.outputs, strict=True):
                self._copy(result, output.source, start=f"{math.prod(output.shape)} * {position}")
            self._advance_states(step)
        for final, state in zip(scan.finals, step.states, strict=True):
            self._copy(final, state.input.name)

    def _write_pipeline(self, pipeline: RowPipeline) -> None:
        """Print the loop over ticks, in which each stage is called when its row is due."""
        self.text.line("/* These stages take turns, a row at a time. */")
        with self.text.loops([("tick", pipeline.ticks)]):
            for firing in pipeline.firings:
                start, period, name = firing.start, firing.period, firing.stage.name
                since = f"tick - {start}" if start else "tick"
                end = start + period * (firing.calls - 1) + 1
                tests = [f"tick >= {start}"] if start else []
                if end < pipeline.ticks:
                    tests.append(f"tick < {end}")
                if period > 1:
                    tests.append(f"tick % {period} == {start % period}")
                    since = f"({since}) / {period}" if start else f"tick / {period}"
                with self.text.block(f"if ({' && '.join(tests)})" if tests else ""):
                    self._call(firing.stage, since)
                    if name in pipeline.windows:
                        self._probe(name)
        for firing in pipeline.firings:
            if firing.stage.name not in pipeline.windows:
                self._probe(firing.stage.name)

    def discard_unused(self, names: Sequence[str]) -> list[str]:
        """Return casts to void, which silence a compiler, for the names that go unused."""
        words = set(re.findall(r"\w+", str(self.text)))
        return [f"(void){name};" for name in names if name not in words]
