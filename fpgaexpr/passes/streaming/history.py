"""Keeps the past of each signal in a delay line, as far back as its readers reach."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ...ir import Affine, Array, Axis, Expr, Input, Layer, Load, Node, Stage, State, Type
from ...ir.affine import numbered_axes
from ...ir.delay import DelayLine
from ...ir.expr import Op, apply, const, index, load, select
from ...ir.intervals import Intervals, prove_intervals
from ...ir.names import Namer, stem
from ..layout import index_depth
from ..simplify import squeeze_stage
from .time_axes import TimedLoad
from .timeline import Timeline, refusal


@dataclass(frozen=True)
class DelayTap:
    """A load of a signal that counts back from the end of the step, so that -1 is the newest."""

    load: TimedLoad  # its view has the positions of one step
    is_padded: bool = False  # whether positions before the start must read as the load's fill

    @property
    def per_step(self) -> int:
        return self.load.load.view[self.load.dimension]

    @property
    def frames(self) -> int:
        """Return the number of steps that the tap reaches over, the present one included."""
        return -(self.load.position.low // self.per_step)

    def can_share(self, other: DelayTap) -> bool:
        """Return whether one delay line can serve both taps."""
        a, b = self.load, other.load
        same_fill = a.load.fill == b.load.fill or not (self.is_padded and other.is_padded)
        return same_fill and (a.source, a.load.view, a.dimension) == (
            b.source,
            b.load.view,
            b.dimension,
        )


@dataclass(frozen=True, eq=False)
class TappedNode:
    """A node of the step, some of whose loads have yet to be replaced with taps."""

    node: Node
    taps: Mapping[Expr, DelayTap] = field(default_factory=dict)


@dataclass
class _Line:
    """A delay line that is being planned. `tap` stands for its taps, and is padded if any is."""

    tap: DelayTap
    frames: int
    order: list[int]  # of the dimensions of the tap's view, time first
    layer: Layer
    name: str = ""


class History:
    """The builder of a step's delay lines. `typical` has every value of the model on a few rows."""

    def __init__(self, timeline: Timeline, typical: Mapping[str, Array], namer: Namer) -> None:
        self._timeline, self._typical, self._namer = timeline, typical, namer
        self.states: list[State] = []
        self._flags: dict[int, Stage] = {}  # by the steps for which each is 0

    def tap(self, read: TimedLoad, back: Affine, is_padded: bool = False) -> DelayTap:
        """Return the tap that does what a load of the whole signal does, `back` from its end."""
        return DelayTap(
            read.moved(self._timeline.per_step(read.source) * read.factor, back), is_padded
        )

    def has_started(self, row: Axis, lead: int, layer: Layer) -> Expr:
        """Return whether a signal with this lead has reached position 0, for each row of a step."""
        steps, rows = divmod(-lead, row.size)
        if not rows:
            return self._is_after(steps, layer)
        early, late = self._is_after(steps + 1, layer), self._is_after(steps, layer)
        return select(apply(Op.LT, index(row), rows), early, late)

    def _is_after(self, steps: int, layer: Layer) -> Expr:
        """Return a flag that is 0 for so many steps after a reset. It is a delayed 1."""
        if not steps:
            return const(1, Type.INT)
        if steps not in self._flags:
            one = Stage(self._namer.value("started"), (), (), const(1, Type.INT), layer)
            name = self._namer.input("started")
            past = Input(name, (steps + 1,), Type.INT, np.array(0), np.array(1))
            line = DelayLine.of(one, past, np.array(0))
            self._flags[steps] = line.stage
            self.states.append(line.state)
        return load(Load.of(self._flags[steps].name, (steps + 1,), [0]), Type.INT)

    def connect(self, tapped: Iterable[TappedNode]) -> list[Node]:
        """Return the nodes with their taps as loads, and each line before its first reader."""
        tapped = list(tapped)
        lines = self._plan_lines(tapped)
        nodes: list[Node] = []
        for each in tapped:
            loads = {}
            for node, tap in each.taps.items():
                line = lines.get(tap)
                if line and not line.name:
                    nodes.append(self._build_line(line, node.type))
                loads[node] = load(_read_line(line, tap) if line else _read_step(tap), node.type)
            nodes.append(
                squeeze_stage(each.node.replace_nodes(loads))
                if isinstance(each.node, Stage)
                else each.node
            )
        return [*self._flags.values(), *nodes]

    def _plan_lines(self, tapped: Iterable[TappedNode]) -> dict[DelayTap, _Line]:
        """Return the line of each tap that needs one. Taps of one signal share theirs."""
        lines: dict[DelayTap, _Line] = {}
        for each in tapped:
            for tap in each.taps.values():
                if tap.frames == 1 and not self._needs_mask(tap):
                    continue
                assert isinstance(each.node, Stage)
                new = _Line(tap, 2, _storage_order(each.node, tap), each.node.layer)
                line = lines[tap] = next((x for x in lines.values() if x.tap.can_share(tap)), new)
                line.frames = max(line.frames, tap.frames)
                if tap.is_padded:
                    line.tap = tap
        return lines

    def _lead(self, tap: DelayTap) -> int:
        return self._timeline.leads[tap.load.source] * tap.load.factor

    def _needs_mask(self, tap: DelayTap) -> bool:
        """Return whether early steps compute positions before the start, in place of padding."""
        return tap.is_padded and self._lead(tap) < 0

    def _build_line(self, line: _Line, type: Type) -> Stage:
        """Name a line, add its state, and return its stage."""
        tap, read = line.tap, line.tap.load.load
        source, axes = tap.load.source, numbered_axes(read.view)
        value = load(Load.of(source, read.view, axes), type)
        if self._needs_mask(tap):
            started = self.has_started(axes[tap.load.dimension], self._lead(tap), line.layer)
            value = select(started, value, read.fill)
        line.name = self._namer.derived(source, "line")
        newest = squeeze_stage(
            Stage(line.name, tuple(axes[d] for d in line.order), (), value, line.layer)
        )
        past = Input(self._namer.input(f"{stem(source)}_past"), (line.frames, *newest.shape), type)
        initial = self._initial_frames(line).astype(type.dtype).reshape(-1, *newest.shape)
        if type is Type.INT:
            proved = self._proved.values[source]
            low, high = min(proved.low, initial.min()), max(proved.high, initial.max())
            past = replace(past, low=np.array(low), high=np.array(high))
        built = DelayLine.of(newest, past, initial)
        self.states.append(built.state)
        return built.stage

    @cached_property
    def _proved(self) -> Intervals:
        return prove_intervals(self._timeline.program)

    def _initial_frames(self, line: _Line) -> Array:
        """Return what a line holds after a reset: all its frames, or one if they are the same.

        Positions before the start are padding, or else are read only during the warm-up. Those get
        the signal's mean, so that the warm-up stays within the ranges of the number formats.
        """
        tap, lead = line.tap, self._lead(line.tap)
        whole = tap.load.moved(-1, Affine()).load.view
        values = self._typical[tap.load.source]
        is_integer, values = values.dtype.kind in "iu", values.astype(np.float64)
        values = values.reshape(len(values), *whole).transpose(0, *(1 + d for d in line.order))
        # Padding can put a signal ahead of the input, and then its first positions are constants.
        known = values[0, : max(lead, 0)]
        if len(known) < lead or np.any(values[:, : len(known)] != known):
            raise refusal(line.layer, "reads positions that come before the first sample")
        if tap.is_padded:
            before = np.full(values.shape[2:], tap.load.load.fill)
        elif len(known):
            before = known[0]
        else:
            before = np.where(np.isfinite(values), values, 0).mean((0, 1))
        held = line.frames * tap.per_step
        padding = np.broadcast_to(
            np.rint(before) if is_integer else before, (held, *np.shape(before))
        )
        frames = np.concatenate([padding, known])[-held:].reshape(line.frames, -1)
        return frames[-1:] if np.all(frames[1:] == frames[-1]) else frames  # the first is not read


def _storage_order(reader: Stage, tap: DelayTap) -> list[int]:
    """Return the order of a line's dimensions: time, then space, and the channels innermost."""
    time, indices = tap.load.dimension, tap.load.load.index
    others = [d for d in range(len(indices)) if d != time]
    return [time, *sorted(others, key=lambda d: index_depth(reader, indices[d]))]


def _read_step(tap: DelayTap) -> Load:
    """Return the load for a tap that reaches only the positions of the present step."""
    return tap.load.moved(tap.per_step, tap.load.position + tap.per_step).load


def _read_line(line: _Line, tap: DelayTap) -> Load:
    """Return the load for a tap from its delay line."""
    held = line.frames * tap.per_step
    read = tap.load.moved(held, tap.load.position + held).load
    return replace(read.keep_dimensions(line.order), source=line.name)
