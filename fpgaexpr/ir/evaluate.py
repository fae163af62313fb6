"""The meaning of a program. Every back end must give these bits.

Arrays here start with a batch dimension: a value of shape `s` is held as `(rows, *s)`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np

from .affine import extent
from .arithmetic import compute_all, constant, integers, magnitude, operate, roomy
from .contraction import contract
from .domain import gather, positions
from .expr import REDUCTIONS, Expr, Op, is_reduction, walk
from .load import Table
from .match import sum_of_products
from .program import Input, Program, Scan, Stage
from .types import Array, Shape, Type

Observer = Callable[[str, Array], None]

_CHUNK_ELEMENTS = 1 << 21  # of temporaries: large enough for BLAS, small enough for the cache
_PASS_ELEMENTS = 1 << 24  # of the values that one pass over the program keeps
_WORTH_THREADS = 1 << 32  # multiply-accumulates
_THREADS = 2  # each holds a pass's values, so more would soon fill the memory
_SMALL_LOAD = 512  # elements; up to here, a table of positions is quicker to apply than a view
_WORTH_NUMBA = 1 << 24  # products in one call, for which an ordered float sum repays the import


def evaluate(
    program: Program, sources: Sequence[Array], observe: Observer | None = None
) -> tuple[Array, ...]:
    """Run on a batch of `program.sources`, and return the outputs and then the next states.

    `observe` sees every value by name, a group of rows at a time, and inside a scan at every step.
    """
    rows = len(sources[0])
    size = sum(signature.size for signature in program.values.values())
    shapes = [o.shape for o in program.outputs] + [s.input.shape for s in program.states]

    def one_pass(part: slice) -> list[Array]:
        values = all_values(program, [source[part] for source in sources], observe)
        return [values[name] for name in program.sinks]

    parts = list(_chunks(rows, _PASS_ELEMENTS // size))
    is_heavy = len(parts) > 1 and rows * program.multiply_accumulates >= _WORTH_THREADS
    if is_heavy and observe is None and not any(v.type.is_wide for v in program.values.values()):
        with ThreadPoolExecutor(_THREADS) as pool:  # NumPy works without the interpreter's lock
            passes = list(pool.map(one_pass, parts))
    else:
        passes = list(map(one_pass, parts))
    return tuple(
        np.concatenate(pieces).reshape(rows, *shape)
        for pieces, shape in zip(zip(*passes, strict=True), shapes, strict=True)
    )


def all_values(
    program: Program, sources: Sequence[Array], observe: Observer | None = None
) -> dict[str, Array]:
    """Every one of `program.values` on a batch."""
    values = {s.name: _admit(s, x) for s, x in zip(program.sources, sources, strict=True)}
    rows = len(sources[0])
    for node in program.nodes:
        if isinstance(node, Stage):
            values[node.name] = evaluate_stage(node, values, rows)
        else:
            values.update(zip(node.writes, _scan(node, values, observe), strict=True))
    if observe is not None:
        for name, value in values.items():
            observe(name, value)
    return values


def evaluate_stage(stage: Stage, values: Mapping[str, Array], rows: int) -> Array:
    """One stage on a batch of the values that it reads."""
    plan, parts = _plan(stage), []
    for part in _chunks(rows, plan.rows_at_once):
        chunk = {name: values[name][part] for name in plan.reads}
        result = node_values(stage, chunk)[stage.value]
        result = result.reshape(result.shape[: 1 + len(stage.axes)])
        shape = (len(range(rows)[part]), *plan.shape)
        parts.append(result if result.shape == shape else np.broadcast_to(result, shape))
    return np.concatenate(parts)


def node_values(stage: Stage, values: Mapping[str, Array]) -> dict[Expr, Array]:
    """The stage's leaves and its nodes outside reductions, each over `(rows, *stage.domain)`."""
    plan = _plan(stage)
    known = dict(plan.constants)
    for node, places in plan.loads.items():
        if places is None:
            known[node] = leaf_values(node, stage, values)
        else:
            source = values[str(node.load.source)]
            known[node] = source.reshape(len(source), -1).take(places, 1)
    for node in stage.reductions:
        known[node] = _reduce(node, stage, known, plan.terms[node])
    return compute_all(plan.finish, known)


class _Plan:
    """What evaluating a stage takes apart from its data, so that a stream works it out once."""

    def __init__(self, stage: Stage) -> None:
        self.shape, self.reads = stage.shape, stage.reads
        widest = max(math.prod(stage.shape), 1, *(extent(node.axes) for node in stage.loads))
        self.rows_at_once = _CHUNK_ELEMENTS // widest
        leaves = [node for node in walk(stage.value) if not node.args and not node.reads_value]
        self.constants = {node: leaf_values(node, stage, {}) for node in leaves}
        self.loads = {node: _places(node, stage) for node in stage.loads}
        self.terms = {node: _Term(node) for node in stage.reductions}
        outside = walk(stage.value, stop=is_reduction)
        self.finish = [node for node in outside if node.args and not is_reduction(node)]


class _Term:
    """What a reduction runs over: the two factors of a sum of products, or else one expression."""

    def __init__(self, reduction: Expr) -> None:
        self.factors = sum_of_products(reduction) or reduction.args
        self.is_product = len(self.factors) == 2
        self.leaves = [[n for n in walk(factor) if not n.args] for factor in self.factors]
        self.nodes = [node for node in walk(*self.factors) if node.args]


