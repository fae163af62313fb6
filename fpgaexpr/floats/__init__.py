"""IEEE number formats, with elementary functions that give the same bits on every target."""

from .expansion import expand_functions, recognise_functions
from .lower import lower_floats

__all__ = ["expand_functions", "lower_floats", "recognise_functions"]
