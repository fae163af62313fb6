"""Schedules the tasks so that they, and not only the lanes within them, keep the interval."""

from __future__ import annotations

from dataclasses import dataclass

from ...hardware.plan import HardwarePlan, schedule_hardware
from ...lowered import Lowered
from ...mode import Infeasible, Mode
from ...passes.layout import Order
from ...passes.ports import clamp_inputs
from ..c.emit.ports import ports
from ..c.plan.types import BY_DTYPE
from .buses import Bus, Receive, Send
from .planning import Planning
from .regions import Region
from .unit import HlsUnit

_MOST_ATTEMPTS = 12


@dataclass(frozen=True, eq=False)
class HlsPlan:
    hardware: HardwarePlan
    region: Region
    inputs: list[Bus]
    outputs: list[Bus]
    latency: int

    @property
    def interval(self) -> int:
        return max(task.interval for task in self.region.tasks)


def schedule_tasks(lowered: Lowered, name: str, mode: Mode) -> HlsPlan | Infeasible:
    """A task starts each frame with empty rings and ends it by draining its pipeline, so its rounds
    must take fewer clocks than the interval. This finds how many fewer."""
    best, is_fastest = _design_or_fastest(lowered, name, mode)
    if isinstance(best, Infeasible):
        return best
    latest, asked, too_few = best, mode.interval or best.interval, 0
    for _ in range(_MOST_ATTEMPTS):
        too_many = latest.hardware.rates.interval
        if best.interval <= asked or is_fastest or too_many - too_few <= 1:
            break
        rounds = max(too_many - (latest.interval - asked), (too_few + too_many) // 2)
        found, is_fastest = _design_or_fastest(lowered, name, mode.at_interval(rounds))
        if isinstance(found, Infeasible):  # it would take more lanes than any FPGA has
            too_few, is_fastest = rounds, False
        else:
            latest = found
        best = min(best, latest, key=lambda design: design.interval)
    if best.interval > asked:
        return Infeasible(
            f"an interval of {asked:,} cannot be reached in HLS, where each task fills its "
            "buffers and drains its pipeline once a frame, or once a step of a recurrence",
            f"the best interval is {best.interval}; the verilog target overlaps those clocks",
            best.interval,
        )
    return best


def _design_or_fastest(
    lowered: Lowered, name: str, mode: Mode
) -> tuple[HlsPlan | Infeasible, bool]:
    """Where the lanes cannot reach the interval, return the fastest design instead, and True."""
    found = _design(lowered, name, mode)
    if isinstance(found, Infeasible) and found.best_interval is not None:
        return _design(lowered, name, mode.at_interval(found.best_interval)), True
    return found, False


def _design(lowered: Lowered, name: str, mode: Mode) -> HlsPlan | Infeasible:
    carried = [BY_DTYPE[encoding.dtype].limits for encoding in lowered.inputs]
    hardware = schedule_hardware(clamp_inputs(lowered.program, carried), mode)
    if isinstance(hardware, Infeasible):
        return hardware
    planning = Planning.of(hardware, mode.dsp)
    program = planning.program
    unit = HlsUnit(name, program, hardware.orders, mode.device.lut_inputs >= 6)
    region = Region(unit, planning, hardware.rates.interval)
    given, wanted = ports(lowered, program)
    inputs, outputs = [], []
    for port, source, beat in zip(given, program.inputs, planning.input_beats(), strict=True):
        inputs.append(bus := Bus(port, hardware.orders[source.name], beat))
        value = region.value(source.name, source.type, bus.framing)
        region.tasks.append(Receive(region.symbol(port.name, "receive"), bus, value))
    for port, result in zip(wanted, region.compute(program), strict=True):
        widest = region.values[result].framing.beat
        beat = next(n for n in range(widest, 0, -1) if port.count % n == 0)
        order = hardware.orders.get(port.value, Order.unchanged(port.shape))
        outputs.append(bus := Bus(port, order, beat))
        channel = region.take(result, bus.framing)
        region.tasks.append(Send(region.symbol(port.name, "send"), bus, channel))
    return HlsPlan(hardware, region, inputs, outputs, region.size([], paced=True))
