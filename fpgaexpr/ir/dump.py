"""A program as text, for reading what a phase of the compiler has done to it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from textwrap import indent

from .affine import Axis
from .expr import Expr, walk
from .intervals import Intervals, prove_intervals
from .program import Program, Scan, Stage


def dump_program(program: Program) -> str:
    """Return each value's shape, type and definition, and the proved range of each integer."""
    return "\n".join(_lines(program, prove_intervals(program))) + "\n"


def _lines(program: Program, proved: Intervals) -> Iterator[str]:
    def declaration(name: str) -> str:
        value, limits = program.values[name], proved.values.get(name)
        text = f"{name}: {value.type.value}{list(value.shape)}"
        return f"{text} in {limits.low}..{limits.high}" if limits else text

    yield from (f"input {declaration(source.name)}" for source in program.inputs)
    yield from (f"state {declaration(s.input.name)}, next {s.next}" for s in program.states)
    for node in program.nodes:
        if isinstance(node, Scan):
            direction = "backwards" if node.reverse else "forwards"
            yield f"scan {node.name}: {node.length} steps {direction} on {', '.join(node.reads)}"
            yield indent("\n".join(_lines(node.step, proved)), "    ")
            yield from (f"result {declaration(name)}" for name in node.writes)
        else:
            yield f"stage {declaration(node.name)}, from {node.layer}"
            yield indent("\n".join(_equations(node)), "    ")
    yield from (f"output {output.source} as {list(output.shape)}" for output in program.outputs)


def _equations(stage: Stage) -> Iterator[str]:
    """Yield the stage's definition, after a line for each operation that it uses twice."""
    uses = Counter(arg for node in walk(stage.value) for arg in node.args)
    texts: dict[Expr, str] = {}
    for number, node in enumerate(walk(stage.value)):
        name = node.op.value
        if node in stage.reductions:
            name += _ranges(stage.reduce_axes)
        args = [texts[arg] for arg in node.args]
        if node.args and node.detail is not None:  # a lookup's table, or a conversion's limits
            args.append(str(node.detail))
        texts[node] = f"{name}({', '.join(args)})" if args else repr(node)
        if node.args and uses[node] > 1:
            yield f"t{number} = {texts[node]}"
            texts[node] = f"t{number}"
    yield f"{stage.name}{_ranges(stage.axes)} = {texts[stage.value]}"


def _ranges(axes: tuple[Axis, ...]) -> str:
    return f"[{', '.join(f'{axis.name}<{axis.size}' for axis in axes)}]"
