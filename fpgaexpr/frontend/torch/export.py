"""Runs torch.export on a copy of a module, and keeps the copy to compare with."""

from __future__ import annotations

import copy
import gc
import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ...errors import Error, Notice
from ...ir import Array
from ..boundary import cast_input, require_repeatable
from ..options import NO_OPTIONS, LoadOptions
from ..traced import Reference, ReferenceUnavailable, TracedModel
from .failures import cause_of, explaining, quietly
from .graph import array_of, dtype_of, entry_for, tensors_in, translate_graph
from .inference import as_in_inference
from .recording import record
from .snapshot import is_observing, is_training, take_snapshot

_EXPORT_FAILURE = "cannot be traced", "rewrite that line with plain torch operators, or use ONNX"
# An export that fails in these ways, or gives these operators, may only lack real values.
_FAILS_WITHOUT_VALUES = re.compile("DataDependent|numpy|tolist|not allocated|[Qq]uantiz|QU?Int8")
_NEEDS_VALUES = re.compile(r"fake_quant|_fq_|aten\.(item|_local_scalar_dense|(de)?quantize)")


def trace(
    module: torch.nn.Module, examples: Sequence[Any], options: LoadOptions = NO_OPTIONS
) -> TracedModel:
    """Trace a module on example inputs, through `torch.export`.

    The module is left as it is: a copy in eval mode is traced, and kept to compare with. The inputs
    that `options` makes constant stay in the program, unused, for `apply_options` to remove.
    """
    with explaining("cannot be copied", "drop the attribute that copy.deepcopy refuses"):
        model = take_snapshot(module)
    if is_training(module):
        notice = "the model is in training mode; it was traced as in eval mode, and is unchanged"
        warnings.warn(notice, Notice, stacklevel=4)
    elif is_observing(module):
        notice = "the model's observers are on; it was traced with its present scales, as if off"
        warnings.warn(notice, Notice, stacklevel=4)
    with explaining("cannot take the example", "give dense tensors, or arrays of numbers"):
        arguments = tuple(_convert_example(model, example) for example in examples)
    require_runs(model, arguments)
    with explaining(*_EXPORT_FAILURE), _without_gc():
        exported = _export(model, arguments)
    return _translate(exported, model, arguments, options)


def trace_function(
    function: Callable[..., Any], examples: Sequence[Any], options: LoadOptions = NO_OPTIONS
) -> TracedModel:
    """Trace a TorchScript function, which has no module around it."""
    module = torch.nn.Module().eval()
    module.forward = _Scripted(function)
    return trace(module, examples, options)


class _Scripted:
    """Holds a TorchScript function, which has no state and cannot be copied."""

    def __init__(self, function: Any) -> None:
        self.function, self.schema = function, function.schema

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def __deepcopy__(self, _: Any) -> _Scripted:
        return self


def from_exported(exported: ExportedProgram, options: LoadOptions = NO_OPTIONS) -> TracedModel:
    """Trace a program that the user has already exported, on its own example inputs."""
    arguments, keywords = exported.example_inputs or ((), {})
    if keywords or not arguments:
        raise Error("the exported program has no positional example inputs", "export it with some")
    with explaining(*_EXPORT_FAILURE):
        model = exported.module()
    if _needs_values(exported):
        return trace(model, arguments, options)
    return _translate(exported, model, arguments, options)


