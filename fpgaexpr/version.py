"""The version of the package. It stands alone, so that any module may import it."""

__version__ = "0.1.0"
