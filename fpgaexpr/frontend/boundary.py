"""Where a user's model meets the builder: its inputs, its outputs and its source lines."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import PurePath

import numpy as np
from numpy.typing import DTypeLike

from ..errors import Error
from ..ir import Array, Layer, Program
from .layers.pointwise import cast, rint
from .traced import Reference, ReferenceUnavailable
from .tracer import Tracer
from .values import Sink, assemble, in_layer

STATE_HELP = "take any state or noise as an input and return the new state, or use a GRU or LSTM"

# The paths of stack frames that are not the user's own code.
_LIBRARIES = re.compile(
    r"-packages/(torch|numpy|scipy)/|/fpgaexpr/(frontend|ir)/|/(contextlib|inspect).py$|^<(eval|string)"
)


def typed_input(name: str, shape: Iterable[int], dtype: DTypeLike) -> tuple[Tracer, Tracer]:
    """Declare an input, and return it both as the program takes it and as the model sees it.

    A program's inputs are always real. The model sees them rounded and cast to `dtype`.
    """
    given = Tracer.input(name, shape)
    with in_layer(Layer(name, "Input")):
        return given, cast(rint(given) if np.dtype(dtype).kind in "iu" else given, dtype)


def build_program(
    inputs: Sequence[Tracer], outputs: Sequence[Tracer], labels: Sequence[str] = ()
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
    return assemble([x.as_value() for x in inputs], sinks)


def require_repeatable(reference: Reference, example: Sequence[Array]) -> None:
    """Refuse a model that remembers earlier calls, since a trace would freeze what it remembers."""
    other = [x + 1 if x.dtype.kind == "f" else x for x in example]
    try:
        first, _, again = [[y.copy() for y in reference(x)] for x in (example, other, example)]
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
