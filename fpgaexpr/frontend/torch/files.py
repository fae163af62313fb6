"""Opens the files that torch saves. Each of them can run code as it is opened."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from ...errors import Error
from ..options import LoadOptions, OpenSizeError
from ..traced import TracedModel
from ..tracer import check_shape
from ..values import Unsupported
from .export import from_exported, positional_parameters, require_runs, trace
from .failures import cause_of, explaining, quietly
from .snapshot import take_snapshot

_SCRIPT_HELP = "name FILE.py:FUNCTION, which builds the model and returns (module, example_inputs)"
_INPUT_TYPES = (torch.float32, torch.int64, torch.bool)
_MOST_TRIALS = len(_INPUT_TYPES) ** 4


def load_exported(path: Path, options: LoadOptions) -> TracedModel:
    """Read a file from `torch.export.save`."""
    import_module("torch.ao.quantization.fx._decomposed")  # registers the operators of PT2E
    return from_exported(_open(path, torch.export.load, "save it with torch.export.save"), options)


def load_saved(path: Path, options: LoadOptions) -> TracedModel:
    """Read TorchScript, or a whole module from `torch.save`. Neither holds an example input."""
    model = _open(path, partial(torch.load, map_location="cpu", weights_only=False), _SCRIPT_HELP)
    if not isinstance(model, torch.nn.Module):
        held = "weights" if isinstance(model, Mapping) else f"a {type(model).__name__}"
        raise Error(f"{path} holds {held}, and not the model that uses them", _SCRIPT_HELP)
    if not hasattr(model, "forward"):
        raise Error(f"{path} has no `forward` method", "script or trace `forward` before saving")
    return trace(model, _examples(model, options), options)


def _open(path: Path, load: Callable[[str], Any], help: str) -> Any:
    try:
        with quietly():
            return load(str(path))
    except Exception as error:  # unpickling can raise anything
        help = f"check that the whole file was copied; or {help}"
        raise Error(f"torch cannot read {path}: {cause_of(error)}", help) from None


def _examples(model: torch.nn.Module, options: LoadOptions) -> tuple[Any, ...]:
    """Return an example of each input, in the shapes that the options give.

    The file does not say which inputs are integers or masks, so the types are the first that run.
    """
    shapes = {name: value.shape for name, value in options.constants.items()} | {**options.shapes}
    # A `forward` that takes `*inputs` has no names of its own.
    required = positional_parameters(model) or dict.fromkeys(shapes or ["x"], True)
    options.require_inputs(required)
    names = list(required)
    count = max(
        (n for n, name in enumerate(names, 1) if required[name] or name in shapes), default=1
    )
    given = names[:count]
    if any(name not in shapes for name in given):
        raise OpenSizeError(
            {name: shapes.get(name) for name in given if name not in options.constants}
        )
    with explaining("cannot be copied", _SCRIPT_HELP):
        ready, failures = take_snapshot(model), []
    for examples in _candidates({name: shapes[name] for name in given}, options):
        try:
            require_runs(ready, examples)
            return examples
        except Error as failure:
            failures.append(failure)
    raise failures[0]


def _candidates(
    shapes: Mapping[str, tuple[int, ...]], options: LoadOptions
) -> Iterator[tuple[torch.Tensor, ...]]:
    """Yield examples of these shapes in each combination of types, with real ones first."""
    examples = []
    for name, shape in shapes.items():
        try:
            zeros = torch.zeros(check_shape(shape))
        except Unsupported as error:
            raise Error(f"input {name!r} {error.message}", error.help) from None
        if name in options.constants:
            zeros = torch.tensor(options.constant_for(name, shape, options.constants[name].dtype))
        examples.append(zeros)
    combinations = itertools.product(_INPUT_TYPES, repeat=len(examples))
    for types in itertools.islice(combinations, _MOST_TRIALS):
        yield tuple(x.to(dtype) for x, dtype in zip(examples, types, strict=True))
