"""Expand a stage's expression over its lanes into a netlist.

Sums of constant multiples are gathered, and become one adder graph for all the lanes together.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...ir import Array, Expr, Op, Type
from ...ir.expr import REDUCTIONS, walk
from ...ir.intervals import Interval
from ...passes.adders import shared_summands, shared_sums
from .compressors import compressed
from .encodings import encoded
from .graph import Netlist, Range, number
from .operators import float_node, float_reduction
from .products import Linear, multiply, packed_sums, tree

_FEWEST_COMPRESSED = 5  # operands; one full adder takes three, and leaves two to meet two more


@dataclass
class Expansion:
    """Arrays here have a dimension for each axis of the stage, as long as its lanes or else 1."""

    net: Netlist
    proved: Mapping[Expr, Interval]
    reduce_lanes: Sequence[int]
    given: Callable[[Expr], Array | None]  # the lanes of a leaf, or of a node that is not expanded

    def lanes(self, *roots: Expr) -> list[Array]:
        """Each root on every lane. A reduction covers its lanes only, and not its loops."""
        found: dict[Expr, Array] = {}

        def is_given(node: Expr) -> bool:
            lanes = _single(node) if node.op is Op.CONST else self.given(node)
            if lanes is not None:
                found[node] = lanes
            return lanes is not None or _sums_products(node)

        def expand(*roots: Expr) -> None:
            for node in walk(*roots, stop=lambda node: node in found or is_given(node)):
                if node in found:
                    continue
                if _sums_products(node):
                    expand(*node.args[0].args)
                found[node] = self._expand(node, found)
                if uses[node] > 1:
                    found[node] = self._settled(node, found)

        uses = Counter(arg for node in walk(*roots) for arg in node.args)
        expand(*roots)
        return [self._settled(root, found) for root in roots]

    def _expand(self, node: Expr, found: dict[Expr, Array]) -> Array:
        op, net = node.op, self.net
        if op in REDUCTIONS:
            return self._reduce(node, found)
        if op is not Op.LOOKUP and any(n.type is not Type.INT for n in (node, *node.args)):
            operands = [self._settled(arg, found) for arg in node.args]
            return each(lambda *lane: float_node(net, node, lane), *operands)
        if op in (Op.ADD, Op.SUB, Op.NEG):
            signs = {Op.ADD: (1, 1), Op.SUB: (1, -1), Op.NEG: (-1,)}[op]
            return each(lambda *parts: Linear.sum(parts, signs), *(found[a] for a in node.args))
        if op is Op.MUL and all(map(_is_shift, found[node.args[1]].flat)):
            gains = self._settled(node.args[1], found)
            return each(lambda x, n: Linear.sum([x], [n.number]), found[node.args[0]], gains)
        if op is Op.MUL:
            factors = [self._settled(arg, found) for arg in node.args]
            return each(lambda a, b: multiply(net, a, b, accumulated=False), *factors)
        if op is Op.SHL and all(map(_is_constant, found[node.args[1]].flat)):
            counts = self._settled(node.args[1], found)
            return each(lambda x, n: Linear.sum([x], [1 << n.number]), found[node.args[0]], counts)
        args = [self._settled(arg, found) for arg in node.args]
        if op is Op.LOOKUP:
            values = encoded(node.table.data, node.type)
            return each(lambda at: net.column(node.table.name, values, at), *args)
        return self._narrowed(node, each(lambda *operands: net.make(op, *operands), *args))

    def _reduce(self, node: Expr, found: dict[Expr, Array]) -> Array:
        term = node.args[0]
        if node.type is not Type.INT:
            terms = self._by_output(self._settled(term, found))
            return self._per_output(lambda row: float_reduction(self.net, node, row), terms)
        if node.op is not Op.SUM:
            terms = self._by_output(self._settled(term, found))
            return self._per_output(lambda row: tree(self.net, REDUCTIONS[node.op], row), terms)
        if term.op is not Op.MUL:
            return self._per_output(Linear.sum, self._by_output(found[term]))
        left, right = (self._by_output(self._settled(factor, found)) for factor in term.args)
        sums = packed_sums(self.net, left, right)
        return sums.reshape(sums.shape + (1,) * len(self.reduce_lanes))

    def _by_output(self, lanes: Array) -> Array:
        """With all the reduction's lanes in one last dimension."""
        outputs = lanes.shape[: lanes.ndim - len(self.reduce_lanes)] if lanes.ndim else ()
        return np.broadcast_to(lanes, (*outputs, *self.reduce_lanes)).reshape(*outputs, -1)

    def _per_output(self, combine: Callable[[list[Expr]], object], terms: Array) -> Array:
        results = np.empty(terms.shape[:-1], object)
        for at in np.ndindex(results.shape):
            results[at] = combine(list(terms[at]))
        return results.reshape(results.shape + (1,) * len(self.reduce_lanes))

    def _settled(self, node: Expr, found: dict[Expr, Array]) -> Array:
        """The node's lanes as nodes of the netlist, with adders made for any pending sums."""
        lanes = found[node]
        if not all(isinstance(lane, Expr) for lane in lanes.flat):
            forms = [Linear.sum([lane]) for lane in lanes.flat]
            settled = np.empty(len(forms), object)
            settled[:] = settle(self.net, forms)
            found[node] = self._narrowed(node, settled.reshape(lanes.shape))
        return found[node]

    def _narrowed(self, node: Expr, lanes: Array) -> Array:
        if node not in self.proved:
            return lanes
        limits = self.proved[node].low, self.proved[node].high
        return each(lambda lane: self.net.within(lane, limits), lanes)


