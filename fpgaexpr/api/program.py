"""The class `Program`, and the two ways to get one: `trace` and `load`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import ir
from ..errors import Error
from ..frontend.formats import load_model
from ..frontend.options import LoadOptions, OpenSizeError
from ..frontend.ports import apply_options
from ..frontend.traced import ReferenceUnavailable, TracedModel
from ..passes.forests import expand_forests
from ..passes.simplify import simplify
from ..passes.stateful import run_steps
from ..progress import step
from ..records import Flag, validate
from ..samples.batch import Batch, as_array
from ..samples.sizes import shapes_from_samples

if TYPE_CHECKING:
    import networkx as nx

Shapes = Mapping[str, ir.Shape]


class Program:
    """A model as stages of closed-form formulas over the real numbers."""

    def __init__(self, traced: TracedModel) -> None:
        self.traced = traced

    @cached_property
    def ir(self) -> ir.Program:
        """The stages, with constants folded and each layer fused."""
        return simplify(self.traced.program)

    def __call__(self, *inputs: object) -> Any:
        """Evaluate one sample or a batch in float64. If the program has state, the rows of a batch
        are consecutive calls of the model, from a reset."""
        batch = Batch.for_program(self.ir, inputs)
        return batch.result(run_steps(self.ir, batch.arrays)[0])

    def for_samples(self, samples: Any) -> Program:
        """Return the program with the sizes that its file left open taken from these samples."""
        return self

    def graph(self) -> nx.DiGraph[str]:
        """Return the graph of the stages, with an edge wherever one reads another."""
        return self.ir.graph()

    def scalar_graph(self) -> nx.DiGraph[Any]:
        """Return the graph of every scalar operation."""
        from ..ir.unroll import scalar_graph

        return scalar_graph(expand_forests(self.ir))

    def bounds(self, low: Any, high: Any) -> Any:
        """Return guaranteed `(lowest, highest)` outputs for inputs between two arrays, rounded
        outward. Several inputs take tuples, and several outputs give them."""
        from ..floats.bounds import bound_outputs

        if self.ir.states:
            raise Error(
                "a model with state has no bounds", help="pass its state in and out instead"
            )
        count = len(self.ir.inputs)
        ends = [
            end if isinstance(end, tuple) and count > 1 else [end] * count for end in (low, high)
        ]
        if any(len(end) != count for end in ends):
            raise Error(f"the model has {count} inputs, and each needs its bounds")
        lows, highs = ([as_array(part, "a bound") for part in end] for end in ends)
        return tuple(
            end[0] if len(end) == 1 else end
            for end in bound_outputs(expand_forests(self.ir), lows, highs)
        )

    def sympy(self) -> list[Any]:
        """Return one SymPy expression for each element of the outputs."""
        from ..targets.formula.symbolic import expressions

        return expressions(expand_forests(self.ir))

    def _repr_latex_(self) -> str:
        from ..targets.formula.latex import notebook

        return notebook(self.ir)

    def __repr__(self) -> str:
        from ..report.overview import overview

        return overview(self.ir)


class _OpenProgram(Program):
    """A model file with open sizes, which is read again once samples or inputs give them."""

    def __init__(self, refusal: OpenSizeError, read: Callable[[Shapes], Program]) -> None:
        self._refusal, self._read = refusal, read
        self._last: tuple[Shapes, Program] | None = None

    @property
    def traced(self) -> TracedModel:  # type: ignore[override]
        raise self._refusal

    def for_samples(self, samples: Any) -> Program:
        shapes = shapes_from_samples(self._refusal, samples)
        if self._last is None or self._last[0] != shapes:
            self._last = shapes, self._read(shapes)
        return self._last[1]

    def __call__(self, *inputs: object) -> Any:
        return self.for_samples(inputs)(*inputs)

    def _repr_latex_(self) -> str:
        return ""

    def __repr__(self) -> str:
        return f"A model whose {self._refusal}"


def trace(
    model: Any,
    *examples: object,
    constants: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    states: Mapping[Any, Any] | None = None,
) -> Program:
    """Trace a torch, Keras or scikit-learn model, or a NumPy function, on example inputs.

    The options are those of `load`. `states` may also give its ports by position.
    """
    options = LoadOptions.of(None, constants, outputs, states)
    if isinstance(model, Mapping):
        raise Error(
            "cannot trace a dict of weights, such as a state_dict, without its model",
            help="build the model, call its load_state_dict, and trace that",
        )
    if isinstance(model, type):
        raise Error(f"cannot trace the class {model.__name__}", help="give an instance of it")
    if not callable(model) and not _is_estimator(model):
        raise Error(
            f"cannot trace a {type(model).__name__}",
            help="give a torch, Keras or scikit-learn model, or a NumPy function; "
            "`load` reads files",
        )
    if not examples:
        raise Error("tracing needs an example of each input", help="call trace(model, example)")
    with step("Tracing the model"):
        return _finish(_trace(model, examples, options), options)


def _trace(model: Any, examples: Sequence[object], options: LoadOptions) -> TracedModel:
    """Trace a model with the front end for its framework, which the user has imported."""
    # Keras comes first, since on its torch backend a layer is a torch module too.
    if isinstance(model, getattr(sys.modules.get("keras"), "Layer", ())):
        from ..frontend.keras.model import trace as from_keras

        return from_keras(model, examples, options)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(model, torch.nn.Module | torch.jit.ScriptFunction):
        from ..frontend import torch as from_torch

        is_module = isinstance(model, torch.nn.Module)
        return (from_torch.trace if is_module else from_torch.trace_function)(
            model, examples, options
        )
    if _is_estimator(model):
        from ..frontend import sklearn as from_sklearn

        return from_sklearn.trace(model, examples)
    from ..frontend import numpy as from_numpy

    return from_numpy.trace(model, examples)


def _is_estimator(model: object) -> bool:
    base = sys.modules.get("sklearn.base")
    return base is not None and isinstance(model, base.BaseEstimator)


def load(
    path: str | os.PathLike[str],
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    constants: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    states: Mapping[str, str] | None = None,
    trust: bool = False,
) -> Program:
    """Read a model file, a formula file or a paceval folder.

    `shapes` fixes the open sizes of inputs, and `constants` turns inputs into constants. `outputs`
    names the values to keep. `states` ties inputs to the outputs that feed them on the next call.
    `trust` allows the formats that can run code when they are opened. A size that is still open is
    taken from the samples when compiling, and from the inputs when calling.
    """
    if not isinstance(path, str | os.PathLike):
        raise Error(f"cannot load a {type(path).__name__}", help="give a path, or use `trace`")
    file, options = Path(path), LoadOptions.of(shapes, constants, outputs, states)
    trust = validate("trust", trust, Flag)

    def read(more_shapes: Shapes) -> Program:
        with step(f"Reading {file.name}"):
            given = replace(options, shapes={**options.shapes, **more_shapes})
            return _finish(*load_model(file, given, trust))

    try:
        return read({})
    except OpenSizeError as refusal:
        file = file.absolute()  # the working folder may change before it is read again
        return _OpenProgram(refusal, read)


def _finish(traced: TracedModel, options: LoadOptions) -> Program:
    """Apply the options that the front end left. `outputs` may also name the program's stages."""
    labels = [output.title for output in traced.program.outputs]
    if inner := [name for name in options.outputs if name not in labels]:
        program = simplify(traced.program, exact=True)  # whose stages `inspect` lists
        stages = {node.name: node for node in program.nodes if isinstance(node, ir.Stage)}
        options.require_outputs(labels, stages)
        added = (ir.Output(name, stages[name].shape, name) for name in inner)
        program = replace(program, outputs=(*program.outputs, *added))
        traced = replace(traced, program=program, reference=traced.reference and _no_inner_values)
    return Program(apply_options(traced, options))


def _no_inner_values(inputs: Sequence[ir.Array]) -> Sequence[ir.Array]:
    raise ReferenceUnavailable("it does not give out the inner stages that `outputs` names")
