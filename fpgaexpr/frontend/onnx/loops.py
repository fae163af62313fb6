"""Builds a loop with a fixed count as a scan, or unrolls it where a scan cannot express it.

The first iteration is built as it stands, which gives every shape and all that never changes. The
counters are then followed through the other iterations, which gives their number and the positions
that each one reads. Last, what depends on the states is built once more, as the step of the scan.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property

import numpy as np
import onnx

from ...errors import Error
from ..layers import pointwise
from ..layers.movement import moveaxis, stack, take, take_range
from ..layers.recurrent import Carried, record_scan
from ..refusals import Refusals
from ..tracer import Tracer
from ..values import RunTimeValue, Unsupported, current_layer
from .movement import slice_ranges
from .node import Items, Operand, declared_shape, text_of
from .order import names_read, needed_nodes
from .walker import Walker

MOST_ITERATIONS = 10_000
MOST_UNROLLED = 256  # iterations, each of which becomes stages of its own

_ROW_READERS = ("Gather", "SequenceAt", "Slice")  # with which a body reads one row of a sequence


class _Varies(IntEnum):
    """How a value of a loop's body changes from one iteration to the next."""

    NEVER = 0
    WITH_COUNT = 1  # it is a constant in each iteration
    WITH_DATA = 2


class _NoScan(Exception):
    """The loop does something that the step of a scan cannot."""


@dataclass(frozen=True, eq=False)
class LoopBody:
    """A Loop's body, and the walker of the graph around it.

    Its inputs are the count, the condition and the carried values. Its outputs are the condition,
    the next carried values, and then the values that are stacked over the iterations.
    """

    walker: Walker
    graph: onnx.GraphProto

    @cached_property
    def nodes(self) -> list[onnx.NodeProto]:
        return needed_nodes(self.graph)

    @cached_property
    def carried(self) -> dict[str, str]:
        """The name under which each carried value leaves, by the name under which it enters."""
        entering = [info.name for info in self.graph.input[2:]]
        leaving = [info.name for info in self.graph.output[1 : 1 + len(entering)]]
        return dict(zip(entering, leaving, strict=True))

    @property
    def stacked(self) -> list[str]:
        return [info.name for info in self.graph.output[1 + len(self.carried) :]]

    def count_inputs(self, count: int) -> dict[str, Operand]:
        """Return the first two inputs for an iteration. Each is a scalar or a vector of one."""
        return {
            info.name: Tracer.constant(np.full([1] * len(declared_shape(info) or ()), value))
            for info, value in zip(self.graph.input[:2], (count, True), strict=True)
        }

    def goes_on(self, iteration: Walker) -> bool:
        """Return whether another iteration follows this one, unless the count ends the loop."""
        condition = _tensor(iteration.value(self.graph.output[0].name))
        if not condition.is_constant:
            help = "run it for a fixed count, and keep the result with `where` once it is done"
            raise RunTimeValue("stops on a condition that depends on the input", help)
        return bool(condition)


def run_loop(
    body: LoopBody, initial: Sequence[Operand | None], limit: int | None
) -> list[Operand] | None:
    """Return a loop's last carried values and its stacked outputs, or None if it was refused."""
    start = [value for value in initial if value is not None]
    if limit is not None and limit <= 0:
        return [*start, *(Tracer.constant(np.zeros(0)) for _ in body.stacked)]
    iterations = _unroll(body, start, limit)
    built = list(itertools.islice(iterations, 2))
    if len(built) == 2 and built[0] is not None and built[1] is not None:
        with suppress(_NoScan):
            return _ScanBuilder(body, start, built[0]).build(limit)
    built += itertools.islice(iterations, MOST_UNROLLED)
    if len(built) > MOST_UNROLLED:
        raise Unsupported(
            f"must be unrolled, and has more than {MOST_UNROLLED} iterations",
            "carry only real tensors of a fixed shape, and return each step's result as an output",
        )
    done = [iteration for iteration in built if iteration is not None]
    if len(done) < len(built):
        return None
    finals = [done[-1].value(name) for name in body.carried.values()]
    rows = [stack([_tensor(each.value(name)) for each in done], 0) for name in body.stacked]
    return [*(value for value in finals if value is not None), *rows]


def _unroll(body: LoopBody, start: Sequence[Operand], limit: int | None) -> Iterator[Walker | None]:
    """Build the iterations one by one, and yield the values of each. A refusal ends with None."""
    for count in itertools.count() if limit is None else range(limit):
        carried = dict(zip(body.carried, start, strict=True))
        iteration = body.walker.enter(body.count_inputs(count) | carried)
        outputs = iteration.run(body.graph)
        yield None if outputs is None else iteration
        if outputs is None or not body.goes_on(iteration):
            return
        start = outputs[1 : 1 + len(start)]


