"""Runs a user's function on tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import Error
from ...ir import Array
from .. import boundary
from ..layers.complex import COMPLEX_OUTPUT_HELP
from ..traced import ReferenceUnavailable, TracedModel
from ..tracer import as_tracer
from ..values import Unsupported
from .interception import intercepting
from .tensor import ComplexTensor, Tensor


def trace(function: Callable[..., Any], examples: Sequence[Any]) -> TracedModel:
    """Trace a NumPy function by calling it on tensors in the shapes of the examples.

    Inputs are reals, even where an example happens to hold integers.
    """
    arrays = tuple(map(_example_array, examples))
    names = _input_names(function, len(arrays))
    pairs = [boundary.typed_input(n, x.shape, x.dtype) for n, x in zip(names, arrays, strict=True)]

    def reference(inputs: Sequence[Array]) -> Sequence[Array]:
        copies = [np.array(x, like.dtype) for x, like in zip(inputs, arrays, strict=True)]
        try:
            with np.errstate(all="ignore"):
                return [
                    np.asarray(np.real(y), np.float64) for y in _flatten_results(function(*copies))
                ]
        except Exception as error:  # such as an index that is out of range
            raise ReferenceUnavailable(f"the function fails on these inputs: {error}") from None

    boundary.require_repeatable(reference, arrays)
    try:
        with intercepting(function):
            results = _flatten_results(function(*(Tensor.copy_of(typed) for _, typed in pairs)))
        if any(isinstance(result, ComplexTensor) for result in results):
            raise Unsupported("returns complex values", COMPLEX_OUTPUT_HELP)
        outputs = [as_tracer(result) for result in results]
    except Exception as error:  # this runs the user's own code, which can raise anything
        place = boundary.with_failing_line("the function", error)
        # NumPy hides what went wrong when it stores a traced value in a plain array.
        cause = error.__cause__ if isinstance(error.__cause__, Unsupported) else error
        if isinstance(cause, Unsupported):
            raise Error(f"{place} {cause.message}", cause.help) from None
        help = "check that it runs on the example; code that uses torch must be an nn.Module"
        raise Error(f"{place} cannot be traced: {error}", help) from error

    return TracedModel(
        boundary.build_program([given for given, _ in pairs], outputs), reference, arrays
    )


def _example_array(example: Any) -> Array:
    """Return an example as an array of float64 or of booleans, or refuse it."""
    try:
        array = np.asarray(example.detach().cpu() if hasattr(example, "detach") else example)
    except (TypeError, ValueError) as error:
        raise Error(f"an example is not an array: {error}") from None
    if array.dtype.kind not in "biuf" or not array.size:
        what = f"{array.dtype} values" if array.size else "no elements"
        raise Error(f"an example holds {what}", "give an array of real numbers")
    return array.astype(bool if array.dtype == bool else np.float64)


def _input_names(function: Callable[..., Any], count: int) -> list[str]:
    """Return the names of a function's first `count` parameters, or else default names."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return boundary.default_names("x", count)
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names[:count] if len(names) >= count else boundary.default_names("x", count)


def _flatten_results(returned: Any) -> list[Any]:
    """Return the leaves of nested tuples, lists and mappings, leaving out None."""
    if isinstance(returned, Mapping):
        returned = list(returned.values())
    if isinstance(returned, tuple | list):
        return [leaf for part in returned for leaf in _flatten_results(part)]
    return [] if returned is None else [returned]
