"""A call of an ATen operator, as the operator table sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...ir import Shape
from ..tracer import Tracer, as_tracer


@dataclass(frozen=True)
class Call:
    """One call of an operator. Its arguments are attributes, named as in the operator's schema."""

    arguments: dict[str, Any]
    shape: Shape  # of the first result, as torch worked it out
    result_type: np.dtype[Any]

    def __getattr__(self, name: str) -> Any:
        if name not in self.arguments:
            raise AttributeError(f"the argument {name!r} is missing")
        return self.arguments[name]

    def get(self, name: str, default: Any = None) -> Any:
        """Return an argument, or a default if it is None or this overload lacks it."""
        value = self.arguments.get(name)
        return default if value is None else value

    @property
    def x(self) -> Tracer:
        """Return the first argument as a tracer."""
        return as_tracer(next(iter(self.arguments.values())))


Operator = Callable[[Call], Tracer | Sequence[Tracer]]


def bind_arguments(
    overload: Any, args: Sequence[Any], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """Return every argument of a call by its name, in the order of the operator's schema."""
    arguments = {argument.name: argument.default_value for argument in overload._schema.arguments}
    arguments.update(zip(list(arguments), args, strict=False), **keywords)
    return arguments


def plain(function: Callable[..., Tracer], count: int = 1) -> Operator:
    """Return the operator that calls a layer on the first `count` arguments."""
    return lambda call: function(*map(as_tracer, list(call.arguments.values())[:count]))


def each(names: str, operator: Operator) -> dict[str, Operator]:
    """Return table entries that give one operator to each of several space-separated names."""
    return dict.fromkeys(names.split(), operator)


def for_ranks(pattern: str) -> str:
    """Return the names of an operator's 1-D, 2-D and 3-D forms, from one such as "conv{}d"."""
    return " ".join(map(pattern.format, "123"))
