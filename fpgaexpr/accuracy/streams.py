"""Runs a program with states in closed loop, on streams that outlast its memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..ir import Array, Program
from ..ir.delay import is_feed_forward
from ..ir.evaluate import Observer, evaluate
from ..passes.stateful import advance_streams, reset_states

LONGEST_MEMORY = 2730  # steps; a model that remembers for longer is taken never to forget
_LONGEST_LARGE_MEMORY = 400  # the same, for the largest models
_MEMORY_WORK = 3e8  # multiply-accumulates, in one stream, to follow a memory between those two
_MEMORIES_A_STREAM = 3
_SHORTEST_STREAM = 128
_FORGOTTEN = 0.05  # of a difference between two states, which takes three time constants
_PAIRS, _WARM_UP = 4, 32


def run_streams(
    program: Program, inputs: Sequence[Array], steps: int, observe: Observer | None = None
) -> tuple[Array, ...]:
    """Return the outputs. With states, the rows are streams of `steps` each, from a reset."""
    if not program.states:
        return evaluate(program, inputs, observe)
    streams = [x.reshape(-1, steps, *x.shape[1:]).swapaxes(0, 1) for x in inputs]
    states = reset_states(program, streams[0].shape[1])
    outputs, _ = advance_streams(program, streams, states, observe)
    return tuple(y.swapaxes(0, 1).reshape(-1, *y.shape[2:]) for y in outputs)


def pick_rows(count: int, wanted: int, steps: int, seed: int) -> Array:
    """Return about `wanted` positions among `count` rows, as evenly as can be, in runs of `steps`.
    A run that is longer than the rows goes round them again."""
    starts = np.random.default_rng(seed).permutation(np.arange(0, max(count - steps, 0) + 1, steps))
    return np.ravel(np.resize(starts, max(wanted // steps, 1))[:, None] + np.arange(steps)) % count


def longest_memory(program: Program, work: float) -> int:
    """Return the most steps for which a memory is followed, if each takes `work`.

    A recurrence runs one step after another, so a large one would take many minutes to judge.
    """
    if is_feed_forward(program):
        return LONGEST_MEMORY
    return int(min(max(_MEMORY_WORK / work, _LONGEST_LARGE_MEMORY), LONGEST_MEMORY))


def memory_length(program: Program, samples: Sequence[Array], longest: int) -> int:
    """Return the steps after which the model has forgotten its state, up to `longest`.

    Pairs of streams start on different rows and then get the same ones, until every element of
    their states has closed all but a twentieth of the widest gap that it had.
    """
    if not program.states:
        return 1
    count, rng = len(samples[0]), np.random.default_rng(0)
    apart, together = rng.integers(count, size=2 * _PAIRS), rng.integers(count, size=_PAIRS)
    states, widest = reset_states(program, 2 * _PAIRS), np.zeros(())
    for t in range(-_WARM_UP, longest):
        rows = ((apart if t < 0 else np.tile(together, 2)) + t) % count
        states = evaluate(program, [*(x[rows] for x in samples), *states])[len(program.outputs) :]
        if t >= 0:
            flat = np.hstack([state.reshape(2 * _PAIRS, -1) for state in states])
            gaps = np.nan_to_num(np.abs(flat[:_PAIRS] - flat[_PAIRS:])).max(0)
            widest = np.maximum(widest, gaps)
            if np.all(gaps <= _FORGOTTEN * widest):
                return t + 1
    return longest


def stream_length(program: Program, memory: int) -> int:
    """Return the steps after each reset on which a design is judged."""
    return max(_MEMORIES_A_STREAM * memory, _SHORTEST_STREAM) if program.states else 1
