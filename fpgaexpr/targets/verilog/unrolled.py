"""The Verilog of a fully unrolled design."""

from __future__ import annotations

from collections.abc import Mapping

from ...hardware.netlist.graph import ExternalSignal, Timing
from ...hardware.schedule.unrolled import Unrolled, UnrolledStage
from ...ir import Expr, Op
from ...passes.layout import Order
from ..packing import Packing
from .bits import text
from .datapath import NetlistPrinter
from .module import Module, joined, literal, part
from .shell import Core, Layers, Probe, as_number, core


def unrolled_core(design: Unrolled, name: str, orders: Mapping[str, Order]) -> Core:
    program, wiring, latency = design.program, design.wiring, design.latency

    def packing(names: list[str]) -> Packing:
        return Packing.of(
            [
                (orders[n], list(map(wiring.range, design.values[n])), program.values[n].type)
                for n in names
            ]
        )

    result = core(
        name,
        f"Fully unrolled: one inference a clock, each in one beat, with a latency of {latency}.",
        packing([source.name for source in program.inputs]),
        packing([output.source for output in program.outputs]),
    )
    top = result.top
    _control(top, latency)
    _split_input(result, design)
    layers = Layers(name, program)
    for block in design.blocks:
        top.section(f"Stage {block.name}")
        for signal in block.results:
            top.wire(_name(signal), wiring.bits(signal))
        top.instance(_layer(block, layers), f"{block.name}_stage")

    outputs = [signal for output in program.outputs for signal in design.values[output.source]]
    ready = {signal: design.ready[signal] for signal in outputs if signal.op is not Op.CONST}
    aligner = NetlistPrinter(
        top, wiring, Timing({s: at[0] for s, at in ready.items()}, ready), enable="advance"
    )
    widths = [bits for tensor in result.outputs.tensors for bits in tensor.bits]
    fields = [
        text(aligner.at(s, latency).low(bits)) for s, bits in zip(outputs, widths, strict=True)
    ]
    aligner.close()
    _skid_buffer(top, joined(fields), result.outputs, latency)
    result.probes = _probes(design)
    return result


def _name(signal: Expr) -> str:
    return str(signal.load.source)


def _control(top: Module, latency: int) -> None:
    top.section("The whole pipeline moves together, unless the spare output register is in use.")
    top.reg("spare_valid")
    top.wire("advance", value="!spare_valid")
    top.assign("s_axis_tready", "advance && !rst")
    for flag in ("valid", "last"):
        top.reg(f"{flag}_held", latency)
        top.wire(f"{flag}_at", latency + 1, f"{{{flag}_held, s_axis_t{flag}}}")
    top.update("valid_held", literal(0, latency), part("valid_at", 0, latency), "advance")
    top.clocked([f"last_held <= {part('last_at', 0, latency)};"], "advance")


def _split_input(result: Core, design: Unrolled) -> None:
    top = result.top
    top.section("Inputs")
    wanted = {node for block in design.blocks for node in block.timing.reads}
    wanted.update(s for output in design.program.outputs for s in design.values[output.source])
    for source, fields in zip(design.program.inputs, result.inputs.tensors, strict=True):
        for signal, *place in zip(
            design.values[source.name], fields.offsets, fields.bits, strict=True
        ):
            field = part("s_axis_tdata", *place)
            if signal in wanted and signal.op is not Op.CONST:
                top.wire(_name(signal), place[1], field)
            else:
                top.ignore(field)
    if padding := result.inputs.padding:
        top.ignore(part("s_axis_tdata", result.inputs.bits - padding, padding))


def _layer(block: UnrolledStage, layers: Layers) -> Module:
    net, timing = block.net, block.timing
    module = layers.module(block.stage, block.name)
    printer = NetlistPrinter(module, net, timing, enable="advance")
    results = {
        signal: text(printer.at(root, timing.ready[root][0]).bits)
        for signal, root in block.results.items()
    }
    if printer.is_clocked:
        module.input("clk")
        module.input("advance")
    operands = [node for node in timing.reads if isinstance(net.cells.get(node), ExternalSignal)]
    for node in sorted(operands, key=lambda node: (len(_name(node)), _name(node))):
        module.input(_name(node), net.bits(node))
    printer.close()
    module.section("Results")
    for signal, value in results.items():
        module.assign(module.output(_name(signal), net.bits(block.results[signal])), value)
    return module


def _skid_buffer(top: Module, value: str, packing: Packing, latency: int) -> None:
    width = packing.bits - packing.padding
    top.section("A result that is not taken waits here, so tready never passes straight through.")
    top.wire("result", width + 1, joined([value, f"last_at[{latency}]"]))
    top.reg("spare", width + 1)
    top.wire("offered", width + 1, "spare_valid ? spare : result")
    top.clocked(["spare <= result;"], "advance")
    top.update("spare_valid", "1'b0", "m_axis_tvalid && !m_axis_tready")
    top.assign("m_axis_tvalid", f"spare_valid || valid_at[{latency}]")
    top.assign("m_axis_tlast", f"offered[{width}]")
    zeros = [literal(0, packing.padding)] if packing.padding else []
    top.assign("m_axis_tdata", joined([part("offered", 0, width), *zeros]))


def _probes(design: Unrolled) -> dict[str, list[Probe]]:
    probes = {}
    for block in design.blocks:
        if block.name in design.values:
            signals = design.values[block.name]
            clocks: dict[int, dict[int, str]] = {}
            for position, signal in enumerate(signals):
                if signal in block.results:
                    number = as_number(f"core.{_name(signal)}", design.wiring.range(signal)[0] < 0)
                    clocks.setdefault(design.ready[signal][0], {})[position] = number
            probes[block.name] = [
                Probe(f"core.advance && core.valid_at[{clock}]", fields, str(len(signals)))
                for clock, fields in clocks.items()
            ]
    return probes
