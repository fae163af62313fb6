"""The steps of the target `formula`. Formulas have no schedule, so the plan is the program."""

from __future__ import annotations

from ..target import Target
from .project import emit
from .run import run

TARGET = Target(schedule=lambda lowered, request, mode: lowered.program, emit=emit, run=run)
