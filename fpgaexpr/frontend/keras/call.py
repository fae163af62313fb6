"""One call of a Keras layer or operation, as the entries of the tables see it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from ...ir import Array
from ..boundary import TracedState
from ..tracer import Tracer
from ..values import current_layer


class Interpreter(Protocol):
    """What the walk over the model offers to the entries of the tables."""

    masks: dict[Tracer, Tracer]  # the padding mask that travels with a value
    states: list[TracedState]

    def run(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Trace a layer, or a function that is written in `keras.ops`."""

    def array(self, tensor: Any) -> Array:
        """Return the numbers in a variable or in a tensor of the backend."""


@dataclass(frozen=True)
class LayerCall:
    """A layer or an operation, and its arguments by name. Tensors among them are tracers."""

    layer: Any
    arguments: Mapping[str, Any]
    interpreter: Interpreter

    @property
    def args(self) -> list[Any]:
        """Return the arguments that were given, in the order of the signature of `call`."""
        return list(self.arguments.values())

    @property
    def x(self) -> Any:
        """Return the first argument, which is a tracer or a list of them."""
        return self.args[0]

    def get(self, name: str) -> Any:
        """Return an optional argument, or None."""
        return self.arguments.get(name)

    def weight(self, variable: Any, role: str = "weight", order: Any = None) -> Tracer:
        """Return a variable as a named constant, with its axes in `order` if that is given."""
        data = self.interpreter.array(variable)
        name = f"{current_layer().name}.{role}"
        return Tracer.constant(data if order is None else data.transpose(order), name)

    def optional(self, variable: Any, role: str = "bias") -> Tracer | None:
        """Return a variable that a layer may lack."""
        return None if variable is None else self.weight(variable, role)

    def activate(self, x: Tracer) -> Tracer:
        """Apply the layer's own activation function."""
        function = self.layer.activation
        result: Tracer = x if function is None else self.interpreter.run(function, x)
        return result


Builder = Callable[[LayerCall], Any]


def each_of(names: str, builder: Builder) -> dict[str, Builder]:
    """Return a table that has one builder under each of the space-separated names."""
    return dict.fromkeys(names.split(), builder)


def each_rank(names: str, builder: Builder) -> dict[str, Builder]:
    """Return a table that has one builder under the 1D, 2D and 3D form of each name."""
    return {name.format(f"{rank}D"): builder for name in names.split() for rank in (1, 2, 3)}
