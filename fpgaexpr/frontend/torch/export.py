"""Runs torch.export on a copy of a module, and keeps the copy to compare with."""

from __future__ import annotations

import copy
import gc
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ...errors import Error, Notice
from ...ir import Array
from ..boundary import cast_input, require_repeatable, with_failing_line
from ..traced import Reference, ReferenceUnavailable, TracedModel
from .graph import array_of, dtype_of, entry_for, tensors_in, translate_graph
from .inference import as_in_inference


def trace(module: torch.nn.Module, examples: Sequence[Any]) -> TracedModel:
    """Trace a module on example inputs, through `torch.export`.

    The module is left as it is: a copy in eval mode is traced, and kept to compare with.
    """
    if isinstance(module, torch.jit.ScriptModule):
        raise Error(
            "a TorchScript module cannot be traced", "pass the original nn.Module, or an ONNX file"
        )
    if any(part.training for part in module.modules()):
        notice = "the model is in training mode; it was traced as in eval mode, and is unchanged"
        warnings.warn(notice, Notice, stacklevel=3)
    model = _snapshot(module)
    arguments = tuple(_convert_example(model, example) for example in examples)
    with _quietly(), _explaining_errors(), _without_gc():
        exported = torch.export.export(
            as_in_inference(model, arguments), copy.deepcopy(arguments), strict=False
        )
        with torch.no_grad():  # export lets through some examples of the wrong type
            model(*copy.deepcopy(arguments))
    return _translate(exported, model, arguments)


def from_exported(exported: ExportedProgram) -> TracedModel:
    """Trace a program that the user has already exported, on its own example inputs."""
    arguments, keywords = exported.example_inputs or ((), {})
    if keywords or not arguments:
        raise Error("the exported program has no positional example inputs", "export it with some")
    with _quietly():
        return _translate(exported, exported.module(), arguments)


def _translate(exported: ExportedProgram, model: Callable[..., Any], arguments: Any) -> TracedModel:
    """Translate an exported program, and check that `model` gives the same result on every call.

    torch first decomposes every operator that the table lacks, and those that alias or mutate.
    """
    table: Any = torch.export.default_decompositions()
    for overload in list(table.keys()):
        schema = overload._schema
        aliases = any(a.alias_info for a in (*schema.arguments, *schema.returns))
        if entry_for(overload) and not aliases:
            table.pop(overload)
    with _quietly(), _explaining_errors():
        exported = exported.run_decompositions(table)
    tensors = tensors_in(arguments)
    program = translate_graph(exported, tensors)
    reference, example = _reference(model, arguments), tuple(map(array_of, tensors))
    require_repeatable(reference, example)
    is_double = any(tensor.dtype == torch.float64 for tensor in tensors)
    epsilon = torch.finfo(torch.float64 if is_double else torch.float32).eps
    return TracedModel(program, reference, example, epsilon)


def _snapshot(module: torch.nn.Module) -> torch.nn.Module:
    """Return a deep copy of a module, on the CPU and in eval mode."""
    # Tensors that a past forward pass left behind, as weight_norm does, refuse a deep copy.
    attributes = pytree.tree_leaves([vars(part) for part in module.modules()])
    copies = {id(t): t.detach().clone() for t in tensors_in(attributes) if not t.is_leaf}
    with _quietly(), _explaining_errors():
        return copy.deepcopy(module, copies).cpu().eval()


def _convert_example(model: torch.nn.Module, example: Any) -> Any:
    """Return an argument with tensors in place of arrays, and its reals in the weights' type."""
    weights = [*model.parameters(), *model.buffers()]
    dtypes = [weight.dtype for weight in weights if weight.is_floating_point()]

    def converted(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray | torch.Tensor):
            return leaf
        tensor = torch.as_tensor(leaf.copy() if isinstance(leaf, np.ndarray) else leaf).detach()
        dtype = dtypes[0] if dtypes and tensor.is_floating_point() else tensor.dtype
        return tensor.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)

    return pytree.tree_map(converted, example)


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence torch.export, which remarks on its own internals and prints the graph if it fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(level)


@contextmanager
def _without_gc() -> Iterator[None]:
    """Pause the garbage collector, which takes half the time of the first export's imports."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def _explaining_errors() -> Iterator[None]:
    """Turn any exception in the body into an `Error` that names the user's line."""
    try:
        yield
    except Exception as error:  # this runs the user's own code, which can raise anything
        place = with_failing_line("the model", error)
        if "DataDependent" in type(error).__name__:
            raise Error(
                f"{place} branches on a traced value, or takes a size from one",
                "compute both sides and choose with torch.where",
            ) from None
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        help = "check that the model runs on the example, and that torch.export accepts it"
        raise Error(f"{place} cannot be traced: {cause}", help) from error


def _reference(model: Callable[..., Any], arguments: Any) -> Reference:
    """Return a function that runs the model on arrays, in place of the tensors in `arguments`."""
    leaves, structure = pytree.tree_flatten(arguments)

    def like(example: torch.Tensor, x: Array) -> torch.Tensor:
        return torch.tensor(cast_input(x, dtype_of(example))).to(example.dtype)

    def run(inputs: Sequence[Array]) -> Sequence[Array]:
        given = iter(inputs)
        filled = [like(x, next(given)) if isinstance(x, torch.Tensor) else x for x in leaves]
        try:
            with torch.no_grad(), _quietly():
                results = model(*pytree.tree_unflatten(filled, structure))
        except (IndexError, RuntimeError) as error:  # such as a token that is out of range
            raise ReferenceUnavailable(f"torch cannot run it on these inputs: {error}") from None
        return [array_of(y) for y in tensors_in(results)]

    return run
