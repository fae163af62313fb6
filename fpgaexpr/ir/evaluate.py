"""The meaning of a program. Every back end must give these bits.

Arrays here start with a batch dimension: a value of shape `s` is held as `(rows, *s)`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from weakref import WeakKeyDictionary

import numpy as np

from .affine import extent
from .arithmetic import (
    Emulation,
    compute_all,
    constant_array,
    integer_array,
    magnitude,
    operate,
    widen_for,
)
from .contraction import contract
from .domain import gather, positions
from .expr import REDUCTIONS, Expr, Op, is_reduction, walk
from .load import Table
from .match import sum_of_products
from .program import Input, Program, Scan, Stage
from .types import Array, Type

Observer = Callable[[str, Array], None]

_CHUNK_ELEMENTS = 1 << 21  # of temporaries: large enough for BLAS, small enough for the cache
_LARGEST_FACTOR = 4 * _CHUNK_ELEMENTS  # elements of a factor of one matrix product
_LARGEST_FLOAT_FACTOR = 16 * _CHUNK_ELEMENTS  # more, since a float sum cannot be taken in parts
_PASS_ELEMENTS = 1 << 24  # of the values that one pass over the program keeps
_THREADING_WORK = 1 << 32  # multiply-accumulates, from which threads repay their start
_THREADS = 2  # each holds a pass's values, so more would soon fill the memory
_SMALL_LOAD = 512  # elements; up to here, a table of positions is quicker to apply than a view
_FEW_SUMS = 2048  # up to here, a running sum of floats is quicker than a Python loop over the terms
_NUMBA_WORK = 1 << 24  # products in one call, for which an ordered float sum repays the import


def evaluate(
    program: Program,
    sources: Sequence[Array],
    observe: Observer | None = None,
    emulation: Emulation | None = None,
) -> tuple[Array, ...]:
    """Run on a batch of `program.sources`, and return the outputs and then the next states.

    `observe` sees every value by name, a group of rows at a time, and inside a scan at every step.
    With `emulation`, that function computes every operation of type REAL, and sums are taken in
    order.
    """
    rows = len(sources[0])
    size = sum(signature.size for signature in program.values.values())
    shapes = [o.shape for o in program.outputs] + [s.input.shape for s in program.states]

    def one_pass(part: slice) -> list[Array]:
        values = all_values(program, [source[part] for source in sources], observe, emulation)
        return [values[name] for name in program.sinks]

    parts = list(_chunks(rows, _PASS_ELEMENTS // size))
    is_heavy = len(parts) > 1 and rows * program.multiply_accumulates >= _THREADING_WORK
    needs_python = observe or emulation or any(v.type.is_wide for v in program.values.values())
    if is_heavy and not needs_python:
        with ThreadPoolExecutor(_THREADS) as pool:  # NumPy works without the interpreter's lock
            passes = list(pool.map(one_pass, parts))
    else:
        passes = list(map(one_pass, parts))
    return tuple(
        np.concatenate(pieces).reshape(rows, *shape)
        for pieces, shape in zip(zip(*passes, strict=True), shapes, strict=True)
    )


def all_values(
    program: Program,
    sources: Sequence[Array],
    observe: Observer | None = None,
    emulation: Emulation | None = None,
) -> dict[str, Array]:
    """Run on a batch as `evaluate` does, but return every one of `program.values` by name."""
    given = zip(program.sources, sources, strict=True)
    values = {source.name: conform_input(source, x, bool(emulation)) for source, x in given}
    rows = len(sources[0])
    for node in program.nodes:
        if isinstance(node, Stage):
            values[node.name] = evaluate_stage(node, values, rows, emulation)
        else:
            values.update(_run_scan(node, values, observe, emulation))
    if observe is not None:
        for name, value in values.items():
            observe(name, value)
    return values


def evaluate_stage(
    stage: Stage, values: Mapping[str, Array], rows: int, emulation: Emulation | None = None
) -> Array:
    """Return one stage's value as `(rows, *stage.shape)`, given the values that it reads."""
    prepared, parts = _prepare(stage), []
    for part in _chunks(rows, prepared.rows_at_once):
        chunk = {name: values[name][part] for name in prepared.reads}
        result = node_values(stage, chunk, emulation)[stage.value]
        result = result.reshape(result.shape[: 1 + len(stage.axes)])
        shape = (len(range(rows)[part]), *prepared.shape)
        parts.append(result if result.shape == shape else np.broadcast_to(result, shape))
    return np.concatenate(parts)


