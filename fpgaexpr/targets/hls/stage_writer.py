"""Prints the body of a stage's task."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ...hardware.schedule.loops import Schedule, loop_steps
from ...ir import Affine, Array, Axis, Expr, Indirect, Op, Table, Type
from ...ir.affine import row_major
from ...ir.expr import REDUCTIONS
from ...ir.load import Index
from ...ir.names import Namer, identifier
from ..c.emit.expressions import OTHER, Code, Printer, number
from ..c.emit.indices import affine_text, in_bounds_condition, index_bound
from ..c.emit.text import Text
from ..c.plan.types import INT32, INT64, narrowest_type
from .pairs import with_zero
from .roms import table_axes, table_words
from .stage_loop import StageLoop
from .unit import (
    Element,
    HlsUnit,
    conditional_block,
    partition,
    pipelined_loop,
    reshape,
    unrolled_loops,
)
from .windows import Tap


class _Nest:
    """The C variables of a schedule's loops and lanes, and the C expressions made from them."""

    def __init__(self, schedule: Schedule, suffix: str) -> None:
        self.schedule, namer = schedule, Namer()
        self.names: dict[Axis, str] = {}
        for axis in schedule.stage.domain:
            stem = namer.fresh(identifier(axis.name))
            self.names |= {
                schedule.time_axis(axis): f"{stem}_{suffix}",
                schedule.lane(axis): f"{stem}_lane",
            }

    def text(self, value: Affine, cast: str = "") -> str:
        """Return an affine index as C, with `cast` before each variable."""
        return affine_text(value, lambda axis: cast + self.names[axis])

    def flat(self, axes: Iterable[Axis]) -> str:
        """Return the row-major position within these loops or lanes."""
        return self.text(row_major(list(axes)))

    def lanes(self, axes: Sequence[Axis]) -> list[tuple[str, int]]:
        """Return the variable and the count of the lanes on each of these axes."""
        return [(self.names[lane], lane.size) for lane in map(self.schedule.lane, axes)]

    def lane(self, axes: Sequence[Axis]) -> str:
        """Return the number of the current lane, counted over these axes."""
        return self.flat(map(self.schedule.lane, axes))

    def busy(self, axes: Sequence[Axis]) -> list[str]:
        """Return the conditions under which a lane has not run past the end of these axes."""
        ragged = filter(self.schedule.is_ragged, axes)
        return [f"{self.text(self.schedule.binding[axis])} < {axis.size}" for axis in ragged]

    def at_end(self, loops: Sequence[Axis]) -> list[str]:
        """Return the conditions under which these loops are all on their last iteration."""
        return [f"{self.names[loop]} == {loop.size - 1}" for loop in loops]


