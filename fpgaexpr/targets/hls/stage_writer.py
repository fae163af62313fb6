"""Prints the body of a stage's task."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...hardware.schedule.loops import Schedule, loop_steps
from ...ir import Affine, Array, Axis, Expr, Indirect, Op, Table, Type
from ...ir.affine import row_major
from ...ir.expr import REDUCTIONS
from ...ir.load import Index
from ...ir.names import Namer, identifier
from ..c.emit.expressions import OTHER, Code, Printer, number
from ..c.emit.indices import affine_text, inside, reach
from ..c.emit.text import Text
from ..c.plan.types import INT32, INT64, narrowest
from .pairs import with_zero
from .roms import table_axes, table_words
from .unit import Element, HlsUnit, partition, pipelined, reshape, unrolled, when
from .windows import Tap

if TYPE_CHECKING:
    from .stages import StageTask


class _Nest:
    """The variables of a schedule's loops and lanes."""

    def __init__(self, plan: Schedule, suffix: str) -> None:
        self.plan, namer = plan, Namer()
        self.names: dict[Axis, str] = {}
        for axis in plan.stage.domain:
            stem = namer.fresh(identifier(axis.name))
            self.names |= {plan.time(axis): f"{stem}_{suffix}", plan.lane(axis): f"{stem}_lane"}

    def text(self, value: Affine, cast: str = "") -> str:
        return affine_text(value, lambda axis: cast + self.names[axis])

    def flat(self, axes: Iterable[Axis]) -> str:
        return self.text(row_major(list(axes)))

    def lanes(self, axes: Sequence[Axis]) -> list[tuple[str, int]]:
        return [(self.names[lane], lane.size) for lane in map(self.plan.lane, axes)]

    def lane(self, axes: Sequence[Axis]) -> str:
        return self.flat(map(self.plan.lane, axes))

    def busy(self, axes: Sequence[Axis]) -> list[str]:
        """Whether a lane is still within these axes."""
        ragged = filter(self.plan.is_ragged, axes)
        return [f"{self.text(self.plan.binding[axis])} < {axis.size}" for axis in ragged]

    def at_end(self, loops: Sequence[Axis]) -> list[str]:
        return [f"{self.names[loop]} == {loop.size - 1}" for loop in loops]


