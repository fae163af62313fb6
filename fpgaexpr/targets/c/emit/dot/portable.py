"""A dot product in standard C, and one on the vector types of GCC and Clang."""

from __future__ import annotations

from itertools import product

from .....ir import Affine, Axis
from ...plan.kernels import VECTOR_BYTES
from ...plan.nest import Dot, loop_axes
from ..indices import affine_text
from ..text import Text
from ..unit import TranslationUnit


def portable_loops(unit: TranslationUnit, dot: Dot, text: Text) -> None:
    """Print a dot product's body in standard C, for weights packed as its kernel packs them."""
    kernel, total = dot.kernel, unit.type_name(dot.sum)
    depth = kernel.depth
    terms, offset = loop_axes(dot.kernel_steps, "k")
    block, pixel = Axis("block", dot.blocks), Axis("pixel", dot.pixels)
    part, together = Axis("part", depth), 2 if kernel.paired else 1
    lane = Axis("lane", dot.lanes // together)
    x = _at("x", offset + Affine.of(pixel) * dot.pixel_stride + part)
    w = _at("w", Affine.of(lane) * depth + part)
    first = Affine.of(pixel) * dot.lanes + Affine.of(lane) * together
    unrolls = kernel.routine == "portable" and not unit.cpu.vectorises
    unroll = unit.helper("unroll") if unrolls else ""
    with text.loops(_counts(block)):
        text.line(f"{total} acc[{dot.pixels * dot.lanes}] = {{0}};")
        with text.loops(_counts(*terms)):
            with text.loops(_counts(part, pixel, lane), unroll):
                if kernel.paired:
                    text.line(f"const int32_t both = {w}, low = ((both & 255) ^ 128) - 128;")
                    text.line(f"{_at('acc', first)} += {x} * low;")
                    text.line(f"{_at('acc', first + 1)} += {x} * ((both - low) / 256);")
                else:
                    cast = f"({total})" if dot.sum.limits else ""
                    text.line(f"{_at('acc', first)} += {cast}{x} * {cast}{w};")
            text.line(f"w += {lane.size * depth};")
        lane = Axis("lane", dot.lanes)
        by_pixel, by_column = dot.sum_strides
        column = Affine.of(block) * dot.lanes + lane
        with text.loops(_counts(pixel, lane), unroll):
            place = _at("sums", Affine.of(pixel) * by_pixel + column * by_column)
            text.line(f"{place} = {_at('acc', Affine.of(pixel) * dot.lanes + lane)};")


def vector_loops(unit: TranslationUnit, dot: Dot, text: Text) -> None:
    """Print a dot product's body on the vector types of GCC and Clang.

    Columns come in groups as wide as the widest vector. A narrower one takes several passes.
    """
    scalar, size, bytes_ = unit.type_name(dot.sum), dot.sum.size, unit.helper("vector")
    width = VECTOR_BYTES // size
    groups, pixels = range(dot.lanes // width), range(dot.pixels)
    terms, offset = loop_axes(dot.steps, "k")
    attributes = f"vector_size({bytes_}), aligned({size}), may_alias"
    text.line(f"typedef {scalar} vector __attribute__(({attributes}));")
    passes = f"for (int part = 0; part < {width}; part += {bytes_} / {size})"
    with text.block(f"for (int block = 0; block < {dot.blocks}; block++)"), text.block(passes):
        text.line(f"const {scalar} *weights = w + {dot.terms * dot.lanes} * block + part;")
        text.line(f"{scalar} *const totals = sums + {dot.lanes} * block + part;")
        for p in pixels:
            text.line(f"vector {', '.join(f'acc{p}_{g} = {{0}}' for g in groups)};")
        with text.loops(_counts(*terms)):
            for g in groups:
                text.line(f"const vector w{g} = *(const vector *)(weights + {g * width});")
            for p, g in product(pixels, groups):
                text.line(f"acc{p}_{g} += w{g} * {_at('x', offset + p * dot.pixel_stride)};")
            text.line(f"weights += {dot.lanes};")
        for p, g in product(pixels, groups):
            text.line(f"*(vector *)(totals + {p * dot.sum_strides[0] + g * width}) = acc{p}_{g};")


def _counts(*axes: Axis) -> list[tuple[str, int]]:
    return [(axis.name, axis.size) for axis in axes]


def _at(array: str, position: Affine) -> str:
    return f"{array}[{affine_text(position, lambda axis: axis.name)}]"
