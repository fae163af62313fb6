"""Tidies the states that a model declares, into the forms that later phases handle best."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..ir import Affine, Array, Axis, Expr, Input, Layer, Load, Node, Program, Scan, Stage, State
from ..ir.affine import numbered_axes
from ..ir.delay import DelayLine, find_delay_lines
from ..ir.domain import gather, positions
from ..ir.evaluate import evaluate_stage
from ..ir.expr import Op, load, walk
from ..ir.match import is_position_test
from ..ir.names import Namer, stem
from .renaming import redirect_reads, rename_values
from .views import padding_is_unused


def inline_single_steps(program: Program) -> Program:
    """Replace each scan of one position with its step, which then reads the scan's own operands."""
    nodes: list[Node] = []
    aliases: dict[str, str] = {}
    for node in program.nodes:
        if not isinstance(node, Scan) or node.length > 1:
            nodes.append(node)
            continue
        pairs = zip(node.step.sources, node.sequences + node.initial, strict=True)
        given = {source.name: aliases.get(name, name) for source, name in pairs}
        nodes += [redirect_reads(inner, given) for inner in node.step.nodes]
        aliases |= {w: given.get(s, s) for w, s in zip(node.writes, node.step.sinks, strict=True)}
    return rename_values(replace(program, nodes=tuple(nodes)), aliases)


def split_states(program: Program) -> Program:
    """Give a state of its own to each value that a model packs into one state with others.

    An LSTM's outputs lie within 1, and its cells may reach hundreds. Exported models often stack
    them, and one format would then suit neither.
    """
    namer = Namer(program.names())
    for state in program.states:
        program = _split_state(program, state, namer) or program
    return program


def _split_state(program: Program, state: State, namer: Namer) -> Program | None:
    """Return the program with one state split, or None unless every load takes from one part."""
    name, starts = state.input.name, dict[str, int]()
    packed = _number_elements(program, state.next, starts).ravel().astype(np.int64)
    total = sum(program.values[part].size for part in starts)
    is_whole = np.array_equal(np.sort(packed), np.arange(total))
    is_read_whole = name in program.sinks or any(name in scan.reads for scan in program.scans)
    if len(starts) < 2 or not is_whole or is_read_whole or state.input.low is not None:
        return None
    initial = np.broadcast_to(np.asarray(state.initial), state.input.shape).ravel()[
        packed.argsort()
    ]
    parts = {}
    for part, start in starts.items():
        value = program.values[part]
        source = replace(state.input, name=namer.input(f"{stem(part)}_kept"), shape=value.shape)
        parts[start] = State(source, part, initial[start : start + value.size].reshape(value.shape))

    sources = {start: part.input for start, part in parts.items()}
    nodes = list(program.nodes)
    for position, stage in enumerate(nodes):
        if isinstance(stage, Stage) and name in stage.reads:
            own = [node for node in stage.loads if node.load.source == name]
            loads = {node: new for node in own if (new := _read_part(stage, node, packed, sources))}
            if len(loads) < len(own):
                return None
            nodes[position] = stage.replace_nodes(loads)
    others = (other for other in program.states if other is not state)
    return replace(program, nodes=tuple(nodes), states=(*others, *parts.values()))


def _number_elements(program: Program, name: str, starts: dict[str, int]) -> Array:
    """Return a value with a number in place of each element, which says where that was computed.

    The elements of each value that does arithmetic are numbered from its entry in `starts`.
    """
    stage = next((n for n in program.nodes if n.name == name and isinstance(n, Stage)), None)
    if stage and _only_packs(stage):
        read = {source: _number_elements(program, source, starts) for source in stage.reads}
        return evaluate_stage(stage, read, 1)
    value = program.values[name]
    start = starts.setdefault(name, sum(program.values[other].size for other in starts))
    return np.arange(start, start + value.size, dtype=value.type.dtype).reshape(1, *value.shape)


def _only_packs(stage: Stage) -> bool:
    """Return whether a stage only rearranges or concatenates other values."""
    nodes = walk(stage.value, stop=is_position_test)
    moves = all(n.reads_value or n.op is Op.SELECT or is_position_test(n) for n in nodes)
    padded = (node for node in stage.loads if node.load.padded_dimensions)
    return moves and all(padding_is_unused(stage.value, node) for node in padded)


def _read_part(stage: Stage, node: Expr, packed: Array, parts: Mapping[int, Input]) -> Expr | None:
    """Return a load of a packed state as an affine load of one of its parts, if it is one."""
    address = _address_of(stage, node, packed)
    if address is None:
        return None
    start = max(first for first in parts if first <= address.low)
    size = math.prod(parts[start].shape)
    read = Load.of(parts[start].name, (size,), [address - start])
    return None if read.padded_dimensions else load(read, node.type)


