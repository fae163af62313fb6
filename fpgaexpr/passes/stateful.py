"""Runs a program that keeps states from one call to the next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..ir import Array, Program
from ..ir.delay import DelayLine, find_delay_lines
from ..ir.evaluate import Observer, conform_input, evaluate, evaluate_stage

_BLOCK_ELEMENTS = 1 << 22  # of the values that a block of steps keeps

Arrays = tuple[Array, ...]


def run_steps(
    program: Program,
    inputs: Sequence[Array],
    states: Sequence[Array] | None = None,
    observe: Observer | None = None,
) -> tuple[Arrays, Arrays]:
    """Run the rows as consecutive steps, and return every row's outputs and the final states.

    The first step starts from `states`, or else from a reset. Without states, this is `evaluate`.
    """
    if not program.states:
        return evaluate(program, inputs, observe), ()
    states = reset_states(program, 1) if states is None else states
    outputs, states = advance_streams(program, [x[:, None] for x in inputs], states, observe)
    return tuple(y[:, 0] for y in outputs), states


def reset_states(program: Program, streams: int) -> Arrays:
    """Return the initial value of each state, for a batch of streams."""
    return tuple(
        np.broadcast_to(0 if s.initial is None else s.initial, (streams, *s.input.shape))
        for s in program.states
    )


def advance_streams(
    program: Program, inputs: Sequence[Array], states: Sequence[Array], observe: Observer | None
) -> tuple[Arrays, Arrays]:
    """Run streams side by side, and return their outputs and their final states.

    Inputs and outputs are `(steps, streams, *shape)`, and states are `(streams, *shape)`. If every
    state is a delay line, no step waits for another, so many are evaluated as one batch.
    """
    lines, (steps, streams) = find_delay_lines(program), inputs[0].shape[:2]
    at_once, parts = 1, []
    if len(lines) == len(program.states) and not program.scans:
        held = {
            name for line in lines.values() for name in (line.stage.name, line.state.input.name)
        }
        size = sum(value.size for name, value in program.values.items() if name not in held)
        at_once = max(_BLOCK_ELEMENTS // (size * streams), 1)
    for start in range(0, steps, at_once):
        rows = [x[start : start + at_once].reshape(-1, *x.shape[2:]) for x in inputs]
        if at_once > 1:
            results = _evaluate_block(program, lines, rows, states, observe)
        else:
            results = evaluate(program, [*rows, *states], observe)
        parts.append(results[: len(program.outputs)])
        states = results[len(program.outputs) :]
    joined = map(np.concatenate, zip(*parts, strict=True))
    return tuple(y.reshape(steps, streams, *y.shape[1:]) for y in joined), tuple(states)


def _evaluate_block(
    program: Program,
    lines: Mapping[str, DelayLine],
    inputs: Sequence[Array],
    states: Sequence[Array],
    observe: Observer | None,
) -> Arrays:
    """Do what `evaluate` does for several steps, whose rows come one step after another."""
    rows, streams = len(inputs[0]), len(states[0])
    given = zip(program.sources, [*inputs, *states], strict=True)
    values = {source.name: conform_input(source, x) for source, x in given}
    for stage in program.stages():
        if line := lines.get(stage.name):
            newest, past = evaluate_stage(line.newest, values, rows), line.state.input.name
            before = values[past].reshape(streams, line.frames, *newest.shape[1:]).swapaxes(0, 1)
            history = np.concatenate([before.reshape(-1, *newest.shape[1:]), newest])
            # A stream's frames lie `streams` rows apart, so each row's line is a view of these.
            windows = sliding_window_view(history, (line.frames - 1) * streams + 1, 0)
            frames = np.moveaxis(windows[..., ::streams], -1, 1)
            values[past], values[stage.name] = frames[:-streams], frames[streams:]
        else:
            values[stage.name] = evaluate_stage(stage, values, rows)
    if observe is not None:
        for name, value in values.items():
            observe(name, value)
    outputs = [values[o.source].reshape(rows, *o.shape) for o in program.outputs]
    finals = [values[s.next][-streams:].reshape(streams, *s.input.shape) for s in program.states]
    return (*outputs, *map(np.array, finals))
