"""Sums of a variable times constant weights, seen as matrix products."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...ir import Array, Expr, Op, Stage, Type
from ...ir.domain import gather
from ...ir.expr import walk
from ...ir.match import is_static, sum_of_products
from .expressions import constant_value, varying_dimensions


@dataclass(frozen=True, eq=False)
class WeightedSum:
    """`node = SUM(weight * operand)`, where the weight is constant and varies along the sum.

    As matrices, *terms* are the reduction axes, *groups* are the axes of both factors, and
    *outputs* are those of the weight alone.
    """

    stage: Stage
    node: Expr
    weight: Expr
    operand: Expr

    @cached_property
    def weights(self) -> Array:
        """The weights, as an array over the stage's domain."""
        return constant_value(self.stage, self.weight)

    @property
    def has_integer_weights(self) -> bool:
        """Whether the weights are integers from a model that was already quantised."""
        return self.weight.op is Op.TO_FLOAT

    @cached_property
    def matrix(self) -> Array:
        """The weights, with the shape `(groups, outputs, terms)`."""
        return self.to_matrix(self.weights)

    @cached_property
    def bias(self) -> Array:
        """The constant that is added straight to the sum, with the shape `(groups, outputs)`."""
        for node in walk(self.stage.value):
            if node.op is Op.ADD and self.node in node.args:
                other = node.args[1] if node.args[0] is self.node else node.args[0]
                if is_static(other) and self.covers(value := constant_value(self.stage, other)):
                    return self.to_matrix(value)[..., 0]
        return np.zeros(self.matrix.shape[:2])

    def covers(self, array: Array) -> bool:
        """Return whether an array over the domain varies only along the matrix's own dimensions."""
        return set(varying_dimensions(array)) <= {d for part in self._dimensions for d in part}

    def to_matrix(self, array: Array) -> Array:
        """Rearrange an array over the stage's domain into `(groups, outputs, terms)`."""
        spread = np.broadcast_to(array, self._shape).transpose(self._order)
        return spread.reshape([self._count(part) for part in self._dimensions])

    def from_matrix(self, matrix: Array) -> Array:
        """Rearrange `(groups, outputs, terms)` or `(groups, outputs)` to lie over the domain."""
        flat = self._dimensions[2] if matrix.ndim == 2 else []
        shape = [1 if d in flat else self._shape[d] for d in self._order]
        return matrix.reshape(shape).transpose(np.argsort(self._order))

    def patches(self, value: Array, most: int | None = None) -> Array:
        """Return the vectors that the matrix multiplies (im2col), as `(groups, count, terms)`.

        `value` is a batch of the value that the operand loads. With `most`, return a repeatable
        random choice of at most that many vectors.
        """
        groups, _, terms = self._dimensions
        read = gather(self.operand.load, value, self.stage.domain)
        sizes = [self._shape[d] if d in terms else n for d, n in enumerate(read.shape[1:])]
        others = [0] + [1 + d for d in range(len(sizes)) if d not in groups + terms]
        read = np.broadcast_to(read, (len(value), *sizes))
        read = read.transpose(others + [1 + d for d in groups + terms])
        places = read.shape[: len(others)]
        if most is not None and math.prod(places) > most:
            picked = np.random.default_rng(0).choice(math.prod(places), most, replace=False)
            read = read[np.unravel_index(picked, places)]
        return read.reshape(-1, self._count(groups), self._count(terms)).swapaxes(0, 1)

    @cached_property
    def _dimensions(self) -> tuple[list[int], list[int], list[int]]:
        """The positions in the domain of the group axes, the output axes and the term axes."""
        axes = self.stage.axes
        own = [d for d, axis in enumerate(axes) if axis in self.weight.axes]
        groups = [d for d in own if axes[d] in self.operand.axes]
        terms = list(range(len(axes), len(self.stage.domain)))
        return groups, [d for d in own if d not in groups], terms

    @cached_property
    def _order(self) -> list[int]:
        """The permutation of the domain that puts groups, outputs and terms first."""
        used = [d for part in self._dimensions for d in part]
        return used + [d for d in range(len(self.stage.domain)) if d not in used]

    @cached_property
    def _shape(self) -> list[int]:
        """The shape of the domain, with length 1 along the axes that the matrix does not have."""
        used = {d for part in self._dimensions for d in part}
        return [axis.size if d in used else 1 for d, axis in enumerate(self.stage.domain)]

    def _count(self, dimensions: list[int]) -> int:
        return math.prod(self._shape[d] for d in dimensions)


def weighted_sums(stage: Stage) -> Iterator[WeightedSum]:
    """Yield the stage's real sums of a variable times constants that vary along the sum."""
    reduced = set(stage.reduce_axes)
    for node in stage.reductions:
        factors = sum_of_products(node, Type.REAL, lambda f: f.axes & reduced and is_static(f))
        if factors and not is_static(factors[1]):
            yield WeightedSum(stage, node, *factors)
