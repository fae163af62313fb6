"""Turns the delay lines of a folded design into memories that a stream passes through.

As a state, a delay line sends all its frames round a loop in each inference. That suits a reader
that takes them all. A dilated convolution takes a few, so its line is cut into a chain of *plain
delays* between those few. A plain delay reads and writes one frame an inference, at any length.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from ...ir import Affine, Array, Axis, Expr, Load, Node, Op, Program, Stage
from ...ir.affine import row_major
from ...ir.delay import DelayLine, find_delay_lines
from ...ir.expr import apply, index, load, select
from ...ir.names import Namer


@dataclass(frozen=True, eq=False)
class PlainDelay:
    """A delay line of which only the oldest frame is read, by the stage `result`."""

    line: DelayLine
    result: str

    @property
    def inferences(self) -> int:
        """Return the number of inferences for which a frame is held."""
        return self.line.frames - 1

    @property
    def initial(self) -> Array:
        """Return the frame that comes out until the first one has passed through."""
        return self.line.initial[-1:].ravel()


def find_plain_delays(program: Program) -> dict[str, PlainDelay]:
    """Return the program's plain delays, by the names of their lines."""
    found = {}
    for name, line in find_delay_lines(program).items():
        readers = [stage for stage in program.stages() if name in stage.reads]
        if len(readers) == 1 and line.starts_evenly and _copies_oldest(readers[0], line):
            found[name] = PlainDelay(line, readers[0].name)
    return found


def _copies_oldest(stage: Stage, line: DelayLine) -> bool:
    if not stage.value.reads_value or stage.shape != line.stage.shape[1:]:
        return False
    read = stage.value.load
    return read.is_affine and not read.padded_dimensions and read.address == row_major(stage.axes)


def cut_sparse_lines(program: Program) -> Program:
    """Replace each delay line whose readers skip frames with a chain of plain delays."""
    namer = Namer(program.names())
    for name in find_delay_lines(program):
        line = find_delay_lines(program)[name]  # an earlier cut may have changed what it reads
        loads = [node for stage in program.stages() for node in stage.loads]
        frames = {x: _frames_read(x.load, line) for x in loads if x.load.source == name}
        taken = {frame for each in frames.values() for frame in each}
        if line.starts_evenly and frames and all(frames.values()) and len(taken) < line.frames:
            program = _cut_line(program, line, frames, namer)
    return program


def _frames_read(read: Load, line: DelayLine) -> list[int]:
    """Return the frames that a load takes in turn, or none unless one axis alone picks them."""
    if read.view[:1] != (line.frames,) or not isinstance(frame := read.index[0], Affine):
        return []
    if len(frame.terms) > 1 or 0 in read.padded_dimensions:
        return []
    steps = [step * n for axis, step in frame.terms for n in range(axis.size)]
    return [frame.offset + step for step in steps or [0]]


def _cut_line(
    program: Program, line: DelayLine, frames: dict[Expr, list[int]], namer: Namer
) -> Program:
    """Replace one line, given the frames that each load of it takes."""
    newest, past = line.newest, line.state.input
    nodes: list[Node] = [replace(newest, name=namer.derived(newest.name, "newest"))]
    states = [state for state in program.states if state is not line.state]
    holders, later = {line.frames - 1: nodes[0].name}, line.frames - 1

    def element(name: str, *outer: int, frames: tuple[int, ...] = ()) -> Expr:
        return load(Load.of(name, (*frames, *newest.shape), [*outer, *newest.axes]), past.type)

    for frame in sorted({n for each in frames.values() for n in each} - {later}, reverse=True):
        length = later - frame + 1
        given = replace(
            newest, name=namer.derived(newest.name, "delay"), value=element(holders[later])
        )
        state = replace(past, name=namer.input(past.name), shape=(length, *newest.shape))
        part = DelayLine.of(given, state, line.initial[-1].reshape(newest.shape))
        oldest = element(given.name, 0, frames=(length,))
        nodes += [part.stage, replace(newest, name=namer.derived(newest.name, "tap"), value=oldest)]
        states.append(part.state)
        holders[frame], later = nodes[-1].name, frame

    loads = {}
    for node, taken in frames.items():
        read, name = node.load, holders[taken[-1]]
        if len(taken) > 1:
            tap, value = Axis(line.stage.axes[0].name, len(taken)), element(name)
            for place, frame in reversed(list(enumerate(taken[:-1]))):
                value = select(apply(Op.LT, index(tap), place + 1), element(holders[frame]), value)
            name = namer.derived(newest.name, "taps")
            nodes.append(replace(newest, name=name, axes=(tap, *newest.axes), value=value))
        which = read.index[0].axes[0] if len(taken) > 1 else 0
        moved = Load.of(name, (len(taken), *read.view[1:]), [which, *read.index[1:]], read.fill)
        loads[node] = load(moved, node.type)
    cut: list[Node] = []
    for each in program.nodes:
        if each is line.stage:
            cut += nodes
        else:
            cut.append(each.replace_nodes(loads) if isinstance(each, Stage) else each)
    return replace(program, nodes=tuple(cut), states=tuple(states))
