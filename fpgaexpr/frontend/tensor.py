"""The public `Tensor`, which the NumPy front end defines."""

from .numpy.tensor import Tensor

__all__ = ["Tensor"]
