"""A program's stages as a table."""

from __future__ import annotations

from ..ir import Program, Scan, Shape
from ..table import table


def chain_depths(program: Program) -> dict[str, int]:
    """Return, for each node, the length of the longest chain that ends in it. Nodes of one level
    can run in parallel."""
    found: dict[str, int] = {}
    of_value = dict.fromkeys((source.name for source in program.sources), 0)
    for node in program.nodes:
        found[node.name] = 1 + max((of_value[name] for name in node.reads), default=0)
        of_value |= dict.fromkeys(node.writes, found[node.name])
    return found


def format_shape(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "1"


def overview(program: Program) -> str:
    """Return the text that `inspect` prints: the ports, and a row for each stage."""
    level = chain_depths(program)
    rows = [
        (
            level[node.name],
            node.name,
            node.layer.name,
            node.layer.kind + (f", {node.length} steps" if isinstance(node, Scan) else ""),
            format_shape(program.values[node.writes[0]].shape),
            node.multiply_accumulates,
            ", ".join(node.reads),
        )
        for node in sorted(program.nodes, key=lambda node: level[node.name])
    ]
    constants = sum(constant.data.size for constant in program.tables())
    return "\n".join(
        [
            *(f"input   {i.title}: {i.shape}" for i in program.inputs),
            *(f"output  {o.title}: {o.shape}" for o in program.outputs),
            *(f"state   {s.input.title}: {s.input.shape}" for s in program.states),
            "",
            table(("level", "stage", "layer", "kind", "shape", "MACs", "reads"), rows),
            "",
            f"{len(rows)} stages in {max(level.values(), default=0)} levels, "
            f"{program.multiply_accumulates:,} multiply-accumulates, {constants:,} constants.",
            "Stages of one level can run in parallel, and so can the elements of each stage.",
        ]
    )
