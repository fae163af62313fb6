"""Sums, extremes and matrix products."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from functools import partial

import numpy as np

from ...ir import Affine, Axis, Expr, Op
from ...ir.expr import apply, index, select
from ..tracer import Tracer, axes_for, compute
from . import pointwise
from .movement import splice

# The axes to reduce, where None is all of them. With `keep`, they stay with a length of 1.
Dimensions = int | Sequence[int] | None
Labels = Sequence[str]  # a name for each axis


def reduction(op: Op, term: Expr) -> Expr:
    """Return the expression that reduces `term` over its stage's reduction axes."""
    return Expr(op, term.type, (term,))


def _reduced_axes(x: Tracer, dimensions: Dimensions) -> list[int]:
    """Return the axes to reduce, in order and counted from the start."""
    if dimensions is None or not x.ndim:
        return list(range(x.ndim))
    return sorted({x.axis(d) for d in np.atleast_1d(dimensions)})


def reduce(
    op: Op, x: Tracer, dimensions: Dimensions = None, keep: bool = False, role: str = ""
) -> Tracer:
    """Reduce `x` over some dimensions by SUM, PRODUCT, LARGEST or SMALLEST."""
    chosen, axes = _reduced_axes(x, dimensions), axes_for(x.shape)
    kept = [axis for d, axis in enumerate(axes) if d not in chosen]
    dtype = x.dtype if op in (Op.LARGEST, Op.SMALLEST) else None
    over = [axes[d] for d in chosen]
    result = compute(kept, reduction(op, x.at(*axes)), over, dtype=dtype, role=role)
    padded = [1 if d in chosen else size for d, size in enumerate(x.shape)]
    return result.reshape(padded) if keep else result


total = partial(reduce, Op.SUM)
product = partial(reduce, Op.PRODUCT)
largest = partial(reduce, Op.LARGEST)
smallest = partial(reduce, Op.SMALLEST)


def _count(x: Tracer, dimensions: Dimensions) -> int:
    """Return how many elements are reduced into each result."""
    return math.prod(x.shape[d] for d in _reduced_axes(x, dimensions))


def mean(x: Tracer, dimensions: Dimensions = None, keep: bool = False, role: str = "") -> Tracer:
    return pointwise.divide(total(x, dimensions, keep, role), _count(x, dimensions))


def variance(
    x: Tracer, dimensions: Dimensions = None, keep: bool = False, correction: float = 0
) -> Tracer:
    """Return the sum of squared deviations from the mean, over their count less `correction`."""
    centred = pointwise.subtract(x, mean(x, dimensions, True, "mean"))
    squares = total(pointwise.square(centred), dimensions, keep, "variance")
    return pointwise.divide(squares, _count(x, dimensions) - correction)


def norm(x: Tracer, dimensions: Dimensions = None, keep: bool = False, order: float = 2) -> Tracer:
    """Return the vector p-norm over the dimensions. Order 0 counts the non-zero elements."""
    if math.isinf(order):
        return (largest if order > 0 else smallest)(pointwise.absolute(x), dimensions, keep)
    if order == 0:
        return pointwise.as_real(total(pointwise.not_equal(x, 0), dimensions, keep))
    powers = pointwise.power(x if order == 2 else pointwise.absolute(x), float(order))
    return pointwise.power(total(powers, dimensions, keep), 1 / order)


def any_true(x: Tracer, dimensions: Dimensions = None, keep: bool = False) -> Tracer:
    return largest(pointwise.cast(x, bool), dimensions, keep)


def all_true(x: Tracer, dimensions: Dimensions = None, keep: bool = False) -> Tracer:
    return smallest(pointwise.cast(x, bool), dimensions, keep)


def arg_extreme(
    op: Op, x: Tracer, axis: int | None = None, keep: bool = False, last: bool = False
) -> Tracer:
    """Return the argmax for LARGEST, or the argmin for SMALLEST. With no axis, flatten first.

    One stage finds the extreme, and a second the first position that reaches it, or the `last`.
    """
    if axis is None or not x.ndim:
        found = arg_extreme(op, x.reshape(-1), 0, last=last)
        return found.reshape([1] * x.ndim) if keep else found
    axis, axes = x.axis(axis), axes_for(x.shape)
    kept = splice(axes, axis)
    best, element = reduce(op, x, [axis], role="best").at(*kept), x.at(*axes)
    reached = apply(Op.LE, best, element) if op is Op.LARGEST else apply(Op.LE, element, best)
    term = select(reached, index(axes[axis]), 0 if last else x.shape[axis] - 1)
    found = compute(kept, reduction(Op.LARGEST if last else Op.SMALLEST, term), [axes[axis]])
    return found.reshape(splice(x.shape, axis, 1)) if keep else found


