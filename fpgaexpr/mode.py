"""Whether hardware takes an inference every clock. The numerics and the scheduler both ask."""

from __future__ import annotations

from .ir import Program, Scan
from .ir.affine import extent
from .ir.unroll import scalar_operations
from .options import UNROLL_BY_DEFAULT, Request

_MOST_LANES = 100_000
_FLOAT_OPERATIONS = 1000  # by default: a float operation is about a hundred times an integer one


def work(program: Program) -> int:
    """The points of all the stages' domains: the lanes that unrolling takes."""
    return sum(
        node.length * work(node.step) if isinstance(node, Scan) else extent(node.domain)
        for node in program.nodes
    )


def unrolls(program: Program, options: Request) -> bool:
    if not options.hardware or options.lanes or program.states:
        return False
    if options.interval:
        return options.interval == 1 and work(program) <= _MOST_LANES
    if any(isinstance(node, Scan) for node in program.nodes):  # it would grow with its length
        return False
    if options.number.startswith("float"):
        return scalar_operations(program) <= _FLOAT_OPERATIONS
    small = program.multiply_accumulates <= UNROLL_BY_DEFAULT
    return small and work(program) <= 2 * UNROLL_BY_DEFAULT
