"""Computes the passes of an FFT by butterflies, which share most of their additions.

A pass is a weighted sum whose weights are a small DFT's, times a twiddle factor for each term. It
is recognised by those numbers, so a DFT that the user wrote as a matrix gains too. The new stage
computes all the outputs of one butterfly, and selects among them by position. A processor writes
that choice out, and so computes each butterfly once.

`use_butterflies` applies this to floats, and the quantiser applies it to integers on a processor.
Integer hardware keeps the weighted sums, which it can fold onto any number of multipliers.
"""

from __future__ import annotations

import cmath
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..ir import Array, Axis, Expr, Op, Program, Stage, Table, Type
from ..ir.affine import extent
from ..ir.domain import gather
from ..ir.expr import const, element, select_by_position, substitute
from ..ir.match import is_literal, sum_of_products
from .fuse import inline_producers
from .simplify import remove_dead_code

_LARGEST_RADIX = 16
_ROUNDING = 1e-12  # relative differences below this are the rounding of float64
_ZERO = const(0, Type.REAL)


@dataclass(frozen=True)
class Butterfly:
    """A stage's sum as `gain * value`. The second factor of each product is a literal."""

    value: Expr
    gain: float
    radix: int


def use_butterflies(program: Program) -> Program:
    """Replace each sum that is a small DFT with its butterfly, which takes in a window too."""
    readers = Counter([*(name for node in program.nodes for name in node.reads), *program.sinks])
    windows = {s.name: s for s in program.stages() if readers[s.name] == 1 and _is_window(s)}
    changed = program.map_stages(lambda stage: _rewrite_stage(stage, windows))
    is_same = all(a is b for a, b in zip(changed.stages(), program.stages(), strict=True))
    return program if is_same else remove_dead_code(changed)


def has_spectrum(program: Program) -> bool:
    """Return whether the program holds an FFT of more than one pass."""
    return sum(find_butterfly(stage) is not None for stage in program.stages()) > 1


def _is_window(stage: Stage) -> bool:
    """Return whether the stage only multiplies a value by constants."""
    value = stage.value
    is_product = value.op is Op.MUL and any(map(is_literal, value.args))
    return is_product and any(arg.reads_value for arg in value.args)


@dataclass(frozen=True)
class _Number:
    """A complex number as two expressions. Arithmetic leaves out the parts that are zero."""

    real: Expr
    imag: Expr = _ZERO

    def __add__(self, other: _Number) -> _Number:
        return _Number(_add(self.real, other.real), _add(self.imag, other.imag))

    def __sub__(self, other: _Number) -> _Number:
        return self + other * -1

    def __mul__(self, factor: complex) -> _Number:
        a, b, x, y = factor.real, factor.imag, self.real, self.imag
        if abs(abs(a) - abs(b)) < _ROUNDING:  # an eighth of a turn takes two products, not four
            sign = math.copysign(1, a * b)
            return _Number(
                _scale(_add(x, _scale(y, -sign)), a), _scale(_add(y, _scale(x, sign)), a)
            )
        return _Number(_add(_scale(x, a), _scale(y, -b)), _add(_scale(y, a), _scale(x, b)))

    def conjugate(self) -> _Number:
        return _Number(self.real, _scale(self.imag, -1))


def _add(a: Expr, b: Expr) -> Expr:
    """Return `a + b`, with a negated operand subtracted."""
    if a is _ZERO or b is _ZERO:
        return b if a is _ZERO else a
    if b.op is Op.NEG:
        return -(a.args[0] + b.args[0]) if a.op is Op.NEG else a - b.args[0]
    return b - a.args[0] if a.op is Op.NEG else a + b


def _scale(x: Expr, factor: float) -> Expr:
    """Return `x * factor`, with no product for 0, 1 or -1, and with any minus sign outermost."""
    if x is _ZERO or abs(factor) < _ROUNDING:
        return _ZERO
    if x.op is Op.NEG:
        return _scale(x.args[0], -factor)
    product = x if abs(abs(factor) - 1) < _ROUNDING else x * abs(factor)
    return product if factor > 0 else -product