def require_runs(model: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
    """Refuse an example that the model itself cannot run, in the words of torch's real kernels."""
    given = ", ".join(
        f"{str(x.dtype).removeprefix('torch.')} {tuple(x.shape)}" for x in tensors_in(arguments)
    )
    help = f"the example is {given or 'no tensor'}; give what `forward` takes, with its batch axis"
    with explaining("does not run on the example", help), torch.no_grad():
        copy.deepcopy(model)(*copy.deepcopy(arguments))


def positional_parameters(model: torch.nn.Module) -> dict[str, bool]:
    """Return the positional parameters of `forward` by name, and whether each must be given."""
    if schema := getattr(model.forward, "schema", None):  # TorchScript's, with suffixes as "x.1"
        given = [a for a in schema.arguments if not isinstance(a.type, torch.ClassType)]
        return {a.name.partition(".")[0]: not a.has_default_value() for a in given}
    parameters = inspect.signature(model.forward).parameters.values()
    return {p.name: p.default is p.empty for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD}


def _export(model: torch.nn.Module, arguments: tuple[Any, ...]) -> ExportedProgram:
    """Export a model directly if that can be done, and else by way of a recording of one call."""
    model = as_in_inference(model, arguments)
    if not any(map(_is_opaque, model.modules())):
        try:
            exported = torch.export.export(model, copy.deepcopy(arguments), strict=False)
            if not _needs_values(exported):
                return exported
        except Exception as error:
            if not _FAILS_WITHOUT_VALUES.search(repr(error)):
                raise
    recording = record(model, arguments, _input_names(model, arguments))
    return torch.export.export(recording, tuple(copy.deepcopy(tensors_in(arguments))), strict=False)


def _is_opaque(part: torch.nn.Module) -> bool:
    """Return whether a module is TorchScript, or comes from torch's quantisation."""
    homes = [base.__module__ for base in type(part).__mro__]
    is_quantisation = any(home.startswith(("torch.ao.", "torchao.")) for home in homes)
    return is_quantisation or hasattr(getattr(part, "forward", None), "schema")


def _needs_values(exported: ExportedProgram) -> bool:
    return any(_NEEDS_VALUES.search(str(node.target)) for node in exported.graph.nodes)


def _input_names(model: torch.nn.Module, arguments: tuple[Any, ...]) -> list[str]:
    """Return a name for each tensor among the arguments, much as torch.export would choose it."""
    known, names = list(positional_parameters(model)), []
    for position, argument in enumerate(arguments):
        stem = known[position] if position < len(known) else f"inputs_{position - len(known)}"
        for path, leaf in pytree.tree_leaves_with_path(argument):
            if isinstance(leaf, torch.Tensor):
                names.append("_".join([stem, *re.findall(r"\w+", pytree.keystr(path))]))
    return names


def _translate(
    exported: ExportedProgram, model: Callable[..., Any], arguments: Any, options: LoadOptions
) -> TracedModel:
    """Translate an exported program, and check that `model` gives the same result on every call.

    torch first decomposes every operator that the table lacks, and those that alias or mutate.
    """
    table: Any = torch.export.default_decompositions()
    for overload in list(table.keys()):
        schema = overload._schema
        aliases = any(a.alias_info for a in (*schema.arguments, *schema.returns))
        if entry_for(overload) and not aliases:
            table.pop(overload)
    with explaining(*_EXPORT_FAILURE):
        exported = exported.run_decompositions(table)
    tensors = tensors_in(arguments)
    program = translate_graph(exported, tensors, options)
    reference, example = _reference(model, arguments), tuple(map(array_of, tensors))
    reset = _buffer_restorer(model) if program.states else None
    require_repeatable(reference, example, reset)
    is_double = any(tensor.dtype == torch.float64 for tensor in tensors)
    epsilon = torch.finfo(torch.float64 if is_double else torch.float32).eps
    return TracedModel(program, reference, example, epsilon, reset)


def _buffer_restorer(model: Any) -> Callable[[], None]:
    """Return a function that gives the model new buffers, with the values that they have now."""
    first = {name: buffer.clone() for name, buffer in model.named_buffers()}

    def restore() -> None:
        for name, value in first.items():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, value.clone())

    return restore


def _convert_example(model: torch.nn.Module, example: Any) -> Any:
    """Return an argument with tensors in place of arrays, and its reals in the weights' type."""
    weights = [*model.parameters(), *model.buffers()]
    dtypes = [weight.dtype for weight in weights if weight.is_floating_point()]

    def converted(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray | torch.Tensor):
            return leaf
        tensor = torch.as_tensor(leaf.copy() if isinstance(leaf, np.ndarray) else leaf).detach()
        if tensor.is_quantized:
            raise Error(
                "the example is a quantised tensor",
                "give real numbers, to a model that starts with a QuantStub",
            )
        dtype = dtypes[0] if dtypes and tensor.is_floating_point() else tensor.dtype
        return tensor.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)

    return pytree.tree_map(converted, example)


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


def _reference(model: Callable[..., Any], arguments: Any) -> Reference:
    """Return a function that runs the model on arrays, in place of the tensors in `arguments`."""
    leaves, structure = pytree.tree_flatten(arguments)

    def like(example: torch.Tensor, x: Array) -> torch.Tensor:
        return torch.tensor(cast_input(x, dtype_of(example))).to(example.dtype)

    def run(inputs: Sequence[Array]) -> Sequence[Array]:
        given = iter(inputs)
        filled = [like(x, next(given)) if isinstance(x, torch.Tensor) else x for x in leaves]
        try:
            with torch.no_grad(), quietly():
                results = model(*pytree.tree_unflatten(filled, structure))
        except Exception as error:  # the user's code can raise anything, as for a bad token
            cause = cause_of(error)
            raise ReferenceUnavailable(f"torch cannot run it on these inputs: {cause}") from None
        return [array_of(y) for y in tensors_in(results)]

    return run
