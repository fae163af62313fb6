"""The cheapest widths that meet the goal."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import count

import numpy as np

from ...accuracy.checks import Clause
from ...accuracy.columns import DEFAULT_TOLERANCE
from ...accuracy.metrics import absolute_errors
from ...accuracy.result import Result
from ...accuracy.streams import run_streams
from ...ir import Array, Expr, Op, Program, Stage, Type
from ...ir.expr import apply, replace_nodes, spread
from ...lowered import Lowered
from ...passes.masks import MASKED
from ...progress import step
from ..analysis.expressions import through
from ..choices import Choices
from ..lower.products import Widths
from ..lower.rounding import round_weights
from ..lower.stage import FACTOR_BITS, WIDEST_VALUE
from .costs import Costs
from .problem import Knob, Problem

Bits = Mapping[Knob, int]

_PROBE_WORK = 1e10  # for all knobs together
_FEW_PROBE_ROWS, _MOST_PROBE_ROWS = 64, 512
_CALLS = 4000  # of the evaluator on one stage, whose overhead rules small recurrent models
_SMALL_VALUE = 1024  # elements; a wider type for so few costs next to nothing
_ROUNDS, _FEW_ROUNDS = 9, 4
_SLOW_VERDICT = 1e11  # multiply-accumulates; beyond it, a search steers by a few rows
_FIRST_LOOK_ROWS = 24
_HOPELESS = 1.5  # a design that is this far out at a first look is not judged any further
_NEXT_TO_NOTHING = 1.05
_MOST_RETRIES, _RETRY_WORK = 12, 2e11  # for taking back widths that turn out not to be needed
_CALL_WORK = 5e5  # the overhead of one call of the evaluator, in multiply-accumulates
_LONGEST_PROBE = 400  # steps of a stream
_FLOORS_A_TOLERANCE = 3  # an error of this many times its RMS is about as rare as a miss
_OVERSHOOT = 4**5  # five bits, in squared error


@dataclass(frozen=True, eq=False)
class Attempt:
    choices: Choices
    lowered: Lowered
    result: Result


Accept = Callable[[Result], bool]


def attempt(problem: Problem, choices: Choices) -> Attempt:
    lowered = problem.apply(choices)
    with step(f"Judging a design on {len(problem.evaluator.inputs[0]):,} rows"):
        return Attempt(choices, lowered, problem.judge(lowered))


def uniform_bits(problem: Problem, bits: int) -> dict[Knob, int]:
    """`int8` or `int16`. Small values that no weight multiplies, such as logits, are wider."""
    structure = problem.structure

    def width(name: str) -> int:
        if structure.is_quantised:  # its own quantisers magnify any error that tips them
            return 16 if structure.is_output(name) else 24
        multiplied = name in structure.inputs or structure.sums_over(name)
        return bits if multiplied or structure.values[name].size > _SMALL_VALUE else max(bits, 14)

    return {knob: bits if knob.weights else width(knob.name) for knob in problem.knobs}


def search(problem: Problem) -> tuple[Bits, Attempt]:
    """Widen one knob at a time, best value first, and stop at the first design that meets the
    goal. If none does, the widest is returned."""
    costs = Costs(problem)
    model = _Tradeoff(problem, costs, {knob: _levels(problem, knob) for knob in problem.knobs})
    path = model.widening()
    bits, best = _first_acceptable(problem, path, lambda result: result)
    if costs.folded and best.result.guarded < 1 / 8:
        # A step that gives up a shared DSP comes late and goes far, so it can overshoot.
        narrower = model.narrowing(bits)[::-1]
        return _bisect(problem, narrower, lambda result: result.passes_with_margin) or (bits, best)
    return bits, best


def widened(problem: Problem, uniform: Bits) -> tuple[Bits, Attempt]:
    """Return `int8` or `int16`, with the layers widened that would ruin the model.

    Nothing is widened for a stated tolerance: whoever wants that chooses `fixed`.
    """

    def relevant(result: Result) -> Result:
        return result.without(Clause.TOLERANCE)

    choices, plain = problem.choose(uniform), None
    first_look = _first_look(problem)
    if first_look is None or relevant(attempt(first_look, choices).result).guarded <= _HOPELESS:
        plain = attempt(problem, choices)
        if relevant(plain.result).passes_with_margin:
            return uniform, plain
    levels = {k: [n, *(w for w in _word_levels(problem, k) if w > n)] for k, n in uniform.items()}
    path = _Tradeoff(problem, Costs(problem), levels).widening()
    bits, best = _first_acceptable(problem, path[1:] or path, relevant)
    if not relevant(best.result).passes:
        return bits, best
    # The path goes by estimates, so it widens some layers that do not need it.
    limit = max(relevant(best.result).guarded, 1)
    if plain and relevant(plain.result).guarded <= limit and relevant(plain.result).passes:
        return uniform, plain
    spare = [knob for knob in bits if bits[knob] > uniform[knob]]
    spare.sort(key=lambda knob: -problem.structure.values[knob.name].size)
    for knob in spare[: int(min(_MOST_RETRIES, _RETRY_WORK / _verdict_work(problem)))]:
        fewer = {**bits, knob: max(n for n in levels[knob] if n < bits[knob])}
        found = attempt(problem, problem.choose(fewer))
        if relevant(found.result).guarded <= limit and relevant(found.result).passes:
            bits, best = fewer, found
    return bits, best


def _first_look(problem: Problem) -> Problem | None:
    """Return the problem on a few rows, if a verdict on all of them takes too long to search by."""
    is_slow = _verdict_work(problem) > _SLOW_VERDICT and not problem.program.states
    return problem.on_fewer_rows(_FIRST_LOOK_ROWS) if is_slow else None


def _verdict_work(problem: Problem) -> float:
    evaluator, structure = problem.evaluator, problem.structure
    return len(evaluator.inputs[0]) * structure.work + _CALL_WORK * _calls(problem)


def _calls(problem: Problem) -> int:
    """Return how often the evaluator is called on a stage, for one batch of streams."""
    structure = problem.structure
    each = len(structure.stages) + sum(s.length * len(s.step.nodes) for s in structure.scans)
    return each * problem.evaluator.steps


def _first_acceptable(
    problem: Problem, path: Sequence[Bits], relevant: Callable[[Result], Result]
) -> tuple[Bits, Attempt]:
    """Return the first design on the path that passes with a margin, or else the widest.

    Some misses are beyond any width, such as those of samples that `input_range` clamps. Where they
    use up the margin, the first design that adds next to nothing to them is taken.
    """
    if first_look := _first_look(problem):
        limit = 1.0
        while found := _bisect(first_look, path, partial(_is_within, relevant, limit), _FEW_ROUNDS):
            bits, lowered = found[0], found[1].lowered
            with step(f"Judging a design on {len(problem.evaluator.inputs[0]):,} rows"):
                result = problem.judge(lowered)
            if relevant(result).passes_with_margin:
                return bits, replace(found[1], result=result)
            path, limit = path[path.index(bits) + 1 :] or path[-1:], limit / 2
            if len(path) == 1:
                break
    if found := _bisect(problem, path, lambda result: relevant(result).passes_with_margin):
        return found
    widest = attempt(problem, problem.choose(path[-1]))
    if not relevant(widest.result).passes:
        return path[-1], widest
    limit = _NEXT_TO_NOTHING * max(relevant(widest.result).guarded, 1)
    found = _bisect(problem, path, lambda r: relevant(r).passes and relevant(r).guarded <= limit)
    return found or (path[-1], widest)


def _is_within(relevant: Callable[[Result], Result], limit: float, result: Result) -> bool:
    return relevant(result).guarded <= limit


def _bisect(
    problem: Problem, path: Sequence[Bits], accept: Accept, rounds: int = _ROUNDS
) -> tuple[Bits, Attempt] | None:
    """Return the first design on the path that is accepted, as nearly as `rounds` tries find it."""
    failing, passing, best = -1, len(path), None
    for turn in count():
        if passing - failing == 1 or (turn >= rounds and best is not None):
            break
        # Most answers lie in the first third of the path.
        middle = failing + max((passing - failing) // (3 if turn == 0 else 2), 1)
        found = attempt(problem, problem.choose(path[middle]))
        if accept(found.result):
            passing, best = middle, (path[middle], found)
        else:
            failing = middle
    return best


class _Tradeoff:
    """Each knob's share of the squared error at each of its widths, against its cost."""

    def __init__(self, problem: Problem, costs: Costs, levels: Mapping[Knob, list[int]]) -> None:
        self._costs = costs
        self._noises = {
            knob: {n: harm * 4.0 ** -_useful_bits(problem, knob, n) for n in levels[knob]}
            for knob, harm in sensitivities(problem).items()
        }

    def widening(self) -> list[Bits]:
        bits = {knob: min(noises) for knob, noises in self._noises.items()}

        def best_move(knob: Knob) -> tuple[float, int]:
            wider = (n for n in self._noises[knob] if n > bits[knob])
            return max(((self._worth(bits, knob, n), n) for n in wider), default=(-1.0, 0))

        path: list[Bits] = [bits]
        moves = {knob: best_move(knob) for knob in bits}
        while moves and moves[knob := max(moves, key=lambda k: moves[k][0])][0] >= 0:
            path.append(bits := bits | {knob: moves[knob][1]})
            moves.update({other: best_move(other) for other in (knob, *self._costs.partners(knob))})
        return path

    def narrowing(self, bits: Bits) -> list[Bits]:
        """The designs that give up the least useful bits in turn, while that might pass."""
        path: list[Bits] = []
        most = _OVERSHOOT * self._noise(bits)
        while moves := [
            (self._worth(bits, knob, max(narrower)), knob, max(narrower))
            for knob, noises in self._noises.items()
            if (narrower := [n for n in noises if n < bits[knob]])
        ]:
            _, knob, width = min(moves)
            if self._noise(bits := {**bits, knob: width}) > most:
                break
            path.append(bits)
        return path

    def _noise(self, bits: Bits) -> float:
        return sum(noises[bits[knob]] for knob, noises in self._noises.items())

    def _worth(self, bits: Bits, knob: Knob, width: int) -> float:
        """The noise that a change of width removes, for each unit that it costs."""
        removed = self._noises[knob][bits[knob]] - self._noises[knob][width]
        return removed / (self._costs.of(knob, {**bits, knob: width}) - self._costs.of(knob, bits))


