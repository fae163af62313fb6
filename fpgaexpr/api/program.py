"""The class `Program`, and the two ways to get one: `trace` and `load`."""

from __future__ import annotations

import os
import sys
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import ir
from ..errors import Error
from ..frontend.traced import TracedModel
from ..passes.simplify import simplify
from ..passes.stateful import run_steps
from ..progress import step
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


def trace(model: Any, *examples: object) -> Program:
    """Trace a `torch.nn.Module` or a NumPy function on one example of each input."""
    if not callable(model):
        raise Error(
            f"cannot trace a {type(model).__name__}",
            help="give a torch.nn.Module or a NumPy function; `load` reads files",
        )
    if not examples:
        raise Error("tracing needs an example of each input", help="call trace(model, example)")
    torch = sys.modules.get("torch")
    with step("Tracing the model"):
        if torch is not None and isinstance(model, torch.nn.Module):
            from ..frontend import torch as from_torch

            return Program(from_torch.trace(model, examples))
        from ..frontend import numpy as from_numpy

        return Program(from_numpy.trace(model, examples))


def load(path: str | os.PathLike[str]) -> Program:
    """Read an ONNX file, a formula file or a paceval folder."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"cannot load a {type(path).__name__}", help="give a path, or use `trace`")
    path = Path(path)
    if not os.path.exists(path):
        raise Error(f"{path} does not exist")
    with step(f"Reading {path.name}"):
        if path.suffix.lower() == ".onnx":
            from ..frontend import onnx

            return Program(onnx.load(path))
        from ..frontend import formula

        return Program(formula.load(path))
