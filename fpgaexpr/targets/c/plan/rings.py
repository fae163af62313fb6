"""Keeps each delay line in a ring, so that a step writes its newest frame and moves no other."""

from __future__ import annotations

from dataclasses import dataclass

from ....ir import Affine, Load, Program
from ....ir.delay import DelayLine, find_delay_lines


@dataclass(frozen=True, eq=False)
class Ring:
    """A delay line in memory. The frames lie in its state's array, the oldest at the `head`.

    A dilated convolution takes a few separate frames, and finds each by wrapping its position
    around. A reader of adjacent frames needs them in one piece, so its ring is *mirrored*: each
    frame is written twice, a ring's length apart, and the line is then a pointer into the array.
    """

    line: DelayLine
    is_mirrored: bool

    @property
    def array(self) -> str:
        return self.line.state.input.name

    @property
    def head(self) -> str:
        """Return the name of the variable that holds the oldest frame's position, in elements."""
        return f"{self.line.stage.name}_head"

    @property
    def length(self) -> int:
        """Return the number of elements in the line."""
        return self.line.frames * self.line.frame_size

    def split(self, address: Affine) -> tuple[Affine, Affine]:
        """Return an element's position in the line as that of its frame, and the rest."""
        frame, within = divmod(address, self.line.frame_size)
        return frame * self.line.frame_size, within


def plan_rings(program: Program) -> dict[str, Ring]:
    """Return the ring of each delay line, by the line's name."""
    loads = [node.load for stage in program.stages() for node in stage.loads]
    return {
        name: Ring(
            line, not all(_takes_separate_frames(x, line) for x in loads if x.source == name)
        )
        for name, line in find_delay_lines(program).items()
    }


def _takes_separate_frames(load: Load, line: DelayLine) -> bool:
    """Return whether a load's frame is an affine index, and none of its loops steps to the next."""
    frame, within = divmod(load.address, line.frame_size)
    is_apart = all(abs(step) > 1 for _, step in frame.terms)
    return (
        is_apart and load.is_affine and within.high < line.frame_size and not load.padded_dimensions
    )
