"""The highest price of a LUT, in error, at which the fitted design still meets the goal."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ... import progress
from ...accuracy.goal import WITHIN
from ...ir import Type
from ..allocate.problem import Problem
from ..allocate.search import Attempt, search
from ..choices import Choices
from .argmax import for_scores, with_argmax
from .candidate import Candidate
from .fitting import Fitter
from .layers import Dense
from .margin import headroom
from .network import Network
from .probes import make_probes
from .truncation import Truncation

# A fit to fewer samples would not carry over to other inputs; tolerances depend on rare ones.
_FEWEST_SAMPLES, _FEWEST_FOR_TOLERANCE = 100, 300
_FEWEST_WEIGHTS = 32
_STRICTEST = 0.999  # beyond this agreement, too few rows disagree to steer by
_ASIDE = 6  # one sample in this many is kept out of the fit, to show how well it carries over
_WORK = 2e9  # for one pass over the probes
_FEWEST_PROBES, _MOST_PROBES = 3000, 50_000
_SMALL = 600  # parameters
_FIRST_PRICE = 0.17  # over the multiply-accumulates
_POOR = 0.003  # of the first price; a design at a lower one has saved little
_ELASTICITY = 2.5  # the price goes as about this power of the errors
_LONGEST_STEP = 3  # up in price; pruning far too much at once can wreck the fit
_AIM, _SAFE_AIM = 1.02, 1.25  # the room that the next price is to leave
_LARGE = 5000  # parameters
# The room that may be left over after each fit; after the last, the best design so far is taken.
_CLOSE_ENOUGH = (1.06, 1.06, 1.12, 1.15, 1.2, math.inf)


def tune(problem: Problem, start: Attempt) -> Attempt:
    """A design with retuned weights that meets the goal, or else `start` with a note on why not."""
    scores = for_scores(problem)
    obstacle = _obstacle(scores or problem)
    if obstacle is None:
        with progress.step("Retuning the weights"), np.errstate(all="ignore"):
            plain = search(scores)[1] if scores else start
            found = _Search(scores or problem, plain.choices).run()
        if found and scores:
            lowered = with_argmax(found.lowered, problem, start.lowered)
            found = Attempt(found.choices, lowered, problem.judge(lowered))
        if found and found.result.passes:
            return replace(found, lowered=replace(found.lowered, is_retuned=True))
        obstacle = "no tuned design met the goal"
    note = f"The trained weights were only rounded, and not retuned to save LUTs: {obstacle}."
    return _noted(start, note)


def _noted(found: Attempt, note: str) -> Attempt:
    return replace(found, choices=replace(found.choices, notes=(*found.choices.notes, note)))


def _obstacle(problem: Problem) -> str | None:
    structure, goal = problem.structure, problem.goal
    weights = sum(p.matrix.size for p in structure.weighted.values() if Dense.fits(p))
    if structure.scans or structure.states:
        return "the model is recurrent"
    if structure.is_quantised:
        return "the model is already quantised"
    if any(value.type is not Type.REAL for value in structure.values.values()):
        return "the model has integer values"
    if weights < _FEWEST_WEIGHTS:
        return f"the model has fewer than {_FEWEST_WEIGHTS} of them"
    if _WORK / structure.work < max(weights, _FEWEST_PROBES):
        return "the model has too many of them, or its feature maps are too large"
    fewest = _FEWEST_FOR_TOLERANCE if goal.holds_values else _FEWEST_SAMPLES
    if problem.evaluator.made_up or problem.evaluator.sample_count < fewest:
        return f"that takes at least {fewest} samples"
    if (goal.agreement or 0) > _STRICTEST or goal.max_drop == 0:
        return f"that takes an `agreement` of at most {_STRICTEST}, and a `max_drop` above 0"
    if any(columns.is_masked for columns in goal.columns):
        return "the model masks its outputs"
    if not all(np.isfinite(output).all() for output in problem.evaluator.expected):
        return "the model's outputs are not all finite"
    return None


class _Search:
    def __init__(self, problem: Problem, start: Choices) -> None:
        self._problem, self._start = problem, start
        self._best: Attempt | None = None
        self._best_luts, self._best_price, self._best_room = math.inf, 0.0, math.inf
        samples = problem.evaluator.population.samples
        network = self._network = Network(problem.structure, [x[:256] for x in samples])
        wanted = np.clip(20 * network.size, _FEWEST_PROBES, _MOST_PROBES)
        rows = int(min(wanted, _WORK / problem.structure.work))
        order = np.random.default_rng(0).permutation(len(samples[0]))
        aside, fitted = np.split(order, [len(order) // _ASIDE])
        self._fitter = Fitter(make_probes(problem, network, fitted, rows, 100))
        self._checks = [make_probes(problem, network, x, rows // 4, 200) for x in (fitted, aside)]

    def run(self) -> Attempt | None:
        price = _FIRST_PRICE / self._problem.program.multiply_accumulates
        self._descend(price, roomy=False)
        # Where values have long tails, tight grids saturate, and no price makes up for that.
        if self._best_price < _POOR * price:
            self._best_room = math.inf
            self._descend(price, roomy=True)
        return self._best

    def _descend(self, price: float, roomy: bool) -> None:
        first_rounds, later_rounds = (7, 3) if self._network.size > _SMALL else (4, 2)
        pruned, pruned_at = None, math.inf
        rooms: dict[float, float] = {}
        for enough in _CLOSE_ENOUGH[2 * (self._network.size > _LARGE) :]:
            # Pruning cannot be undone, but it can go on.
            if pruned is None or price < 0.85 * pruned_at:
                pruned = Candidate(self._problem, self._network, self._start, roomy)
                self._fitter.prune(pruned, pruned_at := price, first_rounds)
            design = pruned.copy()
            self._fitter.prune(design, price, later_rounds * (price != pruned_at))
            self._fitter.round(design, price)
            found = self._judge(design, price)
            # Where a much lower price does not help, the goal is beyond float32 or the samples.
            stuck = any(p > 4 * price and 1 > room >= found[0] for p, room in rooms.items())
            if not found[0] or stuck or self._best_room <= enough:
                break
            rooms[price] = found[0]
            # After several misses, creeping up on the goal would use up the fits that are left.
            aim = _SAFE_AIM if self._best is None and len(rooms) > 2 else _AIM
            price = _next_price(rooms, price, aim)

    def _judge(self, design: Candidate, price: float) -> list[float]:
        """Keep the design if it is the best so far. Returns its room under each truncation."""
        problem = self._problem
        errors = [np.abs(design.errors(x)) for x in self._checks]
        if not np.isfinite([*map(np.sum, errors), design.parameters.sum()]).all():
            return [0.0]
        # Decisions change in proportion to the errors, and tolerances fail by their tails.
        tails = problem.goal.holds_values
        seen, unseen = (np.quantile(x, WITHIN) if tails else x.mean() for x in errors)
        worse = max(float(unseen / (seen + 1e-300)), 1)
        choices = design.choices()
        choices = replace(choices, notes=(_note(worse),))
        truncation = Truncation(problem, self._network, choices, self._fitter.sample(design))
        # Dropping more or fewer low bits closes a small gap without another fit.
        rooms, share = [], 2.0
        for _ in range(3):
            lowered = truncation.lowered(share * price)
            outputs = problem.outputs(lowered)
            room, result = (
                headroom(problem.evaluator, outputs) / worse,
                problem.evaluator.judge(outputs),
            )
            if not result.passes and not tails:
                room = min(
                    room, result.utilisation() ** -0.5
                )  # a wrecked fit's errors do not scale
            luts = design.luts * share**-0.07
            if room >= 1 and result.passes and luts < self._best_luts:
                self._best = Attempt(choices, lowered, result)
                self._best_luts, self._best_price, self._best_room = luts, price, room
            rooms.append(room)
            if 1 <= room <= 1.02 or not 0.9 < room < 1.15:
                break
            share *= (room / 1.01) ** 10
        return rooms


def _next_price(rooms: dict[float, float], last: float, aim: float) -> float:
    """Between the nearest prices that left too much and too little room, if there are both."""
    low = max((price for price, room in rooms.items() if room >= 1), default=0)
    high = min((price for price, room in rooms.items() if room < 1), default=0)
    if 0 < low < high:
        share = math.log(rooms[low] / _AIM) / math.log(rooms[low] / rooms[high])
        return float(low * (high / low) ** share)
    return float(last * min((rooms[last] / aim) ** _ELASTICITY, _LONGEST_STEP))


def _note(worse: float) -> str:
    return (
        "The weights were pruned and retuned to save LUTs, which `keep_weights` turns off. On "
        f"samples kept out of the tuning, errors are {worse:.2f} times as large, which the margin "
        "allows for."
    )
