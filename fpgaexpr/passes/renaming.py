"""Giving values other names, and reading other values in their place."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ..ir import Expr, Node, Program, Stage
from ..ir.expr import rename_loads


def rename_values(program: Program, names: Mapping[str, str]) -> Program:
    """Rename values outside scans, and make their readers, the outputs and the states follow.

    A value that no node writes, such as an input, keeps its name; its readers just read the new
    one.
    """
    nodes = [redirect_reads(node, names) for node in program.nodes]
    return replace(
        program,
        nodes=tuple(replace(n, name=names.get(n.name, n.name)) for n in nodes),
        outputs=tuple(replace(o, source=names.get(o.source, o.source)) for o in program.outputs),
        states=tuple(replace(s, next=names.get(s.next, s.next)) for s in program.states),
    )


def redirect_reads(node: Node, names: Mapping[str, str]) -> Node:
    """Return the node reading `names[x]` wherever it read `x`. The two must be of one size."""
    if isinstance(node, Stage):
        return replace(node, value=redirect_loads(node.value, names))
    return replace(
        node,
        sequences=tuple(names.get(name, name) for name in node.sequences),
        initial=tuple(names.get(name, name) for name in node.initial),
    )


def redirect_loads(value: Expr, names: Mapping[str, str]) -> Expr:
    """Return the expression reading `names[x]` wherever it read `x`."""
    return rename_loads(value, lambda name: names.get(name, name))
