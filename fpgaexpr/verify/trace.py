"""Holds a trace to the model that it came from. Nothing else can find a front end's mistake."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..accuracy.metrics import absolute_errors
from ..errors import VerificationError
from ..frontend.traced import Reference, ReferenceUnavailable
from ..ir import Array, Expr, Op, Program, Type
from ..ir.expr import COMPARISONS, rewrite, walk
from ..passes.stateful import run_steps
from ..samples.batch import integer_limits

_ROWS = 8
_CALLS = 48  # of a model with state, so that what it keeps has time to reach the outputs
_SEARCH_WORK = 2e9  # multiply-accumulates, to find the rows whose outputs differ the most
_ROUNDINGS = {Op.FLOOR, Op.ROUND, Op.TO_INT}
_FLOAT32_NOISE = 2.0**-23
# Runtimes compute these to a few units of float32's last place at 1, however small the result is.
_SATURATING = {Op.SIGMOID, Op.TANH, Op.ERF}
# The source may differ by these shares of an output's spread, and of its size. A quantiser can turn
# float32's rounding into a whole level, so a program that rounds is allowed more.
_SPREAD_SHARE, _ROUNDED_SPREAD_SHARE, _SIZE_SHARE = 0.001, 0.02, 1e-5
# One random perturbation understates the worst case, so its effect is multiplied by these.
_INPUT_NOISE_FACTOR, _FUNCTION_NOISE_FACTOR = 16, 8
# To stand for kernels that round their own way, one code in this many is raised by a step.
_RAISED_ONE_IN, _REQUANTISATION_FACTOR, _CHANGED_SHARE = 8, 3, 0.1
_MASKED = 1e7  # an output this large may be a masked score, which says nothing of the spread


@dataclass(frozen=True)
class TraceCheck:
    """What the check has to say, in the report and in the summary."""

    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def check_trace(
    program: Program,
    reference: Reference,
    samples: Sequence[Array],
    rounds_its_own_way: bool = False,
    tolerance: float = 0.0,
) -> TraceCheck:
    """Raise a `VerificationError` if the program differs from its source on a few of the samples.

    The source runs in float32, so it is allowed what such rounding does to this very program. Next
    to a threshold, that can be a whole step: a program that has any may differ on a few rows.
    `tolerance` is a further error that the source itself is known to have.
    With states, the samples are consecutive calls, and the source must have been reset.

    A source that `rounds_its_own_way` has integer kernels which may be a step off in any layer. It
    is allowed what that does to the outputs, and a few changed elements in an integer output.
    """
    searched = int(max(_SEARCH_WORK / max(program.multiply_accumulates, 1), _ROWS))
    searched = _CALLS if program.states else searched
    inputs = [_representable(program, i, x[:searched]) for i, x in enumerate(samples)]
    traced, is_defined = _outputs(program, inputs)
    chosen = np.arange(len(inputs[0])) if program.states else _varied_rows(traced, is_defined)
    inputs, traced = [x[chosen] for x in inputs], tuple(y[chosen] for y in traced)
    rows = len(chosen)
    try:
        answers = [reference([x[row, ...] for x in inputs]) for row in range(rows)]
    except ReferenceUnavailable as reason:
        return TraceCheck(
            warnings=(f"The trace was not checked against the source model: {reason}.",)
        )

    ops = {node.op for node in walk(*(stage.value for stage in program.stages()))}
    share = _ROUNDED_SPREAD_SHARE if ops & _ROUNDINGS else _SPREAD_SHARE
    excused = (rows + 2) // 4 if ops & (_ROUNDINGS | COMPARISONS | {Op.FOREST}) else 0
    largest = 0.0
    for index, (output, ours) in enumerate(zip(program.outputs, traced, strict=True)):
        name = output.title
        theirs = np.array([answer[index] for answer in answers], np.float64)
        if theirs.size != ours.size:
            raise _differs(f"output {name!r} has shape {output.shape}, not {theirs.shape[1:]}")
        theirs = theirs.reshape(ours.shape)
        finite = theirs[np.isfinite(theirs)]
        usual = finite[finite > -_MASKED] if np.any(finite > -_MASKED) else finite
        allowed = share * np.ptp(usual) + _SIZE_SHARE * np.abs(usual).max() if usual.size else 0
        allowed += tolerance
        errors = absolute_errors(ours, theirs)
        sizes = np.abs(np.nan_to_num(theirs, posinf=0, neginf=0))
        errors = np.where(errors <= _SIZE_SHARE * sizes, 0, errors)
        error = errors.reshape(rows, -1).max(axis=1)
        if error.max() > allowed and ours.dtype.kind == "f":
            allowed += _rounding_noise(program, inputs, index, ours, bool(ops & _ROUNDINGS))
        if error.max() > allowed and rounds_its_own_way:
            if ours.dtype.kind == "f":
                allowed += _requantisation_noise(program, inputs, index, ours)
            else:
                error = np.quantile(errors.reshape(rows, -1), 1 - _CHANGED_SHARE, axis=1)
        if np.count_nonzero(error > allowed + 1e-30) > excused:
            raise _differs(f"output {name!r} is off by {error.max():.3g}; {allowed:.3g} is allowed")
        largest = max(largest, float(absolute_errors(ours, theirs).max()))
    return TraceCheck((f"The trace is within {largest:.2g} of the source model on {rows} inputs.",))


def _outputs(program: Program, inputs: Sequence[Array]) -> tuple[tuple[Array, ...], Array]:
    """Return the outputs, and the rows on which no value is NaN. Random rows may lie outside the
    model's domain, and runtimes differ in what they make of a NaN, such as in an argmax."""
    parts: dict[str, list[Array]] = {name: [] for name in program.values}

    def observe(name: str, value: Array) -> None:
        if name in parts:
            parts[name].append((value == value).reshape(len(value), -1).all(1))

    outputs, _ = run_steps(program, inputs, observe=observe)
    return outputs, np.all([np.concatenate(found) for found in parts.values()], 0)


