"""The removal of backward scans, since a stream can only be read forwards."""

from __future__ import annotations

from dataclasses import replace

from ..ir import Affine, Axis, Load, Node, Program, Scan, Stage
from ..ir.expr import load
from ..ir.names import Namer


def make_scans_forward(program: Program, namer: Namer | None = None) -> Program:
    """Replace each backward scan with a forward one, between stages that reverse its sequences."""
    namer = namer or Namer(program.names())
    nodes: list[Node] = []
    for node in program.nodes:
        if isinstance(node, Stage):
            nodes.append(node)
            continue
        scan = replace(node, step=make_scans_forward(node.step, namer))
        nodes += _reverse_around(scan, program, namer) if scan.reverse else [scan]
    return replace(program, nodes=tuple(nodes))


def _reverse_around(scan: Scan, program: Program, namer: Namer) -> list[Node]:
    """Return stages that reverse the scan's inputs, the forward scan, and stages that undo it."""

    def reversal(name: str, source: str, like: str) -> Stage:
        value = program.values[like]
        t, i = Axis("t", scan.length), Axis("i", value.size // scan.length)
        read = Load.of(source, (t.size, i.size), (Affine.of(t) * -1 + (t.size - 1), i))
        return Stage(name, (t, i), (), load(read, value.type), scan.layer)

    sequences, results = (
        tuple(namer.derived(name, "reversed") for name in names)
        for names in (scan.sequences, scan.results)
    )
    return [
        *map(reversal, sequences, scan.sequences, scan.sequences),
        replace(scan, reverse=False, sequences=sequences, results=results),
        *map(reversal, scan.results, results, scan.results),
    ]
