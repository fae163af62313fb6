"""Streaming: a model of a whole signal becomes a stateful step that computes only what is new.

- `time_axes` finds the axis of time in the inputs, and follows it through the loads.
- `timeline` works out how each value advances with the signal, and refuses what cannot stream.
- `step` rewrites each node for the newest positions, and `history` keeps the older ones for it.
- `window` serves the layers that read a whole window, and `recurrence` the scans.
"""

from .step import Step, extract_step
from .time_axes import find_time_dimensions

__all__ = ["Step", "extract_step", "find_time_dimensions"]
