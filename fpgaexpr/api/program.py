"""The class `Program`, and the two ways to get one: `trace` and `load`."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import ir
from ..errors import Error
from ..frontend.formats import load_model
from ..frontend.options import LoadOptions
from ..frontend.ports import apply_options
from ..frontend.traced import TracedModel
from ..passes.simplify import simplify
from ..passes.stateful import run_steps
from ..progress import step
from ..records import Flag, validate
from ..samples.batch import Batch, as_array

if TYPE_CHECKING:
    import networkx as nx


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

    def graph(self) -> nx.DiGraph[str]:
        """Return the graph of the stages, with an edge wherever one reads another."""
        return self.ir.graph()

    def scalar_graph(self) -> nx.DiGraph[Any]:
        """Return the graph of every scalar operation."""
        from ..ir.unroll import scalar_graph

        return scalar_graph(self.ir)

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
            end[0] if len(end) == 1 else end for end in bound_outputs(self.ir, lows, highs)
        )

    def sympy(self) -> list[Any]:
        """Return one SymPy expression for each element of the outputs."""
        from ..targets.formula.symbolic import expressions

        return expressions(self.ir)

    def _repr_latex_(self) -> str:
        from ..targets.formula.latex import notebook

        return notebook(self.ir)

    def __repr__(self) -> str:
        from ..report.overview import overview

        return overview(self.ir)


def trace(
    model: Any,
    *examples: object,
    constants: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    states: Mapping[Any, Any] | None = None,
) -> Program:
    """Trace a `torch.nn.Module` or a NumPy function on one example of each input.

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
    if not callable(model):
        raise Error(
            f"cannot trace a {type(model).__name__}",
            help="give a torch.nn.Module or a NumPy function; `load` reads files",
        )
    if not examples:
        raise Error("tracing needs an example of each input", help="call trace(model, example)")
    with step("Tracing the model"):
        # On its torch backend, a Keras layer is a torch module too.
        if isinstance(model, getattr(sys.modules.get("keras"), "Layer", ())):
            from ..frontend.keras.model import trace as from_keras

            return Program(from_keras(model, examples, options))
        return Program(apply_options(_trace(model, examples, options), options))


def _trace(model: Any, examples: Sequence[object], options: LoadOptions) -> TracedModel:
    """Trace a model with the front end for its framework, which the user has imported."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(model, torch.nn.Module | torch.jit.ScriptFunction):
        from ..frontend import torch as from_torch

        is_module = isinstance(model, torch.nn.Module)
        return (from_torch.trace if is_module else from_torch.trace_function)(
            model, examples, options
        )
    from ..frontend import numpy as from_numpy

    return from_numpy.trace(model, examples)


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
    `trust` allows the formats that can run code when they are opened.
    """
    if not isinstance(path, str | os.PathLike):
        raise Error(f"cannot load a {type(path).__name__}", help="give a path, or use `trace`")
    path, options = Path(path), LoadOptions.of(shapes, constants, outputs, states)
    with step(f"Reading {path.name}"):
        return Program(load_model(path, options, validate("trust", trust, Flag)))