class TaskWriter:
    """The printer of one stage's function. Its methods add to `head` and `text`."""

    def __init__(self, unit: HlsUnit, task: StageLoop) -> None:
        self.unit, self.task = unit, task
        self.schedule, self.stage = task.plan, task.plan.stage
        self.head, self.text = Text(), Text()  # the declarations, and the loop
        self.ranges, self.partials = task.ranges, task.partials
        self.printer = Printer(unit, self.text, self.ranges)
        self.nest = _Nest(self.schedule, "round")
        self.roms: dict[tuple[Expr, _Nest], Code] = {}

    def body(self) -> Text:
        """Return the function's declarations and its loop."""
        task, schedule, text = self.task, self.schedule, self.text
        end, steps = task.lead + schedule.clocks, task.steps // task.pace
        running = [f"step >= {task.lead}"] if task.lead else []
        if end < steps:
            running.append(f"step < {end}")
        rings = [tap for tap in task.taps.values() if not tap.ring.direct]
        self._declare_counters(self.nest)
        with pipelined_loop(text, steps, task.pace):
            text.lines(self._dependences())
            for tap in rings:
                self._declare_ring(tap)
                text.line(f"const bool {tap.name}_has_space = {self._ready_condition(tap, end)};")
            # Registers are written before they are read, and memories after.
            text.lines(_push(tap) for tap in rings if not tap.ring.distance)
            with conditional_block(text, running):
                for tap in task.taps.values():
                    self._fetch(tap)
                sums = self._reduce()
                if schedule.beat == schedule.results:
                    with conditional_block(text, self.nest.at_end(schedule.reduce_loops)):
                        self._epilogue(self.nest, sums)
                else:
                    self._start_drain()
                self._advance(self.nest, rings)
            if schedule.beat < schedule.results:
                self._drain_cycle(sums)
            text.lines(_push(tap) for tap in rings if tap.ring.distance)
        self.head.lines(str(text).splitlines())
        return self.head

    def _declare_counters(self, nest: _Nest) -> None:
        for loop in nest.schedule.loops:
            self.head.line(f"{self.unit.counter(loop.size - 1)} {nest.names[loop]} = 0;")

    def _advance(self, nest: _Nest, taps: Sequence[Tap]) -> None:
        """Print the step to the next iteration, and move each tap's window with the loops."""
        loops = nest.schedule.loops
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
        """Declare a ring's banks, and the `fpgaexpr::ring` that keeps its positions."""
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

    def _ready_condition(self, tap: Tap, end: int) -> str:
        """Return the condition under which a ring takes a beat: one is due, and has a place.

        `end` is the step after the last iteration, from when nothing in the ring is needed.
        """
        ring, name, beat = tap.ring, tap.name, tap.ring.framing.beat
        wanted = [f"{name}_ring.beats < {ring.framing.beats}"]
        if ring.wraps:
            last = self.nest.text(ring.window.dead + (ring.capacity - beat))
            taken = f"{beat} * {name}_ring.beats" if beat > 1 else f"{name}_ring.beats"
            fits = f"{taken} <= {last}"
            wanted.append(f"({fits} || step >= {end})" if ring.outlasts_iterations else fits)
        return " && ".join(wanted)

    def _fetch(self, tap: Tap) -> None:
        """Print the read of this iteration's window, from the ring or straight from the channel."""
        ring, name, text = tap.ring, tap.name, self.text
        if ring.direct:
            text.line(f"const {tap.channel.beat_type} {name} = {tap.channel.read()};")
            text.line(f"(void){name};")
            return
        ahead, picks = ring.layout(ring.window.offsets)
        self._declare_constants(f"{name}_ahead", ahead)
        self._declare_constants(f"{name}_picks", picks)
        base = f"{name}_ring.base"
        for jump, stride in ring.window.jumps:
            words = np.stack(ring.move(jump.table.data * stride), 1)
            moves = self.unit.rom(self.head, f"{name}_jumps", words)
            at = self.nest.text(jump.position)
            base += f".moved({moves.read(at, '0').text}, {moves.read(at, '1').text})"
        text.line(f"{tap.channel.element.name} {name}_taps[{len(picks)}];")
        text.line(partition(f"{name}_taps"))
        arrays = [f"{name}_{role}" for role in ("ahead", "picks", "taps")]
        text.invoke(f"{name}_ring.fetch", [f"{name}_cells", base, *arrays])

    def _declare_constants(self, array: str, values: Array) -> None:
        scalar = narrowest_type((0, int(values.max())))
        opening = f"static const {self.unit.type_name(scalar)} {array}[{values.size}] = {{"
        first, *others = self.unit.rows(values, scalar)
        short = [f"{opening}{first.strip(' ,')}}};"]
        self.head.lines([opening, first, *others, "};"] if others else short)
        self.head.line(partition(array))

    def _reduce(self) -> dict[Expr, tuple[str, Element]]:
        """Print one iteration of each reduction, and return the array and type of its results."""
        schedule, nest, text, axes = self.schedule, self.nest, self.text, self.stage.axes
        slots, sums = schedule.loops_of(schedule.interleaved_axes), {}
        for n, node in enumerate(self.stage.reductions):
            element = self.unit.element(self.partials.get(node, node.type))
            sums[node] = f"sums{n}", element
            self.head.line(f"static {element.name} sums{n}[{schedule.results}];")
            self.head.line(partition(f"sums{n}"))
            kept = f"partial{n}[{nest.flat(slots)}][{nest.lane(axes)}]"
            if schedule.reduce_loops:
                extents = f"[{schedule.slots}][{schedule.results}]"
                self.head.line(f"static {element.name} partial{n}{extents};")
                self.head.line(partition(f"partial{n}", 2 if schedule.slots > 1 else 0))
            paired = (
                self._paired_products(node, f"paired{n}") if node in self.task.pairings else None
            )
            with unrolled_loops(text, nest.lanes(axes)), conditional_block(text, nest.busy(axes)):
                total = self._accumulate(node, f"total{n}", element.code(kept), paired)
                stored = self.printer.cast(total, element.scalar).text
                if schedule.reduce_loops:
                    text.line(f"{kept} = {stored};")
                with conditional_block(text, nest.at_end(schedule.reduce_loops)):
                    text.line(f"sums{n}[{nest.lane(axes)}] = {stored};")
        return sums

    def _paired_products(self, node: Expr, array: str) -> Code:
        """Print one iteration's products, two lanes to a multiplier, and return a lane's sum."""
        schedule, nest, text, pairing = (
            self.schedule,
            self.nest,
            self.text,
            self.task.pairings[node],
        )
        axes, domain = self.stage.axes, self.stage.domain
        terms = schedule.width(self.stage.reduce_axes)
        factors = {f"{array}_own": pairing.own, f"{array}_shared": pairing.shared}
        elements = {a: self.unit.element(with_zero(self.ranges[f])) for a, f in factors.items()}
        for name, element in elements.items():
            text.lines([f"{element.name} {name}[{schedule.results}][{terms}];", partition(name)])
        place = f"[{nest.lane(axes)}][{nest.lane(self.stage.reduce_axes)}]"
        with unrolled_loops(text, nest.lanes(domain)):
            text.lines(f"{name}{place} = 0;" for name in factors if nest.busy(domain))
            with conditional_block(text, nest.busy(domain)):
                for name, factor in factors.items():
                    value = self.printer.cast(self._print(factor, nest), elements[name].scalar)
                    text.line(f"{name}{place} = {value.text};")
        low, high = with_zero(self.ranges[node.args[0]])
        total = self.unit.element((terms * low, terms * high))
        packed = self.unit.element(pairing.packed_range(self.ranges))
        text.lines([f"{total.name} {array}[{schedule.results}];", partition(array)])
        stride = schedule.width(axes[axes.index(pairing.axis) + 1 :])
        packing, run = pairing.packing, schedule.lane(pairing.axis).size
        sizes = f"{packing.shift}, {packing.terms}, {stride}, {run}"
        text.invoke(f"fpgaexpr::paired_sums<{packed.name}, {sizes}>", [*factors, array])
        return total.code(f"{array}[{nest.lane(axes)}]")

    def _dependences(self) -> list[str]:
        """Return the pragmas that tell the tool how soon a memory is read after a write.

        Each accumulator is read again only after all the others of its lane, and a ring's cell only
        `distance` steps after it was written.
        """
        slots = self.schedule.slots if self.schedule.reduce_loops else 1
        distances = {f"partial{n}": slots for n in range(len(self.stage.reductions)) if slots > 1}
        taps = self.task.taps.values()
        rings = {f"{tap.name}_cells": tap.ring.distance for tap in taps if tap.ring.distance}
        terms = [f"variable={array} type=intra dependent=false" for array in rings] + [
            f"variable={array} type=inter direction=RAW distance={distance} dependent=true"
            for array, distance in (distances | rings).items()
        ]
        return [f"#pragma HLS DEPENDENCE {term}" for term in terms]

    def _accumulate(self, node: Expr, variable: str, kept: Code, paired: Code | None) -> Code:
        """Print one output lane's new partial result into `variable`, and return that variable.

        `kept` is the accumulator, and `paired` the sum of this iteration's products if that is
        already made. Floats are combined in order. Integer lanes are combined first, so that only
        one operation lies between one iteration's accumulator and the next one's.
        """
        printer, nest, text, axes = self.printer, self.nest, self.text, self.stage.reduce_axes
        op, term = REDUCTIONS[node.op], node.args[0]
        combine = printer.extreme if op in (Op.MIN, Op.MAX) else printer.infix
        scalar = printer.working(term, also=self.partials.get(node, (0, 0)))
        low, high = self.partials.get(node, (-math.inf, math.inf))
        start = number({Op.ADD: 0, Op.MUL: 1, Op.MAX: low, Op.MIN: high}[op])
        earlier, total = start, Code(variable, scalar)
        if loops := self.schedule.reduce_loops:
            first = " && ".join(f"{nest.names[loop]} == 0" for loop in loops)
            earlier = printer.choose(first, start, kept, scalar)
        if paired is not None:
            value = combine(op, scalar, paired, earlier) if loops else printer.cast(paired, scalar)
            text.line(f"const {self.unit.type_name(scalar)} {variable} = {value.text};")
            return total
        lanes_first = bool(loops) and node.type is Type.INT and self.schedule.width(axes) > 1
        opening = printer.cast(start if lanes_first else earlier, scalar).text
        text.line(f"{self.unit.type_name(scalar)} {variable} = {opening};")
        with unrolled_loops(text, nest.lanes(axes)), conditional_block(text, nest.busy(axes)):
            text.line(f"{variable} = {combine(op, scalar, total, self._print(term, nest)).text};")
        if lanes_first:
            text.line(f"{variable} = {combine(op, scalar, total, earlier).text};")
        return total

    def _start_drain(self) -> None:
        """Print the start of the drain cycles, in the iteration that completes the reductions."""
        schedule, nest = self.schedule, self.nest
        cycles = str(schedule.results // schedule.beat)
        self.head.line(f"{self.unit.counter(int(cycles))} turns = 0;")
        if axis := schedule.ragged_output:
            (last,) = nest.at_end([schedule.time_axis(axis)])
            cycles = f"{last} ? {-(-schedule.last_output_lanes // schedule.beat)} : {cycles}"
        with conditional_block(self.text, nest.at_end(schedule.reduce_loops)):
            self.text.line(f"turns = {cycles};")

    def _drain_cycle(self, sums: Mapping[Expr, tuple[str, Element]]) -> None:
        """Print the epilogue of one beat of sums, which runs while the next sums accumulate."""
        nest = _Nest(self.schedule.epilogue, "drain_cycle")
        self._declare_counters(nest)
        with self.text.block("if (turns > 0)"):
            self._epilogue(nest, sums)
            self.text.lines(f"fpgaexpr::drop<{self.schedule.beat}>({s});" for s, _ in sums.values())
            self.text.line("turns--;")
            self._advance(nest, [])

    def _epilogue(self, nest: _Nest, sums: Mapping[Expr, tuple[str, Element]]) -> None:
        """Print the rest of the stage's expression for one beat of sums, and send that beat."""
        value, text, axes = self.task.value, self.text, self.stage.axes
        lane = nest.lane(axes)
        known = {node: element.code(f"{array}[{lane}]") for node, (array, element) in sums.items()}
        text.line(f"{value.beat_type} beat = {{}};")
        with unrolled_loops(text, nest.lanes(axes)), conditional_block(text, nest.busy(axes)):
            result = self._print(self.stage.value, nest, known)
            text.line(f"beat.at[{lane}] = {self.printer.cast(result, value.element.scalar).text};")
        value.send(self.unit, text, "beat")

    def _print(self, root: Expr, nest: _Nest, known: Mapping[Expr, Code] | None = None) -> Code:
        return self.printer.print(root, lambda leaf: self._leaf(leaf, nest), known or {})

    def _leaf(self, node: Expr, nest: _Nest) -> Code:
        """Return the code for an index or a load, on the current lane."""
        if node.op is Op.INDEX:
            value = node.affine.substitute(nest.schedule.binding)
            narrow = INT32.holds((-index_bound(value), index_bound(value)))
            cast = "" if narrow else f"({self.unit.type_name(INT64)})"
            return Code(nest.text(value, cast), None, OTHER)
        if isinstance(node.load.source, Table):
            if (node, nest) not in self.roms:
                self.roms[node, nest] = self._read_rom(node, node.load.source, nest)
            return self.roms[node, nest]
        return self._read_tap(node)

    def _read_rom(self, node: Expr, table: Table, nest: _Nest) -> Code:
        """Declare a ROM with a row for each iteration and a column for each lane, and read it."""
        schedule, axes = nest.schedule, table_axes(node, nest.schedule)
        rom = self.unit.rom(self.head, table.name, table_words(node, table, schedule), node.type)
        return rom.read(nest.flat(map(schedule.time_axis, axes)), nest.lane(axes))

    def _read_tap(self, node: Expr) -> Code:
        """Return the current lane's element of a window, or the load's fill value in padding."""
        tap, nest = self.task.taps[node], self.nest
        sizes = tap.ring.window.offsets.shape
        lanes = [
            lane for lane, size in zip(self.schedule.lane_axes, sizes, strict=True) if size > 1
        ]
        array = f"{tap.name}.at" if tap.ring.direct else f"{tap.name}_taps"
        found = tap.channel.element.code(f"{array}[{nest.flat(lanes)}]")
        load = node.load
        if not load.padded_dimensions:
            return found
        condition = in_bounds_condition(
            load, lambda index: self._position(index.substitute(self.schedule.binding))
        )
        return self.printer.choose(condition, found, number(load.fill), self.printer.working(node))

    def _position(self, index: Index) -> str:
        if isinstance(index, Indirect):
            return f"(int){self.unit.read(index.table, self.nest.text(index.position))[0]}"
        return self.nest.text(index, "(int)")


def _push(tap: Tap) -> str:
    """Return the statement that moves a beat from a channel into its ring, if the ring is ready."""
    name = tap.name
    return f"if ({name}_has_space) {name}_ring.push({name}_cells, {tap.channel.read()});"
