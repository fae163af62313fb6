"""From a lowered program and a requested speed to a scheduled design."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from ..floats import with_functions
from ..ir import Array, Program, Type
from ..ir.intervals import Interval, declared
from ..mode import Infeasible, Mode
from ..passes.interleave import partial_sums
from ..passes.layout import Layout, Order, channels_last
from ..passes.merge import merge_reduction_axes
from ..passes.ports import clamp_inputs, with_one_nan
from ..passes.split import isolate_reductions
from .netlist.graph import Technology, full_range
from .schedule.dataflow import dataflow
from .schedule.folded import Folded
from .schedule.rates import Rates, size_buffers
from .schedule.search import fold_to_interval
from .schedule.unrolled import Unrolled, unroll


@dataclass(frozen=True, eq=False)
class HardwarePlan:
    program: Program
    design: Unrolled | Folded
    rates: Rates
    orders: Mapping[str, Order]  # in which the elements of each value travel

    @property
    def interval(self) -> int:
        return self.rates.interval


def schedule_hardware(program: Program, mode: Mode) -> HardwarePlan | Infeasible:
    """Schedule a quantised program. Where folding cannot reach the interval, it is unrolled."""
    technology = Technology(mode.dsp, mode.logic_depth, splits_memories=mode.device.lut_inputs >= 6)
    if not mode.is_unrolled:
        layout = streaming(program)
        found = fold_to_interval(dataflow(layout.program, technology), mode)
        if not isinstance(found, Infeasible):
            design, interval = found
            return HardwarePlan(
                program, design, size_buffers(design.actors, interval), layout.orders
            )
        if not mode.at_interval(1).is_unrolled:
            return found
    clamped = _at_the_ports(program, lambda limits: _carried(limits.lows, limits.highs))
    unrolled = unroll(clamped, replace(technology, compresses=mode.uses_compressors))
    orders = {name: Order.unchanged(value.shape) for name, value in clamped.values.items()}
    return HardwarePlan(program, unrolled, Rates(1, unrolled.latency, 2), orders)


def streaming(program: Program) -> Layout:
    """The program as folded hardware takes it."""
    clamped = isolate_reductions(
        _at_the_ports(program, lambda each: full_range(each.low, each.high))
    )
    layout = channels_last(clamped, pinned=partial_sums(clamped))
    return replace(layout, program=merge_reduction_axes(layout.program))


def _at_the_ports(
    program: Program, carried: Callable[[Interval], tuple[ArrayLike, ArrayLike]]
) -> Program:
    ports = [carried(declared(s)) if s.type is Type.INT else None for s in program.inputs]
    safe = with_one_nan(clamp_inputs(program, ports))
    # Named again, each function becomes one module.
    return safe.map_stages(lambda stage: replace(stage, value=with_functions(stage.value)))


def _carried(lows: Array, highs: Array) -> tuple[Array, Array]:
    """What each element's own field can hold."""
    low, high = np.vectorize(lambda a, b: full_range(int(a), int(b)))(lows, highs)
    return low, high
