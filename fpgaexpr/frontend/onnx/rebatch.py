"""Replaces a batch size that an exporter baked into an ONNX file.

The size also stands in constants, such as a Reshape's target or a first state, where nothing marks
it. So the graph is built twice, at the file's size and at the new one. Wherever an operand's shapes
differ, that axis holds the batch, and the node's constants are changed to suit. The two programs
are then run on the same rows, and must agree.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from ...errors import Error
from ...ir import Array, Program, Shape
from ...ir.evaluate import evaluate
from ..layers.movement import splice, take
from ..traced import Reference
from ..tracer import Tracer
from .interface import Interface
from .node import OnnxNode, declared_shape, text_of
from .walker import WEIGHTED, Results

_TARGET_POSITIONS = {"Expand": 1, "Reshape": 1, "Resize": 3}  # of the input that holds a shape
_WEIGHT_POSITIONS = dict.fromkeys(WEIGHTED, (1,)) | dict.fromkeys(
    ("GRU", "LSTM", "RNN"), (1, 2, 3, 7)
)
_ROUNDING = 1e-9  # both programs run in float64, and differ only in the order of their sums


@dataclass(frozen=True, eq=False)
class Rebatch:
    """A change of the batch size from `old` to `new`."""

    old: int
    new: int
    place: str  # the axis that the user changed, for errors
    old_shapes: Sequence[Shape]  # of the inputs
    new_shapes: Sequence[Shape]
    _seen: dict[tuple[str, ...], tuple[OnnxNode, Results]] = field(default_factory=dict)

    @staticmethod
    def find(interface: Interface) -> Rebatch | None:
        """Return the change that the user's shapes make to the file's fixed sizes, if any.

        An input whose shape is the file's own follows the others, if it has an axis of that size.
        """
        changes: dict[tuple[int, int], str] = {}
        old_shapes = []
        for info, shape in zip(interface.inputs, interface.shapes, strict=True):
            pairs = zip(declared_shape(info) or shape, shape, strict=True)
            old_shapes.append(tuple(fixed or size for fixed, size in pairs))
            name, axes = text_of(info.name), _changed_axes(old_shapes[-1], shape)
            for d in axes:
                changes[old_shapes[-1][d], shape[d]] = f"axis {d} of input {name!r}"
            if len(axes) > 1 or len(changes) > 1:
                raise Error(
                    f"shapes gives {name!r} the shape {shape}, and it is fixed at {old_shapes[-1]}",
                    help="only the batch size can be replaced; export the model with that shape",
                )
        if not changes:
            return None
        ((old, new), place), *_ = changes.items()
        new_shapes = [
            tuple(splice(shape, shape.index(old), new)) if shape == was and old in shape else shape
            for was, shape in zip(old_shapes, interface.shapes, strict=True)
        ]
        return Rebatch(old, new, place, old_shapes, new_shapes)

    def record(
        self, node: onnx.NodeProto, call: OnnxNode, build: Callable[[OnnxNode], Results]
    ) -> Results:
        """Build a node at the old size, and remember its operands and results."""
        results = build(call)
        self._seen[tuple(node.output)] = call, results
        return results

    def adapt(
        self, node: onnx.NodeProto, call: OnnxNode, build: Callable[[OnnxNode], Results]
    ) -> Results:
        """Build a node at the new size, with the old size replaced in its constants."""
        before, result = self._seen.get(tuple(node.output), (call, None))
        pairs = list(zip(before.inputs, call.inputs, strict=True))
        changed = {
            i: (old, axes[0])
            for i, (old, new) in enumerate(pairs)
            if isinstance(old, Tracer) and isinstance(new, Tracer)
            if (axes := _changed_axes(old.shape, new.shape))
        }
        # Those of the constants that may still have the old size.
        stale = {
            i: x
            for i, x in enumerate(call.inputs)
            if isinstance(x, Tracer) and x.is_constant and i not in changed
            if i not in _WEIGHT_POSITIONS.get(node.op_type, ())
        }
        fresh: dict[int, Tracer] = {}
        if node.op_type in ("Loop", "Scan"):  # whose body may be all that reads the batch
            fresh = {i: self._resize(x, -x.ndim) for i, x in stale.items() if x.ndim > 1}
        elif node.op_type in _TARGET_POSITIONS and isinstance(result, Tracer):
            position = _TARGET_POSITIONS[node.op_type]
            target, old_target = (each.values("shape", position) for each in (call, before))
            if 0 in changed and target and target == old_target:
                old, axis = changed[0]
                d = axis - old.ndim + result.ndim
                if node.op_type == "Reshape":
                    d = self._reshaped_axis(old.shape, axis, result.shape, target)
                sizes = splice(result.shape, d, result.shape[d] // self.old * self.new)
                fresh[position] = Tracer.constant(sizes)
            elif 0 in stale and node.op_type == "Expand":  # to a shape that follows the batch
                for d in _changed_axes(old_target, target):
                    fresh[0] = self._resize(stale[0], d - len(target))
        elif changed:
            old, axis = next(iter(changed.values()))
            # Beside a matrix, a vector is a bias or a list of settings, and has no batch axis.
            ranked = {i: x for i, x in stale.items() if x.ndim >= min(old.ndim, 2)}
            fresh = {i: self._resize(x, axis - old.ndim) for i, x in ranked.items()}
        return build(call.with_inputs(*(fresh.get(i, x) for i, x in enumerate(call.inputs))))

    def _resize(self, x: Tracer, axis: int) -> Tracer:
        """Return a constant with the new batch size on an axis, if all its old rows are equal.

        `axis` counts from the end.
        """
        if x.ndim < -axis:
            return x
        if x.shape[axis] % self.old or np.any(x.value != np.take(x.value, [0], axis)):
            return x
        return take(x, np.zeros(x.shape[axis] // self.old * self.new, int), axis)

    def _reshaped_axis(self, shape: Shape, axis: int, result: Shape, target: Sequence[int]) -> int:
        """Return the axis of a reshape's result that holds the batch, which was on `axis`."""
        start, end = math.prod(shape[:axis]), math.prod(shape[: axis + 1])
        overlapping = [
            d
            for d, size in enumerate(result)
            if size % self.old == 0
            and math.prod(result[:d]) * self.old <= end
            and math.prod(result[: d + 1]) >= start * self.old
        ]
        if not overlapping:
            raise ValueError("the reshape splits the batch")
        return max(overlapping, key=lambda d: (result[d] == self.old, target[d] == -1))

    def require_agreement(self, old: Program, new: Program) -> None:
        """Refuse the change unless both programs agree on the rows that they are both given.

        The larger batch is given other rows too, first after the shared ones and then before them.
        """
        large, small = (old, new) if self.old > self.new else (new, old)
        rng = np.random.default_rng(0)
        rows = [rng.random(source.shape) for source in large.inputs]
        together = evaluate(large, [x[None] for x in rows])
        for at_end in (False, True):
            parts = [_crop(x, i.shape, at_end) for x, i in zip(rows, small.inputs, strict=True)]
            for y, part in zip(together, evaluate(small, [x[None] for x in parts]), strict=True):
                allowed = _ROUNDING * np.abs(y[np.isfinite(y)]).max(initial=0)
                fits = y.ndim == part.ndim and np.all(np.less_equal(part.shape, y.shape))
                if not fits or not np.allclose(
                    _crop(y, part.shape, at_end), part, 0, allowed, True
                ):
                    raise self.refusal("the results change, as they do if rows affect each other")

    def refusal(self, why: str) -> Error:
        """Return the error for an axis that turned out to be no batch."""
        return Error(
            f"{self.place} is fixed at {self.old}, and cannot become {self.new}: {why}",
            help="only the batch size can be replaced; export the model with that shape",
        )

    def reference(self, run: Reference, old: Program, new: Program) -> Reference:
        """Return a reference for the new program that runs the unchanged file on full batches."""
        shapes = [(a.shape, b.shape) for a, b in zip(old.outputs, new.outputs, strict=True)]

        def fill(x: Array, shape: Shape, start: int) -> Array:
            for d in _changed_axes(shape, x.shape):
                x = np.take(x, start + np.arange(self.old), d, mode="wrap")
            return x

        def in_batches(inputs: Sequence[Array]) -> list[Array]:
            pairs = list(zip(inputs, self.old_shapes, strict=True))
            starts = range(0, self.new, self.old)
            batches = [run([fill(x, shape, start) for x, shape in pairs]) for start in starts]
            outputs = []
            for parts, (was, shape) in zip(zip(*batches, strict=True), shapes, strict=True):
                axes = _changed_axes(was, shape)
                outputs.append(_crop(np.concatenate(parts, axes[0]), shape) if axes else parts[0])
            return outputs

        return in_batches


def _changed_axes(old: Shape, new: Shape) -> list[int]:
    """Return the axes on which two shapes of one rank differ."""
    return [d for d in range(len(old)) if len(old) == len(new) and old[d] != new[d]]


def _crop(x: Array, shape: Shape, at_end: bool = False) -> Array:
    """Return the block of this shape at the start of an array, or at its end."""
    return x[tuple(slice(-size, None) if at_end else slice(size) for size in shape)]
