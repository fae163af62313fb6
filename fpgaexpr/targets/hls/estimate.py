"""Predicts the resources of an HLS design."""

from __future__ import annotations

from ...hardware.estimate.resources import ResourceEstimate, request_memory
from . import parts
from .design import HlsPlan
from .unrolled import Pipeline

_LUTS_PER_TASK, _LUTS_PER_FIFO = 60, 30  # in HLS, for the handshakes and the counters: a guess


def estimate(design: HlsPlan) -> ResourceEstimate:
    """The multipliers and memories are those of the C++. No HLS tool has been run to fit the
    logic to, so that is the Verilog's for the same lanes, plus each task's and FIFO's own."""
    lanes, region = ResourceEstimate.of(design.hardware), design.region
    products, memories = parts.products(region), list(parts.memories(region))
    if any(isinstance(task, Pipeline) for task in region.tasks):  # it prints the same netlists
        products, memories = list(lanes.products), [*memories, *lanes.memories[:-1]]
    frame = sum(bus.port.count * bus.port.scalar.size for bus in design.inputs)
    control = sum(
        _LUTS_PER_TASK * len(each.tasks) + _LUTS_PER_FIFO * len(each.channels)
        for each in region.with_inner()
    )
    return ResourceEstimate(
        lanes.logic + control,
        lanes.registers,
        products,
        [*memories, request_memory(frame)],
        lanes.flip_flops + control,
    )
