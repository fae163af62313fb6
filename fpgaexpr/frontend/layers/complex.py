"""Complex tensors, as pairs of real ones. The IR itself has no complex type."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...ir import Shape
from ..tracer import Tracer
from ..values import Unsupported
from . import pointwise as pw
from .movement import broadcast_to, full, stack, take

COMPLEX_OUTPUT_HELP = "return their magnitudes, or their real and imaginary parts"


@dataclass(frozen=True, eq=False)
class Complex:
    """The real and the imaginary parts of a tensor, which have one shape."""

    real: Tracer
    imag: Tracer
    stacked: Tracer | None = None  # both parts along a last axis, if they were computed so

    @staticmethod
    def of(real: Tracer, imag: Tracer) -> Complex:
        """Return `real + imag * 1j`, for parts that broadcast together."""
        shape = np.broadcast_shapes(real.shape, imag.shape)
        return Complex(broadcast_to(pw.as_real(real), shape), broadcast_to(pw.as_real(imag), shape))

    @staticmethod
    def from_pairs(x: Tracer) -> Complex:
        """Return the numbers whose two parts lie along the last axis of `x`."""
        if x.shape[-1:] != (2,):
            raise ValueError(f"shape {x.shape} does not end in a real and an imaginary part")
        return Complex(take(x, 0, -1), take(x, 1, -1), x)

    def as_pairs(self) -> Tracer:
        """Return one real tensor with the two parts along a new last axis."""
        return stack([self.real, self.imag], -1) if self.stacked is None else self.stacked

    def map(self, linear: Callable[[Tracer], Tracer]) -> Complex:
        """Apply a real linear function, such as a slice or a sum, to each part."""
        return Complex(linear(self.real), linear(self.imag))

    @property
    def shape(self) -> Shape:
        return self.real.shape


Number = Tracer | Complex  # a tensor of either kind


def as_number(operand: Any, name: str = "") -> Number:
    """Return a traced tensor as it is, and anything else as a real or a complex constant."""
    if isinstance(operand, Tracer | Complex):
        return operand
    if not np.iscomplexobj(operand):
        return Tracer.constant(operand, name)
    return Complex(Tracer.constant(np.real(operand), name), Tracer.constant(np.imag(operand), name))


def as_complex(x: Number) -> Complex:
    return x if isinstance(x, Complex) else Complex(pw.as_real(x), full(x.shape, 0.0))


def map_parts(linear: Callable[[Tracer], Tracer], x: Number) -> Number:
    """Apply a real linear function to a real tensor, or to each part of a complex one."""
    return x.map(linear) if isinstance(x, Complex) else linear(x)


def join(linear: Callable[[list[Tracer]], Tracer], operands: Sequence[Number]) -> Complex:
    """Apply a real linear function of several tensors, such as a concatenation, to each part."""
    numbers = list(map(as_complex, operands))
    return Complex.of(linear([z.real for z in numbers]), linear([z.imag for z in numbers]))


def add(a: Number, b: Number) -> Complex:
    return join(lambda parts: pw.add(*parts), [a, b])


def subtract(a: Number, b: Number) -> Complex:
    return join(lambda parts: pw.subtract(*parts), [a, b])


def where(condition: Tracer, a: Number, b: Number) -> Complex:
    return join(lambda parts: pw.where(condition, *parts), [a, b])


def multiply(a: Number, b: Number, *, product: pw.Pointwise = pw.multiply) -> Number:
    """Return `a * b`, or with `product` another bilinear function, such as a matrix product."""
    if isinstance(a, Tracer):
        return map_parts(lambda part: product(a, part), b)
    if isinstance(b, Tracer):
        return a.map(lambda part: product(part, b))
    return Complex(
        pw.subtract(product(a.real, b.real), product(a.imag, b.imag)),
        pw.add(product(a.real, b.imag), product(a.imag, b.real)),
    )


def divide(a: Number, b: Number) -> Number:
    if isinstance(b, Complex):
        return divide(multiply(a, conjugate(b)), squared_magnitude(b))
    return map_parts(lambda part: pw.divide(part, b), a)


def conjugate(z: Complex) -> Complex:
    return Complex(z.real, pw.negative(z.imag))


def squared_magnitude(z: Complex) -> Tracer:
    return pw.elementwise(lambda a, b: a * a + b * b, z.real, z.imag)


def magnitude(z: Complex) -> Tracer:
    return pw.hypot(z.real, z.imag)


def angle(x: Number) -> Tracer:
    z = as_complex(x)
    return pw.atan2(z.imag, z.real)


def polar(radius: Tracer, phase: Tracer) -> Complex:
    return Complex.of(pw.multiply(radius, pw.cos(phase)), pw.multiply(radius, pw.sin(phase)))


def exp(z: Complex) -> Complex:
    return polar(pw.exp(z.real), z.imag)


def power(z: Number, exponent: Number) -> Number:
    """Return `z ** 2`, and refuse any other exponent."""
    if isinstance(exponent, Tracer) and exponent.is_constant and np.all(exponent.value == 2):
        return multiply(z, z)
    raise Unsupported("takes a power of a complex number", "take its magnitude first")
