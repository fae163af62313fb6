"""One folded stage as one task."""

from __future__ import annotations

from ...ir.names import identifier
from ..c.emit.stages import heading
from .stage_loop import StageLoop
from .stage_writer import TaskWriter
from .unit import HlsUnit


class StageTask(StageLoop):
    """The task that runs a stage's loop, headed by the stage's formula and its schedule."""

    def define(self, unit: HlsUnit) -> None:
        schedule, body = self.plan, TaskWriter(unit, self).body()
        lanes = [(identifier(a.name), schedule.lane(a).size) for a in schedule.stage.domain]
        wide = ", ".join(f"{count} on {axis}" for axis, count in lanes if count > 1)
        summary = f" * Schedule: {schedule.clocks} rounds"
        title = heading(schedule.stage, unit.table_names)
        title.insert(-1, f"{summary}; lanes: {wide}" if wide else summary)
        unit.function(title, self.symbol, self.parameters, body)
