"""Chooses the fastest schedule that an FPGA has the room and the time for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from ..errors import GoalError
from ..hardware.plan import schedule_hardware
from ..ir import Program
from ..lowered import Lowered
from ..mode import work
from ..options import Request
from ..targets.hls.design import schedule_tasks
from . import room
from .board import Board
from .resources import ResourceEstimate

_LEAST_LUTS_PER_PRODUCT = {4: 1.2, 6: 0.7}  # of an unrolled design at its best, by a LUT's inputs
_CLOSE_ENOUGH = 1.04  # between an interval that fits and one that does not
_FAR = 1.25
_CLOCKS_PER_TERM = 64  # at the very most: a float sum, or a step of a recurrence
# The levels of logic that no cut shortens: in the link to the host, and between two buffers.
_LINK_LEVELS, _FOLDED_LEVELS = 2.0, 3.7


@dataclass(frozen=True)
class Trial:
    asked: int | None
    interval: int
    needs: ResourceEstimate

    def load(self, board: Board) -> float:
        return room.load(self.needs.on(board), board)

    def fits_folded(self, board: Board) -> bool:
        return self.interval > 1 and self.load(board) <= 1


def trial(lowered: Lowered, options: Request) -> Trial:
    if options.target == "hls":
        design = schedule_tasks(lowered, options)
        return Trial(options.interval, design.interval, ResourceEstimate.of_hls(design))
    hardware = schedule_hardware(lowered.program, options)
    return Trial(options.interval, hardware.rates.interval, ResourceEstimate.of(hardware))


def lowered_to_fit(
    model: Program, options: Request, board: Board, lower: Callable[[Request], Lowered]
) -> tuple[Lowered, Request]:
    """The arithmetic depends on whether the hardware is unrolled, so that is settled first."""
    options = _clocked(options, board)
    if options.interval or options.lanes:
        return lower(options), options
    if _may_unroll(model, board):
        whole = replace(options, interval=1)
        if _unrolled((lowered := lower(whole)), options, board):
            return lowered, whole
    _require_folding(board)
    return lower(replace(options, interval=_likely_interval(model, board))), options


def scheduled(lowered: Lowered, options: Request, board: Board) -> Request:
    """With an interval that fits: the one that was asked for, or else the shortest."""
    options = _clocked(options, board)
    if not options.interval and not options.lanes:
        return replace(options, interval=_fastest(lowered, options, board).asked)
    asked = trial(lowered, options)
    if asked.load(board) > 1:
        best = _fastest(lowered, replace(options, lanes={}), board)
        if not options.lanes and best.interval <= (options.interval or 0):  # unrolled takes no DSPs
            return replace(options, interval=best.asked)
        when = f" at an interval of {asked.interval:,}"
        if options.interval and asked.interval == 1 < options.interval:
            when = f" fully unrolled, as an interval of {options.interval:,} requires"
        raise GoalError(
            room.shortage(asked.needs.on(board), board, when),
            help=f"an interval of {best.interval:,} would fit; leave out interval and lanes",
        )
    return options


def _clocked(options: Request, board: Board) -> Request:
    _require_levels(board, _LINK_LEVELS, "the deepest pipeline")
    if options.lanes or (options.interval or 1) > 1:
        _require_levels(board, _FOLDED_LEVELS, "a folded design")
    return replace(options, levels=board.levels)


def _require_folding(board: Board) -> None:
    _require_levels(board, _FOLDED_LEVELS, "it does not fit unrolled, and a folded design")


def _require_levels(board: Board, levels: float, what: str) -> None:
    if board.levels < levels:
        reached = int(board.mhz_at(levels))
        raise GoalError(
            f"the design cannot meet the {board.clock_mhz:g} MHz of {board.name}: {what} reaches "
            f"about {reached} MHz",
            help=f"use a clock of up to {reached} MHz; or, if this part is faster than the slowest "
            "of its family, set `relative_speed` in the board's file",
        )


def _may_unroll(model: Program, board: Board) -> bool:
    """Whether unrolling is worth an attempt."""
    fabric, weights = board.fabric, room.nonzero_weights(model)
    kept = sum(weights.values()) / max(sum(table.data.size for table in weights), 1)
    each = _LEAST_LUTS_PER_PRODUCT[fabric.lut_inputs] * (fabric.per_lut + fabric.per_register / 2)
    return not model.states and each * kept * model.multiply_accumulates <= board.budget["lut"]


def _likely_interval(model: Program, board: Board) -> int:
    """With every DSP busy."""
    return max(model.multiply_accumulates // max(board.budget["dsp"], 1), 2)


def _attempt(lowered: Lowered, options: Request, interval: int) -> Trial | None:
    try:
        return trial(lowered, replace(options, interval=interval))
    except GoalError:  # too fast for a recurrence, or for any FPGA
        return None


def _unrolled(lowered: Lowered, options: Request, board: Board) -> Trial | None:
    whole = _attempt(lowered, options, 1)
    return whole if whole and whole.load(board) <= 1 else None


def _fastest(lowered: Lowered, options: Request, board: Board) -> Trial:
    """Resources fall with the interval, though not strictly."""
    if _may_unroll(lowered.program, board) and (whole := _unrolled(lowered, options, board)):
        return whole
    _require_folding(board)
    failing, best = _first_to_fit(lowered, options, board)
    while best.interval > max(failing * _CLOSE_ENOUGH, failing + 1):
        asked = max(round((failing * best.interval) ** 0.5), failing + 1)
        if (tried := _attempt(lowered, options, asked)) and tried.fits_folded(board):
            best = tried
        else:
            failing = asked
    return best


def _first_to_fit(lowered: Lowered, options: Request, board: Board) -> tuple[int, Trial]:
    """An interval that is too short, and a slower design that fits."""
    failing, asked = 1, max(_likely_interval(lowered.program, board) // 2, 2)
    smallest = None
    while not (tried := _attempt(lowered, options, asked)) or not tried.fits_folded(board):
        if smallest is None:
            smallest = trial(lowered, replace(options, interval=_slowest(lowered.program)))
        if asked >= smallest.interval or (tried and _is_hopeless(tried, smallest, board)):
            if not smallest.fits_folded(board):
                raise _refusal(smallest, board)
            return asked, smallest
        failing, asked = asked, 2 * asked
    return failing, tried


def _slowest(program: Program) -> int:
    """An interval at which no stage needs a second lane."""
    return max(_CLOCKS_PER_TERM * work(program), 1024)


def _is_hopeless(fast: Trial, slow: Trial, board: Board) -> bool:
    """Whether both are far short of one resource, so that nothing between them will fit."""
    first, second = fast.needs.on(board), slow.needs.on(board)
    return any(min(first[key], second[key]) > _FAR * n for key, n in board.budget.items())


def _refusal(smallest: Trial, board: Board) -> GoalError:
    share = 1 / smallest.load(board)
    return room.NoRoom(
        room.shortage(smallest.needs.on(board), board, " even at its smallest"),
        f"about {share:.0%} of this design would fit: loosen the goal or shrink the model",
        board,
        smallest.load,
    )