def node_values(
    stage: Stage, values: Mapping[str, Array], emulation: Emulation | None = None
) -> dict[Expr, Array]:
    """Return the value of each leaf of the stage, and of each node outside its reductions' terms.

    Each is an array that broadcasts to `(rows, *stage.domain)`.
    """
    prepared = _prepare(stage)
    known = dict(prepared.constants)
    for node, places in prepared.loads.items():
        if places is None:
            known[node] = leaf_values(node, stage, values)
        else:
            source = values[str(node.load.source)]
            known[node] = source.reshape(len(source), -1).take(places, 1)
    for node in stage.reductions:
        known[node] = _evaluate_reduction(node, stage, known, prepared.terms[node], emulation)
    return compute_all(prepared.epilogue, known, emulation)


class _PreparedStage:
    """The part of evaluating a stage that needs no data, so that it is worked out only once.

    `epilogue` lists the operations that follow the reductions, each after its arguments.
    """

    def __init__(self, stage: Stage) -> None:
        self.shape, self.reads = stage.shape, stage.reads
        widest = max(math.prod(stage.shape), 1, *(extent(node.axes) for node in stage.loads))
        self.rows_at_once = _CHUNK_ELEMENTS // widest
        leaves = [node for node in walk(stage.value) if not node.args and not node.reads_value]
        self.constants = {node: leaf_values(node, stage, {}) for node in leaves}
        self.loads = {node: _load_positions(node, stage) for node in stage.loads}
        self.terms = {node: _Term(node) for node in stage.reductions}
        outside = walk(stage.value, stop=is_reduction)
        self.epilogue = [node for node in outside if node.args and not is_reduction(node)]


class _Term:
    """The term of a reduction, as the two factors of a sum of products, or else as one factor."""

    def __init__(self, reduction: Expr) -> None:
        self.factors = sum_of_products(reduction) or reduction.args
        self.is_product = len(self.factors) == 2
        self.leaves = [[n for n in walk(factor) if not n.args] for factor in self.factors]
        self.nodes = [node for node in walk(*self.factors) if node.args]


_prepared: WeakKeyDictionary[Stage, _PreparedStage] = WeakKeyDictionary()


def _prepare(stage: Stage) -> _PreparedStage:
    if stage not in _prepared:
        _prepared[stage] = _PreparedStage(stage)
    return _prepared[stage]


def _load_positions(node: Expr, stage: Stage) -> Array | None:
    """Return the flat position that a load reads at each point, if it is small and unpadded."""
    size = math.prod(node.load.view)
    if node.load.padded_dimensions or max(size, extent(node.axes)) > _SMALL_LOAD:
        return None
    return np.array(gather(node.load, np.arange(size)[None], stage.domain)[0])


def conform_input(source: Input, array: Array, is_emulated: bool = False) -> Array:
    """Give a batch the shape and the type of an input, clamping integers to its range."""
    array = array.reshape(len(array), *source.shape)
    if source.type is Type.INT:
        return integer_array(np.clip(integer_array(array), source.low, source.high))
    if (source.type.is_wide or is_emulated) and array.dtype == object:
        return array
    with np.errstate(over="ignore"):
        return array.astype(source.type.dtype, copy=False)


def _run_scan(
    scan: Scan, values: Mapping[str, Array], observe: Observer | None, emulation: Emulation | None
) -> dict[str, Array]:
    """Run a scan step by step, and return its results and its final states by name."""
    sequences = [
        values[name].reshape(len(values[name]), scan.length, *source.shape)
        for name, source in zip(scan.sequences, scan.step.inputs, strict=True)
    ]
    states: Sequence[Array] = [values[name] for name in scan.initial]
    steps: list[Sequence[Array]] = [()] * scan.length
    for t in range(scan.length)[:: -1 if scan.reverse else 1]:
        results = evaluate(scan.step, [*(x[:, t] for x in sequences), *states], observe, emulation)
        steps[t], states = results[: len(scan.results)], results[len(scan.results) :]
    stacked = [np.stack(result, axis=1) for result in zip(*steps, strict=True)]
    return dict(zip(scan.writes, [*stacked, *states], strict=True))


def _chunks(rows: int, size: int) -> Iterator[slice]:
    """Return slices of at most `size` rows that cover `rows`; there is always at least one."""
    size = max(size, 1)
    return (slice(start, start + size) for start in range(0, max(rows, 1), size))