def weakest(problem: Problem, widths: Bits) -> Knob | None:
    """Return the knob that does most harm at these widths."""
    harm = sensitivities(problem)
    exact = {knob: problem.formats.exact_bits(knob.name) or math.inf for knob in harm}
    lossy = [knob for knob in harm if widths[knob] < exact[knob]]
    return max(lossy, key=lambda knob: harm[knob] * 4.0 ** -widths[knob], default=None)


def sensitivities(problem: Problem) -> dict[Knob, float]:
    """Each knob's squared error at the outputs, times `4**bits`, when it alone is rounded."""
    evaluator, knobs = problem.evaluator, max(len(problem.knobs), 1)
    affordable = _PROBE_WORK / problem.structure.work / knobs
    # Decisions, quantisers and steep curves each show at some widths only.
    quick = affordable > _MOST_PROBE_ROWS and _calls(problem) * knobs < _CALLS
    widths = (5, 9, 13) if quick else (8,)
    rows = int(np.clip(affordable / len(widths), 1, _MOST_PROBE_ROWS))
    steps = min(evaluator.steps, _LONGEST_PROBE)
    streams = np.arange(evaluator.typical.stop).reshape(-1, evaluator.steps)[:, :steps]
    coarse = problem.apply(problem.choose(uniform_bits(problem, 8)))
    if rows < _FEW_PROBE_ROWS and steps == 1:
        # Most rows of a confident model show nothing, so take those on which a design errs most.
        tried = [x[: 8 * max(rows, 2)] for x in evaluator.inputs]
        got = coarse.run(tried, 1, problem.program.outputs)[0]
        errors = absolute_errors(got, evaluator.expected[0][: len(got)]).reshape(len(got), -1)
        worst = np.argsort(-np.nan_to_num(errors, posinf=0).max(1))
        streams = worst[: max(len(worst) // 8, rows), None]
    picked = streams[:: math.ceil(len(streams) / max(rows // steps, 1))].ravel()
    inputs, units = [x[picked] for x in evaluator.inputs], _error_units(problem)

    def outputs(program: Program, inputs: Sequence[Array]) -> Sequence[Array]:
        return run_streams(replace(program, outputs=evaluator.program.outputs), inputs, steps)

    expected = outputs(problem.program, inputs)

    def harm(knob: Knob, bits: int) -> float:
        got, total = outputs(*_rounded(problem, coarse, knob, bits, inputs)), 0.0
        for columns, unit, y, e in zip(problem.goal.columns, units, got, expected, strict=True):
            y, e = columns.layout.arrange(y), columns.layout.arrange(e)
            errors = np.where(np.abs(e) < MASKED, absolute_errors(y, e), 0)
            total += float(np.mean((np.minimum(errors, columns.spread) / unit).max((1, 2)) ** 2))
        return total * 4.0**bits

    with np.errstate(all="ignore"):
        found = {knob: max(harm(knob, bits) for bits in widths) for knob in problem.knobs}
    # What did no harm on these few rows is not harmless.
    floor = float(np.median([value for value in found.values() if value] or [1])) / 256
    return {knob: max(value, floor) for knob, value in found.items()}


def _error_units(problem: Problem) -> list[Array]:
    """Return, for each column of each output, the error that about uses up the goal."""
    goal, units = problem.goal, []
    for index, columns in enumerate(goal.columns):
        limits = [] if goal.tolerance is None else [np.asarray(goal.tolerance)]
        if goal.has_default[index]:
            limits.append(columns.default_tolerance)
        if goal.has_floor[index]:
            limits.append(_FLOORS_A_TOLERANCE * columns.floor)
        if not limits or (index == 0 and goal.decides):  # scores are compared with each other
            limits.append(np.asarray(DEFAULT_TOLERANCE * columns.spread.max()))
        units.append(reduce(np.minimum, limits))
    return units


def _rounded(
    problem: Problem, coarse: Lowered, knob: Knob, bits: int, inputs: list[Array]
) -> tuple[Program, list[Array]]:
    """The real program and its inputs, with one knob's rounding and nothing else."""
    structure, name = problem.structure, knob.name
    if knob.weights:
        rounded = _rounded_weights(problem, coarse, structure.stages[name], bits)
        return problem.program.map_stages(lambda s: rounded if s.name == name else s), inputs
    format = problem.formats.choose(name, bits)
    if name in structure.inputs:
        position = list(structure.inputs).index(name)
        inputs = list(inputs)
        inputs[position] = np.rint(inputs[position] / format.step) * format.step
        return problem.program, inputs
    written = {name} | {state.next for state in structure.states if state.input.name == name}

    def change(stage: Stage) -> Stage:
        if stage.name not in written:
            return stage
        scale = _table(stage, format.step)
        return replace(stage, value=apply(Op.ROUND, stage.value / scale) * scale)

    return problem.program.map_stages(change), inputs


def _rounded_weights(problem: Problem, coarse: Lowered, stage: Stage, bits: int) -> Stage:
    structure, changes = problem.structure, {}
    summed = tuple(range(len(stage.axes), len(stage.domain)))
    for product in structure.sums[stage.name]:
        unit = np.ones((1,) * len(stage.domain))
        if product.operand.reads_value:
            read = product.operand.load
            scales = coarse.values[source := str(read.source)].scale
            unit = unit * through(read, structure.values[source].shape, scales, stage.domain)
        gains, largest = product.weights * unit, (1 << bits - 1) - 1
        scale = np.abs(gains).max(summed, keepdims=True) / largest + 1e-300
        moments = problem.observed.moments.get(product.node)
        statistics = None if moments is None else (product, moments)
        whole, lack = round_weights(gains, scale, unit, largest, statistics)
        total = apply(Op.SUM, _table(stage, whole * scale / unit) * product.operand)
        changes[product.node] = total + _table(stage, lack)
    return replace(stage, value=replace_nodes(stage.value, changes))


def _table(stage: Stage, array: Array) -> Expr:
    return spread("probe", array, stage.domain[: array.ndim], Type.REAL)


def _levels(problem: Problem, knob: Knob) -> list[int]:
    """The widths worth trying."""
    structure = problem.structure
    if problem.mode.is_hardware:
        levels = list(range(3, 25 if knob.weights else FACTOR_BITS + 1))
        levels += [bits for bits in _word_levels(problem, knob) if bits > levels[-1]]
    else:
        levels = _word_levels(problem, knob)
    if knob.weights:
        return levels
    if structure.is_quantised and structure.is_output(knob.name):
        levels = [bits for bits in levels if bits >= 16]
    if (exact := problem.formats.exact_bits(knob.name)) is not None:
        enough = next((bits for bits in levels if bits >= exact), levels[-1])
        levels = [bits for bits in levels if bits <= enough]
    return levels


def _word_levels(problem: Problem, knob: Knob) -> list[int]:
    """Return the widths that suit a processor. Ports stay within 32 bits."""
    if knob.weights:
        return [8, 16, 24]
    is_port = knob.name in problem.structure.inputs or problem.structure.is_output(knob.name)
    return [8, 16, 24, FACTOR_BITS] if is_port else [8, 16, 24, FACTOR_BITS, WIDEST_VALUE]


def _useful_bits(problem: Problem, knob: Knob, bits: int) -> int:
    """Without a scale for each output, most outputs' weights leave their top bit unused."""
    if knob.weights and problem.mode.is_hardware:
        return bits - (
            Widths.of(
                problem.structure, problem.requirements, problem.mode, knob.name, bits
            ).multiplier
            == 1
        )
    return bits
