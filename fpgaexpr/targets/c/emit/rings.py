"""Prints the stage of a delay line, which overwrites the oldest frame of its ring."""

from __future__ import annotations

from ....ir.affine import row_major
from .stages import StageWriter
from .text import plus


class DelayLineWriter(StageWriter):
    """The printer of a stage that adds a frame to a ring. Its nest is that of the newest frame."""

    def body(self) -> None:
        ring, text = self.plan.rings[self.stage.name], self.text
        size, scalar = ring.line.frame_size, self.plan.buffers[ring.head].scalar
        kind = self.unit.type_name(scalar)
        text.line(f"const {kind} oldest = *{ring.head};")
        text.line(
            f"{self.unit.type_name(self.buffer.scalar)} *const slot = {self.stage.name} + oldest;"
        )
        text.line(f"*{ring.head} = ({kind})(oldest == {ring.length - size} ? 0 : oldest + {size});")
        slots = ["slot", *([plus("slot", ring.length)] if ring.is_mirrored else [])]
        if source := self._copied_array():
            text.lines(
                f"{self.unit.helper('copy')}({to}, {source}, {size} * sizeof *slot);"
                for to in slots
            )
            return
        for binding, lane in self.strips(self.nest.loops, self.nest.lanes):
            with self.across(lane):
                value = self.printer.cast(self.print(self.stage.value, binding), self.buffer.scalar)
                position = row_major(self.stage.axes).substitute(binding)
                starts = [0, ring.length] if ring.is_mirrored else [0]
                targets = (f"slot[{self.affine(position + start)}]" for start in starts)
                text.line(f"{' = '.join(targets)} = {value.text};")

    def _copied_array(self) -> str | None:
        """Return the array of which the newest frame is a copy, byte for byte, if there is one."""
        if not self.stage.value.reads_value:
            return None
        load = self.nest.reads[self.stage.value]
        is_plain = (
            load.is_affine and not load.padded_dimensions and load.source not in self.plan.rings
        )
        is_same = self.plan.buffers[str(load.source)].scalar == self.buffer.scalar
        in_order = load.address == row_major(self.stage.axes)
        return str(load.source) if is_plain and is_same and in_order else None