class TaskWriter:
    def __init__(self, unit: HlsUnit, task: StageTask) -> None:
        self.unit, self.task, self.plan, self.stage = unit, task, task.plan, task.plan.stage
        self.head, self.text = Text(), Text()  # the declarations, and the loop
        self.ranges, self.partials = task.ranges, task.partials
        self.printer = Printer(unit, self.text, self.ranges)
        self.nest = _Nest(self.plan, "round")
        self.roms: dict[tuple[Expr, _Nest], Code] = {}

    def body(self) -> Text:
        task, plan, text = self.task, self.plan, self.text
        end, steps = task.lead + plan.clocks, task.steps // task.pace
        running = [f"step >= {task.lead}"] * (task.lead > 0) + [f"step < {end}"] * (end < steps)
        rings = [tap for tap in task.taps.values() if not tap.ring.direct]
        self._declare_counters(self.nest)
        with pipelined(text, steps, task.pace):
            text.lines(self._dependences())
            for tap in rings:
                self._declare_ring(tap)
                text.line(f"const bool {tap.name}_has_room = {self._has_room(tap, end)};")
            text.lines(_push(tap) for tap in rings if not tap.ring.distance)
            with when(text, running):
                for tap in task.taps.values():
                    self._fetch(tap)
                sums = self._reduce()
                if plan.beat == plan.results:
                    with when(text, self.nest.at_end(plan.reduce_loops)):
                        self._finish(self.nest, sums)
                else:
                    self._start_turns()
                self._advance(self.nest, rings)
            if plan.beat < plan.results:
                self._take_turn(sums)
            text.lines(_push(tap) for tap in rings if tap.ring.distance)
        self.head.lines(str(text).splitlines())
        return self.head

    def _declare_counters(self, nest: _Nest) -> None:
        for loop in nest.plan.loops:
            self.head.line(f"{self.unit.counter(loop.size - 1)} {nest.names[loop]} = 0;")

    def _advance(self, nest: _Nest, taps: Sequence[Tap]) -> None:
        """Count on, innermost loop first, and move each window with the counters."""
        loops = nest.plan.loops
        moves = [tap.ring.move(np.array(loop_steps(tap.ring.window.base, loops))) for tap in taps]
        for level, loop in reversed(list(enumerate(loops, 1))):
            opening = "if" if level == len(loops) else "else if"
            with self.text.block(f"{opening} ({nest.names[loop]} < {loop.size - 1})"):
                self.text.line(f"{nest.names[loop]}++;")
                self.text.lines(f"{nest.names[inner]} = 0;" for inner in loops[level:])
                for tap, (rows, phases) in zip(taps, moves, strict=True):
                    if rows[level] or phases[level]:
                        self.text.line(f"{tap.name}_ring.move({rows[level]}, {phases[level]});")

    def _declare_ring(self, tap: Tap) -> None:
        ring, banks, name = tap.ring, tap.ring.banks, tap.name
        beat, beats, element = ring.framing.beat, ring.framing.beats, tap.channel.element.name
        count = len(banks.copies) * banks.count
        self.head.line(f"static {element} {name}_cells[{count}][{ring.rows}][{banks.word}];")
        if ring.rows == 1:
            self.head.line(partition(f"{name}_cells"))
        else:
            self.head.line(partition(f"{name}_cells", 1))
            self.head.line(reshape(f"{name}_cells", 3))
        sizes = (len(banks.copies), banks.count, banks.stride, ring.rows, banks.word, beat)
        kind = f"{element}, {self.unit.counter(max(ring.rows, beats, banks.count))}"
        self.head.line(f"fpgaexpr::ring<{kind}, {', '.join(map(str, sizes))}> {name}_ring;")

    def _has_room(self, tap: Tap, end: int) -> str:
        ring, name, beat = tap.ring, tap.name, tap.ring.framing.beat
        wanted = [f"{name}_ring.beats < {ring.framing.beats}"]
        if ring.wraps:
            last = self.nest.text(ring.window.dead + (ring.capacity - beat))
            room = f"{beat} * " * (beat > 1) + f"{name}_ring.beats <= {last}"
            wanted.append(f"({room} || step >= {end})" if ring.outlasts_rounds else room)
        return " && ".join(wanted)

    def _fetch(self, tap: Tap) -> None:
        ring, name, text = tap.ring, tap.name, self.text
        if ring.direct:
            text.line(f"const {tap.channel.beat_type} {name} = {tap.channel.read()};")
            text.line(f"(void){name};")
            return
        ahead, picks = ring.layout(ring.window.offsets)
        self._constants(f"{name}_ahead", ahead)
        self._constants(f"{name}_picks", picks)
        base = f"{name}_ring.base"
        for jump, stride in ring.window.jumps:
            moves = self.unit.rom(
                self.head, f"{name}_jumps", np.stack(ring.move(jump.table.data * stride), 1)
            )
            at = self.nest.text(jump.position)
            base += f".moved({moves.read(at, '0').text}, {moves.read(at, '1').text})"
        text.line(f"{tap.channel.element.name} {name}_taps[{len(picks)}];")
        text.line(partition(f"{name}_taps"))
        arrays = [f"{name}_{role}" for role in ("ahead", "picks", "taps")]
        text.invoke(f"{name}_ring.fetch", [f"{name}_cells", base, *arrays])

    def _constants(self, array: str, values: Array) -> None:
        scalar = narrowest((0, int(values.max())))
        opening = f"static const {self.unit.type_name(scalar)} {array}[{values.size}] = {{"
        first, *others = self.unit.rows(values, scalar)
        short = [f"{opening}{first.strip(' ,')}}};"]
        self.head.lines([opening, first, *others, "};"] if others else short)
        self.head.line(partition(array))

    def _reduce(self) -> dict[Expr, tuple[str, Element]]:
        """One round of each reduction. The arrays that hold the results once they are complete."""
        plan, nest, text, axes = self.plan, self.nest, self.text, self.stage.axes
        slots, sums = plan.loops_of(plan.inner_axes), {}
        for n, node in enumerate(self.stage.reductions):
            element = self.unit.element(self.partials.get(node, node.type))
            sums[node] = f"sums{n}", element
            self.head.line(f"static {element.name} sums{n}[{plan.results}];")
            self.head.line(partition(f"sums{n}"))
            kept = f"partial{n}[{nest.flat(slots)}][{nest.lane(axes)}]"
            if plan.reduce_loops:
                self._declare_accumulators(f"partial{n}", element, plan.slots)
            paired = self._paired(node, f"paired{n}") if node in self.task.pairings else None
            with unrolled(text, nest.lanes(axes)), when(text, nest.busy(axes)):
                total = self._accumulate(node, f"total{n}", element.code(kept), paired)
                stored = self.printer.cast(total, element.scalar).text
                if plan.reduce_loops:
                    text.line(f"{kept} = {stored};")
                with when(text, nest.at_end(plan.reduce_loops)):
                    text.line(f"sums{n}[{nest.lane(axes)}] = {stored};")
        return sums

    def _paired(self, node: Expr, array: str) -> Code:
        """Add one round's products with two lanes on each multiplier. Return this lane's sum."""
        plan, nest, text, pairing = self.plan, self.nest, self.text, self.task.pairings[node]
        axes, domain = self.stage.axes, self.stage.domain
        terms = plan.width(self.stage.reduce_axes)
        factors = {f"{array}_own": pairing.own, f"{array}_shared": pairing.shared}
        elements = {
            name: self.unit.element(with_zero(self.ranges[f])) for name, f in factors.items()
        }
        for name, element in elements.items():
            text.lines([f"{element.name} {name}[{plan.results}][{terms}];", partition(name)])
        place = f"[{nest.lane(axes)}][{nest.lane(self.stage.reduce_axes)}]"
        with unrolled(text, nest.lanes(domain)):
            text.lines(f"{name}{place} = 0;" for name in factors if nest.busy(domain))
            with when(text, nest.busy(domain)):
                for name, factor in factors.items():
                    value = self.printer.cast(self._print(factor, nest), elements[name].scalar)
                    text.line(f"{name}{place} = {value.text};")
        low, high = with_zero(self.ranges[node.args[0]])
        total = self.unit.element((terms * low, terms * high))
        packed = self.unit.element(pairing.packed_range(self.ranges))
        text.lines([f"{total.name} {array}[{plan.results}];", partition(array)])
        stride = plan.width(axes[axes.index(pairing.axis) + 1 :])
        sizes = f"{pairing.shift}, {pairing.terms}, {stride}, {plan.lane(pairing.axis).size}"
        text.invoke(f"fpgaexpr::paired_sums<{packed.name}, {sizes}>", [*factors, array])
        return total.code(f"{array}[{nest.lane(axes)}]")

    def _declare_accumulators(self, array: str, element: Element, slots: int) -> None:
        self.head.line(f"static {element.name} {array}[{slots}][{self.plan.results}];")
        self.head.line(partition(array, 2 if slots > 1 else 0))

    def _dependences(self) -> list[str]:
        """Each accumulator is read again only after all the others of its lane, and a ring's cell
        only some steps after it was written."""
        slots = self.plan.slots if self.plan.reduce_loops else 1
        distances = {f"partial{n}": slots for n in range(len(self.stage.reductions)) if slots > 1}
        rings = {
            f"{t.name}_cells": t.ring.distance for t in self.task.taps.values() if t.ring.distance
        }
        terms = [f"variable={array} type=intra dependent=false" for array in rings] + [
            f"variable={array} type=inter direction=RAW distance={distance} dependent=true"
            for array, distance in (distances | rings).items()
        ]
        return [f"#pragma HLS DEPENDENCE {term}" for term in terms]

    def _accumulate(self, node: Expr, variable: str, kept: Code, paired: Code | None) -> Code:
        """Floats are added in order. Integer lanes are added first, so that only one addition
        lies between a round's accumulator and the next round's."""
        printer, nest, text, axes = self.printer, self.nest, self.text, self.stage.reduce_axes
        op, term = REDUCTIONS[node.op], node.args[0]
        combine = printer.extreme if op in (Op.MIN, Op.MAX) else printer.infix
        scalar = printer.working(term, also=self.partials.get(node, (0, 0)))
        low, high = self.partials.get(node, (-math.inf, math.inf))
        start = number({Op.ADD: 0, Op.MUL: 1, Op.MAX: low, Op.MIN: high}[op])
        earlier, total = start, Code(variable, scalar)
        if loops := self.plan.reduce_loops:
            first = " && ".join(f"{nest.names[loop]} == 0" for loop in loops)
            earlier = printer.choose(first, start, kept, scalar)
        if paired is not None:
            whole = combine(op, scalar, paired, earlier) if loops else printer.cast(paired, scalar)
            text.line(f"const {self.unit.type_name(scalar)} {variable} = {whole.text};")
            return total
        lanes_first = bool(loops) and node.type is Type.INT and self.plan.width(axes) > 1
        opening = printer.cast(start if lanes_first else earlier, scalar).text
        text.line(f"{self.unit.type_name(scalar)} {variable} = {opening};")
        with unrolled(text, nest.lanes(axes)), when(text, nest.busy(axes)):
            text.line(f"{variable} = {combine(op, scalar, total, self._print(term, nest)).text};")
        if lanes_first:
            text.line(f"{variable} = {combine(op, scalar, total, earlier).text};")
        return total

    def _start_turns(self) -> None:
        """A few lanes finish the sums, a beat a step, while the next ones accumulate."""
        plan, nest = self.plan, self.nest
        turns = str(plan.results // plan.beat)
        self.head.line(f"{self.unit.counter(int(turns))} turns = 0;")
        if axis := plan.ragged_output:
            (last,) = nest.at_end([plan.time(axis)])
            turns = f"{last} ? {-(-plan.last_results // plan.beat)} : {turns}"
        with when(self.text, nest.at_end(plan.reduce_loops)):
            self.text.line(f"turns = {turns};")

    def _take_turn(self, sums: Mapping[Expr, tuple[str, Element]]) -> None:
        nest = _Nest(self.plan.finish, "turn")
        self._declare_counters(nest)
        with self.text.block("if (turns > 0)"):
            self._finish(nest, sums)
            self.text.lines(f"fpgaexpr::drop<{self.plan.beat}>({s});" for s, _ in sums.values())
            self.text.line("turns--;")
            self._advance(nest, [])

    def _finish(self, nest: _Nest, sums: Mapping[Expr, tuple[str, Element]]) -> None:
        value, text, axes = self.task.value, self.text, self.stage.axes
        lane = nest.lane(axes)
        known = {node: element.code(f"{array}[{lane}]") for node, (array, element) in sums.items()}
        text.line(f"{value.beat_type} beat = {{}};")
        with unrolled(text, nest.lanes(axes)), when(text, nest.busy(axes)):
            result = self._print(self.stage.value, nest, known)
            text.line(f"beat.at[{lane}] = {self.printer.cast(result, value.element.scalar).text};")
        value.send(self.unit, text, "beat")

    def _print(self, root: Expr, nest: _Nest, known: Mapping[Expr, Code] | None = None) -> Code:
        return self.printer.print(root, lambda leaf: self._leaf(leaf, nest), known or {})

    def _leaf(self, node: Expr, nest: _Nest) -> Code:
        if node.op is Op.INDEX:
            value = node.affine.substitute(nest.plan.binding)
            narrow = INT32.holds((-reach(value), reach(value)))
            cast = "" if narrow else f"({self.unit.type_name(INT64)})"
            return Code(nest.text(value, cast), None, OTHER)
        if isinstance(node.load.source, Table):
            if (node, nest) not in self.roms:
                self.roms[node, nest] = self._tabulated(node, node.load.source, nest)
            return self.roms[node, nest]
        return self._tapped(node)

    def _tabulated(self, node: Expr, table: Table, nest: _Nest) -> Code:
        """A ROM with a row for each round, so that every lane reads a column of its own."""
        plan, axes = nest.plan, table_axes(node, nest.plan)
        rom = self.unit.rom(self.head, table.name, table_words(node, table, plan), node.type)
        return rom.read(nest.flat(map(plan.time, axes)), nest.lane(axes))

    def _tapped(self, node: Expr) -> Code:
        tap, nest = self.task.taps[node], self.nest
        sizes = tap.ring.window.offsets.shape
        lanes = [lane for lane, size in zip(self.plan.lane_axes, sizes, strict=True) if size > 1]
        array = f"{tap.name}.at" if tap.ring.direct else f"{tap.name}_taps"
        found = tap.channel.element.code(f"{array}[{nest.flat(lanes)}]")
        load = node.load
        if not load.overhangs:
            return found
        condition = inside(load, lambda index: self._position(index.substitute(self.plan.binding)))
        return self.printer.choose(condition, found, number(load.fill), self.printer.working(node))

    def _position(self, index: Index) -> str:
        if isinstance(index, Indirect):
            return f"(int){self.unit.read(index.table, self.nest.text(index.position))[0]}"
        return self.nest.text(index, "(int)")


def _push(tap: Tap) -> str:
    name = tap.name
    return f"if ({name}_has_room) {name}_ring.push({name}_cells, {tap.channel.read()});"
