"""The stages that multiply by constants, as matrices over one vector of parameters."""

from __future__ import annotations

import math

import numpy as np

from ...ir import Array, Op
from ...ir.expr import walk
from ..analysis.expressions import is_curved, peel, unclamp
from ..analysis.structure import Structure
from ..analysis.weighted import WeightedSum


class Dense:
    """One weighted sum. Its parameters are `(groups, outputs, terms + 1)`, with the bias last.

    Values are held as `(elements + 1, rows)`, and the extra element is the zero of padding.
    """

    def __init__(self, product: WeightedSum, structure: Structure, first: int) -> None:
        self.product, self.stage = product, product.stage
        self.name, self.source = self.stage.name, str(product.operand.load.source)
        groups, outputs, terms = product.matrix.shape
        self.shape = groups, outputs, terms + 1
        self.part = slice(first, first + math.prod(self.shape))
        counted = np.arange(1.0, structure.values[self.source].size + 1)[None]
        # The element that each term reads, `(groups, terms, positions)`; -1 is padding.
        self.reads = product.patches(counted).astype(np.intp).swapaxes(1, 2) - 1
        self.positions = self.reads.shape[2]
        neurons = product.from_matrix(np.arange(groups * outputs).reshape(groups, outputs))
        neurons = np.broadcast_to(
            neurons.reshape(neurons.shape[: len(self.stage.axes)]), self.stage.shape
        )
        # The element that each sum becomes, `(groups, outputs, positions)`.
        self.writes = np.argsort(neurons.ravel(), kind="stable").reshape(groups, outputs, -1)
        # Inputs are centred, or a bias and the weights of inputs far from zero would look alike.
        self.centre = np.zeros((groups, terms), np.float32)

    @staticmethod
    def fits(product: WeightedSum) -> bool:
        """Whether the sum is padded with zero, and is different for each element of its stage."""
        read = product.operand.load
        return read.fill == 0 and set(product.stage.axes) <= product.node.axes

    @property
    def is_plain(self) -> bool:
        """Whether nothing but a bias and a clamp follows the sum."""
        return peel(self.stage, unclamp(self.stage.value)[0])[0] is self.product.node

    @property
    def is_curved(self) -> bool:
        return any(is_curved(node) or node.op is Op.LOOKUP for node in walk(self.stage.value))

    def of(self, vector: Array) -> Array:
        """A view of this layer's part of a vector that has an entry for each parameter."""
        return vector[self.part].reshape(self.shape)

    def initial(self) -> Array:
        """The trained parameters. The bias here is added to that of the stage."""
        matrix = self.product.matrix
        return np.concatenate([matrix, matrix @ self.centre[..., None]], 2).ravel()

    def patches(self, value: Array) -> Array:
        """`(groups, terms + 1, positions * rows)`."""
        groups, _, width = self.shape
        patches = np.ones((groups, width, self.positions, value.shape[1]), np.float32)
        np.subtract(value[self.reads], self.centre[..., None, None], out=patches[:, :-1])
        return patches.reshape(groups, width, -1)
