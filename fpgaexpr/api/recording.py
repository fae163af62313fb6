"""Recovers the computation that recording numbers, such as `Tensor(3.4, "a")`, have been
through."""

from __future__ import annotations

from dataclasses import replace

from .. import ir
from ..errors import Error
from ..frontend.numpy.tensor import Tensor
from ..frontend.traced import TracedModel
from ..ir.expr import replace_nodes, walk
from ..ir.names import Namer, identifier, table_names
from ..passes.renaming import rename_values
from ..passes.simplify import simplify
from ..targets.formula.recurring import StageNotation, stage_formula
from .program import Program

_MOST_OPERATIONS = 1000  # in one closed expression, where each shared part is written out again


def recorded(result: Tensor) -> Program:
    """Return the computation behind a result, to call or to compile. Its inputs are in the order in
    which they were made."""
    if not isinstance(result, Tensor) or result.is_constant:
        raise Error("this result did not come from a recording number", "start from fx.Tensor(3.4)")
    return Program(TracedModel(result.program))


def formula(result: Tensor) -> str:
    """Return one closed expression for a result of single numbers, or else one formula for each
    stage."""
    program = simplify(recorded(result).traced.program, exact=True)
    namer = Namer(["pi", "inf", "nan"])
    program = rename_values(
        program, {i.name: namer.fresh(identifier(i.label)) for i in program.inputs}
    )
    tables = table_names(program)
    closed = _closed(program)
    if closed is not None:
        return StageNotation(closed, tables, {}).text(closed.value)
    return "\n".join(stage_formula(stage, tables) for stage in program.stages())


def _closed(program: ir.Program) -> ir.Stage | None:
    """Inline every stage into the last, unless one has axes or the result would be too long."""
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
