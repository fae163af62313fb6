"""Delay lines: the states that only hold the last few frames of a value.

A delay line is an ordinary state and an ordinary stage, so everything that handles states handles
it. Its stage drops the oldest frame and appends the newest, and is also the next state:

    line[k, ...] = select(k < frames - 1, past[k + 1, ...], newest[...])

Code that recognises this form need not move the frames. It can keep them in a ring.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from .affine import Affine, Axis, row_major
from .expr import Expr, Op, apply, index, load, select, walk
from .load import Load
from .program import Input, Program, Stage, State
from .types import Array, Type


@dataclass(frozen=True, eq=False)
class DelayLine:
    """A delay line. The first axis of its stage counts the frames, from the oldest."""

    state: State
    stage: Stage

    @staticmethod
    def of(newest: Stage, past: Input, initial: Array) -> DelayLine:
        """Return the line that keeps what `newest` computes, under that stage's name.

        The shape of the state `past` is the number of frames, and then the shape of `newest`.
        """
        frame = Axis(
            "_".join(["frame", *(a.name for a in newest.axes if "frame" in a.name)]), past.shape[0]
        )
        # The fill is never chosen, but it counts in the proved range.
        unused = int(np.min(initial)) if past.type is Type.INT else 0
        older = Load.of(past.name, past.shape, [Affine.of(frame) + 1, *newest.axes], unused)
        value = select(_is_older(frame), load(older, past.type), newest.value)
        stage = replace(newest, axes=(frame, *newest.axes), value=value)
        return DelayLine(State(past, stage.name, initial), stage)

    @property
    def frames(self) -> int:
        return self.stage.shape[0]

    @property
    def frame_size(self) -> int:
        return math.prod(self.stage.shape[1:])

    @property
    def newest(self) -> Stage:
        """Return the stage that computes only the newest frame. It has the line's name."""
        return replace(self.stage, axes=self.stage.axes[1:], value=self.stage.value.args[2])

    @property
    def initial(self) -> Array:
        """Return the frames after a reset, as `(frames, frame_size)`."""
        past = self.state.input
        return np.broadcast_to(np.asarray(self.state.initial), past.shape).reshape(self.frames, -1)

    @property
    def starts_evenly(self) -> bool:
        """Return whether all the frames are the same after a reset."""
        return bool(np.all(self.initial == self.initial[-1]))


def find_delay_lines(program: Program) -> dict[str, DelayLine]:
    """Return the program's delay lines, by the names of their stages.

    One counts only if nothing else reads its state, and only stages read the line itself.
    """
    if not program.states:
        return {}
    stages = {node.name: node for node in program.nodes if isinstance(node, Stage)}
    readers = Counter(name for node in program.nodes for name in node.reads)
    whole = Counter([*program.sinks, *(name for scan in program.scans for name in scan.reads)])
    return {
        state.next: DelayLine(state, stages[state.next])
        for state in program.states
        if state.initial is not None and state.next in stages
        if (readers[state.input.name], whole[state.input.name], whole[state.next]) == (1, 0, 1)
        if _shifts(stages[state.next], state.input.name)
    }


def is_feed_forward(program: Program) -> bool:
    """Return whether every state is a delay line, so that no result waits for an earlier one."""
    return len(find_delay_lines(program)) == len(program.states)


def _is_older(frame: Axis) -> Expr:
    return apply(Op.LT, index(frame), frame.size - 1)


def _shifts(stage: Stage, past: str) -> bool:
    """Return whether a stage has the form of a delay line on the state `past`."""
    if stage.value.op is not Op.SELECT or not stage.axes or stage.reduce_axes:
        return False
    frame, (test, older, newest) = stage.axes[0], stage.value.args
    if test is not _is_older(frame) or not older.reads_value or older.load.source != past:
        return False
    one_on = row_major(stage.axes) + math.prod(stage.shape[1:])
    is_shift = older.load.address == one_on and older.load.padded_dimensions == (0,)
    reads_past = any(node.reads_value and node.load.source == past for node in walk(newest))
    return is_shift and older.load.is_affine and frame not in newest.axes and not reads_past
