"""From a traced model to a design."""

from __future__ import annotations

import warnings
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from threadpoolctl import threadpool_limits

from .. import ir
from ..accuracy.screening import Calibration
from ..boards.board import Board
from ..boards.room import NoRoom
from ..errors import Error, GoalError, Notice
from ..folder.compiled import Compiled
from ..mode import unrolls
from ..options import Request
from ..progress import step
from ..quantise.arithmetic import quantise
from ..samples.calibration import shipped_rows
from ..verify.onboard import lower_for_board
from ..verify.trace import TraceCheck
from .design import Design
from .job import Data, Job
from .program import Program
from .settings import checked_options, on_other_board, split_data

_TRIED_BOARDS = 4


def compile(program: Program, target: str | None = None, **options: Any) -> Design:
    """Choose the arithmetic and generate the code for `formula`, `c`, `hls` or `verilog`.

    `samples` are typical inputs, as arrays or a file's path, and `input_range` their bounds;
    integer formats need one of the two. `columns`, `label_column`, `header` and `pixel_range` say
    how to read that file. The other options are `number`, the goals `agreement`, `tolerance` and
    `max_drop` (with `labels`), `threshold`, `keep_weights`, `keep_samples`, `stateful`, `board` and
    `name`; for hardware `interval`, `lanes`, `dsp` and `lut_inputs`; for C `cpu` and `ram`; and for
    formulas `syntax` and `closed`.
    """
    data, options = split_data(options)
    checked = checked_options(target, options)
    job = Job.of(program, checked, Data(**data))
    trace = job.check_trace()
    try:
        return compile_job(job, checked, trace)
    except NoRoom as refusal:
        roomy = (b.name for b in refusal.candidates[:_TRIED_BOARDS] if _fits(job, checked, b))
        if name := next(roomy, None):
            raise GoalError(refusal.message, f"{refusal.help}; there is room on {name}") from None
        raise


def _fits(job: Job, options: Request, board: Board) -> bool:
    """Only compiling tells, since boards differ in their multipliers, clocks and processors."""
    try:
        with (
            step(f"Trying {board.name}"),
            warnings.catch_warnings(action="ignore", category=Notice),
        ):
            compile_job(job, on_other_board(options, board), TraceCheck())
    except Error:
        return False
    return True


def compile_job(job: Job, options: Request, trace: TraceCheck) -> Design:
    model, data = job.model, job.data
    if options.interval == 1 and options.number == "fixed":
        _check_unrolling(model, options, data)
    with step(f"Choosing the {options.number} arithmetic"), _one_thread(options):
        lowered, chosen = lower_for_board(model, options, lambda each: quantise(model, each, data))
    lowered = replace(
        lowered, notes=(*trace.notes, *lowered.notes), warnings=(*trace.warnings, *lowered.warnings)
    )
    rows = job.typical if options.keep_samples else shipped_rows(model, data, job.typical)
    typical = None if data.samples is None else job.typical
    return Design.generate(Compiled(model, lowered, chosen, rows), typical)


def _one_thread(options: Request) -> AbstractContextManager[object]:
    """The search makes many small matrix calls. On a busy machine, BLAS threads that wait for each
    other slow it many times over; and the result should not depend on how many there are."""
    if options.hardware and options.number == "fixed":
        import scipy.linalg  # noqa: F401  (it has a BLAS of its own, which must be loaded first)
    limit: AbstractContextManager[object] = threadpool_limits(1, "blas")
    return limit


def _check_unrolling(model: ir.Program, options: Request, data: Calibration) -> None:
    """Has the scheduler refuse what is too large to unroll, before any long search for widths."""
    from ..hardware.plan import schedule_hardware

    quick = Request(options.target, "int8", interval=1)
    if not model.states and not unrolls(model, quick):
        with warnings.catch_warnings(action="ignore", category=Notice):  # the real run gives them
            schedule_hardware(quantise(model, quick, data).program, quick)
