"""Programs without their loops: scans as plain stages, and stages as single operations."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import Error
from .affine import Affine, Axis, extent
from .domain import gather, positions
from .expr import REDUCTIONS, Expr, Op, apply, index, is_reduction, load, rename_loads, select, walk
from .load import Load, Table
from .names import Namer
from .program import Program, Scan, Stage
from .types import Array, Type

if TYPE_CHECKING:
    import networkx as nx

_MOST_GRAPH_NODES = 5_000_000


def unroll_scans(program: Program) -> Program:
    """Replace every scan with a copy of its step for each position. Outer names stay."""
    namer = Namer(program.names())
    stages: list[Stage] = []
    for node in program.nodes:
        stages += [node] if isinstance(node, Stage) else _unroll_scan(node, program, namer)
    return replace(program, nodes=tuple(stages))


def count_scalar_operations(program: Program) -> int:
    """Return how many leaves and operations the program has once every axis is unrolled."""
    total = 0
    for node in program.nodes:
        if isinstance(node, Scan):
            total += node.length * count_scalar_operations(node.step)
            continue
        terms = walk(*(reduction.args[0] for reduction in node.reductions))
        each = extent(node.reduce_axes) * (len(list(terms)) + 1)
        total += math.prod(node.shape) * (each + len(list(walk(node.value, stop=is_reduction))))
    return total


def scalar_graph(program: Program) -> nx.DiGraph[int]:
    """Return a graph with a node for each input element, constant and scalar operation.

    An edge runs from each argument to its operation. Every node has `op` and `layer`. A constant
    has `value`, and an operation has `args`, in order. `graph.graph["values"]` gives, for each
    name, the array of the nodes that hold its elements.
    """
    if (size := count_scalar_operations(program)) > _MOST_GRAPH_NODES:
        raise Error(
            f"the scalar graph would have up to {size:,} nodes; the limit is {_MOST_GRAPH_NODES:,}",
            "use program.graph(), which has one node a stage",
        )
    builder = _GraphBuilder()
    for source in program.sources:
        elements = [{"op": "input", "name": source.name}] * math.prod(source.shape)
        builder.values[source.name] = builder.add(elements).reshape(source.shape)
    for stage in unroll_scans(program).stages():
        builder.add_stage(stage)
    return builder.graph


class _GraphBuilder:
    """An evaluator whose arrays hold the numbers of graph nodes in place of values."""

    def __init__(self) -> None:
        import networkx as nx

        self.values: dict[str, Array] = {}
        self.graph: nx.DiGraph[int] = nx.DiGraph(values=self.values)
        self.layer = ""

    def add(self, nodes: Sequence[Mapping[str, Any]]) -> Array:
        """Add nodes with these attributes, and edges from their `args`. Return their numbers."""
        numbered = list(enumerate(nodes, len(self.graph)))
        self.graph.add_nodes_from(((n, dict(node)) for n, node in numbered), layer=self.layer)
        self.graph.add_edges_from((arg, n) for n, node in numbered for arg in node.get("args", ()))
        return np.array([n for n, _ in numbered])

    def constants(self, values: Array) -> Array:
        nodes = [{"op": Op.CONST.value, "value": value} for value in values.ravel().tolist()]
        return self.add(nodes).reshape(values.shape)

    def operations(self, op: Op, args: Sequence[Array], **details: object) -> Array:
        """Add a node for each element of the broadcast arguments, and return their numbers."""
        args = np.broadcast_arrays(*args)
        rows = zip(*(arg.ravel().tolist() for arg in args), strict=True)
        nodes = [{"op": op.value, "args": row, **details} for row in rows]
        return self.add(nodes).reshape(args[0].shape)

    def add_stage(self, stage: Stage) -> None:
        """Add every operation of a stage, with each reduction as a chain from its first term."""
        self.layer, rank = stage.layer.name, len(stage.axes)
        found: dict[Expr, Array] = {}
        for node in walk(stage.value):
            args = [found[arg] for arg in node.args]
            if is_reduction(node):
                kept = args[0].shape[:rank]
                sizes = tuple(axis.size for axis in stage.reduce_axes)
                terms = np.broadcast_to(args[0], kept + sizes).reshape(*kept, -1)
                total = terms[..., 0]
                for k in range(1, terms.shape[-1]):
                    total = self.operations(REDUCTIONS[node.op], [total, terms[..., k]])
                found[node] = total.reshape(kept + (1,) * len(sizes))
            elif args:
                details = {} if node.detail is None else {"detail": node.detail}
                found[node] = self.operations(node.op, args, **details)
            else:
                found[node] = self.leaf(node, stage.domain)
        result = found[stage.value]
        self.values[stage.name] = np.broadcast_to(result.reshape(result.shape[:rank]), stage.shape)

    def leaf(self, node: Expr, axes: Sequence[Axis]) -> Array:
        """Return the node that a constant, an index or a load stands for at each point."""
        if node.op is Op.CONST:
            return self.constants(np.full((1,) * len(axes), node.number))
        if node.op is Op.INDEX:
            return self.constants(positions(node.affine, axes))
        read = node.load
        source = read.source
        nodes = self.constants(source.data) if isinstance(source, Table) else self.values[source]
        if read.padded_dimensions:
            read = replace(read, fill=int(self.constants(np.array(read.fill))))
        return gather(read, nodes[None], axes)[0, ...]


def _unroll_scan(scan: Scan, program: Program, namer: Namer) -> list[Stage]:
    """Return stages that run every step of a scan and then assemble its results and finals."""
    step, stages = unroll_scans(scan.step), []

    def add(name: str, axes: tuple[Axis, ...], value: Expr) -> str:
        stages.append(Stage(name, axes, (), value, scan.layer))
        return name

    def flat(name: str, size: int, type: Type, at: Affine | Axis) -> Expr:
        return load(Load.of(name, (size,), [at]), type)

    states, results = list(scan.initial), {}
    for t in range(scan.length)[:: -1 if scan.reverse else 1]:
        names = {state.input.name: name for state, name in zip(step.states, states, strict=True)}
        for source, name in zip(step.inputs, scan.sequences, strict=True):
            i = Axis("i", math.prod(source.shape))
            value = flat(name, scan.length * i.size, source.type, Affine.of(i) + t * i.size)
            names[source.name] = add(namer.value(f"{source.name}_step{t}"), (i,), value)
        for stage in step.stages():
            names[stage.name] = namer.derived(stage.name, f"step{t}")
            value = rename_loads(stage.value, names.__getitem__)
            stages.append(replace(stage, name=names[stage.name], value=value))
        states = [names[state.next] for state in step.states]
        results[t] = [names[output.source] for output in step.outputs]
    for n, name in enumerate(scan.results):
        result, when = program.values[name], Axis("t", scan.length)
        i = Axis("i", result.size // scan.length)
        *earlier, stacked = (flat(results[t][n], i.size, result.type, i) for t in range(when.size))
        for t, part in reversed(list(enumerate(earlier))):
            stacked = select(apply(Op.EQ, index(when), t), part, stacked)
        add(name, (when, i), stacked)
    for name, state in zip(scan.finals, states, strict=True):
        i = Axis("i", program.values[name].size)
        add(name, (i,), flat(state, i.size, program.values[name].type, i))
    return stages
