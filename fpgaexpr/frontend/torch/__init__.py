"""The PyTorch front end. Importing it imports torch."""

from .export import from_exported, trace, trace_function
from .files import load_exported, load_saved

__all__ = ["from_exported", "load_exported", "load_saved", "trace", "trace_function"]
