"""Gathers all that a model does which cannot be compiled, so that one error can list it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import Error
from ..ir import Layer
from .values import Unsupported, in_layer

_USUAL_HELP = "docs/operators.md lists what is supported; do this step in your application instead"
_MALFORMED_HELP = "check that the model runs in its own framework, and export it again"

# What building a layer raises when its operands or attributes make no sense together.
_MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)


class Refusals:
    """The parts of a model that cannot be compiled, each with advice for the user."""

    def __init__(
        self, usual_help: str = _USUAL_HELP, malformed_help: str = _MALFORMED_HELP
    ) -> None:
        self._usual_help, self._malformed_help = usual_help, malformed_help
        self._found: dict[str, str] = {}

    @property
    def count(self) -> int:
        """How many faults have been recorded."""
        return len(self._found)

    def add(self, layer: Layer, fault: str, help: str | None = None) -> None:
        """Record a fault, worded as a predicate that follows the layer's name."""
        self._found[f"{layer} {fault}"] = help or self._usual_help

    def add_operator(self, layer: Layer, operator: str) -> None:
        """Record that a layer uses an operator which no table lists."""
        self.add(layer, f"uses {operator}, which is not supported")

    @contextmanager
    def building(self, layer: Layer, operator: str) -> Iterator[None]:
        """Label what the body builds with `layer`.

        If it fails, record why and carry on after it.
        """
        try:
            with in_layer(layer):
                yield
        except Unsupported as error:
            self.add(layer, f"{error.message}, in {operator}", error.help)
        except _MALFORMED as error:
            self.add(layer, f"is malformed, in {operator}: {error}", self._malformed_help)

    def raise_if_any(self, last_help: str = "") -> None:
        """Raise one error that lists every recorded fault, if there is any."""
        faults = list(self._found)
        if len(faults) > 1:
            faults.insert(0, f"{len(faults)} parts of the model cannot be compiled:")
        if faults:
            helps = filter(None, dict.fromkeys([*self._found.values(), last_help]))
            raise Error("\n  ".join(faults), "\n       ".join(helps))
