"""The values that a TFLite model keeps from one call to the next."""

from __future__ import annotations

from collections.abc import Collection, Hashable

from ..boundary import TracedState, state_input
from ..tracer import Tracer


class Variables:
    """Follows resource variables, and the state tensors of fused operators, through one call.

    `kept_layers` names the LSTMs that keep their state even though a call has several steps.
    """

    def __init__(self, kept_layers: Collection[str] = ()) -> None:
        self.kept_layers = kept_layers
        self.current: dict[Hashable, Tracer] = {}  # what each holds at this point of the call
        self.lstms: list[str] = []  # the names of all such layers
        self.cleared: dict[str, list[int]] = {}  # by layer, the tensors that start each call at 0
        self._entering: dict[Hashable, tuple[Tracer, Tracer]] = {}  # as found, and after a reset

    def read(self, key: Hashable, name: str, initial: Tracer) -> Tracer:
        """Return what a variable holds. If this call has not written it, it becomes a state."""
        if key not in self.current:
            self.current[key] = state_input(name, initial.shape, initial.dtype)
            self._entering[key] = self.current[key], initial
        return self.current[key]

    @property
    def states(self) -> list[TracedState]:
        """The program's states, once the whole call has been traced."""
        return [
            TracedState(entering, self.current[key], initial.value)
            for key, (entering, initial) in self._entering.items()
        ]
