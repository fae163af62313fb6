"""Runs a design beside its float model, value by value."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..ir import Array, Input, Program, Type
from ..ir.arithmetic import integer_array
from ..ir.evaluate import evaluate
from ..ir.intervals import Interval, prove_intervals
from ..lowered import Encoding, Lowered
from ..passes.stateful import run_steps

_WORK = 100_000_000  # multiply-accumulates of one run over the rows that are measured
_WIDE_FLOAT_SLOWDOWN = 5000  # float80 and float128 are emulated with Python's integers
_MOST_SHARES = 64  # stages: each share takes a run of its own


@dataclass(frozen=True)
class ValueReport:
    """One input or stage. `limits` are the real values that an integer format can hold."""

    format: str
    seen: tuple[float, float]
    limits: tuple[float, float] | None
    saturated: int
    count: int
    error: float  # root mean square


@dataclass(frozen=True, eq=False)
class Measurements:
    """What running a design beside its model has shown, for the report."""

    rows: int
    values: Mapping[str, ValueReport]
    shares: Mapping[str, float]  # of the outputs' squared error, by node
    exact: tuple[Array, ...]  # the model's outputs
    compiled: tuple[Array, ...]


def measure(
    model: Program, lowered: Lowered, real: Sequence[Array], stored: Sequence[Array]
) -> Measurements:
    """Run the model on `real` inputs and the design on the same rows as `stored`, and compare every
    value that both have."""
    wide = any(value.type.is_wide for value in lowered.program.values.values())
    affordable = (
        _WORK // (_WIDE_FLOAT_SLOWDOWN if wide else 1) // max(model.multiply_accumulates, 1)
    )
    rows = min(len(real[0]), max(affordable, 1))
    exact, theirs = _observed(model, [x[:rows] for x in real])
    outputs, ours = _observed(lowered.program, [x[:rows] for x in stored])
    ranges = prove_intervals(lowered.program).values
    decoded = {
        name: encoding.decode(ours[name].reshape(theirs[name].shape))
        for name, encoding in lowered.values.items()
        if name in ours and name in theirs
    }
    values = {
        name: _value(theirs[name], decoded[name], lowered.values[name], ranges.get(name))
        for name in decoded
    }
    compiled = tuple(map(Encoding.decode, lowered.outputs, outputs))
    return Measurements(rows, values, _shares(model, theirs, decoded), exact, compiled)


def _observed(
    program: Program, inputs: Sequence[Array]
) -> tuple[tuple[Array, ...], dict[str, Array]]:
    """Run a program, and return its outputs and all of its inner values by name."""
    parts = defaultdict(list)
    outputs, _ = run_steps(program, inputs, observe=lambda name, part: parts[name].append(part))
    return outputs, {name: np.concatenate(found) for name, found in parts.items()}


def _value(
    exact: Array, compiled: Array, encoding: Encoding, proved: Interval | None
) -> ValueReport:
    """Describe one value: its format, the range that was seen, and its error."""
    finite = exact[np.isfinite(exact)]
    seen = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    error = float(np.sqrt(_squared_error(compiled, exact) / exact.size))
    if proved is None:
        return ValueReport(encoding.dtype, seen, None, 0, exact.size, error)
    shape = exact.shape[1:]
    lows, highs = (encoding.decode(ends) for ends in _ends(proved, shape))
    lows, highs, half = np.minimum(lows, highs), np.maximum(lows, highs), np.abs(encoding.scale) / 2
    saturated = np.count_nonzero((exact < lows - half) | (exact > highs + half))
    steps = dict.fromkeys(f"{2 * step:.3g}" for step in (half.min(), half.max()))
    format = f"{proved.bits} bits, step {' to '.join(steps)}"
    limits = float(lows.min()), float(highs.max())
    return ValueReport(format, seen, limits, int(saturated), exact.size, error)


def _ends(proved: Interval, shape: tuple[int, ...]) -> tuple[Array, Array]:
    return np.broadcast_to(proved.lows, shape), np.broadcast_to(proved.highs, shape)


def _squared_error(compiled: Array, exact: Array) -> float:
    with np.errstate(all="ignore"):
        squares = np.square(compiled.reshape(exact.shape) - exact, dtype=np.float64)
    return float(squares[np.isfinite(squares)].sum())


def _shares(
    model: Program, exact: Mapping[str, Array], compiled: Mapping[str, Array]
) -> dict[str, float]:
    """Attribute the outputs' squared error to the nodes. The design is run up to each node and the
    float model from there, and the node's share is how much the error grows by including it."""
    if len(model.nodes) > _MOST_SHARES or model.multiply_accumulates > _WORK:
        return {}
    written = [[source.name] for source in model.inputs] + [list(n.writes) for n in model.nodes]
    names = [source.name for source in model.inputs] + [node.name for node in model.nodes]
    known = {source.name: exact[source.name] for source in model.sources}
    growth, before = {}, 0.0
    for position, (name, writes) in enumerate(zip(names, written, strict=True)):
        known |= {value: compiled.get(value, exact[value]) for value in writes}
        if not all(value in compiled for value in writes):
            continue
        rest = model.nodes[max(position + 1 - len(model.inputs), 0) :]
        given = tuple(_as_input(model, value, array) for value, array in known.items())
        outputs = evaluate(Program(given, rest, model.outputs), list(known.values()))
        pairs = zip(outputs, model.outputs, strict=True)
        error = sum(_squared_error(y, exact[output.source]) for y, output in pairs)
        growth[name], before = max(error - before, 0), max(error, before)
    return {name: part / before for name, part in growth.items()} if before else {}


def _as_input(model: Program, name: str, values: Array) -> Input:
    value = model.values[name]
    if value.type is not Type.INT:
        return Input(name, value.shape)
    return Input(
        name, value.shape, Type.INT, integer_array(values.min()), integer_array(values.max())
    )
