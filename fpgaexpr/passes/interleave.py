"""Split long float sums into several partial sums, where hardware could not otherwise keep up.

An adder takes several clocks, and one sum cannot take its next term sooner. This pass changes the
order of summation, and so the last bits of a float program, on every target alike.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ..ir import Affine, Axis, Load, Node, Op, Program, Scan, Stage, Type
from ..ir.affine import extent
from ..ir.expr import apply, index, load, select, substitute
from ..ir.names import Namer

_ADDER_CLOCKS = 12  # at least what any format's accumulator takes


def split_sums(program: Program, interval: int, namer: Namer | None = None) -> Program:
    """Interleave each float sum that would take over `interval` clocks into partial sums."""
    namer = namer or Namer(program.names())
    nodes: list[Node] = []
    for node in program.nodes:
        if isinstance(node, Scan):
            clocks = interval // node.length
            nodes.append(replace(node, step=split_sums(node.step, clocks, namer)))
        else:
            nodes += _split_sum(node, interval, namer)
    return replace(program, nodes=tuple(nodes))


def find_partial_sums(program: Program) -> set[str]:
    """Return the names of the float values whose last axis another stage only adds up."""
    return {
        str(term.load.source)
        for stage in program.stages()
        for node in stage.reductions
        if node.op is Op.SUM and node.type is not Type.INT and (term := node.args[0]).reads_value
        if len(stage.reduce_axes) == 1 and term.load.view[-1:] == (stage.reduce_axes[0].size,)
    }


def _split_sum(stage: Stage, interval: int, namer: Namer) -> list[Stage]:
    """Return the stage as it is, or as a stage of partial sums and the stages that total them.

    To finish in `interval` clocks takes `lanes` adders, and each is busy only if it has as many
    independent sums as it has clocks of latency. Term `k` goes to partial sum `k % ways`.
    """
    terms = extent(stage.reduce_axes)
    sums = [node for node in stage.reductions if node.op is Op.SUM and node.type is not Type.INT]
    if len(sums) != 1 or len(stage.reductions) != 1 or terms * _ADDER_CLOCKS <= interval:
        return [stage]
    outputs, axis = math.prod(stage.shape), max(stage.reduce_axes, key=lambda axis: axis.size)
    lanes = -(-outputs * terms // max(interval, 1))
    ways = lanes * -(-_ADDER_CLOCKS // outputs)
    # Up to an eighth more ways are worth having if they divide the axis, so that none is padded.
    ways = next((n for n in range(ways, ways + ways // 8 + 1) if axis.size % n == 0), ways)
    if not 1 < ways <= axis.size // 2:
        return [stage]

    way = Axis(Namer(a.name for a in stage.domain).fresh("part"), ways)
    rest = Axis(axis.name, -(-axis.size // ways))
    position = Affine.of(rest) * ways + way
    term = substitute(sums[0].args[0], {axis: position})
    if axis.size % ways:
        inside = apply(Op.LT, index(position), axis.size)
        masked = term.with_args(select(inside, factor, 0) for factor in term.args)
        term = masked if term.op is Op.MUL else select(inside, term, 0)
    name = namer.derived(stage.name, "parts")
    reduced = tuple(rest if other == axis else other for other in stage.reduce_axes)
    parts = Stage(name, (*stage.axes, way), reduced, apply(Op.SUM, term), stage.layer)
    total = apply(Op.SUM, load(Load.of(name, parts.shape, parts.axes), parts.type))
    rejoined = replace(stage.replace_nodes({sums[0]: total}), reduce_axes=(way,))
    return [parts, *_split_sum(rejoined, interval, namer)]
