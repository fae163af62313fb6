"""The options of `load` and `trace`, which say how a model's ports are to be taken."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from types import MappingProxyType
from typing import Any

import numpy as np

from ..errors import Error
from ..ir import Array, Shape

Port = str | int  # an input or an output, by its name or by its position from 0
OpenShape = tuple[int | None, ...]  # None stands for a size that the model leaves open

_LISTED_NAMES = 12  # a refusal lists no more


@dataclass(frozen=True, eq=False)
class LoadOptions:
    """What the user said about a model's ports. `of` validates all that needs no model."""

    shapes: Mapping[str, Shape] = field(default_factory=dict)  # of inputs, with the batch axis
    constants: Mapping[str, Array] = field(default_factory=dict)  # of inputs that become constant
    outputs: tuple[str, ...] = ()  # the values to keep, in this order; empty keeps the model's own
    states: Mapping[Port, Port] = field(default_factory=dict)  # the output that feeds each input

    @staticmethod
    def of(
        shapes: Any = None, constants: Any = None, outputs: Any = None, states: Any = None
    ) -> LoadOptions:
        """Validate the options as a user gave them, and return them in their standard form."""
        sizes = _entries("shapes", shapes, str, '{"x": (1, 10, 3)}')
        values = _entries("constants", constants, str, '{"sr": 16000}')
        ties = _entries("states", states, str | int, '{"h_in": "h_out"}')
        for port, output in ties.items():
            if isinstance(output, bool) or not isinstance(output, str | int):
                raise Error(f"states ties {port!r} to {output!r}, which is no name or position")
            if port in values:
                raise Error(f"{port!r} is in both constants and states", "leave it out of one")
        return LoadOptions(
            MappingProxyType({name: _shape(name, shape) for name, shape in sizes.items()}),
            MappingProxyType({name: _constant(name, value) for name, value in values.items()}),
            _output_names(outputs),
            MappingProxyType(ties),
        )

    def without(self, options: Iterable[str]) -> LoadOptions:
        """Return a copy in which the named options are not given."""
        return replace(self, **{option: getattr(NO_OPTIONS, option) for option in options})

    def require_inputs(self, names: Collection[str]) -> None:
        """Refuse a name in `shapes`, `constants` or `states` that is not among a model's inputs."""
        for option in ("shapes", "constants", "states"):
            for name in getattr(self, option):
                if isinstance(name, str):
                    require_name(option, name, "input", names)

    def require_outputs(self, names: Collection[str], inner: Collection[str] = ()) -> None:
        """Refuse a name in `outputs` that is neither a model's output nor an `inner` value."""
        for name in self.outputs:
            require_name("outputs", name, "value" if inner else "output", [*names, *inner])

    def constant_for(self, name: str, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """Return the constant for an input, in the input's shape and type, or refuse it."""
        value, place = self.constants[name], f"the constant {name!r}"
        if value.squeeze().shape == tuple(size for size in shape if size != 1):
            value = value.reshape(shape)
        elif value.size > 1:
            help = "give an array of that shape, or one number for every element"
            raise Error(f"{place} has shape {value.shape}, and the input takes {shape}", help)
        else:
            value = np.broadcast_to(value.reshape(()), shape)
        with np.errstate(all="ignore"):
            typed = value.astype(dtype)
        fits = np.isfinite(typed) == np.isfinite(value) if dtype.kind == "f" else typed == value
        if not fits.all():
            raise Error(f"{place} holds {value[~fits].flat[0]}, which is no {dtype.name}")
        return typed


NO_OPTIONS = LoadOptions()


class OpenSizeError(Error):
    """Some sizes of a model's inputs are open, and `shapes` does not fix them.

    `inputs` has every input that the program would have, in order. A batch axis counts as 1. A
    shape is None if even its rank is open, as in TorchScript: then it is a batch of one sample.
    """

    def __init__(self, inputs: Mapping[str, OpenShape | None]) -> None:
        self.inputs = dict(inputs)
        name, shape = next((n, s) for n, s in inputs.items() if s is None or None in s)
        sizes = ["N" if size is None else str(size) for size in shape or (1, None)]
        fault = f"a dynamic size on axis {shape.index(None)}" if shape else "no shape in the file"
        self.way_to_fix = (
            f"fix it with shapes={{{name!r}: ({', '.join(sizes)})}}, "
            f"or --shape {name}={','.join(sizes)}"
        )
        super().__init__(f"input {name!r} has {fault}", f"give samples, or {self.way_to_fix}")


def require_name(option: str, name: str, kind: str, known: Collection[str]) -> None:
    """Refuse a name that an option gives, unless it is among those of the model's `kind`."""
    if name in known:
        return
    names = list(dict.fromkeys(known))
    listed = ", ".join(map(repr, names[:_LISTED_NAMES]))
    help = f"use one of {listed}" + (", ..." if len(names) > _LISTED_NAMES else "")
    if close := get_close_matches(name, names, 1):
        help = f"did you mean {close[0]!r}?"
    raise Error(f"{option} names {name!r}, which is no {kind} of the model", help)


def _entries(option: str, given: Any, key_type: Any, example: str) -> dict[Any, Any]:
    """Return a copy of an option that maps inputs to something, or refuse it."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(key, key_type) for key in given):
        raise Error(f"{option} is {given!r}, and must be a dict such as {example}")
    return dict(given)


def _shape(name: str, given: Any) -> Shape:
    sizes = tuple(given) if np.iterable(given) and not isinstance(given, str) else (None,)
    if not all(isinstance(n, int | np.integer) and n is not True and n >= 1 for n in sizes):
        raise Error(
            f"the shape of {name!r} is {given!r}, and must list whole numbers, 1 or more",
            help="give every size, the batch axis too, as in (1, 10, 3)",
        )
    return tuple(map(int, sizes))


def _constant(name: str, given: Any) -> Array:
    try:
        value = np.array(given.detach().cpu().numpy() if hasattr(given, "detach") else given)
    except (TypeError, ValueError):
        value = np.array(None)
    if value.dtype.kind not in "biuf" or not value.size or np.isnan(value).any():
        raise Error(f"the constant {name!r} is {given!r}, and must be a number or an array of them")
    value.flags.writeable = False
    return value


def _output_names(given: Any) -> tuple[str, ...]:
    if given is None:
        return ()
    names = (given,) if isinstance(given, str) else given
    if not isinstance(names, list | tuple) or not names or {*map(type, names)} != {str}:
        raise Error(f'outputs is {given!r}, and must be a list of names such as ["action"]')
    if twice := [name for name in names if names.count(name) > 1]:
        raise Error(f"outputs names {twice[0]!r} twice")
    return tuple(names)