def cumulate(
    op: Op, x: Tracer, axis: int, reverse: bool = False, exclusive: bool = False
) -> Tracer:
    """Return the cumulative SUM or PRODUCT along an axis.

    Each result reduces a window as long as the axis, padded with the identity. The window runs back
    from the element, or forward if `reverse`, and leaves the element out if `exclusive`.
    """
    axis, axes = x.axis(axis), axes_for(x.shape)
    k = Axis("k", x.shape[axis])
    position = (Affine.of(k) + int(exclusive)) * (1 if reverse else -1) + axes[axis]
    term = x.at(*splice(axes, axis, position), fill=int(op is Op.PRODUCT))
    return compute(axes, reduction(op, term), [k])


argmax, argmin = partial(arg_extreme, Op.LARGEST), partial(arg_extreme, Op.SMALLEST)
cumsum, cumprod = partial(cumulate, Op.SUM), partial(cumulate, Op.PRODUCT)


def contract(
    operands: Sequence[Tracer], labels: Sequence[Labels], result: Labels, role: str = ""
) -> Tracer:
    """Multiply one or two operands, and sum over the labels that the result lacks.

    `labels` names the axes of each operand, as in `einsum`. An axis of length 1 broadcasts.
    """
    operands = pointwise.promote(*operands)
    sizes: dict[str, int] = {}
    for operand, names in zip(operands, labels, strict=True):
        for name, size in zip(names, operand.shape, strict=True):
            if size != 1 and sizes.get(name, 1) not in (1, size):
                raise ValueError(f"cannot multiply shapes {[x.shape for x in operands]}")
            sizes[name] = sizes.get(name, 1) if size == 1 else size
    axes = {name: Axis(name, size) for name, size in sizes.items()}
    # A constant goes first, so that a product reads as weight times value.
    pairs = sorted(zip(operands, labels, strict=True), key=lambda pair: not pair[0].is_constant)
    factors = [x.broadcast_at([axes[name] for name in names]) for x, names in pairs]
    term = factors[0] * factors[1] if len(factors) > 1 else factors[0]
    over = [axis for name, axis in axes.items() if name not in result]
    value = reduction(Op.SUM, term) if over else term
    return compute([axes[name] for name in result], value, over, role=role)


def matmul(a: Tracer, b: Tracer, role: str = "") -> Tracer:
    """Return NumPy's `a @ b`, with its rules for vectors and for batch axes."""
    inner = b.shape[-2:-1] if b.ndim > 1 else b.shape
    if not inner or a.shape[-1:] != inner:
        raise ValueError(f"cannot multiply shapes {a.shape} and {b.shape}")
    depth = max(a.ndim, b.ndim, 2) - 2
    batch = ["n", "h"][-depth:] if 0 < depth <= 2 else [f"n{d}" for d in range(depth)]
    row, column = ["t"] if a.ndim > 1 else [], ["o"] if b.ndim > 1 else []
    labels = [[*batch, *row, "i"][-a.ndim :], [*batch, "i", *column][-b.ndim :]]
    return contract([a, b], labels, batch + row + column, role)


def linear(x: Tracer, weight: Tracer, bias: Tracer | None = None, role: str = "") -> Tracer:
    """Return the dense layer `x @ weight.T + bias`."""
    return pointwise.add_bias(matmul(x, weight.T, role), bias)


def einsum(equation: str, operands: Sequence[Tracer]) -> Tracer:
    """Return NumPy's `einsum`, contracting the operands two at a time from the left."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    letters = sorted(set(left) - set(",."))
    if len(terms) != len(operands) or not set(letters) <= set(string.ascii_letters):
        raise ValueError(f"{equation!r} does not describe {len(operands)} operands")
    if not arrow:
        right = "..." + "".join(letter for letter in letters if left.count(letter) == 1)
    spare = [x.ndim - len(term.replace("...", "")) for x, term in zip(operands, terms, strict=True)]

    def expand(term: str, count: int) -> list[str]:
        """Return a term's labels, with `count` for an ellipsis and "aa" for a capital "A"."""
        before, dots, after = term.partition("...")
        batch = [f"n{d}" for d in range(count)][::-1] if dots else []
        names = [c if c.islower() else c.lower() * 2 for c in before + after]
        return names[: len(before)] + batch + names[len(before) :]

    labels, result = list(map(expand, terms, spare)), expand(right, max(spare))
    pending = list(operands)
    while len(pending) > 2:
        needed = set(result).union(*labels[2:])
        kept = [name for name in dict.fromkeys(labels[0] + labels[1]) if name in needed]
        pending[:2], labels[:2] = [contract(pending[:2], labels[:2], kept)], [kept]
    return contract(pending, labels, result)
