"""Compile trained networks to formulas, C, HLS C++ and Verilog."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import Error, GoalError, Notice, VerificationError
from .version import __version__ as __version__

if TYPE_CHECKING:
    from .api.compile import compile
    from .api.design import Design
    from .api.explore import explore
    from .api.program import Program, load, trace
    from .api.recording import formula, recorded
    from .frontend.numpy.tensor import Tensor
    from .verify.verification import Verification

__all__ = [
    "Design",
    "Error",
    "GoalError",
    "Notice",
    "Program",
    "Tensor",
    "Verification",
    "VerificationError",
    "compile",
    "explore",
    "formula",
    "load",
    "recorded",
    "trace",
]

# Imported on first use, so that the command line starts without NumPy.
_HOMES = {
    "Design": "api.design",
    "Program": "api.program",
    "Tensor": "frontend.numpy.tensor",
    "Verification": "verify.verification",
    "compile": "api.compile",
    "explore": "api.explore",
    "formula": "api.recording",
    "load": "api.program",
    "recorded": "api.recording",
    "trace": "api.program",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
