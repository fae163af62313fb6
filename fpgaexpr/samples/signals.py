"""Converts the samples of a streamed model between sequences, windows and steps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..errors import Error
from ..ir import Array, Input, Program
from ..passes.streaming import Step
from .batch import as_array, as_steps
from .calibration import validate_samples

_MOST_WINDOWS, _MOST_WINDOW_ELEMENTS = 20_000, 1 << 24  # that are cut from a stream


def as_windows(model: Program, given: Sequence[object]) -> tuple[Array, ...] | None:
    """Return the samples as a batch of the traced model's inputs, or None if they are not that."""
    try:
        return validate_samples(model, tuple(given))
    except Error:
        return None


def join_as_steps(step: Step, given: Sequence[object]) -> tuple[Array, ...]:
    """Return the samples as consecutive steps.

    They may be steps already, or sequences of any length in the traced layout, which are joined end
    to end. An input with no axis of time is then repeated for every step of its sequence.
    """
    sources = step.model.inputs
    arrays = [as_array(x, "the sample array") for x in given] if len(given) == len(sources) else []
    signals = [_time_second(*each) for each in zip(sources, step.time, arrays, strict=False)]
    lengths = {
        x.shape[:2]
        for x, d in zip(signals, step.time, strict=False)
        if x is not None and d is not None
    }
    if (
        any(x is None for x in signals)
        or len(lengths) != 1 - all(d is None for d in step.time)
        or not signals
    ):
        steps = as_steps(step.program.inputs, given, several_sequences=True)
        return validate_samples(step.program, steps)
    length = next(iter(lengths))[1] if lengths else step.length
    rows = []
    for source, dimension, x in zip(step.program.inputs, step.time, signals, strict=True):
        assert x is not None
        if dimension is None:
            rows.append(np.repeat(x, length, 0)[step.hop - 1 :: step.hop])
        else:
            joined = x.reshape(-1, *x.shape[2:])
            whole = joined[: len(joined) - len(joined) % step.hop].reshape(
                -1, step.hop, *x.shape[2:]
            )
            rows.append(np.moveaxis(whole, 1, 1 + dimension).reshape(-1, *source.shape))
    return validate_samples(step.program, tuple(rows))


def _time_second(source: Input, dimension: int | None, array: Array) -> Array | None:
    """Return sequences as `(count, length, *others)`, or None if the array is no such thing.

    An input with no axis of time comes back as `(count, *shape)`.
    """
    shape, rank = source.shape, len(source.shape)
    is_batch = array.ndim == rank and shape[:1] == (1,)  # the sequences lie along the batch axis
    array = array[:, None] if is_batch else array[None] if array.ndim == rank else array
    if array.ndim != rank + 1 or not array.size:
        return None
    if any(
        a != b
        for d, (a, b) in enumerate(zip(array.shape[1:], shape, strict=True))
        if d != dimension
    ):
        return None
    return array if dimension is None else np.moveaxis(array, 1 + dimension, 1)


def cut_windows(step: Step, steps: Sequence[Array]) -> tuple[Array, ...]:
    """Return windows from all over a stream, as a batch of the traced model's inputs.

    A stream that is shorter than a window is repeated.
    """
    size = sum(step.model.values[source.name].size for source in step.model.inputs)
    count, span = len(steps[0]), -(-step.length // step.hop)
    most = min(_MOST_WINDOWS, max(_MOST_WINDOW_ELEMENTS // size, 1), max(count - span + 1, 1))
    ends = np.linspace(span, max(count, span), most).astype(int)
    windows = []
    for source, dimension, rows in zip(step.model.inputs, step.time, steps, strict=True):
        if dimension is None:
            windows.append(rows[(ends - 1) % count])
            continue
        shape = [step.hop if d == dimension else n for d, n in enumerate(source.shape)]
        signal = np.moveaxis(rows.reshape(count, *shape), 1 + dimension, 1)
        signal = signal.reshape(-1, *signal.shape[2:])
        positions = (ends[:, None] * step.hop + np.arange(-step.length, 0)) % len(signal)
        windows.append(np.moveaxis(signal[positions], 1, 1 + dimension))
    return tuple(windows)


def widen_range(step: Step, position: int, bound: Array) -> Array:
    """Return one end of the range of a step's input as that of the traced model's input."""
    dimension, own = step.time[position], step.program.inputs[position]
    if dimension is None or not bound.ndim:
        return bound
    shape = list(step.model.inputs[position].shape)
    shape[dimension] = step.hop
    each = np.broadcast_to(bound, own.shape).reshape(shape)
    if np.ptp(each, axis=dimension).any():
        raise Error(f"the range of {own.title!r} changes along time", help="give one for all")
    return np.asarray(each.take([0], dimension))
