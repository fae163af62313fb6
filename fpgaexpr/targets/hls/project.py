"""C++ for Vitis HLS: the hardware schedule as a dataflow region, between AXI4-Stream ports."""

from __future__ import annotations

from msgspec.structs import asdict

from ...hardware.choose import domain_points
from ...hardware.estimate.cost import Cost, folded_costs, unrolled_costs
from ...hardware.plan import HardwarePlan
from ...hardware.schedule.unrolled import Unrolled
from ...lowered import Lowered
from ...request import Request
from ..c.emit.ports import vector_files
from ..c.emit.rendering import render
from ..manifest import HlsManifest, common_fields
from ..target import Emitted, Vectors
from .buses import Bus
from .design import HlsPlan

BENCH = "test/bench.cpp"
_OPERATIONS_A_LANE = 8  # in C simulation, which also moves every operand through a ring


def emit(design: HlsPlan, lowered: Lowered, request: Request, vectors: Vectors) -> Emitted:
    region, inputs, outputs = design.region, design.inputs, design.outputs
    body = region.define()
    name, stateful = request.name, bool(lowered.program.states)
    top = f"{name}_step" if stateful else f"{name}_run"
    lanes = design.hardware.design
    costs = unrolled_costs(lanes) if isinstance(lanes, Unrolled) else folded_costs(lanes)
    total = sum(costs.values(), Cost())
    manifest = HlsManifest(
        **common_fields(lowered, request),
        top=top,
        sources=(f"{name}.cpp",),
        interval=design.interval,
        latency=design.latency,
        longest_task=max(task.steps for task in region.tasks),
        multipliers=total.multipliers,
        other_multipliers=total.other_multipliers,
        buffer_bits=region.stored_bits,
        streams={
            "inputs": tuple(map(Bus.entry, inputs)),
            "outputs": tuple(map(Bus.entry, outputs)),
        },
        bench=BENCH,
        operations=_OPERATIONS_A_LANE * domain_points(region.planning.program),
        probes=tuple(region.unit.probes),
    )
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
        manifest,
        render("hls.md", **values),
        _cost(design.hardware, manifest),
    )


def _cost(hardware: HardwarePlan, manifest: HlsManifest) -> tuple[tuple[str, str], ...]:
    kind = "fully unrolled" if isinstance(hardware.design, Unrolled) else "folded"
    rows = {
        "Speed": f"{kind}: interval {{interval:,}} and latency {{latency:,}}, in clocks, by plan",
        "Size": "{multipliers:,} multipliers and {buffer_bits:,} bits of buffers",
        "Synthesis": "not run: `build` runs Vitis HLS, and fails if that misses the interval",
    }
    return tuple((title, text.format(**asdict(manifest))) for title, text in rows.items())
