"""The top level of a folded design, and its two AXI4-Stream ports."""

from __future__ import annotations

from collections.abc import Mapping

from ...hardware.netlist.graph import Range
from ...hardware.schedule.edges import Stream
from ...hardware.schedule.folded import Folded
from ...hardware.schedule.rates import Actor, Rates
from ...ir import Type
from ...passes.layout import Order
from ..packing import Packing
from .actors import can_step, delayed, drive_claim, is_within, open_actor, stream_signals
from .module import Module, all_of, joined, literal, part
from .shell import Core, Layers, Probe, as_number, core
from .unit import unit_module


def folded_core(design: Folded, rates: Rates, name: str, orders: Mapping[str, Order]) -> Core:
    program = design.flow.program
    outputs = zip(program.outputs, (edge.stream for edge in design.sink.reads), strict=True)

    def tensor(name: str, stream: Stream) -> tuple[Order, list[Range], Type]:
        return orders[name], [stream.limits] * stream.beat, program.values[name].type

    result = core(
        name,
        f"Folded: one inference every {rates.interval} clocks, with a latency of {rates.latency}.",
        Packing.of([tensor(s.name, s) for s in design.source.writes]),
        Packing.of([tensor(output.source, s) for output, s in outputs]),
    )
    top, layers = result.top, Layers(name, program)
    top.output("frame_error")
    names = ["receiver", *(f"{unit.stream.name}_stage" for unit in design.units), "sender"]
    modules = [
        _receiver(name, design.source, result.inputs),
        *(unit_module(unit, layers) for unit in design.units),
        _sender(name, design.sink, result.outputs),
    ]
    actors = dict(zip(names, design.actors, strict=True))
    wiring: dict[str, dict[str, str]] = {instance: {} for instance in actors}
    for stream in (stream for actor in design.actors for stream in actor.writes):
        top.section(f"Stream {stream.name}: {stream.beat} x {stream.bits} bits")
        signals = [top.wire(signal, width) for signal, width in stream_signals(stream).items()]
        readers = [n for n, actor in actors.items() if any(e.stream is stream for e in actor.reads)]
        for reader in readers:
            wiring[reader][f"{stream.name}_fits"] = top.wire(f"{stream.name}_fits_{reader}")
        top.wire(f"{stream.name}_room", value=all_of(f"{stream.name}_fits_{r}" for r in readers))
        top.ignore(*signals * (not readers))
    for instance, module in zip(names, modules, strict=True):
        top.section(f"Instance {instance}")
        top.instance(module, instance, wiring[instance])

    for stream in (unit.stream for unit in design.units if unit.stream.name in orders):
        fields = [
            part(f"core.{stream.name}_data", n * stream.bits, stream.bits)
            for n in range(stream.beat)
        ]
        numbers = {n: as_number(field, stream.limits[0] < 0) for n, field in enumerate(fields)}
        beat = str(stream.beat)
        if stream.short_beat:
            beat = f"(core.{stream.name}_short ? {stream.short_beat} : {beat})"
        result.probes[stream.name] = [Probe(f"core.{stream.name}_valid", numbers, beat)]
    return result


def _receiver(name: str, actor: Actor, packing: Packing) -> Module:
    module = Module(
        name,
        "receiver",
        "Takes frames in. One that ends early is completed with arbitrary values, and the excess\n"
        "of one that ends late is dropped. Either sets frame_error until the reset.",
    )
    module.input("s_axis_tdata", packing.bits)
    module.input("s_axis_tvalid")
    module.output("s_axis_tready")
    module.input("s_axis_tlast")
    module.output("frame_error")
    loops = open_actor(module, actor)
    module.section("Framing")
    for flag in ("completing", "dropping", "misframed"):
        module.reg(flag)
    module.wire("has_room", value=all_of(can_step(actor, loops)))
    module.wire("frame_ends", value=loops.all_last())
    module.assign("step", "has_room && (completing || (s_axis_tvalid && !dropping))")
    module.assign("s_axis_tready", "!rst && (dropping || (has_room && !completing))")
    module.wire("taken", value="step && !completing")
    module.update("completing", "1'b0", "!frame_ends && (completing || s_axis_tlast)", "step")
    late = "dropping ? !(s_axis_tvalid && s_axis_tlast) : taken && frame_ends && !s_axis_tlast"
    module.update("dropping", "1'b0", late)
    module.update("misframed", "1'b0", "1'b1", "taken && s_axis_tlast != frame_ends")
    module.assign("frame_error", "misframed")

    module.section("Streams")
    used = packing.bits - packing.padding
    module.reg("beat", used)
    module.clocked([f"beat <= {part('s_axis_tdata', 0, used)};"], "taken")
    if packing.padding:
        module.ignore(part("s_axis_tdata", used, packing.padding))
    for stream, fields in zip(actor.writes, packing.tensors, strict=True):
        claims = drive_claim(module, stream, loops)
        module.assign(f"{stream.name}_valid", delayed(module, f"{stream.name}_held", claims, 1))
        module.assign(f"{stream.name}_data", part("beat", fields.offsets[0], sum(fields.bits)))
    return module


def _sender(name: str, actor: Actor, packing: Packing) -> Module:
    module = Module(
        name, "sender", "Sends results out, straight from the output registers of its buffers."
    )
    module.output("m_axis_tdata", packing.bits)
    module.output("m_axis_tvalid")
    module.input("m_axis_tready")
    module.output("m_axis_tlast")
    loops = open_actor(module, actor)
    module.section("Handshake")
    module.assign("m_axis_tvalid", module.reg("offering"))
    module.assign("step", all_of([*can_step(actor, loops), "(!offering || m_axis_tready)"]))
    module.update("offering", "1'b0", "step || (offering && !m_axis_tready)")
    module.assign("m_axis_tlast", module.reg("frame_ends"))
    loads, parts = [f"frame_ends <= {loops.all_last()};"], []
    for edge, fields in zip(actor.reads, packing.tensors, strict=True):
        parts.append(f"{edge.name}_all")
        if within := is_within(loops, fields.beats):
            loads.append(f"{module.reg(f'{edge.name}_present')} <= {all_of(within)};")
            parts[-1] = f"({edge.name}_present ? {parts[-1]} : {literal(0, sum(fields.bits))})"
    module.clocked(loads, "step")
    zeros = [literal(0, packing.padding)] if packing.padding else []
    module.assign("m_axis_tdata", joined(parts + zeros))
    return module
