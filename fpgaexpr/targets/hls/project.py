"""C++ for Vitis HLS: the hardware schedule as a dataflow region, between AXI4-Stream ports."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...hardware.estimate.cost import Cost, folded_costs, unrolled_costs
from ...hardware.plan import HardwarePlan
from ...hardware.schedule.unrolled import Unrolled
from ...lowered import Lowered
from ...mode import work
from ...options import Request
from ...progress import step
from ..c.emit.ports import vector_files
from ..c.emit.rendering import render
from ..emitted import Emitted, Vectors
from .design import HlsPlan, schedule_tasks

BENCH = "test/bench.cpp"
_OPERATIONS_A_LANE = 8  # in C simulation, which also moves every operand through a ring


def emit(lowered: Lowered, options: Request, vectors: Vectors) -> Emitted:
    with step("Scheduling the hardware"):
        design = schedule_tasks(lowered, options)
    region, inputs, outputs = design.region, design.inputs, design.outputs
    with step("Writing the HLS C++"):
        body = region.define()
    name, stateful = options.name, bool(lowered.program.states)
    top = f"{name}_step" if stateful else f"{name}_run"
    manifest = {
        **_figures(design),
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
        _cost(design.hardware, manifest),
    )


def _figures(design: HlsPlan) -> dict[str, Any]:
    lanes, region = design.hardware.design, design.region
    costs = unrolled_costs(lanes) if isinstance(lanes, Unrolled) else folded_costs(lanes)
    total = sum(costs.values(), Cost())
    return {
        "interval": design.interval,
        "latency": design.latency,
        "longest_task": max(task.steps for task in region.tasks),
        "multipliers": total.multipliers,
        "other_multipliers": total.other_multipliers,
        "buffer_bits": region.stored_bits,
    }


def _cost(hardware: HardwarePlan, manifest: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    kind = "fully unrolled" if isinstance(hardware.design, Unrolled) else "folded"
    rows = {
        "Speed": f"{kind}: interval {{interval:,}} and latency {{latency:,}}, in clocks, by plan",
        "Size": "{multipliers:,} multipliers and {buffer_bits:,} bits of buffers",
        "Synthesis": "not run: `build` runs Vitis HLS, and fails if that misses the interval",
    }
    return tuple((title, text.format(**manifest)) for title, text in rows.items())