def _tensor(value: Operand | None) -> Tracer:
    """Return a value that must be one tensor."""
    if not isinstance(value, Tracer):
        raise ValueError("a sequence stands where a tensor must")
    return value


def _is_constant(value: Operand | None) -> bool:
    return isinstance(value, Tracer) and value.is_constant


class _ScanBuilder:
    """Turns a loop into a scan, given the values of its first iteration."""

    def __init__(self, body: LoopBody, start: Sequence[Operand], first: Walker) -> None:
        self.body, self.start = body, dict(zip(body.carried, start, strict=True))
        self.first = replace(first, refusals=Refusals())  # what fails from here on is unrolled
        self.writers = {name: node for node in body.nodes for name in node.output}
        changing = [name for name in body.carried if self._source(body.carried[name]) != name]
        # Each list that grows by one tensor in each iteration, with the name of that tensor.
        self.lists = {name: item for name in changing if (item := self._appended(name))}
        # A value that starts as a constant is a counter, unless the data turn out to reach it.
        self.counters = [name for name in changing if _is_constant(self.start[name])]
        while True:
            self.varies = self._classify(changing)
            counters = [name for name in self.counters if self._is_known(body.carried[name])]
            if counters == self.counters:
                break
            self.counters = counters
        self.states = [name for name in changing if name not in (*counters, *self.lists)]
        self.iterations: list[Walker] = []  # the values that vary with the count
        self.step = self.first.enter({})
        self.sequences: list[tuple[Tracer, Tracer]] = []  # each, and its row inside the step
        self.held: list[Carried] = []  # outer values, which reach the step as unchanging states

    def build(self, limit: int | None) -> list[Operand]:
        """Record the scan, and return the loop's last carried values and its stacked outputs."""
        if not self._is_known(self.body.graph.output[0].name):
            raise _NoScan
        self._follow_counters(limit)
        try:
            finals, stacked = self._record_scan()
        except (Error, ValueError):
            raise _NoScan from None
        for name in self.counters:
            finals[name] = _tensor(self.iterations[-1].value(self.body.carried[name]))
        return [*(self.start | finals).values(), *stacked]

    def _source(self, name: str) -> str:
        """Return the name of the value that a chain of Identity nodes copies to `name`."""
        while name in self.writers and self.writers[name].op_type == "Identity":
            name = self.writers[name].input[0]
        return name

    def _appended(self, name: str) -> str | None:
        """Return the tensor that is appended to a carried list, if nothing else is done with it."""
        node = self.writers.get(self._source(self.body.carried[name]))
        if node is None or node.op_type != "SequenceInsert" or any(node.input[2:]):
            return None
        uses = [
            n for other in self.body.nodes if other.op_type != "Identity" for n in names_read(other)
        ]
        uses += [info.name for info in self.body.graph.output]
        only_here = sum(self._source(used) in (name, node.output[0]) for used in uses) == 2
        return node.input[1] if only_here and self._source(node.input[0]) == name else None

    def _classify(self, changing: Sequence[str]) -> dict[str, _Varies]:
        """Return how each value of the body varies. Those that never do are left out."""
        varies = dict.fromkeys(changing, _Varies.WITH_DATA)
        varies |= dict.fromkeys([self.body.graph.input[0].name, *self.counters], _Varies.WITH_COUNT)
        for node in self.body.nodes:
            reads = names_read(node)
            level = max((varies.get(name, _Varies.NEVER) for name in reads), default=_Varies.NEVER)
            if level is _Varies.WITH_DATA and node.op_type in ("Shape", "Size"):
                continue  # the states and the rows keep their shapes, or there is no scan
            others = (self.first.value(name) for name in reads if name not in varies)
            if level is _Varies.WITH_COUNT and not all(map(_is_constant, others)):
                level = _Varies.WITH_DATA
            if level:
                varies |= dict.fromkeys(node.output, level)
        return varies

    def _is_known(self, name: str) -> bool:
        """Return whether a value is a constant in every iteration."""
        is_data = self.varies.get(name) is _Varies.WITH_DATA
        return not is_data and _is_constant(self.first.value(name))

    def _nodes(self, level: _Varies) -> list[onnx.NodeProto]:
        return [n for n in self.body.nodes if any(self.varies.get(o) is level for o in n.output)]

    def _follow_counters(self, limit: int | None) -> None:
        """Build, for every iteration, only the values that vary with the count."""
        nodes = self._nodes(_Varies.WITH_COUNT)
        counters = {name: self.start[name] for name in self.counters}
        for count in range(MOST_ITERATIONS):
            iteration = self.first.enter(self.body.count_inputs(count) | counters)
            for node in nodes:
                iteration.build(node)
            if None in iteration.values.maps[0].values():
                raise _NoScan
            self.iterations.append(iteration)
            if count + 1 == limit or not self.body.goes_on(iteration):
                return
            counters = {
                name: _tensor(iteration.value(self.body.carried[name])) for name in counters
            }
        raise Unsupported(
            f"has more than {MOST_ITERATIONS:,} iterations",
            "load it with a short sequence; `stateful` then runs it on sequences of any length",
        )

    def _record_scan(self) -> tuple[dict[str, Operand], list[Tracer]]:
        """Build the step and the scan. Return the last states and lists, and the outputs."""
        entering = {
            name: self._placeholder(name, _tensor(self.start[name])) for name in self.states
        }
        if any(_tensor(self.start[name]).dtype.kind != "f" for name in self.states):
            raise _NoScan  # nothing bounds a state of integers
        self.step.values.update(entering)
        for node in self._nodes(_Varies.WITH_DATA):
            if not isinstance(self.first.value(next(filter(None, node.output))), Items):
                self._build_in_step(node)
            elif self._source(node.output[0]) not in self._list_names():
                raise _NoScan
        states = [
            Carried(_tensor(self.start[name]), inner, self._in_step(self.body.carried[name]))
            for name, inner in entering.items()
        ]
        outputs = [self._in_step(name) for name in (*self.lists.values(), *self.body.stacked)]
        self.step.refusals.raise_if_any()
        if not states and not outputs:
            return {}, []
        rows, last = record_scan(len(self.iterations), self.sequences, states + self.held, outputs)
        finals: dict[str, Operand] = dict(zip(self.states, last, strict=False))
        for name, stacked in zip(self.lists, rows, strict=False):
            before = self.start[name]
            assert isinstance(before, Items)
            finals[name] = before.extended(stacked)
        return finals, rows[len(self.lists) :]

    def _list_names(self) -> set[str]:
        """Return the names of the growing lists, as they enter the body and as they leave it."""
        return {*self.lists, *(self._source(self.body.carried[name]) for name in self.lists)}

    def _build_in_step(self, node: onnx.NodeProto) -> None:
        """Build a node of the step. One that reads a row of an outer value becomes an input."""
        reads = names_read(node)
        by_count = all(map(self._is_known, reads[1:]))
        if node.op_type in _ROW_READERS and by_count and reads[0] not in self.varies:
            self.step.values[node.output[0]] = self._feed(node.output[0], self._rows_read(node))
            return
        for name in reads:
            if not _is_constant(self.first.value(name)) or name in self.varies:
                self._in_step(name)
        self.step.build(node)

    def _rows_read(self, node: onnx.NodeProto) -> Tracer:
        """Return what a Gather, SequenceAt or Slice gives in each iteration, stacked."""
        calls = [call for each in self.iterations if (call := each.operands(node))]
        if node.op_type == "Slice":
            x, parts = calls[0][0], [slice_ranges(call) for call in calls]
            moving = [d for d in range(x.ndim) if any(part[d] != parts[0][d] for part in parts)]
            if len(moving) != 1:
                raise _NoScan
            for d in {*range(x.ndim)} - {*moving}:
                x = take_range(x, d, parts[0][d])
            axis, positions = moving[0], [np.array(part[moving[0]]) for part in parts]
        else:
            x = calls[0].sequence.join(0, True) if node.op_type == "SequenceAt" else calls[0][0]
            axis, positions = x.axis(calls[0].get("axis", 0)), [call[1].value for call in calls]
        return moveaxis(take(x, np.stack(positions), axis), axis, 0)

    def _in_step(self, name: str) -> Tracer:
        """Return a value as the step sees it, and bring it in if it comes from outside."""
        if name not in self.step.values.maps[0]:
            outer = _tensor(self.first.value(name))
            if name in self.varies:
                each = [_tensor(iteration.value(name)).value for iteration in self.iterations]
                inner = self._feed(name, Tracer.constant(np.stack(each).astype(outer.dtype)))
            elif outer.is_constant:
                inner = outer
            else:
                given = self._placeholder(name, outer)
                self.held.append(Carried(outer, given, given))
                inner = _as_type(given, outer.dtype)
            self.step.values[name] = inner
        return _tensor(self.step.value(name))

    def _feed(self, name: str, rows: Tracer) -> Tracer:
        """Give the step one of these rows in each iteration, and return it as the step sees it."""
        given = self._placeholder(name, take(rows, 0, 0))
        self.sequences.append((rows, given))
        return _as_type(given, rows.dtype)

    @staticmethod
    def _placeholder(name: str, like: Tracer) -> Tracer:
        return Tracer.input(f"{current_layer().name} {text_of(name)}", like.shape)


def _as_type(given: Tracer, dtype: np.dtype[np.generic]) -> Tracer:
    """Convert an input of the step, which is always real, back to the type of its source."""
    return given if dtype.kind == "f" else pointwise.cast(pointwise.rint(given), dtype)
