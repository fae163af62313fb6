"""Finds the fastest plan that a board's FPGA has the resources and the time for."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

from ..device.board import Board
from ..device.capacity import CapacityError, describe_shortage, nonzero_weights, utilisation
from ..errors import GoalError
from ..ir import Program
from ..mode import Infeasible, Mode, require_feasible
from .choose import domain_points, has_only_delays

# The LUTs for each product in the smallest retuned designs, by the inputs of a LUT.
_LEAST_LUTS_PER_PRODUCT = {4: 1.7, 6: 0.7}
_CLOSE_ENOUGH = 1.04  # the search stops at this ratio between intervals that fit and that do not
_FAR_OVER = 1.25  # a utilisation that no interval between two such designs will bring down to 1
_MOST_CLOCKS_PER_TERM = 64  # of a float sum, or of a step of a recurrence
# The levels of logic that no pipeline cut shortens: in the link to the host, and between buffers.
_LINK_DEPTH, _FOLDED_DEPTH = 2.0, 3.7


class Timed(Protocol):
    @property
    def interval(self) -> int: ...


Plan = TypeVar("Plan", bound=Timed)


@dataclass(frozen=True)
class Fit(Generic[Plan]):
    """A plan, the mode that gave it, and what it is estimated to take of the board."""

    plan: Plan
    mode: Mode
    resources: Mapping[str, int]
    utilisation: float  # of the scarcest resource; the plan fits if this is at most 1

    @property
    def fits_folded(self) -> bool:
        return self.plan.interval > 1 and self.utilisation <= 1


@dataclass(frozen=True)
class BoardFitter(Generic[Plan]):
    """The search for one quantised program's interval, with one target's scheduler."""

    program: Program
    mode: Mode
    board: Board
    schedule: Callable[[Mode], Plan | Infeasible]
    estimate: Callable[[Plan, Board], Mapping[str, int]]

    def fit(self) -> Fit[Plan]:
        """Return the plan that the user's interval or lanes ask for, or else the fastest."""
        mode = self.mode
        if not mode.interval and not mode.lanes:
            return self._fastest()
        asked = self._require(mode)
        if asked.utilisation <= 1:
            return asked
        best = replace(self, mode=replace(mode, lanes={}))._fastest()
        # A faster design can be the one that fits, since an unrolled one takes no DSPs.
        if not mode.lanes and best.plan.interval <= (mode.interval or 0):
            return best
        when = f" at an interval of {asked.plan.interval:,}"
        if mode.interval and asked.plan.interval == 1 < mode.interval:
            when = f" fully unrolled, as an interval of {mode.interval:,} requires"
        raise GoalError(
            describe_shortage(asked.resources, self.board, when),
            help=f"an interval of {best.plan.interval:,} would fit; leave out interval and lanes",
        )

    def fit_unrolled(self) -> Fit[Plan] | None:
        """Return the plan with an interval of 1, if it fits."""
        found = self._attempt(1)
        return found if found and found.utilisation <= 1 else None

    def _fastest(self) -> Fit[Plan]:
        """Bisect on the interval's logarithm. Resources fall as it grows, though not strictly."""
        if may_fit_unrolled(self.program, self.board) and (unrolled := self.fit_unrolled()):
            return unrolled
        require_clock_for_folding(self.board)
        too_short, best = self._bracket()
        while best.plan.interval > max(too_short * _CLOSE_ENOUGH, too_short + 1):
            interval = max(round((too_short * best.plan.interval) ** 0.5), too_short + 1)
            found = self._attempt(interval)
            if found and found.fits_folded:
                best = found
            else:
                too_short = interval
        return best

    def _bracket(self) -> tuple[int, Fit[Plan]]:
        """Double the interval until a plan fits. Return one that is too short, and that plan."""
        too_short, interval = 1, max(likely_interval(self.program, self.board) // 2, 2)
        smallest = None
        while not ((found := self._attempt(interval)) and found.fits_folded):
            if smallest is None:  # at this interval, no stage needs a second lane
                slowest = max(_MOST_CLOCKS_PER_TERM * domain_points(self.program), 1024)
                smallest = self._require(self.mode.at_interval(slowest))
            if interval >= smallest.plan.interval or (found and self._is_hopeless(found, smallest)):
                if not smallest.fits_folded:
                    raise self._refusal(smallest)
                return interval, smallest
            too_short, interval = interval, 2 * interval
        return too_short, found

    def _attempt(self, interval: int) -> Fit[Plan] | None:
        mode = self.mode.at_interval(interval)
        plan = self.schedule(mode)
        return None if isinstance(plan, Infeasible) else self._measure(plan, mode)

    def _require(self, mode: Mode) -> Fit[Plan]:
        return self._measure(require_feasible(self.schedule(mode)), mode)

    def _measure(self, plan: Plan, mode: Mode) -> Fit[Plan]:
        resources = self.estimate(plan, self.board)
        return Fit(plan, mode, resources, utilisation(resources, self.board))

    def _is_hopeless(self, fast: Fit[Plan], slow: Fit[Plan]) -> bool:
        """Return whether both plans are far short of one resource, so none between will fit."""
        return any(
            min(fast.resources[key], slow.resources[key]) > _FAR_OVER * allowed
            for key, allowed in self.board.budget.items()
        )

    def _refusal(self, smallest: Fit[Plan]) -> CapacityError:
        share = 1 / smallest.utilisation
        return CapacityError(
            describe_shortage(smallest.resources, self.board, " even at its smallest"),
            f"about {share:.0%} of this design would fit: loosen the goal or shrink the model",
            self.board,
            lambda other: utilisation(self.estimate(smallest.plan, other), other),
        )


def require_clock(mode: Mode, board: Board) -> None:
    """Refuse a board whose clock is too fast for any design in this mode."""
    _require_depth(board, _LINK_DEPTH, "the deepest pipeline")
    if mode.lanes or (mode.interval or 1) > 1:
        _require_depth(board, _FOLDED_DEPTH, "a folded design")


def require_clock_for_folding(board: Board) -> None:
    _require_depth(board, _FOLDED_DEPTH, "it does not fit unrolled, and a folded design")


def _require_depth(board: Board, depth: float, what: str) -> None:
    if board.logic_depth < depth:
        reached = int(board.mhz_at(depth))
        raise GoalError(
            f"the design cannot meet the {board.clock_mhz:g} MHz of {board.name}: {what} reaches "
            f"about {reached} MHz",
            help=f"use a clock of up to {reached} MHz; or, if this part is faster than the slowest "
            "of its family, set `relative_speed` in the board's file",
        )


def may_fit_unrolled(program: Program, board: Board) -> bool:
    """Return whether a lower bound on the unrolled design's LUTs is within the board's budget."""
    device, weights = board.device, nonzero_weights(program)
    density = sum(weights.values()) / max(sum(table.data.size for table in weights), 1)
    luts = _LEAST_LUTS_PER_PRODUCT[device.lut_inputs] * density * program.multiply_accumulates
    return has_only_delays(program) and luts <= board.budget["lut"]


def likely_interval(program: Program, board: Board) -> int:
    """Return the interval at which all of the board's DSPs would be busy in every clock."""
    return max(program.multiply_accumulates // max(board.budget["dsp"], 1), 2)
