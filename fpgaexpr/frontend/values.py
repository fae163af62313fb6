"""The graph of values that tracing records, and its assembly into a `Program`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from ..errors import Error
from ..ir import Array, Input, Layer, Node, Op, Output, Program, Scan, Stage, State
from ..ir.evaluate import evaluate_stage
from ..ir.expr import rename_loads
from ..ir.names import Namer

NO_LAYER = Layer("formula")  # until a front end names a layer

_layer = ContextVar("layer", default=NO_LAYER)
_serials = itertools.count()


class Unsupported(Error):
    """A use of an operator that cannot be compiled.

    The message is a predicate, such as "sorts its input". The caller puts the layer's name first.
    """


class RunTimeValue(Unsupported):
    """A use of a value that depends on an input, where only a constant will do."""


@contextmanager
def in_layer(layer: Layer) -> Iterator[None]:
    """Label every stage that is built in the body of a `with` block as part of a layer."""
    token = _layer.set(layer)
    try:
        yield
    finally:
        _layer.reset(token)


def current_layer() -> Layer:
    """Return the layer that new stages are labelled with."""
    return _layer.get()


class Value(str):
    """A provisional name that also knows what computes it.

    Loads hold these, so an expression keeps alive all that it reads and there is no builder
    object to pass around. `assemble` swaps them for lasting names.
    """

    serial: int  # rises in order of creation, which is therefore a topological order
    role: str  # tells apart the values of one layer
    origin: Input | Stage | Loop
    constant = False  # whether it depends on no input
    known: Array | None = None  # its numbers, once they have been given or evaluated

    def __new__(cls, role: str = "") -> Value:
        serial = next(_serials)
        value = super().__new__(cls, f"#{serial}")
        value.serial, value.role = serial, role
        return value

    @property
    def reads(self) -> list[Value]:
        """Return the values that this one is computed from directly."""
        if isinstance(self.origin, Loop):
            return [*self.origin.sequences, *self.origin.initial, *self.origin.writes]
        loads = self.origin.loads if isinstance(self.origin, Stage) else ()
        return [node.load.source for node in loads if isinstance(node.load.source, Value)]


@dataclass(frozen=True, eq=False)
class Sink:
    """A value that leaves a program, in the shape that the user sees."""

    value: Value
    shape: tuple[int, ...]
    label: str = ""


@dataclass(frozen=True, eq=False)
class Loop:
    """A Scan whose values have no lasting names yet."""

    inputs: Sequence[Value]  # of one step
    outputs: Sequence[Sink]  # of one step
    states: Sequence[tuple[Value, Value]]  # each as it enters a step, and as it leaves
    length: int
    reverse: bool
    sequences: Sequence[Value]  # the outer values that feed `inputs`, one row a step
    initial: Sequence[Value]  # the outer values that start the states
    writes: Sequence[Value]  # the outputs of all steps, and then the final states
    layer: Layer


def ancestors(roots: Iterable[Value], skip_known: bool = False) -> list[Value]:
    """Return the roots and every value that they depend on, oldest first.

    With `skip_known`, the search leaves out, and stops at, values whose numbers are known.
    """
    found: set[Value] = set()
    stack = list(roots)
    while stack:
        value = stack.pop()
        if value not in found and not (skip_known and value.known is not None):
            found.add(value)
            stack += value.reads
    return sorted(found, key=lambda value: value.serial)


def evaluate_now(root: Value) -> Array:
    """Evaluate and cache a value that depends only on constants and recording numbers."""
    for value in ancestors([root], skip_known=True):
        if not isinstance(value.origin, Stage):
            raise RunTimeValue(
                "needs a number that is known only when the model runs",
                "shapes, indices and branches must not depend on the input; choose with `where`",
            )
        reads = {str(read): read.known[None] for read in value.reads if read.known is not None}
        value.known = evaluate_stage(value.origin, reads, 1)[0, ...]
    assert root.known is not None
    return root.known


def assemble(
    inputs: Sequence[Value],
    outputs: Sequence[Sink],
    states: Sequence[tuple[Value, Value]] = (),
    namer: Namer | None = None,
) -> Program:
    """Return the program that computes `outputs` from `inputs`, giving each value a lasting name.

    Each state is a pair: the input that holds it, and the value that it takes next. Values that no
    output or state needs are left out.
    """
    namer = namer or Namer()
    sources: dict[Value, Input] = {}
    for value in [*inputs, *(entering for entering, _ in states)]:
        assert isinstance(value.origin, Input)
        sources[value] = replace(value.origin, name=namer.input(value.role))
    roots = [sink.value for sink in outputs] + [leaving for _, leaving in states]
    written = [value for value in ancestors(roots) if value not in sources]
    names: dict[str, str] = {value: source.name for value, source in sources.items()}
    for value in sorted(written, key=_naming_priority):
        if isinstance(value.origin, Input):
            raise Error(
                f"the result depends on {value.role!r}, which is not one of the inputs",
                "pass every traced value as an argument",
            )
        names[value] = namer.value(f"{value.origin.layer.name} {value.role}")

    nodes: list[Node] = []
    for value in written:
        if isinstance(value.origin, Stage):
            renamed = rename_loads(value.origin.value, names.__getitem__)
            nodes.append(replace(value.origin, name=names[value], value=renamed))
        elif isinstance(value.origin, Loop) and value is value.origin.writes[0]:
            nodes.append(_assemble_scan(value.origin, names, namer))
    return Program(
        tuple(sources[value] for value in inputs),
        tuple(nodes),
        tuple(Output(names[sink.value], sink.shape, sink.label) for sink in outputs),
        tuple(State(sources[entering], names[leaving]) for entering, leaving in states),
    )


def _naming_priority(value: Value) -> int:
    """Rank a layer's stages, so that the likeliest to outlive simplification gets the plain name.

    Reductions come first, then arithmetic, then copies, which fold into loads, and last constants.
    """
    stage = value.origin
    if value.constant:
        return 3
    if not isinstance(stage, Stage) or stage.reduce_axes:
        return 0
    return 2 if stage.value.op is Op.LOAD else 1


def _assemble_scan(loop: Loop, names: Mapping[str, str], namer: Namer) -> Scan:
    """Return the `Scan` for a loop, given the lasting names of the values around it."""
    writes = tuple(names[value] for value in loop.writes)
    return Scan(
        name=namer.value(f"{loop.layer.name} scan"),
        step=assemble(loop.inputs, loop.outputs, loop.states, namer),
        length=loop.length,
        reverse=loop.reverse,
        sequences=tuple(names[value] for value in loop.sequences),
        initial=tuple(names[value] for value in loop.initial),
        results=writes[: len(loop.outputs)],
        finals=writes[len(loop.outputs) :],
        layer=loop.layer,
    )
