"""Which nodes of an ONNX graph its outputs need, and an order in which to build them."""

from __future__ import annotations

from collections.abc import Iterator

import onnx


def needed_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the nodes that the outputs depend on, in topological order.

    The file's own order is kept if it is valid. Otherwise it is that of a depth-first search.
    """
    writer = {name: i for i, node in enumerate(graph.node) for name in node.output if name}
    ordered, seen = [], set()
    stack = [(writer[info.name], False) for info in graph.output if info.name in writer]
    reads = {}
    while stack:
        i, expanded = stack.pop()
        if expanded:
            ordered.append(i)
        elif i not in seen:
            seen.add(i)
            reads[i] = [writer[name] for name in names_read(graph.node[i]) if name in writer]
            stack += [(i, True), *((j, False) for j in reads[i])]
    in_order = all(j < i for i in reads for j in reads[i])  # as the standard asks
    return [graph.node[i] for i in (sorted(ordered) if in_order else ordered)]


def names_read(node: onnx.NodeProto) -> list[str]:
    """Return the names of the values that a node reads, itself or from inside its subgraphs."""
    names = [name for name in node.input if name]
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in names_read(inner)]
        names += [name for name in (*read, *(o.name for o in graph.output)) if name not in own]
    return names


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yield the nodes of a graph and of its subgraphs."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)