def settle(net: Netlist, forms: Sequence[Linear]) -> list[Expr]:
    pending = [form for form in forms if form.terms and not form.is_node]
    made = iter(_adders(net, pending) if pending else [])
    return [
        next(iter(form.terms))
        if form.is_node
        else next(made)
        if form.terms
        else number(form.offset)
        for form in forms
    ]


def _adders(net: Netlist, forms: Sequence[Linear]) -> list[Expr]:
    operands = {operand: net.range(operand) for form in forms for operand in form.terms}
    weights = [form.terms for form in forms]
    if not net.technology.compresses or max(map(len, weights)) < _FEWEST_COMPRESSED:
        sums, ranges = shared_sums(weights, [form.offset for form in forms], operands)
        _note(net, ranges)
        return sums
    keys = [(frozenset(form.terms.items()), form.offset) for form in forms]
    distinct = dict(zip(keys, forms, strict=True))
    rows, ranges = shared_summands([f.terms for f in distinct.values()], operands)
    _note(net, ranges)
    made = {
        key: compressed(net, summands, form.offset + constant, _range(net, form))
        for (key, form), (summands, constant) in zip(distinct.items(), rows, strict=True)
    }
    return [made[key] for key in keys]


def _note(net: Netlist, ranges: Mapping[Expr, Range]) -> None:
    for node, limits in ranges.items():
        net.ranges.setdefault(node, limits)


def _range(net: Netlist, form: Linear) -> Range:
    ends = [[weight * end for end in net.range(node)] for node, weight in form.terms.items()]
    return form.offset + sum(map(min, ends)), form.offset + sum(map(max, ends))


def _sums_products(node: Expr) -> bool:
    return node.op is Op.SUM and node.type is Type.INT and node.args[0].op is Op.MUL


def _single(constant: Expr) -> Array:
    value = (
        constant.number if constant.type is Type.INT else encoded(constant.number, constant.type)
    )
    return np.array(int(value), object)


def _is_constant(lane: object) -> bool:
    return not Linear.sum([lane]).terms


def _is_shift(lane: object) -> bool:
    return _is_constant(lane) and Linear.sum([lane]).offset.bit_count() <= 1


def each(function: Callable[..., object], *arrays: Array) -> Array:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)
