"""ONNX's If, Loop and Scan."""

from __future__ import annotations

from dataclasses import replace

import onnx

from ..layers import pointwise
from ..layers.movement import flip, moveaxis
from ..refusals import Refusals
from ..tracer import Tracer
from ..values import RunTimeValue, Unsupported
from .loops import LoopBody, run_loop
from .node import OnnxNode
from .walker import Control, Results, Walker


def _if(walker: Walker, node: OnnxNode) -> Results:
    """Build the branch that a constant condition takes, or else both, and select between them."""
    branches = [node.need("then_branch"), node.need("else_branch")]
    if node[0].is_constant:
        return walker.enter({}).run(branches[0] if node[0] else branches[1])
    # A branch that is not meant for these inputs may well be malformed, which is not the cause.
    trial = replace(walker, refusals=Refusals())
    yes, no = (trial.enter({}).run(branch) for branch in branches)
    results = [
        pointwise.where(node[0].reshape(()), a, b)
        for a, b in zip(yes or (), no or (), strict=False)
        if isinstance(a, Tracer) and isinstance(b, Tracer) and a.shape == b.shape
    ]
    if len(results) < node.outputs:
        raise RunTimeValue(
            "branches on an input, and the branches do not both compile to results of one shape",
            "export the model with the branch decided",
        )
    return results


def _loop(walker: Walker, node: OnnxNode) -> Results:
    """Build Loop, whose inputs are a limit on the count, a condition and the carried values."""
    limit, condition = node.optional(0), node.optional(1)
    count = None if limit is None else limit.value.item()
    if condition is not None and not condition.value.item():
        count = 0
    return run_loop(LoopBody(walker, node.need("body")), node.inputs[2:], count)


def _scan(walker: Walker, node: OnnxNode) -> Results:
    """Build Scan as the Loop whose body gathers one row of each scanned input."""
    if node.opset < 9:
        raise Unsupported("has the batched form of opset 8", "export it with opset 9 or later")
    body, scanned = node.need("body"), node.need("num_scan_inputs")
    carried = len(node.inputs) - scanned

    def layout(side: str, position: int) -> tuple[int, list[int]]:
        """Return the axis that a scanned input or output runs along, and what to flip first."""
        axes, ways = (node.get(f"scan_{side}_{name}") for name in ("axes", "directions"))
        return axes[position] if axes else 0, [0] if ways and ways[position] else []

    counter, go_on = (onnx.ValueInfoProto(name=f"{body.name} {n}") for n in ("count", "go on"))
    sequences, gathers = {}, []
    for position, info in enumerate(body.input[carried:]):
        axis, flipped = layout("input", position)
        name = f"{info.name} sequence"
        sequences[name] = flip(moveaxis(node[carried + position], axis, 0), flipped)
        gathers.append(onnx.helper.make_node("Gather", [name, counter.name], [info.name]))
    lengths = {len(sequence) for sequence in sequences.values()}
    if len(lengths) != 1:
        raise ValueError(f"the scanned inputs have the lengths {sorted(lengths)}")
    inputs, outputs = [counter, go_on, *body.input[:carried]], [go_on, *body.output]
    graph = onnx.helper.make_graph([*gathers, *body.node], "", inputs, outputs, body.initializer)
    results = run_loop(LoopBody(walker.enter(sequences), graph), node.inputs[:carried], *lengths)
    if results is None:
        return None
    for position, rows in enumerate(results[carried:]):
        assert isinstance(rows, Tracer)
        axis, flipped = layout("output", position)
        results[carried + position] = moveaxis(flip(rows, flipped), 0, axis)
    return results


CONTROL: dict[str, Control] = {"If": _if, "Loop": _loop, "Scan": _scan}
