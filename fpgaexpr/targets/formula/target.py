"""The steps of the target `formula`. Formulas have no schedule, so the plan is the program."""

from __future__ import annotations

from ...passes.forests import expand_forests
from ..target import Target
from .project import emit
from .run import run

TARGET = Target(
    schedule=lambda lowered, request, mode: expand_forests(lowered.program), emit=emit, run=run
)
