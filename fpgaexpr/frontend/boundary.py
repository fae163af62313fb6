"""Where a user's model meets the builder: its inputs, its outputs and its source lines."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePath

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..errors import Error
from ..ir import Array, Input, Layer, PortFormat, Program, Type
from .layers.pointwise import cast, integer_range, rint
from .traced import Reference, ReferenceUnavailable
from .tracer import Tracer
from .values import Sink, Value, assemble, in_layer

STATE_HELP = (
    "take any noise as an input; keep any state in a registered buffer, or pass it in and out and "
    "tie it with `states`"
)

# The paths of stack frames that are not the user's own code.
_LIBRARIES = re.compile(
    r"-packages/(torch|torchao|keras|numpy|scipy)/|/fpgaexpr/(frontend|ir)/"
    r"|/(contextlib|copy|inspect).py$|^<(eval|string)|^code/__torch__"
)


def typed_input(name: str, shape: Iterable[int], dtype: DTypeLike) -> tuple[Tracer, Tracer]:
    """Declare an input, and return it both as the program takes it and as the model sees it.

    A program's inputs are always real. The model sees them rounded and cast to `dtype`.
    """
    given = Tracer.input(name, shape)
    with in_layer(Layer(name, "Input")):
        return given, cast(rint(given) if np.dtype(dtype).kind in "iu" else given, dtype)


def short_integer_format(dtype: DTypeLike) -> PortFormat | None:
    """Return the format that keeps a port's type, if that is an integer of at most 16 bits."""
    type = np.dtype(dtype)
    return PortFormat(type.name) if type.kind in "iu" and type.itemsize <= 2 else None


def state_input(name: str, shape: Iterable[int], dtype: DTypeLike = np.float32) -> Tracer:
    """Declare a state, and return it as a call finds it. Unlike an input, it may be an integer."""
    given = Tracer.input(name, shape)
    value = given.as_value()
    assert isinstance(value.origin, Input)
    if np.dtype(dtype).kind != "f":
        low, high = map(np.array, integer_range(dtype))
        value.origin = replace(value.origin, type=Type.INT, low=low, high=high)
    return Tracer(value, given.shape, dtype)


@dataclass(frozen=True, eq=False)
class TracedState:
    """A value that the model keeps from one call to the next."""

    current: Tracer  # as `state_input` returned it
    next: Tracer  # what the call leaves for the next one, in the same shape and type
    initial: ArrayLike = 0  # after a reset; it broadcasts to the shape


def build_program(
    inputs: Sequence[Tracer],
    outputs: Sequence[Tracer],
    labels: Sequence[str] = (),
    states: Sequence[TracedState] = (),
) -> Program:
    """Return the program from traced inputs to outputs, which by default are labelled y0, y1..."""
    if not outputs:
        raise Error("the model returns no tensor", "return a tensor, or a tuple of them")
    labels = labels or default_names("y", len(outputs))
    sinks = []
    for label, output in zip(labels, outputs, strict=True):
        if not output.size:
            raise Error(f"output {label!r} has no elements: its shape is {output.shape}")
        with in_layer(Layer(label, "Output")):
            sinks.append(Sink(output.as_value(), output.shape, label))
    pairs = [(state.current.as_value(), _next_value(state)) for state in states]
    program = assemble([x.as_value() for x in inputs], sinks, pairs)
    started = (
        replace(own, initial=np.full(own.input.shape, state.initial, own.input.type.dtype))
        for own, state in zip(program.states, states, strict=True)
    )
    return replace(program, states=tuple(started))


def _next_value(state: TracedState) -> Value:
    """Return the value that a state takes next, in the state's own shape and type."""
    current, name = state.current, state.current.as_value().role
    if state.next.size != current.size:
        raise Error(
            f"the state {name!r} has shape {current.shape}, and is given {state.next.shape}"
        )
    with in_layer(Layer(name, "State")):
        return cast(state.next.reshape(current.shape), current.dtype).as_value()


def require_repeatable(
    reference: Reference, example: Sequence[Array], reset: Callable[[], object] | None = None
) -> None:
    """Refuse a model that remembers earlier calls, since a trace would freeze what it remembers.

    What `reset` makes it forget is state that the trace has.
    """

    def call(inputs: Sequence[Array]) -> list[Array]:
        if reset is not None:
            reset()
        return [y.copy() for y in reference(inputs)]

    other = [x + 1 if x.dtype.kind == "f" else x for x in example]
    try:
        first, _, again = map(call, (example, other, example))
    except ReferenceUnavailable:
        return
    if not all(map(partial(np.allclose, atol=0, equal_nan=True), first, again)):
        raise Error("the model changes from one call to the next", STATE_HELP)


def cast_input(x: Array, dtype: DTypeLike) -> Array:
    """Convert real samples to a source model's input type, rounding as `typed_input` does."""
    return np.array(np.rint(x) if np.dtype(dtype).kind in "iu" else x, dtype)


def default_names(stem: str, count: int) -> list[str]:
    """Return `count` names: the stem alone for one, and else the stem numbered from 0."""
    return [stem] if count == 1 else [f"{stem}{position}" for position in range(count)]


def is_user_code(path: PurePath) -> bool:
    """Return whether a source file is the user's, and not a library's or the tracer's."""
    return not _LIBRARIES.search(path.as_posix())


def source_line(stack_trace: str) -> str:
    """Return the user's innermost line in a printed Python stack, as `model.py:41`, or ""."""
    frames = re.findall(r'File "([^"]+)", line (\d+)', stack_trace)
    paths = [(PurePath(path.replace("\\", "/")), line) for path, line in frames]
    return next((f"{path.name}:{line}" for path, line in paths[::-1] if is_user_code(path)), "")


def with_failing_line(what: str, error: BaseException) -> str:
    """Return `what`, followed by the user's source line that raised an error, if there is one."""
    line = source_line("".join(traceback.format_tb(error.__traceback__)))
    return f"{what} ({line})" if line else what
