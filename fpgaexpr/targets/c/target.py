"""The steps of the target `c`."""

from __future__ import annotations

from ...device.cpu import CPUS
from ..target import Target
from .emit.project import emit
from .plan.schedule import schedule_for_cpu
from .run.native import run

TARGET = Target(
    schedule=lambda lowered, request, _: schedule_for_cpu(lowered, CPUS[request.cpu], request.ram),
    emit=emit,
    run=run,
)