def _dft(x: Sequence[_Number]) -> list[_Number]:
    """Return the DFT of a few numbers. For real ones, the upper bins mirror the lower."""
    n, is_real = len(x), all(z.imag is _ZERO for z in x)
    bins: dict[int, _Number] = {}
    if n % 2 == 0:
        even, odd = _dft(x[::2]), _dft(x[1::2])
        for k in range(n // 4 + 1 if is_real else n // 2):
            turned = odd[k] * cmath.exp(-2j * math.pi * k / n)
            bins[k], bins[k + n // 2] = even[k] + turned, even[k] - turned
    else:
        # Terms `j` and `n - j` have the same cosine and opposite sines, as do bins `k` and `n - k`.
        for k in range(n // 2 + 1):
            cosines, sines = x[0], _Number(_ZERO)
            for j in range(1, n // 2 + 1):
                cosines += (x[j] + x[n - j]) * math.cos(2 * math.pi * j * k / n)
                sines += (x[j] - x[n - j]) * math.sin(2 * math.pi * j * k / n)
            bins[k], bins[-k % n] = cosines - sines * 1j, cosines + sines * 1j
    return [bins[k] if k in bins else bins[n - k].conjugate() for k in range(n)]


def _factor(weights: Array) -> tuple[Array, Array] | None:
    """Factor `(groups, rows, terms, parts)` into twiddle factors and a choice of a DFT's bins.

    Return `twiddles[group, term]` and `gains[row, bin]`, such that each row gives the real part of
    `gains[row] @ dft(twiddles[group] * operands)`. Return None unless each row needs only one bin.
    """
    radix = weights.shape[2]
    if weights.shape[3] == 1:
        twiddles, bins = np.ones((1, radix), complex), np.arange(radix)
        # A real operand's upper bins mirror the lower ones, which therefore count twice.
        gains = np.fft.ifft(weights[..., 0]) * np.where(2 * bins % radix, 2 * (2 * bins < radix), 1)
    else:
        rotations = weights[..., 0] - 1j * weights[..., 1]
        if not rotations.all() or np.ptp(np.abs(rotations)) > _ROUNDING * np.abs(rotations).max():
            return None
        twiddles = rotations[:, 0] / rotations[:, 0, :1]
        gains = np.fft.ifft(rotations / twiddles[:, None])
    least = _ROUNDING * np.abs(gains).max()
    if np.abs(gains - gains[0]).max() > least or (np.abs(gains[0]) > least).sum(1).max() != 1:
        return None
    return twiddles, np.where(np.abs(gains[0]) > least, gains[0], 0)


def _rewrite_stage(stage: Stage, windows: dict[str, Stage]) -> Stage:
    """Return the stage with a butterfly for its sum, or as it is if that is no small DFT."""
    found = find_butterfly(stage)
    if found is None:
        return stage
    value = found.value if abs(found.gain - 1) < _ROUNDING else found.value * found.gain
    stage = replace(stage.replace_nodes({stage.reductions[0]: value}), reduce_axes=())
    inlined = inline_producers(stage, windows.get)
    return inlined if windows.keys().isdisjoint(inlined.reads) else stage


def find_butterfly(stage: Stage) -> Butterfly | None:
    """Return the butterfly that computes the stage's one sum, if that is a small DFT."""
    sizes = [axis.size for axis in stage.reduce_axes]
    if len(stage.reductions) != 1 or sizes[0] > _LARGEST_RADIX or sizes[1:] not in ([], [2]):
        return None
    factors = sum_of_products(stage.reductions[0], Type.REAL, lambda factor: factor.reads_table)
    if factors is None or not factors[1].reads_value:
        return None
    weight, operand = factors
    groups = [axis for axis in stage.axes if axis in weight.axes & operand.axes]
    rows = [axis for axis in stage.axes if axis in weight.axes - operand.axes]
    table, axes = weight.load.source, [*groups, *rows, *stage.reduce_axes]
    assert isinstance(table, Table)
    if not 1 < extent(rows) <= 2 * sizes[0] or not weight.axes.issuperset(axes):
        return None
    weights = gather(weight.load, table.data[None], axes)[0]
    factored = _factor(weights.reshape(extent(groups), extent(rows), sizes[0], -1))
    if factored is None:
        return None
    twiddles, gains = factored

    terms = []
    for j in range(sizes[0]):
        points = [(j, 0), (j, 1)] if sizes[1:] else [(j,)]
        parts = (substitute(operand, dict(zip(stage.reduce_axes, p, strict=True))) for p in points)
        terms.append(_Number(*parts))
    terms[1:] = _twiddle(terms[1:], twiddles[:, 1:], table.name.removesuffix(".weight"), groups)
    bins = _dft(terms)
    outputs, largest = [], float(np.abs(gains).max())
    for gain in gains / largest:
        k = int(np.abs(gain).argmax())
        output = (bins[k] * complex(gain[k])).real
        if output.op is Op.NEG and output.args[0].op is Op.SUB:
            output = output.args[0].with_args(output.args[0].args[::-1])
        outputs.append(output)
    return Butterfly(_select_row(rows, outputs), largest, sizes[0])


def _twiddle(
    terms: Sequence[_Number], factors: Array, name: str, groups: Sequence[Axis]
) -> list[_Number]:
    """Multiply each term by its column of `factors`, which has a row for each point of `groups`."""
    if np.abs(factors - factors[0]).max() < _ROUNDING:
        return [z * complex(factor) for z, factor in zip(terms, factors[0], strict=True)]
    shape = (*(axis.size for axis in groups), len(terms), 2)
    data = np.stack([factors.real, factors.imag], -1).reshape(shape)
    table, turned = Table(f"{name}.twiddles", data, Type.REAL), []
    for j, z in enumerate(terms):
        cos, sin = (element(table, *groups, j, part) for part in range(2))
        turned.append(_Number(z.real * cos - z.imag * sin, z.real * sin + z.imag * cos))
    return turned


def _select_row(rows: Sequence[Axis], outputs: Sequence[Expr]) -> Expr:
    """Return the output at the row-major position of the axes `rows`."""
    if not rows:
        return outputs[0]
    each = extent(rows[1:])
    parts = [_select_row(rows[1:], outputs[i : i + each]) for i in range(0, len(outputs), each)]
    return select_by_position(rows[0], range(1, rows[0].size + 1), parts)