def leaf_values(node: Expr, stage: Stage, values: Mapping[str, Array]) -> Array:
    """Return a constant, an index or a load as an array that broadcasts to `(rows, *domain)`."""
    if node.op is Op.CONST:
        return constant_array(node.number, node.type).reshape((1,) * (1 + len(stage.domain)))
    if node.op is Op.INDEX:
        return positions(node.affine, stage.domain)[None]
    source = node.load.source
    data = source.data[None] if isinstance(source, Table) else values[source]
    return gather(node.load, data, stage.domain)


def _evaluate_reduction(
    node: Expr, stage: Stage, known: Mapping[Expr, Array], term: _Term, emulation: Emulation | None
) -> Array:
    """Return a reduction's value, given the `known` values of the stage's leaves.

    A Python loop steps through the leading reduction axes. NumPy takes the others at once, as far
    as memory allows, where that gives the same result as the order that the IR defines.
    """
    first, sizes = 1 + len(stage.axes), [axis.size for axis in stage.reduce_axes]
    leaves = {leaf: known[leaf] for group in term.leaves for leaf in group}
    shapes = [_broadcast(*(leaves[leaf].shape for leaf in group)) for group in term.leaves]
    stepped = len(sizes)
    is_native = not node.type.is_wide and not (emulation and node.type is Type.REAL)
    if is_native and node.op is Op.SUM and node.type in (Type.REAL, Type.INT):
        while stepped and all(
            math.prod(shape[:first] + shape[first + stepped - 1 :]) <= _LARGEST_FACTOR
            for shape in shapes
        ):
            stepped -= 1
    elif is_native and term.is_product:
        # The order of a float sum matters, so it is one matrix product or none.
        fits = all(math.prod(shape) <= _LARGEST_FLOAT_FACTOR for shape in shapes)
        if fits and math.prod(_broadcast(*shapes)) >= _NUMBA_WORK:
            stepped = 0
        elif fits and node.op is Op.SUM and math.prod(_broadcast(*shapes)[:first]) <= _FEW_SUMS:
            here = compute_all(term.nodes, leaves, emulation)
            products = operate(Op.MUL, node.type, *(here[factor] for factor in term.factors))
            return _sum_in_order(products, first, sizes)
    at_once = {first + d: sizes[d] for d in range(stepped, len(sizes))}

    combine = partial(operate, REDUCTIONS[node.op], node.type, emulation=emulation)
    total = constant_array(0, node.type) if node.op is Op.SUM and not at_once else None
    for point in itertools.product(*map(range, sizes[:stepped])):
        here = {leaf: at_point(array, first, point) for leaf, array in leaves.items()}
        here = compute_all(term.nodes, here, emulation)
        factors = [here[factor] for factor in term.factors]
        if not term.is_product:
            part = _sum(factors[0], at_once, node.type)
        elif at_once:
            part = contract(factors[0], factors[1], at_once, node.type)
        else:
            part = operate(Op.MUL, node.type, *factors, emulation=emulation)
        total = part if total is None else combine(total, part)
    assert total is not None
    return total


_broadcast = lru_cache(1024)(np.broadcast_shapes)


def at_point(array: Array, first: int, point: tuple[int, ...]) -> Array:
    """Slice an array at `point` in the dimensions from `first` on, which keep a length of 1."""
    cuts = [
        slice(i, i + 1) if n > 1 else slice(None)
        for i, n in zip(point, array.shape[first:], strict=False)
    ]
    return array[(slice(None),) * first + tuple(cuts)]


def _sum_in_order(terms: Array, first: int, sizes: Sequence[int]) -> Array:
    """Add up floats one after another from +0, over the dimensions from `first` on."""
    outer = terms.shape[:first]
    flat = np.broadcast_to(terms, (*outer, *sizes)).reshape(*outer, -1)
    with np.errstate(all="ignore"):
        total = np.add.accumulate(flat, -1)[..., -1] + terms.dtype.type(0)
    return np.asarray(total.reshape(*outer, *[1] * len(sizes)))


def _sum(array: Array, dimensions: Mapping[int, int], type: Type) -> Array:
    """Sum over `dimensions`, which gives their full sizes. They keep a length of 1."""
    if not dimensions:
        return array
    if type is Type.INT:
        array = widen_for(array, magnitude(array) * math.prod(dimensions.values()))
    array = np.broadcast_to(array, [dimensions.get(d, n) for d, n in enumerate(array.shape)])
    with np.errstate(all="ignore"):
        return np.asarray(array.sum(tuple(dimensions), keepdims=True))
