"""The result of a front end: a program, and the means to compare it with the source model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..ir import Array, Program

# Runs the source model on one sample of each input, in the traced shapes, and returns its outputs.
# If the model has state, the runtime keeps it from one call to the next.
Reference = Callable[[Sequence[Array]], Sequence[Array]]


class ReferenceUnavailable(Exception):
    """The source model's own runtime cannot run it. The message says why."""


@dataclass(frozen=True, eq=False)
class TracedModel:
    """A model as a real-valued program, with what is needed to check that the two agree."""

    program: Program
    reference: Reference | None = None  # the user's own model; formulas are their own source
    example: tuple[Array, ...] | None = None  # the inputs that it was traced on, if any
    epsilon: float = 0.0  # the relative rounding error of the source model's own arithmetic
    reset_reference: Callable[[], object] | None = None  # puts the source's state back to its start
    is_quantised: bool = False  # whether its file has integer inputs and layers, and their scales
    rounds_its_own_way: bool = False  # whether the source's integer kernels may be a step off
    tolerance: float = 0.0  # by which the source's outputs may be off, if it iterates