_plans: WeakKeyDictionary[Stage, _Plan] = WeakKeyDictionary()


def _plan(stage: Stage) -> _Plan:
    if (plan := _plans.get(stage)) is None:
        plan = _plans[stage] = _Plan(stage)
    return plan


def _places(node: Expr, stage: Stage) -> Array | None:
    """Return the position that a small, unpadded load reads at each point."""
    size = math.prod(node.load.view)
    if node.load.overhangs or max(size, extent(node.axes)) > _SMALL_LOAD:
        return None
    return np.array(gather(node.load, np.arange(size)[None], stage.domain)[0])


def _admit(source: Input, array: Array) -> Array:
    array = array.reshape(len(array), *source.shape)
    if source.type is Type.INT:
        return integers(np.clip(integers(array), source.low, source.high))
    if source.type.is_wide and array.dtype == object:
        return array
    with np.errstate(over="ignore"):
        return array.astype(source.type.dtype, copy=False)


def _scan(scan: Scan, values: Mapping[str, Array], observe: Observer | None) -> list[Array]:
    sequences = [
        values[name].reshape(len(values[name]), scan.length, *source.shape)
        for name, source in zip(scan.sequences, scan.step.inputs, strict=True)
    ]
    states: Sequence[Array] = [values[name] for name in scan.initial]
    steps: list[Sequence[Array]] = [()] * scan.length
    for t in range(scan.length)[:: -1 if scan.reverse else 1]:
        results = evaluate(scan.step, [*(x[:, t] for x in sequences), *states], observe)
        steps[t], states = results[: len(scan.results)], results[len(scan.results) :]
    return [*(np.stack(result, axis=1) for result in zip(*steps, strict=True)), *states]


def _chunks(rows: int, size: int) -> Iterator[slice]:
    size = max(size, 1)
    return (slice(start, start + size) for start in range(0, max(rows, 1), size))


def leaf_values(node: Expr, stage: Stage, values: Mapping[str, Array]) -> Array:
    """A leaf over `(rows, *stage.domain)`."""
    if node.op is Op.CONST:
        return constant(node.number, node.type).reshape((1,) * (1 + len(stage.domain)))
    if node.op is Op.INDEX:
        return positions(node.affine, stage.domain)[None]
    source = node.load.source
    data = source.data[None] if isinstance(source, Table) else values[source]
    return gather(node.load, data, stage.domain)


def _reduce(node: Expr, stage: Stage, known: Mapping[Expr, Array], term: _Term) -> Array:
    """Step through the leading reduction axes, and take the others at once where that is exact."""
    first, sizes = 1 + len(stage.axes), [axis.size for axis in stage.reduce_axes]
    leaves = {leaf: known[leaf] for group in term.leaves for leaf in group}
    shapes = [_broadcast(*(leaves[leaf].shape for leaf in group)) for group in term.leaves]
    stepped = len(sizes)
    if node.op is Op.SUM and node.type in (Type.REAL, Type.INT):
        while stepped and all(
            math.prod(shape[:first] + shape[first + stepped - 1 :]) <= 4 * _CHUNK_ELEMENTS
            for shape in shapes
        ):
            stepped -= 1
    elif term.is_product and not node.type.is_wide:
        # The order of a float sum matters, so it is one matrix product or none.
        fits = all(math.prod(shape) <= 16 * _CHUNK_ELEMENTS for shape in shapes)
        if fits and math.prod(_broadcast(*shapes)) >= _WORTH_NUMBA:
            stepped = 0
    at_once = {first + d: sizes[d] for d in range(stepped, len(sizes))}

    total = constant(0, node.type) if node.op is Op.SUM and not at_once else None
    for point in itertools.product(*map(range, sizes[:stepped])):
        here = {leaf: at_point(array, first, point) for leaf, array in leaves.items()}
        here = compute_all(term.nodes, here)
        factors = [here[factor] for factor in term.factors]
        if not term.is_product:
            part = _sum(factors[0], at_once, node.type)
        elif at_once:
            part = contract(factors[0], factors[1], at_once, node.type)
        else:
            part = operate(Op.MUL, node.type, *factors)
        total = part if total is None else operate(REDUCTIONS[node.op], node.type, total, part)
    assert total is not None
    return total


@lru_cache(1024)
def _broadcast(*shapes: Shape) -> Shape:
    return np.broadcast_shapes(*shapes)


def at_point(array: Array, first: int, point: tuple[int, ...]) -> Array:
    """The slice at `point`, whose dimensions start at `first` and keep a length of 1."""
    cuts = [
        slice(i, i + 1) if n > 1 else slice(None)
        for i, n in zip(point, array.shape[first:], strict=False)
    ]
    return array[(slice(None),) * first + tuple(cuts)]


def _spread(array: Array, dimensions: Mapping[int, int]) -> Array:
    return np.broadcast_to(array, [dimensions.get(d, n) for d, n in enumerate(array.shape)])


def _sum(array: Array, dimensions: Mapping[int, int], type: Type) -> Array:
    if not dimensions:
        return array
    if type is Type.INT:
        array = roomy(array, magnitude(array) * math.prod(dimensions.values()))
    with np.errstate(all="ignore"):
        return np.asarray(_spread(array, dimensions).sum(tuple(dimensions), keepdims=True))
