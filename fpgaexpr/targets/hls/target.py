"""The steps of the target `hls`. Its C simulation is built and run as the target `c` is."""

from __future__ import annotations

from ..c.run.native import run
from ..target import Target
from .design import schedule_tasks
from .estimate import estimate_on_board
from .project import emit

TARGET = Target(
    schedule=lambda lowered, request, mode: schedule_tasks(lowered, request.name, mode),
    emit=emit,
    run=run,
    estimate=estimate_on_board,
)
