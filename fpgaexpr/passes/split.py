"""Splitting an axis in two, or a stage in two, with no change to any value."""

from __future__ import annotations

from dataclasses import replace

from ..ir import Affine, Axis, Expr, Load, Program, Stage, Type
from ..ir.affine import Binding
from ..ir.expr import is_reduction, load, substitute, walk
from ..ir.names import Namer


def split_axis(stage: Stage, axis: Axis, inner: Axis) -> tuple[Stage, Binding]:
    """Replace an axis with an outer one and `inner`, keeping the row-major order.

    Return the new stage, and the binding of the old axis to the new two.
    """
    outer = Axis(axis.name, axis.size // inner.size)
    binding = {axis: Affine.of(outer) * inner.size + inner}
    axes, reduce_axes = (
        tuple(part for each in group for part in ((outer, inner) if each == axis else (each,)))
        for group in (stage.axes, stage.reduce_axes)
    )
    value = substitute(stage.value, binding)
    return replace(stage, axes=axes, reduce_axes=reduce_axes, value=value), binding


def straddling_axis(index: Affine, boundary: int) -> tuple[Axis, int] | None:
    """Return an axis that carries the index across multiples of `boundary`, and its inner size.

    Once it is split there, the outer axis moves only `index // boundary`, and the inner one only
    the remainder.
    """
    for axis, step in index.terms:
        inner, left_over = divmod(boundary, abs(step))
        if not left_over and 1 < inner < axis.size and axis.size % inner == 0:
            return axis, inner
    return None


def isolate_reductions(program: Program) -> Program:
    """Split each stage that both reduces and, outside its reductions, reads another value.

    Also split one that does anything after a float reduction, which would take many large
    operators.
    """
    namer = Namer(program.names())
    return program.map_stages(lambda stage: _isolate(stage, namer))


def _isolate(stage: Stage, namer: Namer) -> list[Stage]:
    """Return a stage for each reducing part of this one, then the stage that combines them.

    `reducing` collects the nodes that depend on a reduction, and `reading` those that must come
    later.
    """
    reading: set[Expr] = set()
    reducing: set[Expr] = set()
    for node in walk(stage.value, stop=is_reduction):
        if is_reduction(node) or reducing.intersection(node.args):
            reducing.add(node)
        after_floats = any(is_reduction(arg) and arg.type is not Type.INT for arg in node.args)
        if not is_reduction(node) and (
            node.reads_value or after_floats or reading.intersection(node.args)
        ):
            reading.add(node)
    if not reading or not reducing:
        return [stage]
    parts = {
        part: replace(stage, name=namer.derived(stage.name, "sum"), value=part)
        for part in walk(stage.value, stop=lambda node: node not in reading)
        if part in reducing and part not in reading
    }
    loads = {
        part: load(Load.of(earlier.name, stage.shape, stage.axes), part.type)
        for part, earlier in parts.items()
    }
    return [*parts.values(), replace(stage.replace_nodes(loads), reduce_axes=())]
