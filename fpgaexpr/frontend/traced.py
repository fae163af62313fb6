"""What every front end returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..ir import Array, Program

# One sample of each input, in the traced shapes, to one sample of each output.
Reference = Callable[[Sequence[Array]], Sequence[Array]]


class ReferenceUnavailable(Exception):
    """The source model's own runtime cannot run it. The message says why."""


@dataclass(frozen=True, eq=False)
class Traced:
    program: Program
    reference: Reference | None = None  # the user's own model; formulas are their own source
    example: tuple[Array, ...] | None = None  # the inputs that it was traced on, if any
    epsilon: float = 0.0  # the relative rounding error of the source model's own arithmetic
