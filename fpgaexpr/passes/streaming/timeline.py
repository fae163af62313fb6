"""Works out how each value advances with the input, and refuses a model that cannot stream.

A value is one of three kinds. A *signal* has a position for each moment, and each position is the
same function of a few nearby positions of other signals. A *summary* depends on signals but is
none, like the result of a dense layer over the window. The rest depend on no signal.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from ...errors import Error
from ...ir import Affine, Axis, Expr, Layer, Load, Program, Scan, Stage, Type
from ...ir.expr import const, walk
from .start import has_start_test, is_cumulative, replace_start_tests
from .time_axes import TimeAxis, TimedLoad, axis_of_time, scan_load, steps_along, timed_loads

_NEEDS_THE_END = "needs the end of the sequence at every step"
_READS_ELSEWHERE = "reads other steps than those just before each position"
_WAYS_OUT = {
    _READS_ELSEWHERE: "if it pads, as torch.stft does unless center=False, pad only before the "
    "start and with a constant"
}


@dataclass(frozen=True)
class SlidingLoad:
    """A load by which position `t` of a signal reads `stride * t + offsets` of another."""

    load: TimedLoad
    stride: int
    offsets: Affine

    @staticmethod
    def of(load: TimedLoad, axis: Axis) -> SlidingLoad:
        return SlidingLoad(load, load.position.step(axis), load.position.substitute({axis: 0}))

    def covered(self, available: int) -> int:
        """Return how many positions follow from the source's first `available` ones."""
        return (available * self.load.factor - 1 - self.offsets.high) // self.stride + 1

    def touched(self, leading: int) -> int:
        """Return how many positions read padding, or any of the source's first `leading` ones."""
        return max(-((self.offsets.low - leading * self.load.factor) // self.stride), 0)


@dataclass(frozen=True)
class SignalTiming:
    """How a value lies along time. Positions are counted in the window that was traced."""

    time: TimeAxis
    settled: int  # the leading positions, which no later sample would change
    rate: Fraction = Fraction(1)  # positions for each sample of the input
    slides: tuple[SlidingLoad, ...] = ()  # what it is computed from
    edge: int = 0  # the leading positions that depend on padding before the start
    cropped: int = 0  # the positions at the end that the model could compute, and leaves out
    start: Fraction = Fraction(0)  # the earliest sample that position 0 depends on
    is_recurrent: bool = False  # whether it depends on the whole past, through a scan
    looks_ahead: Layer | None = None  # the first layer that reads padding after the end


def refusal(layer: Layer, why: str, way_out: str = "") -> Error:
    """Return the error for a layer that keeps the model from streaming."""
    whole = "leave stateful out to compile the whole sequence"
    return Error(
        f"{layer} {why}, so the model cannot run one step at a time",
        help=f"{way_out}, or {whole}" if way_out else whole,
    )


class Timeline:
    """The signals and the summaries of a program, given the dimension of time in its inputs."""

    def __init__(self, program: Program, dimensions: Sequence[int | None]) -> None:
        self.program = program
        self.signals: dict[str, SignalTiming] = {}  # by value; a scan along time has one too
        self.axes: dict[str, Axis] = {}  # of time, in each stage that is a signal
        self.summaries: set[str] = set()
        self.reads_window = False  # whether a summary reads more than the latest position
        # Summaries that keep the axis of time, as `x - x.mean()` does, and the layer to blame.
        self._centred: dict[str, tuple[TimeAxis, Layer]] = {}
        for source, dimension in zip(program.inputs, dimensions, strict=True):
            if dimension is not None:
                time = TimeAxis.of(source.shape, dimension)
                self.signals[source.name] = SignalTiming(time, time.length)
        lengths = {signal.time.length for signal in self.signals.values()}
        if len(lengths) > 1:
            raise Error(
                f"the inputs have different lengths in time: {sorted(lengths)}",
                help="stateful takes as many new samples of each; bring them to one rate",
            )
        self.length = max(lengths or {scan.length for scan in program.scans})
        for node in program.nodes:
            if isinstance(node, Scan):
                self._add_scan(node)
            else:
                self._add_stage(node)
        for output in program.outputs:
            if signal := self.signals.get(output.source):
                self._require_settled(output.source, signal.time.length)
            elif output.source in self._centred:
                raise refusal(self._centred[output.source][1], _NEEDS_THE_END)
        if not (self.reads_window and self.has_only_summaries):
            self._refuse_running_totals()
        self.hop = math.lcm(*(signal.rate.denominator for signal in self.signals.values()))
        self.leads = self._find_leads()

    def per_step(self, name: str) -> int:
        """Return how many new positions a signal has in each step."""
        return int(self.signals[name].rate * self.hop)

    def loads(self, stage: Stage) -> dict[Expr, TimedLoad | None]:
        """Return the stage's loads of signals."""
        times = {name: self.signals[name].time for name in stage.reads if name in self.signals}
        return timed_loads(stage, times)

    @property
    def has_only_summaries(self) -> bool:
        """Return whether the model gives nothing but summaries, and has no recurrence in time."""
        is_recurrent = any(signal.is_recurrent for signal in self.signals.values())
        return not is_recurrent and not any(o.source in self.signals for o in self.program.outputs)

    @property
    def warm_up(self) -> int:
        """Return the number of the first step, from 1, whose outputs are all the model's."""
        steps = [-(-self.length // self.hop) if self.reads_window else 1]
        if not (self.reads_window and self.has_only_summaries):
            steps += [1 - lead // self.per_step(name) for name, lead in self.leads.items()]
        return max(steps)

    def _find_leads(self) -> dict[str, int]:
        """Return each signal's lead: after `n` steps, it has `n * per_step + lead` positions.

        A window must end with a step. If it is no whole number of steps, the first one starts late.
        """
        late = -self.length % self.hop if self.reads_window else 0
        if late and not self.has_only_summaries:
            raise Error(
                f"the model reads a window of {self.length} samples, and a step takes {self.hop}",
                help=f"trace it on a multiple of {self.hop} samples",
            )
        leads: dict[str, int] = {}
        for name, signal in self.signals.items():
            covered = (slide.covered(leads[slide.load.source]) for slide in signal.slides)
            leads[name] = min(covered, default=-late) - signal.cropped
        return leads

    def _refuse_running_totals(self) -> None:
        """Refuse a total since the start, which as a signal would cover only the traced length."""
        for stage in self.program.nodes:
            axis = self.axes.get(stage.name)
            if axis and isinstance(stage, Stage) and is_cumulative(stage, axis, self.loads(stage)):
                way_out = (
                    "sum a sliding window, or pass the total in and out and tie it with `states`"
                )
                raise refusal(stage.layer, "accumulates from the start of the signal", way_out)

    def _follow_centred(self, stage: Stage) -> None:
        """Let a stage map or reduce a summary that keeps time, and refuse it if it slides."""
        loads = timed_loads(stage, {name: time for name, (time, _) in self._centred.items()})
        if axis := axis_of_time(stage, loads):
            moving = [load for load in loads.values() if load and load.position.step(axis)]
            layer = self._centred[moving[0].source][1]
            if any(load.position != Affine.of(axis) for load in moving):
                raise refusal(layer, _NEEDS_THE_END)
            self._centred[stage.name] = TimeAxis.of(stage.shape, stage.axes.index(axis)), layer

    def _add_stage(self, stage: Stage) -> None:
        self._follow_centred(stage)
        loads = self.loads(stage)
        axis = axis_of_time(stage, loads)
        fault = axis and self._fault(stage, axis, loads)
        is_flattened = any(load and load.factor > 1 for load in loads.values())
        if axis and not fault:
            slides = [SlidingLoad.of(load, axis) for load in loads.values() if load]
            time = TimeAxis.of(stage.shape, stage.axes.index(axis))
            signal = self._follow(stage.layer, time, slides)
            edge = max(signal.edge, int(has_start_test(stage, axis)))
            self.signals[stage.name] = replace(signal, edge=edge)
            self.axes[stage.name] = axis
        elif fault and not is_flattened and not self._can_centre(fault, loads):
            raise refusal(stage.layer, fault, _WAYS_OUT.get(fault, ""))
        elif loads or self.summaries.intersection(stage.reads):
            if axis and not is_flattened:
                time = TimeAxis.of(stage.shape, stage.axes.index(axis))
                self._centred.setdefault(stage.name, (time, stage.layer))
            self.summaries.add(stage.name)
            for node, load in loads.items():
                self._add_summary_load(stage, node.load, load)

    def _can_centre(self, fault: str, loads: Mapping[Expr, TimedLoad | None]) -> bool:
        """Return whether a stage that is no signal may be a summary, on its way to a statistic."""
        sources = (self.signals[str(node.load.source)] for node in loads)
        return fault == _NEEDS_THE_END and not any(source.is_recurrent for source in sources)

    def _fault(self, stage: Stage, axis: Axis, loads: Mapping[Expr, TimedLoad | None]) -> str:
        """Return what keeps a stage with an axis of time from being a signal, if anything does."""
        if self.summaries.intersection(stage.reads):
            return _NEEDS_THE_END
        timed = [load for load in loads.values() if load and load.position.step(axis) > 0]
        if len(timed) < len(loads):
            return _READS_ELSEWHERE
        rates = {self.signals[x.source].rate * x.factor / x.position.step(axis) for x in timed}
        if len(rates) > 1:
            return "joins signals of different rates"
        elsewhere = [load.moved(1, Affine()).load.axes for load in timed]
        value = replace_start_tests(stage.value, axis, const(0, Type.INT))
        elsewhere += [n.axes for n in walk(value) if not n.args and n not in loads]
        return (
            "depends on the position in the sequence" if any(axis in x for x in elsewhere) else ""
        )

    def _follow(self, layer: Layer, time: TimeAxis, slides: Sequence[SlidingLoad]) -> SignalTiming:
        """Return the signal that a layer computes through these loads."""
        pairs = [(slide, self.signals[slide.load.source]) for slide in slides]
        covered, limit = min(((s.covered(x.settled), x) for s, x in pairs), key=lambda p: p[0])
        is_recurrent = any(source.is_recurrent for _, source in pairs)
        if is_recurrent and covered > time.length:
            raise refusal(layer, "reads other steps than the latest")
        first, source = pairs[0]
        return SignalTiming(
            time,
            settled=min(covered, time.length),
            rate=source.rate * first.load.factor / first.stride,
            slides=tuple(slides),
            edge=max(slide.touched(x.edge) for slide, x in pairs),
            cropped=max(covered - time.length, 0),
            start=min(x.start + s.offsets.low / (x.rate * s.load.factor) for s, x in pairs),
            is_recurrent=is_recurrent,
            looks_ahead=(limit.looks_ahead or layer) if covered < time.length else None,
        )

    def _add_summary_load(self, stage: Stage, read: Load, load: TimedLoad | None) -> None:
        """Check one load by which a summary reads a signal."""
        name = str(read.source)
        length = self.signals[name].time.length
        if load is None and not read.is_affine:
            raise refusal(stage.layer, "picks its positions in time from a table")
        if load is None or load.position.low < (self.signals[name].settled - 1) * load.factor:
            if self.signals[name].is_recurrent:
                why = "reads other steps than the latest of a recurrent layer or an IIR filter"
                way_out = (
                    "each window would restart that recurrence, so read only its last step, use "
                    "an FIR filter, return the sequence"
                )
                raise refusal(stage.layer, why, way_out)
            self.reads_window = True
        self._require_settled(name, needed_positions(load, length))

    def _require_settled(self, name: str, count: int) -> None:
        """Refuse a use of a signal's first `count` positions if later samples would change them."""
        signal = self.signals[name]
        if signal.looks_ahead and count > signal.settled:
            way_out = "pad it only before the start, or not at all"
            raise refusal(signal.looks_ahead, "reads padding after the end of the signal", way_out)

    def _add_scan(self, scan: Scan) -> None:
        is_traced_step = self.length == scan.length == 1
        if not is_traced_step:
            self._mark_repeats(scan)
        if not is_traced_step and not self.signals.keys() & set(scan.reads):
            if self.summaries.intersection(scan.reads):
                raise refusal(scan.layer, _NEEDS_THE_END)
            return
        if scan.reverse:
            raise refusal(scan.layer, "runs backwards")
        if is_traced_step:
            self.signals[scan.name] = SignalTiming(TimeAxis(1, 1), 1, is_recurrent=True)
            return
        slides = [self._scan_slide(scan, position) for position in range(len(scan.sequences))]
        signal = replace(
            self._follow(scan.layer, TimeAxis(scan.length, 1), slides), is_recurrent=True
        )
        if signal.start * signal.rate >= 1:
            raise refusal(scan.layer, "skips the start of the signal")
        self.signals[scan.name] = signal
        for name in scan.results:
            self.signals[name] = replace(
                signal, time=TimeAxis.of(self.program.values[name].shape, 0)
            )
        self.summaries.update(scan.finals)
        self._require_settled(scan.name, scan.length)

    def _scan_slide(self, scan: Scan, position: int) -> SlidingLoad:
        """Return the load by which a scan along time reads one of its sequences."""
        name, read = scan.sequences[position], scan_load(scan, position)
        if name in self.summaries:
            raise refusal(scan.layer, _NEEDS_THE_END)
        if name not in self.signals:
            raise refusal(scan.layer, "depends on the position in the sequence")
        if not steps_along(read, self.signals[name].time):
            raise refusal(scan.layer, "runs along another axis than time")
        return SlidingLoad(TimedLoad(read, 0, 1), 1, Affine())

    def _mark_repeats(self, scan: Scan) -> None:
        """Make a signal of each sequence that only repeats an input with no axis of time."""
        for stage in self.program.nodes:
            if isinstance(stage, Stage) and stage.name in scan.sequences:
                is_free = stage.name not in self.signals and stage.name not in self.summaries
                fits = stage.shape[:1] == (scan.length,) == (self.length,)
                if is_free and fits and stage.axes[0] not in stage.value.axes:
                    self.signals[stage.name] = SignalTiming(
                        TimeAxis.of(stage.shape, 0), scan.length
                    )
                    self.axes[stage.name] = stage.axes[0]


def needed_positions(load: TimedLoad | None, length: int) -> int:
    """Return how many leading positions of a signal a load reaches. Without time, it takes all."""
    return length if load is None else min(load.position.high // load.factor + 1, length)
