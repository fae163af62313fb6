"""IEEE number formats, with elementary functions that give the same bits on every target."""

from .expansion import expand, with_functions
from .lower import lower_floats

__all__ = ["expand", "lower_floats", "with_functions"]
