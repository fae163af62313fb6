"""What a recording number, `Tensor(3.4, "a")`, has been through."""

from __future__ import annotations

from dataclasses import replace

from .. import ir
from ..errors import Error
from ..frontend.tensor import Tensor
from ..frontend.traced import Traced
from ..ir.expr import replace_nodes, walk
from ..ir.names import Namer, identifier, table_names
from ..passes.renaming import renamed
from ..passes.simplify import simplify
from ..targets.formula.recurring import Recurring, stage_formula
from .program import Program

_MOST_OPERATIONS = 1000  # in one closed expression, where each shared part is written out again


def recorded(result: Tensor) -> Program:
    """The computation behind a result, to call or to compile. Its inputs are in order of making."""
    if not isinstance(result, Tensor) or result.is_constant:
        raise Error("this result did not come from a recording number", "start from fx.Tensor(3.4)")
    return Program(Traced(result.program))


def formula(result: Tensor) -> str:
    """One closed expression for a result of single numbers, and else one formula for each stage."""
    program = simplify(recorded(result).traced.program, exact=True)
    namer = Namer(["pi", "inf", "nan"])
    program = renamed(program, {i.name: namer.fresh(identifier(i.label)) for i in program.inputs})
    tables = table_names(program)
    closed = _closed(program)
    if closed is not None:
        return Recurring(closed, tables, {}).text(closed.value)
    return "\n".join(stage_formula(stage, tables) for stage in program.stages())


def _closed(program: ir.Program) -> ir.Stage | None:
    values: dict[str, ir.Expr] = {}
    for stage in program.stages():
        if stage.domain:
            return None
        earlier = [node for node in stage.loads if node.load.source in values]
        inlined = {node: values[str(node.load.source)] for node in earlier}
        values[stage.name] = replace_nodes(stage.value, inlined)
    root = values[program.outputs[0].source]
    sizes: dict[ir.Expr, int] = {}
    for node in walk(root):
        sizes[node] = 1 + sum(sizes[arg] for arg in node.args)
    return replace(stage, value=root) if sizes[root] <= _MOST_OPERATIONS else None
