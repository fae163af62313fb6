"""Arranges the loops of one stage for a processor, and its tables for those loops."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from ....ir import Stage, Table, Type
from ....ir.affine import extent
from ....ir.domain import gather
from ....ir.expr import element, walk
from .buffers import Buffer
from .dots import with_dots
from .nest import Nest

_MOST_UNROLLED_TERMS = 32
_WIDEST_UNROLLED_WINDOW = 7
_LARGEST_UNROLLED_EXPRESSION = 24
_HOST_LANES = 64
_LANES = {"cortex-m4": 5, "cortex-m0": 3, "rv32imc": 8, "avr": 1}
_FINISHED_TOGETHER = {"cortex-m4": 16, "cortex-m0": 8, "rv32imc": 8}


def tuned(nest: Nest, cpu: str, buffers: Mapping[str, Buffer], most_scratch: float) -> Nest:
    """A plain nest, rearranged with no change to its bits. Dot products are used unless they
    would take more than `most_scratch` bytes."""
    stage = nest.stage
    width = _width(stage, cpu)
    blocked = with_dots(nest, cpu, buffers)
    if blocked and blocked.scratch_bytes <= most_scratch:
        return replace(blocked, lanes=1 if width == 1 else _FINISHED_TOGETHER.get(cpu, 1))
    terms, unrolled, loops = extent(nest.inner), 0, nest.loops
    if cpu == "host":
        if terms <= _MOST_UNROLLED_TERMS:
            unrolled, width = len(nest.inner), 1
    else:
        # Outermost go the axes that tables depend on, so that the lanes share their elements.
        tabled = {axis for node in walk(stage.value) if node.reads_table for axis in node.axes}
        loops = tuple(sorted(loops, key=lambda axis: axis not in tabled))
        if width > 1 and nest.inner and nest.inner[-1].size <= _WIDEST_UNROLLED_WINDOW:
            unrolled = len(nest.inner) if terms <= _WIDEST_UNROLLED_WINDOW else 1
    size = loops[-1].size if loops else 1
    return replace(
        nest, unrolled=unrolled, loops=loops, lanes=math.ceil(size / math.ceil(size / width))
    )


def _width(stage: Stage, cpu: str) -> int:
    """The most lanes that pay: none where loops cost little beside the arithmetic in them."""
    if cpu == "host":
        return _HOST_LANES
    nodes = list(walk(stage.value))
    floats = {node.type for node in nodes} - {Type.INT}
    in_hardware = not floats or (cpu == "cortex-m4" and floats == {Type.FLOAT32})
    return _LANES[cpu] if in_hardware and len(nodes) <= _LARGEST_UNROLLED_EXPRESSION else 1


def with_tables_in_order(nest: Nest, cpu: str) -> Nest:
    """Store each table in the order that the loops visit it, unless that would repeat elements."""
    pixel = [nest.pixel] if nest.pixel else []
    order = [*([nest.row] if nest.row else []), *nest.loops, *pixel, *nest.columns, *nest.inner]
    if nest.loops and not nest.contractions and (cpu == "host" or nest.lanes > 1):
        order.sort(key=lambda axis: axis == nest.loops[-1])  # its elements are read side by side
    packed = {contraction.weight for contraction in nest.contractions}
    reads = dict(nest.reads)
    for node, load in nest.reads.items():
        axes = [axis for axis in order if axis in node.axes]
        table = load.source
        if isinstance(table, Table) and node not in packed and extent(axes) <= table.data.size:
            data = gather(load, table.data[None], axes)[0]
            reads[node] = element(Table(table.name, data, table.type), *axes).load
    return replace(nest, reads=reads)
