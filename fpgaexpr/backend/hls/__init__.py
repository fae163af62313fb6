"""C++ for Vitis HLS: the hardware schedule as a dataflow region, between AXI4-Stream ports."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...numerics.lowered import Lowered
from ...options import Options
from ...passes.layout import Order
from ...passes.ports import clamp_inputs
from ...passes.unrolling import work
from ...progress import step
from ...schedule.cost import Cost, folded_costs, unrolled_costs
from ...schedule.cpu.types import BY_DTYPE
from ...schedule.hardware import Hardware, build_hardware
from ...schedule.unrolled import Unrolled
from ..c.ports import ports, vector_files
from ..c.rendering import render
from ..emitted import Emitted, Vectors
from .buses import Bus, Receive, Send
from .planning import Planning
from .regions import Region
from .unit import HlsUnit

BENCH = "test/bench.cpp"
_OPERATIONS_A_LANE = 8  # in C simulation, which also moves every operand through a ring


def emit(lowered: Lowered, options: Options, vectors: Vectors) -> Emitted:
    carried = [BY_DTYPE[encoding.dtype].limits for encoding in lowered.inputs]
    with step("Scheduling the hardware"):
        hardware = build_hardware(clamp_inputs(lowered.program, carried), options)
    with step("Writing the HLS C++"):
        region, inputs, outputs = _region(lowered, hardware, options.name)
        body, _ = region.close([], paced=True)
    name, stateful = options.name, bool(lowered.program.states)
    top = f"{name}_step" if stateful else f"{name}_run"
    manifest = {
        **_figures(hardware, region),
        "streams": {
            "inputs": [bus.to_json() for bus in inputs],
            "outputs": [bus.to_json() for bus in outputs],
        },
        "bench": BENCH,
        "operations": _OPERATIONS_A_LANE * work(region.planning.program),
        "probes": region.unit.probes,
    }
    buses = inputs + outputs
    values = {
        "name": name,
        "top": top,
        "unit": region.unit,
        "body": str(body).splitlines(),
        "stateful": stateful,
        "inputs": [bus.port for bus in inputs],
        "outputs": [bus.port for bus in outputs],
        "received": inputs,
        "sent": outputs,
        "links": [link for bus in buses for link in bus.links],
        "types": {bus.port.name: region.unit.type_name(bus.port.scalar) for bus in buses},
    }
    templates = {
        f"{name}.cpp": "top.cpp",
        f"{name}.h": "top.h",
        f"{name}_ports.h": "ports.h",
        f"{name}_buffers.h": "buffers.h",
        BENCH: "bench.cpp",
        "run_hls.tcl": "run_hls.tcl",
        "Makefile": "hls.mk",
    }
    files = {path: render(template, **values) for path, template in templates.items()}
    return Emitted(
        {**files, **vector_files(lowered, vectors)},
        top,
        (f"{name}.cpp",),
        manifest,
        render("hls.md", **values),
        _cost(hardware, manifest),
        _warnings(manifest),
    )


def _region(lowered: Lowered, hardware: Hardware, name: str) -> tuple[Region, list[Bus], list[Bus]]:
    planning = Planning.of(hardware)
    program = planning.program
    region = Region(HlsUnit(name, program, hardware.orders), planning, hardware.rates.interval)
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
    return region, inputs, outputs


def _figures(hardware: Hardware, region: Region) -> dict[str, Any]:
    design = hardware.design
    costs = unrolled_costs(design) if isinstance(design, Unrolled) else folded_costs(design)
    total = sum(costs.values(), Cost())
    return {
        "interval": hardware.rates.interval,
        "latency": hardware.rates.latency,
        "longest_task": max(task.steps for task in region.tasks),
        "multipliers": total.multipliers,
        "other_multipliers": total.other_multipliers,
        "buffer_bits": region.stored_bits,
    }


def _cost(hardware: Hardware, manifest: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    kind = "fully unrolled" if isinstance(hardware.design, Unrolled) else "folded"
    rows = {
        "Speed": f"{kind}: interval {{interval:,}} and latency {{latency:,}}, in clocks, by plan",
        "Size": "{multipliers:,} multipliers and {buffer_bits:,} bits of buffers",
        "Synthesis": "not run: only Vitis HLS can confirm these figures",
    }
    return tuple((title, text.format(**manifest)) for title, text in rows.items())


def _warnings(manifest: Mapping[str, Any]) -> tuple[str, ...]:
    if manifest["longest_task"] <= manifest["interval"]:
        return ()
    return (
        f"The longest task takes {manifest['longest_task']:,} clocks, so expect that interval.",
    )