def _address_of(stage: Stage, node: Expr, numbers: Array) -> Affine | None:
    """Return what a load takes of its source's `numbers`, if that is affine and has no padding."""
    if node.load.padded_dimensions:
        return None
    axes = [axis for axis in stage.domain if axis in node.axes]
    return _as_affine(gather(node.load, numbers[None], axes)[0], axes)


def _as_affine(numbers: Array, axes: Sequence[Axis]) -> Affine | None:
    """Return the affine index that takes these values over the axes, if there is one."""
    address = Affine.of(origin := int(numbers.flat[0]))
    for dimension, axis in enumerate(axes):
        address += Affine.of(axis) * (int(numbers.take(1, dimension).flat[0]) - origin)
    return address if np.all(positions(address, axes) == numbers) else None


def caches_to_delay_lines(program: Program) -> Program:
    """Rewrite as a delay line each state that drops its oldest positions and appends new ones.

    That is how a model that was streamed by hand keeps the past of a convolution.
    """
    namer, known = Namer(program.names()), find_delay_lines(program)
    for state in program.states:
        if state.next not in known and state.initial is not None:
            program = _cache_to_line(program, state, namer) or program
    return program


def _cache_to_line(program: Program, state: State, namer: Namer) -> Program | None:
    """Return the program with one state as a delay line, or None if it is no such cache."""
    name, size = state.input.name, math.prod(state.input.shape)
    shape, starts = tuple(n for n in state.input.shape if n > 1), {name: 0}
    after = _number_elements(program, state.next, starts).reshape(shape).astype(np.int64)
    new = int(np.count_nonzero(after >= size))
    if len(starts) != 2 or not new or size % new:
        return None
    # Look for the dimension along which the cache, followed by the new frame, moves by a frame.
    for time in range(len(shape)):
        before = np.moveaxis(np.arange(size).reshape(shape), time, 0)
        moved, hop = np.moveaxis(after, time, 0), shape[time] * new // size
        if hop * size == shape[time] * new and np.array_equal(moved[:-hop], before[hop:]):
            break
    else:
        return None
    source, fresh = list(starts)[1], moved[-hop:].squeeze()
    axes, value = numbered_axes(fresh.shape), program.values[source]
    address = _as_affine(fresh - size, axes)
    is_state = any(other.input.name == source for other in program.states)
    if address is None or address.low < 0 or is_state:
        return None

    read = load(Load.of(source, (value.size,), [address]), value.type)
    layer = Layer(state.input.label or name, "State")
    newest = Stage(namer.derived(name, "line"), axes, (), read, layer)
    past = replace(state.input, name=namer.input(name), shape=(size // new + 1, *fresh.shape))
    if past.low is not None and past.high is not None:
        past = replace(past, low=np.array(past.low.min()), high=np.array(past.high.max()))
    frames = np.broadcast_to(np.asarray(state.initial), state.input.shape).ravel()[before.ravel()]
    line = DelayLine.of(newest, past, np.concatenate([frames[:new], frames]).reshape(past.shape))
    places = np.full(size + value.size, -1)  # of each numbered element, in the line
    places[np.concatenate([before.ravel(), fresh.ravel()])] = np.arange(size + new)
    nodes = _read_from_line(program, state, line, starts, places)
    states = tuple(line.state if other is state else other for other in program.states)
    return None if nodes is None else replace(program, nodes=nodes, states=states)


def _read_from_line(
    program: Program, state: State, line: DelayLine, starts: dict[str, int], places: Array
) -> tuple[Node, ...] | None:
    """Return the nodes with the line in place of a cache and of the stages that only rearrange it.

    Return None if some use of the cache is no affine load, or comes before the new frame is there.
    """
    (source,), size = line.newest.reads, line.frames * line.frame_size
    views, nodes = {state.input.name}, list[Node]()
    if source in {each.name for each in program.inputs}:
        nodes.append(line.stage)
    for node in program.nodes:
        if not views.isdisjoint(node.reads):
            if isinstance(node, Scan):
                return None
            numbered = dict(starts)
            _number_elements(program, node.name, numbered)
            if numbered == starts:
                views.add(node.name)
                continue
            loads = {}
            for read in (x for x in node.loads if x.load.source in views):
                numbers = _number_elements(program, str(read.load.source), numbered)
                address = _address_of(node, read, places[numbers.astype(np.int64).ravel()])
                if address is None or address.low < 0 or line.stage not in nodes:
                    return None
                loads[read] = load(Load.of(line.stage.name, (size,), [address]), read.type)
            node = node.replace_nodes(loads)
        nodes += [node, line.stage] if source in node.writes else [node]
    others = [s.next for s in program.states if s is not state] + [
        o.source for o in program.outputs
    ]
    return tuple(nodes) if views.isdisjoint(others) else None
