"""The weights and grids with the least `mean square error + price * LUTs`.

Rounds of pruning come first, then rounds that fix weights to sums of few powers of two. Before
each round the free weights are refitted, with the values on their grids, to the float model.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from ...ir import Array
from .candidate import Candidate
from .curvature import CurvatureBlock, Rule, blocks
from .network import ForwardPass
from .probes import Probes

_PRUNED_AT_ONCE, _FIXED_AT_ONCE = 0.25, 0.35  # of the weights that are still free
_SETTLED, _MOST_ROUNDS = 0.92, 20
_MOST_BOOST = 4
_NEWTON_STEPS = 4
_MOST_DIGITS = 6
_DIGIT = 1.8  # one more signed digit divides a weight's error by about e to this power
_SHRINKAGE = 0.4  # the share of its price with which each weight is pulled to zero
_CURVATURE_ROWS = 8192
_CURVATURE_WORK = 9e6  # parameters times the size of a block


class Fitter:
    def __init__(self, probes: Probes) -> None:
        self._probes, self._rng = probes, np.random.default_rng(0)

    def sample(self, design: Candidate) -> ForwardPass:
        """Values and derivatives on some of the probes."""
        rows = min(len(self._probes) // 2, _CURVATURE_ROWS)
        start = self._rng.integers(len(self._probes) - rows)
        return design.trace(self._probes.take(slice(start, start + rows)))

    def prune(self, design: Candidate, price: float, rounds: int) -> None:
        """At least `rounds`, and more for as long as each removes many weights."""
        before = design.open.sum()
        for turn in range(rounds and _MOST_ROUNDS):
            left = design.open.sum()
            last, before = turn >= rounds - 1 and left >= _SETTLED * before, left
            if turn % 2 == 0:
                design.choose_grids(self.sample(design), price, settled=False)
            digit = price * design.digit_luts()
            whole = digit + price * design.neuron_luts()
            pulls = np.zeros(len(digit))
            if design.grain.any() and not last:
                # A weight's digits grow as its logarithm; this parabola has the same slope.
                size, grain = np.abs(design.parameters), design.grain
                pulls = _SHRINKAGE * whole / _DIGIT / (2 * (size + grain / 10) * (size + grain))
            found = self._refit(design, np.where(design.open, pulls, 0))
            design.grain = np.ones(len(digit))
            for block in found:
                design.grain[block.members] = np.sqrt(digit[block.members] * np.diag(block.inverse))
            _fix(design, found, partial(_to_zero, whole), _PRUNED_AT_ONCE)
            expected = np.log1p(np.abs(design.parameters) / design.grain) / _DIGIT + 0.7
            design.digits = np.maximum(expected, 1) * design.open
            if last:
                break

    def round(self, design: Candidate, price: float) -> None:
        design.choose_grids(self.sample(design), price, settled=False)
        units, no_pulls = design.units, np.zeros(len(design.parameters))
        while design.open.any():
            rule = partial(_to_digits, price * design.digit_luts(), units)
            _fix(design, self._refit(design, no_pulls), rule, _FIXED_AT_ONCE)
            ratios = design.parameters / units
            counted = (np.abs(_roundings(ratios) - ratios) > 1e-9 * np.abs(ratios)).sum(0)
            design.digits = np.where(design.free, design.digits, counted)
            design.choose_grids(self.sample(design), price, settled=True)
        self._refit(design, no_pulls)

    def _refit(self, design: Candidate, pulls: Array) -> list[CurvatureBlock]:
        """Gauss-Newton steps on the free parameters, all with the curvature that is returned."""
        size = int(np.clip(_CURVATURE_WORK / len(pulls), 300, 3000))
        found = blocks(design.network, self.sample(design), design.free, pulls, size)
        loss, gradient = self._gradient(design, pulls)
        length = len(found) ** -0.5
        for _ in range(_NEWTON_STEPS):
            moved = design.copy()
            for block in found:
                moved.parameters[block.members] -= length * block.inverse @ gradient[block.members]
            new_loss, new_gradient = self._gradient(moved, pulls)
            if not new_loss < loss:
                length *= 0.35
                continue
            slow = new_loss > 0.99 * loss
            design.parameters, loss, gradient = moved.parameters, new_loss, new_gradient
            if slow:
                break
        self._keep_leads(design)
        return found

    def _keep_leads(self, design: Candidate) -> None:
        """Near a decision all leads are small, so a design can lower its error by shrinking them,
        to nothing in the end. Aim beyond the leads by as much as the design falls short."""
        probes = self._probes.take(slice(_CURVATURE_ROWS))
        if probes.leads.any():
            short = -design.errors(probes) @ probes.leads / (probes.leads @ probes.leads)
            design.boost = float(np.clip(design.boost + short, 0, _MOST_BOOST))

    def _gradient(self, design: Candidate, pulls: Array) -> tuple[float, Array]:
        """The mean square error with the pulls to zero, and half its gradient."""
        loss, gradient = 0.0, np.zeros(len(pulls))
        for batch in self._probes.batches():
            trace = design.trace(batch)
            errors = batch.errors(design.network.outputs(trace)) - design.boost * batch.leads
            loss += float(errors @ errors)
            for name, layer in design.network.layers.items():
                weighted = trace.by_sum[name] * np.tile(errors, layer.positions)
                layer.of(gradient)[:] += weighted @ trace.patches[name].swapaxes(1, 2)
        rows, pulled = len(self._probes), pulls * design.parameters
        return loss / rows + float(pulled @ design.parameters), gradient / rows + pulled


def _fix(design: Candidate, found: list[CurvatureBlock], rule: Rule, share: float) -> None:
    open = design.open
    least = len(open) / len(found) / 40 + 1
    for block in found:
        most = int(share * open[block.members].sum() + least)
        design.free[block.fix(design.parameters, open, rule, most)] = False


def _to_zero(prices: Array, at: Array, values: Array, slack: Array) -> tuple[Array, Array]:
    """The weights that are not worth their price, least first."""
    worth = values**2 / slack / prices[at]
    return np.where(worth < 1, worth, np.inf), np.zeros(len(at))


def _to_digits(
    prices: Array, units: Array, at: Array, values: Array, slack: Array
) -> tuple[Array, Array]:
    """First the weights that happen to lie nearest to a cheap value for their size."""
    options, digit = _roundings(values / units[at]) * units[at], slack * prices[at]
    costs = (options - values) ** 2 / digit + np.arange(len(options))[:, None]
    best = costs.argmin(0), np.arange(len(at))
    usual = np.log1p(values**2 / digit) / (2 * _DIGIT)
    return np.nan_to_num(costs[best] - usual), options[best]


def _roundings(values: Array) -> Array:
    """The nearest sums of no, one, two and more signed powers of two, found greedily."""
    found = np.zeros((_MOST_DIGITS + 1, len(values)))
    for digits in range(_MOST_DIGITS):
        fraction, exponent = np.frexp((values - found[digits]) * (4 / 3))
        found[digits + 1] = found[digits] + np.ldexp(np.sign(fraction), exponent - 1)
    return found