def _varied_rows(outputs: Sequence[Array], is_defined: Array) -> Array:
    """Choose the rows with the most extreme outputs, such as a rare class's, and then others."""
    rows = np.flatnonzero(is_defined) if is_defined.any() else np.arange(len(is_defined))
    flat = np.nan_to_num(np.hstack([y.reshape(len(y), -1) for y in outputs]).astype(np.float64))
    flat = flat[rows].clip(-1e100, 1e100)
    distances = (np.abs(flat - np.median(flat, 0)) / (flat.std(0) + 1e-300)).max(1)
    extreme = np.argsort(-distances, kind="stable")[: _ROWS // 4]
    return rows[list(dict.fromkeys([*extreme, *range(len(flat))]))[:_ROWS]]


def _representable(program: Program, index: int, values: Array) -> Array:
    """Return values that both sides can hold exactly."""
    source = program.inputs[index]
    if (limits := integer_limits(program, source)) is not None:
        return np.asarray(np.clip(np.rint(values), *limits), source.type.dtype)
    return values.astype("f4").astype("f8")


def _rounding_noise(
    program: Program, inputs: Sequence[Array], index: int, output: Array, rounds: bool
) -> float:
    """Estimate what float32 may do to an output, by perturbing the inputs and the functions."""

    def moved(each: Program, rows: Sequence[Array]) -> float:
        return _median_change(each, rows, index, output)

    def raised(node: Expr) -> Expr:
        return node + _FLOAT32_NOISE if node.op in _SATURATING and node.type is Type.REAL else node

    of_inputs = 0 if rounds else _INPUT_NOISE_FACTOR * moved(program, list(map(_perturb, inputs)))
    return of_inputs + _FUNCTION_NOISE_FACTOR * moved(_rewritten(program, raised), inputs)


def _requantisation_noise(
    program: Program, inputs: Sequence[Array], index: int, output: Array
) -> float:
    """Estimate how far an output moves if a share of every quantiser's codes are a step off."""

    def raised(node: Expr) -> Expr:
        return node.with_args([node.args[0] + 1 / _RAISED_ONE_IN]) if node.op is Op.ROUND else node

    port = program.outputs[index].format
    step = port.scale if port else 0
    moved = _median_change(_rewritten(program, raised), inputs, index, output)
    return _REQUANTISATION_FACTOR * max(moved, step)


def _rewritten(program: Program, rule: Callable[[Expr], Expr]) -> Program:
    return program.map_stages(lambda stage: replace(stage, value=rewrite(stage.value, rule)))


def _median_change(program: Program, inputs: Sequence[Array], index: int, output: Array) -> float:
    """Return how far a program's output is from a given one, in the median row."""
    errors = absolute_errors(run_steps(program, inputs)[0][index], output)
    return float(np.median(errors.reshape(len(output), -1).max(axis=1)))


def _perturb(values: Array) -> Array:
    """Move each float by about one unit in the last place of a float32."""
    if values.dtype.kind != "f":
        return values
    return values * (1 + np.random.default_rng(0).uniform(-1, 1, values.shape) * _FLOAT32_NOISE)


def _differs(how: str) -> VerificationError:
    """Return the error for a trace that is not its source model."""
    return VerificationError(
        f"the traced program differs from the source model: {how}",
        help="if the model gives the same result on every call, this is a fault in fpgaexpr",
    )
