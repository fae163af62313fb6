"""What the top level and the layer modules of every design have in common."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...ir import Program, Stage
from ...ir.names import comment, stem, table_names
from ..formula.recurring import stage_formula
from ..packing import Packing
from .module import Module


@dataclass(frozen=True)
class Probe:
    """Signals of the top level that carry elements of a value in the clocks where `valid` holds."""

    valid: str
    fields: dict[int, str]  # by position in the beat; a position that is left out is not computed
    beat: str  # how many elements that is


@dataclass(eq=False)
class Core:
    top: Module
    inputs: Packing
    outputs: Packing
    probes: dict[str, list[Probe]] = field(default_factory=dict)


def core(name: str, description: str, inputs: Packing, outputs: Packing) -> Core:
    top = Module(name, "core", f"{description}\nmanifest.json gives the packing of both streams.")
    top.input("clk")
    top.input("rst")
    for side, packing, forward, back in (
        ("s_axis", inputs, top.input, top.output),
        ("m_axis", outputs, top.output, top.input),
    ):
        forward(f"{side}_tdata", packing.bits)
        forward(f"{side}_tvalid")
        back(f"{side}_tready")
        forward(f"{side}_tlast")
    return Core(top, inputs, outputs)


class Layers:
    """Makes the module of a stage, under its name and opening with its formula."""

    def __init__(self, name: str, program: Program) -> None:
        self._name, self._tables = name, table_names(program)

    def module(self, stage: Stage, value: str, *notes: str) -> Module:
        tables = {**table_names(Program((), (stage,), ())), **self._tables}
        title = comment(f"Layer {stage.layer.name} {stage.layer.kind} {stage.layer.line}").strip()
        lines = [title, stage_formula(stage, tables), *notes]
        return Module(self._name, f"{stem(value)}_stage", "\n".join(lines))


def as_number(signal: str, signed: bool) -> str:
    return f"$signed({signal})" if signed else signal
