"""Verilog-2005 with AXI4-Stream ports, fully unrolled or folded to an interval."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from ...hardware.estimate.cost import Cost, folded_costs, unrolled_costs
from ...hardware.plan import HardwarePlan, schedule_hardware
from ...hardware.schedule.unrolled import Unrolled
from ...lowered import Lowered
from ...options import Request
from ...progress import step
from ..emitted import Emitted, Vectors
from . import bench
from .folded import folded_core
from .shell import Core
from .unrolled import unrolled_core
from .usage import usage


def emit(lowered: Lowered, options: Request, vectors: Vectors) -> Emitted:
    with step("Scheduling the hardware"):
        hardware = schedule_hardware(lowered.program, options)
    return emit_hardware(hardware, options.name, vectors)


def emit_hardware(hardware: HardwarePlan, name: str, vectors: Vectors) -> Emitted:
    design, rates = hardware.design, hardware.rates
    with step("Writing the Verilog"):
        if isinstance(design, Unrolled):
            core, costs = unrolled_core(design, name, hardware.orders), unrolled_costs(design)
        else:
            core, costs = folded_core(design, rates, name, hardware.orders), folded_costs(design)
        rtl = {f"rtl/{file}": text for file, text in core.top.files().items()}
    sources = tuple(file for file in rtl if file.endswith(".v"))
    manifest = _manifest(hardware, core, costs)
    rows = np.arange(len(vectors.inputs[0]))
    if len(rows) < rates.settling and not manifest["keeps_state"]:
        rows = np.resize(rows, rates.settling)
    files = {
        **rtl,
        **bench.bench_files(),
        "bench/probes.v": bench.probes(core),
        "vectors/inputs.hex": core.inputs.pack([x[rows] for x in vectors.inputs]),
        "vectors/outputs.hex": core.outputs.pack([y[rows] for y in vectors.outputs], one_nan=True),
        "Makefile": bench.makefile({**manifest, "top": core.top.name, "sources": sources}),
    }
    manifest["data"] = [file for file in rtl if file.endswith(".hex")]
    text = usage(core, hardware.program, has_memories=bool(manifest["data"]))
    return Emitted(files, core.top.name, sources, manifest, text, _cost(hardware, manifest))


def _manifest(hardware: HardwarePlan, core: Core, costs: Mapping[str, Cost]) -> dict[str, Any]:
    def figures(cost: Cost) -> dict[str, int]:
        names = {
            "luts": "estimated_lut",
            "dsps": "estimated_dsp",
            "memory_luts": "estimated_memory_lut",
        }
        return {names.get(key, key): round(value) for key, value in asdict(cost).items()}

    stages: dict[str, dict[str, Any]] = {name: figures(cost) for name, cost in costs.items()}
    if not isinstance(hardware.design, Unrolled):
        for unit in hardware.design.units:
            lanes = {axis.name: unit.plan.lane(axis).size for axis in unit.task.stage.domain}
            stages[unit.stream.name].update(clocks=unit.actor.rounds, lanes=lanes)
    return {
        "interval": hardware.rates.interval,
        "latency": hardware.rates.latency,
        **figures(sum(costs.values(), Cost())),
        "settling_frames": hardware.rates.settling,
        "keeps_state": bool(hardware.program.states),
        "ports": [
            {"name": name, "direction": way.strip(), "bits": width or 1}
            for name, (way, width) in core.top.ports.items()
        ],
        "s_axis": core.inputs.to_json(),
        "m_axis": core.outputs.to_json(),
        "stages": stages,
        "probes": {
            name: {**asdict(hardware.orders[name]), "type": value.type.value}
            for name, value in hardware.program.values.items()
            if name in core.probes
        },
    }


def _cost(hardware: HardwarePlan, manifest: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    is_unrolled = isinstance(hardware.design, Unrolled)
    speed = "interval {interval:,} and latency {latency:,}, in clocks".format(**manifest)
    size = "about {estimated_lut:,} LUTs and {estimated_dsp:,} DSPs, by estimate".format(**manifest)
    rows = [("Speed", f"{'fully unrolled' if is_unrolled else 'folded'}: {speed}"), ("Size", size)]
    if not is_unrolled:
        memory = "{buffer_bits:,} bits of buffers and {rom_bits:,} bits of ROM".format(**manifest)
        rows.append(("Memory", memory))
        if lanes := manifest["multipliers"]:
            busy, clocks = hardware.program.multiply_accumulates / lanes, manifest["interval"]
            rows.append(("Multipliers", f"{lanes:,}, busy for {busy:,.0f} of {clocks:,} clocks"))
    return tuple(rows)
