"""A formula for each element of a stage, put together from arrays of text."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...errors import Error
from ...ir import Array, Expr, Op, Shape, Stage, Table, Type
from ...ir.domain import gather
from ...ir.evaluate import node_values
from ...ir.expr import is_reduction
from .intermediates import static_nodes
from .notation import ATOM, LOOSE, SIGN, Form, Gap, numerals, spell

_PIECES_AT_ONCE = 1 << 20  # bounds the memory that joining takes


@dataclass(frozen=True)
class Series:
    """How a reduction is written out term by term."""

    opening: str
    separator: str
    closing: str = ""
    binds: int = ATOM  # the precedence of the result
    needs: int = LOOSE  # the least precedence that a term may have without brackets
    separator_first: bool = False  # whether the separator also comes before the first term


@dataclass(frozen=True)
class Dialect:
    """A syntax for scalar formulas: how it writes operations, reductions and numbers."""

    name: str
    form: Callable[[Expr], Form | None]  # None for an operation that it lacks
    series: Mapping[Op, Series]
    negative: str = "(-{})"  # a negative number where a sign would be misread
    specials: Mapping[str, str] | None = None  # in place of inf, -inf and nan
    float32: bool = False  # whether its readers know the format, and round short spellings to it


def element_names(prefix: str, count: int) -> Array:
    """Return the names `prefix_1` to `prefix_count`, as an array."""
    return np.array([f"{prefix}_{n + 1}" for n in range(count)], object)


def element_formulas(stage: Stage, dialect: Dialect, names: Mapping[str, Array]) -> list[str]:
    """Return the formula of each element of a stage, in row-major order.

    `names` gives the text for each element of each value that the stage reads.
    """
    writer = _Writer(stage, dialect, names)
    return _join(list(writer.pieces(stage.value, LOOSE)), writer.outer, len(stage.axes))


class _Writer:
    """The writer of all a stage's formulas at once, on arrays of text over the stage's domain."""

    def __init__(self, stage: Stage, dialect: Dialect, names: Mapping[str, Array]) -> None:
        self.stage, self.dialect, self.names = stage, dialect, names
        self.known = static_nodes(stage.value)
        self.outer = stage.shape + (1,) * len(stage.reduce_axes)

    def pieces(self, root: Expr, needs: int) -> Iterator[Array]:
        """Yield an expression's text from left to right, as arrays that broadcast to the domain.

        Both sides of a fixed choice are yielded, each with empty text where it is not `shown`.
        """
        stack = [(spell(root, self.form, needs), np.array(True))]
        while stack:
            parts, shown = stack[-1]
            part = next(parts, None)
            if part is None:
                stack.pop()
            elif isinstance(part, Gap) and self.is_fixed_choice(part.node):
                condition, chosen, otherwise = part.node.args
                taken = self.values(condition) != 0
                stack.append((spell(otherwise, self.form, part.needs), shown & ~taken))
                stack.append((spell(chosen, self.form, part.needs), shown & taken))
            elif shown.any():
                text = np.array(part, object) if isinstance(part, str) else self.gap_texts(part)
                yield text if shown.all() else np.where(shown, text, np.array("", object))

    def is_fixed_choice(self, node: Expr) -> bool:
        """Return whether a node selects by position, so that an element needs only its own side."""
        return node.op is Op.SELECT and node.args[0] in self.known and node not in self.known

    def form(self, node: Expr) -> Form | None:
        """Return how the dialect writes a node, or None if its text differs between elements."""
        if not node.args or node in self.known or is_reduction(node) or self.is_fixed_choice(node):
            return None
        if form := self.dialect.form(node):
            return form
        raise Error(
            f"{self.stage.layer} needs {node.op.value!r}, which {self.dialect.name} formulas lack",
            "use --syntax plain or --syntax scalar",
        )

    def values(self, node: Expr) -> Array:
        """Evaluate a node that reads no input, at each point of the domain."""
        return node_values(replace(self.stage, value=node), {})[node][0, ...]

    def gap_texts(self, gap: Gap) -> Array:
        """Return the text of a load, a reduction or a known number, at each point of the domain."""
        node = gap.node
        if node.op is Op.LOAD:
            return self.load_texts(node, gap.needs)
        if is_reduction(node) and node not in self.known:
            return self.series(node, gap.needs)
        return self.numbers(self.values(node), node.type, gap.needs)

    def numbers(self, values: Array, type: Type, needs: int) -> Array:
        """Return numbers as text. A negative one is wrapped if it `needs` to bind tighter than a
        sign.
        """
        if type is not Type.INT:
            values, type = values.astype(float), type if self.dialect.float32 else Type.REAL
        texts = numerals(values, type)
        if self.dialect.specials and type is not Type.INT and not np.isfinite(values).all():
            texts = [self.dialect.specials.get(text, text) for text in texts]
        if needs > SIGN:
            texts = [self.negative(text) if text[0] == "-" else text for text in texts]
        return np.array(texts, object).reshape(values.shape)

    def negative(self, text: str) -> str:
        return "(-0.0)" if text == "-0.0" else self.dialect.negative.format(text[1:])

    def load_texts(self, node: Expr, needs: int) -> Array:
        """Return the name or the number that a load reads, at each point of the domain.

        `needs` is the least precedence that the text may have without brackets.
        """
        source = node.load.source
        if isinstance(source, Table):
            texts = self.numbers(source.data, node.type, needs)
        else:
            texts = self.names[source]
        fill = self.numbers(np.array(node.load.fill), node.type, needs).item()
        return gather(replace(node.load, fill=fill), texts[None], self.stage.domain)[0, ...]

    def series(self, node: Expr, needs: int) -> Array:
        """Return a reduction with all its terms written out, for each output element."""
        series, (term,), rank = self.dialect.series[node.op], node.args, len(self.stage.axes)
        shape = tuple(axis.size for axis in self.stage.domain)
        if math.prod(shape[rank:]) == 1 and not series.separator_first:
            series = Series("(", "", ")")
        pieces = list(self.pieces(term, series.needs))
        identity = {Op.LARGEST: -math.inf, Op.SMALLEST: math.inf}.get(node.op)
        if term.op is Op.LOAD and term.load.fill == identity:
            padding = self.numbers(np.array(identity), term.type, series.needs).item()
            pieces = [_replace_padding(padding, np.broadcast_to(pieces[0], shape), rank)]
        texts = _join([np.array(series.separator, object), *pieces], shape, rank)
        skipped = 0 if series.separator_first else len(series.separator)
        opening, closing = series.opening, series.closing
        if series.binds < needs:
            opening, closing = f"({opening}", f"{closing})"
        texts = [f"{opening}{text[skipped:]}{closing}" for text in texts]
        return np.array(texts, object).reshape(self.outer)


def _replace_padding(padding: str, terms: Array, rank: int) -> Array:
    """Replace a pooling's infinite padding by a real term, which any dialect can write."""
    rows = terms.reshape(math.prod(terms.shape[:rank]), -1)
    real = rows != padding
    first = np.take_along_axis(rows, real.argmax(1)[:, None], 1)
    return np.where(real, rows, first).reshape(terms.shape)


def _join(pieces: Sequence[Array], shape: Shape, rank: int) -> list[str]:
    """Concatenate the pieces into one text for each point of the first `rank` dimensions.

    A text runs through the remaining dimensions in row-major order, with every piece at each point.
    """
    size = math.prod(shape)
    merged = [pieces[0]]
    for piece in pieces[1:]:
        # Small arrays are cheaper to join before they are broadcast.
        if 4 * np.broadcast(merged[-1], piece).size <= size:
            merged[-1] = np.asarray(np.add(merged[-1], piece, dtype=object), object)
        else:
            merged.append(piece)
    if not rank:
        shape, rank = (1, *shape), 1
    row = math.prod(shape[rank:]) * len(merged)
    step = max(_PIECES_AT_ONCE * shape[0] // (size * len(merged)), 1)
    texts: list[str] = []
    for start in range(0, shape[0], step):
        block = np.stack([np.broadcast_to(x, shape)[start : start + step] for x in merged], -1)
        texts += map("".join, block.reshape(-1, row).tolist())
    return texts
