"""A stage whose sums go to dot products: gather if need be, multiply, then finish each element."""

from __future__ import annotations

from dataclasses import replace

from ....ir import Affine, Axis, Expr, Table
from ....ir.affine import Binding, row_major
from ..plan.nest import Contraction, Dot
from ..plan.tiles import VECTOR_BYTES
from .dot import dot_product
from .expressions import Code
from .stages import NO_AXIS, StageWriter
from .text import plus

_COPIES_UNROLLED = 16


class TileWriter(StageWriter):
    def body(self) -> None:
        nest, pixel = self.nest, self.nest.pixel or NO_AXIS
        for binding, lane in self.strips([*nest.loops, pixel], nest.contractions[0].dot.pixels):
            self._tile(pixel, Affine.of(binding[pixel]).substitute({lane: 0}), lane.size)

    def _tile(self, pixel: Axis, first: Affine, tall: int) -> None:
        sums: dict[Expr, tuple[str, Dot]] = {}
        for i, contraction in enumerate(self.nest.contractions):
            dot = contraction.dot
            if tall < dot.pixels:
                dot = replace(dot, pixels=tall, calls=dot.calls * dot.pixels // pixel.size)
            sums[contraction.node] = f"sums{i}", dot
            if contraction.patched:
                operand = f"patch{i}"
                for p in range(tall):
                    self._gather(contraction, operand, p * dot.terms, {pixel: first + p})
            else:
                operand = self._corner(contraction, {pixel: first})
            arguments = [operand, self._weights(contraction), f"sums{i}"]
            self.text.invoke(dot_product(self.unit, dot), arguments)

        def finish(p: Affine, binding: Binding) -> None:
            known, column = {}, row_major(self.nest.columns).substitute(binding)
            for node, (array, dot) in sums.items():
                by_pixel, by_column = dot.sum_strides
                position = self.affine(p * by_pixel + column * by_column)
                known[node] = Code(f"{array}[{position}]", dot.sum)
            self.finish({**binding, pixel: first + p}, known)

        each = Axis("#pixel", tall)
        if self.unit.cpu == "host" or self.nest.lanes == 1:
            with self.loops([each, *self.nest.columns]):
                finish(Affine.of(each), {})
            return
        # With the pixels innermost, a column's bias and scale are loaded once for all of them.
        for binding, lane in self.strips(self.nest.columns, max(self.nest.lanes // tall, 1)):
            with self.across(lane), self.across(each):
                finish(Affine.of(each), binding)

    def _corner(self, contraction: Contraction, binding: Binding, more: Affine | int = 0) -> str:
        """A pointer to the operand's first term."""
        load = self.nest.reads[contraction.operand]
        address = load.address.substitute({**binding, **dict.fromkeys(contraction.order, 0)})
        return plus(str(load.source), self.affine(address + more))

    def _weights(self, contraction: Contraction) -> str:
        nest, source = self.nest, contraction.weight.load.source
        assert isinstance(source, Table)
        outer = [*([nest.row] if nest.row else []), *nest.loops]
        groups = [axis for axis in outer if axis in contraction.weight.axes]
        data = contraction.weights(groups, nest.columns)
        alignment = VECTOR_BYTES if self.unit.cpu == "host" else 4
        table = Table(source.name, data, source.type)
        symbol = self.unit.packed(table, contraction.dot.kernel.weight, alignment)
        return plus(symbol, self.affine(row_major(groups) * data.shape[1]))

    def _gather(self, contraction: Contraction, patch: str, start: int, binding: Binding) -> None:
        dot, order = contraction.dot, contraction.order
        if contraction.runs:
            self._widen(contraction, patch, start, binding)
        else:
            for inner, lane in self.strips(order, 1 if self.nest.lanes == 1 else _COPIES_UNROLLED):
                with self.across(lane):
                    value = self.print(contraction.operand, {**binding, **inner})
                    position = self.affine(row_major(order).substitute(inner) + start)
                    stored = self.printer.cast(value, dot.operand)
                    self.text.line(f"{patch}[{position}] = {stored.text};")
        for spare in range(row_major(order).high + 1, dot.terms):
            self.text.line(f"{patch}[{start + spare}] = 0;")

    def _widen(self, contraction: Contraction, patch: str, start: int, binding: Binding) -> None:
        *outer, (run, _) = contraction.runs
        axes = [Axis(f"#run{depth}", size) for depth, (size, _) in enumerate(outer)]
        source = sum((Affine.of(a) * s for a, (_, s) in zip(axes, outer, strict=True)), Affine())
        target, word = row_major(axes) * run + start, Axis("#word", run // 4)
        stored = self.plan.buffers[str(contraction.operand.load.source)].scalar
        widen = self.unit.helper("widen", stored)
        small = row_major(axes).high < _COPIES_UNROLLED and run < _COPIES_UNROLLED
        with self.loops(axes, self.unit.helper("unroll") if small else ""):
            for inner, lane in self.strips([word], _COPIES_UNROLLED):
                offset = Affine.of(inner[word]) * 4
                with self.across(lane):
                    to = plus(patch, self.affine(target + offset))
                    self.text.line(
                        f"{widen}({to}, {self._corner(contraction, binding, source + offset)});"
                    )
            for last in range(run // 4 * 4, run):
                at = self._corner(contraction, binding, source + last)
                self.text.line(f"{patch}[{self.affine(target + last)}] = *({at});")
