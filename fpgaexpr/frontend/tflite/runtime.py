"""Runs a TFLite file on LiteRT's reference kernels, for comparison with its trace.

The kernels abort on values that they do not expect, so they run in a process of their own.
"""

from __future__ import annotations

import contextlib
import pickle
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ...ir import Array, Shape
from ..boundary import cast_input
from ..traced import ReferenceUnavailable
from .file import FileTensor, ModelFile
from .tensors import dtype_of, zero_code

_WORKER = Path(__file__).with_name("litert_worker.py")


@dataclass(frozen=True, eq=False)
class RunPlan:
    """The part of a model's main graph that was traced. Tensors are given by their index."""

    operators: Sequence[int]  # by position
    shapes: Mapping[int, Shape]  # of every input
    constants: Mapping[int, Array]  # the inputs that the user fixed
    outputs: Sequence[int]
    cleared: Sequence[int]  # the state tensors that start each call at 0
    baked_batch: tuple[int, int] | None = None  # a size that LiteRT cannot change, and the new one


class LiteRt:
    """The model in LiteRT, started on first use."""

    def __init__(self, file: ModelFile, plan: RunPlan) -> None:
        self._content, self._tensors, self._plan = file.content, file.subgraphs[0].tensors, plan
        self._process: subprocess.Popen[bytes] | None = None

    def __call__(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """Run the model on the real values of each input, and return those of its outputs."""
        plan, tensors = self._plan, self._tensors
        free = [index for index in plan.shapes if index not in plan.constants]
        values = {**plan.constants, **dict(zip(free, inputs, strict=True))}
        feed = {index: _stored(x, tensors[index]) for index, x in values.items()}
        if self._process is None:
            self._start()
        outputs = (
            self._run_by_rows(feed, *plan.baked_batch) if plan.baked_batch else self._ask(feed)
        )
        return [_real(y, tensors[index]) for y, index in zip(outputs, plan.outputs, strict=True)]

    def _run_by_rows(self, feed: Mapping[int, Array], old: int, new: int) -> list[Array]:
        """Run a batch of `new` rows on a file that takes `old`, by filling one with each row."""
        shapes = {index: self._tensors[index].shape for index in feed}
        answers = [
            self._ask(
                {
                    i: x if x.shape == shapes[i] else np.repeat(x[row : row + 1], old, 0)
                    for i, x in feed.items()
                }
            )
            for row in range(new)
        ]
        return [
            np.concatenate([y.ravel()[: y.size // old] for y in ys])
            for ys in zip(*answers, strict=True)
        ]

    def reset(self) -> None:
        """End the process, so that the next call finds the model's state as after a reset."""
        if self._process is not None:
            self._stop()
            self._process = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_process": None, "_stop": None}

    def _start(self) -> None:
        if find_spec("ai_edge_litert") is None:
            raise ReferenceUnavailable("LiteRT is not installed; pip install 'fpgaexpr[litert]'")
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(_WORKER)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._stop = weakref.finalize(self, _end, self._process)
        plan = self._plan
        cleared = {index: zero_code(self._tensors[index]) for index in plan.cleared}
        shapes = {} if plan.baked_batch else dict(plan.shapes)
        self._ask((self._content, plan.operators, shapes, plan.outputs, cleared))

    def _ask(self, request: object) -> Any:
        """Send the worker a request, and return its answer. One in words is a failure."""
        assert self._process and self._process.stdin and self._process.stdout
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            answer = pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            answer = "its kernels aborted"
        if isinstance(answer, str):
            self.reset()
            raise ReferenceUnavailable(f"LiteRT cannot run it ({answer})")
        return answer


def _end(process: subprocess.Popen[bytes]) -> None:
    """Stop a worker, and close its pipes."""
    with contextlib.suppress(OSError), process:
        process.kill()


def _stored(real: Array, tensor: FileTensor) -> Array:
    """Return what an input tensor stores for real values."""
    dtype = dtype_of(tensor)
    if tensor.quantisation is not None:
        codes = np.rint(real / tensor.quantisation.scale) + tensor.quantisation.zero_point
        real = np.clip(codes, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return cast_input(real, dtype)


def _real(stored: Array, tensor: FileTensor) -> Array:
    """Return the values that an output tensor's elements stand for."""
    if tensor.quantisation is None:
        return stored
    return np.asarray((stored - tensor.quantisation.zero_point) * tensor.quantisation.scale)
