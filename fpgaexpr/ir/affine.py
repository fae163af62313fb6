"""Axes, and affine indices over them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Axis:
    """A variable that runs over `range(size)`. Its name is unique within a stage."""

    name: str
    size: int


@dataclass(frozen=True)
class Affine:
    """An index `offset + sum(step * axis)`.

    Build it with `of` and arithmetic, which keep it canonical: the terms are sorted, and none has a
    step of 0 or an axis of size 1. `low` and `high` are its inclusive limits over all the points.
    """

    terms: tuple[tuple[Axis, int], ...] = ()
    offset: int = 0

    @staticmethod
    def of(value: Affine | Axis | int) -> Affine:
        """Convert an axis or an integer to an affine index."""
        if isinstance(value, Affine):
            return value
        return _collect([(value, 1)], 0) if isinstance(value, Axis) else Affine((), int(value))

    def __add__(self, other: Affine | Axis | int) -> Affine:
        other = Affine.of(other)
        return _collect(self.terms + other.terms, self.offset + other.offset)

    __radd__ = __add__

    def __mul__(self, factor: int) -> Affine:
        return _collect([(a, step * factor) for a, step in self.terms], self.offset * factor)

    __rmul__ = __mul__

    def __sub__(self, other: Affine | Axis | int) -> Affine:
        return self + Affine.of(other) * -1

    def __divmod__(self, divisor: int) -> tuple[Affine, Affine]:
        """Return `q` and `r` such that `self == q * divisor + r` and `0 <= r.low < divisor`.

        They are the true quotient and remainder at every point only if `r.high < divisor`.
        """
        quotient = Affine(tuple((a, s // divisor) for a, s in self.terms if s % divisor == 0))
        quotient += (self - quotient * divisor).low // divisor
        return quotient, self - quotient * divisor

    @property
    def axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis, _ in self.terms)

    @property
    def low(self) -> int:
        return self.offset + sum(min(step, 0) * (axis.size - 1) for axis, step in self.terms)

    @property
    def high(self) -> int:
        return self.offset + sum(max(step, 0) * (axis.size - 1) for axis, step in self.terms)

    def step(self, axis: Axis) -> int:
        """Return the coefficient of `axis`, which is 0 if the index does not depend on it."""
        return next((step for other, step in self.terms if other == axis), 0)

    def substitute(self, binding: Binding) -> Affine:
        """Replace each axis that `binding` lists with the index that it is bound to."""
        terms: list[tuple[Axis, int]] = []
        offset = self.offset
        for axis, step in self.terms:
            value = Affine.of(binding.get(axis, axis))
            terms += [(inner, step * inner_step) for inner, inner_step in value.terms]
            offset += step * value.offset
        return _collect(terms, offset)

    def __str__(self) -> str:
        parts = [
            (step, axis.name if abs(step) == 1 else f"{abs(step)}*{axis.name}")
            for axis, step in self.terms
        ]
        if self.offset or not parts:
            parts.append((self.offset, str(abs(self.offset))))
        text = "".join(f" {'-' if sign < 0 else '+'} {part}" for sign, part in parts)
        return text[3:] if text[1] == "+" else f"-{text[3:]}"


Binding = Mapping[Axis, Affine | Axis | int]


def extent(axes: Iterable[Axis]) -> int:
    """Return the number of points that the axes span, which is the product of their sizes."""
    return math.prod(axis.size for axis in axes)


def row_major(axes: Iterable[Axis]) -> Affine:
    """Return the flat index that numbers the points of `axes`, the last axis counting fastest."""
    total = Affine()
    for axis in axes:
        total = total * axis.size + axis
    return total


def numbered_axes(shape: Iterable[int]) -> tuple[Axis, ...]:
    """Return an axis for each dimension of `shape`, named i0, i1 and so on."""
    return tuple(Axis(f"i{dimension}", size) for dimension, size in enumerate(shape))


def _collect(terms: Iterable[tuple[Axis, int]], offset: int) -> Affine:
    """Return the canonical index for a sum of terms, in which an axis may occur repeatedly."""
    steps: dict[Axis, int] = {}
    for axis, step in terms:
        steps[axis] = steps.get(axis, 0) + int(step)
    kept = sorted((axis, step) for axis, step in steps.items() if step and axis.size > 1)
    return Affine(tuple(kept), int(offset))
