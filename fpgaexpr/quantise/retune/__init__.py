"""Retune a network's weights and widths together, for the fewest LUTs when fully unrolled."""

from .pricing import tune

__all__ = ["tune"]
