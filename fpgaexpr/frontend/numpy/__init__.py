"""The NumPy front end: a function is traced by sending tensors through it."""

from .tracing import trace

__all__ = ["trace"]
