"""Gives each summary the window that the model would have computed from the latest samples.

Most of a window is the signal's own past. Its first positions differ if a layer pads the start of
the window, where the stream has real samples. Those positions, the *edge*, are computed anew in
each step. So a causal network under a dense layer gives the windowed model's results too.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...ir import Affine, Axis, Layer, Load, Stage
from ...ir.affine import numbered_axes
from ...ir.expr import Op, apply, index, load, select, substitute
from ...ir.names import Namer
from .history import History, TappedNode
from .time_axes import TimedLoad
from .timeline import Timeline, needed_positions


class Windows:
    """The builder of summaries, and of the *prefixes* that they read.

    A prefix is a copy of the first positions of a signal's window, with its edge put right.
    """

    def __init__(self, timeline: Timeline, history: History, namer: Namer) -> None:
        self._timeline, self._history, self._namer = timeline, history, namer
        self._lengths: dict[str, int] = {}  # of each signal's prefix
        self._names: dict[str, str] = {}
        for node in reversed(timeline.program.nodes):
            if isinstance(node, Stage) and (reader := self._reader_of_window(node)):
                for read, timed in timeline.loads(reader).items():
                    if not self._is_in_past(timed):
                        name = str(read.load.source)
                        needed = needed_positions(timed, timeline.signals[name].time.length)
                        self._lengths[name] = max(self._lengths.get(name, 1), needed)

    @property
    def is_exact(self) -> bool:
        """Return whether every summary is that of the traced window, and not of a longer signal."""
        stages = (n for n in self._timeline.program.nodes if n.name in self._timeline.summaries)
        loads = (
            x for n in stages if isinstance(n, Stage) for x in self._timeline.loads(n).values()
        )
        is_aligned = not self._timeline.length % self._timeline.hop
        return self._timeline.reads_window or (is_aligned and all(map(self._avoids_edge, loads)))

    def _reader_of_window(self, stage: Stage) -> Stage | None:
        """Return a summary itself, or the part of a signal that is on the edge and is needed."""
        if stage.name in self._timeline.summaries:
            return stage
        if stage.name not in self._lengths or not self._timeline.signals[stage.name].edge:
            return None
        length = min(self._timeline.signals[stage.name].edge, self._lengths[stage.name])
        return with_length(stage, self._timeline.axes[stage.name], length)

    def _avoids_edge(self, read: TimedLoad | None) -> bool:
        """Return whether a load keeps clear of the edge, and of the padding at both ends."""
        if read is None or read.dimension in read.load.padded_dimensions:
            return False
        return read.position.low >= self._timeline.signals[read.source].edge * read.factor

    def _is_in_past(self, read: TimedLoad | None) -> bool:
        """Return whether a load can be a tap. One of the latest position continues the stream."""
        if read is None:
            return False
        is_recurrent = self._timeline.signals[read.source].is_recurrent
        return is_recurrent or not self._timeline.reads_window or self._avoids_edge(read)

    def read_window(self, stage: Stage) -> TappedNode:
        """Return a stage that reads signals at the positions of the latest window."""
        taps, prefixes = {}, {}
        for node, timed in self._timeline.loads(stage).items():
            name = str(node.load.source)
            if timed and self._is_in_past(timed):
                end = self._timeline.signals[name].settled * timed.factor
                taps[node] = self._history.tap(timed, timed.position - end)
                continue
            read = (
                timed.moved(self._lengths[name] * timed.factor, timed.position).load
                if timed
                else node.load
            )
            prefixes[node] = load(replace(read, source=self._names[name]), node.type)
        return TappedNode(stage.replace_nodes(prefixes), taps)

    def build_prefix(self, name: str, stage: Stage | None, layer: Layer) -> Iterator[TappedNode]:
        """Yield the stages of a value's prefix, if it needs one. An input has no `stage`."""
        if name not in self._lengths:
            return
        signal, value = self._timeline.signals[name], self._timeline.program.values[name]
        dimension = signal.time.dimension_in(value.shape)
        assert dimension is not None
        length, axes = self._lengths[name], list(numbered_axes(value.shape))
        time = axes[dimension] = Axis("t", length)
        whole = TimedLoad(Load.of(name, value.shape, axes), dimension, 1)
        past = result = load(whole.load, value.type)
        if stage and (edge := self._reader_of_window(stage)):
            self._names[name] = self._namer.derived(name, "edge")
            yield self.read_window(replace(edge, name=self._names[name]))
            if signal.edge >= length:
                return
            padded = load(Load.of(self._names[name], edge.shape, axes), value.type)
            result = select(apply(Op.LT, index(time), signal.edge), padded, past)
        self._names[name] = self._namer.derived(name, "window")
        tap = self._history.tap(whole, Affine.of(time) - signal.settled)
        yield TappedNode(Stage(self._names[name], tuple(axes), (), result, layer), {past: tap})


def with_length(stage: Stage, time: Axis, length: int) -> Stage:
    """Return the stage for only the first positions along one of its axes."""
    shorter = Axis(time.name, length)
    axes = tuple(shorter if axis == time else axis for axis in stage.axes)
    return replace(stage, axes=axes, value=substitute(stage.value, {time: shorter}))
