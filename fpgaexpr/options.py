"""The options of `compile`, apart from its data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Request:
    """Checked options with every default filled in. Plain values only, so they store as JSON."""

    target: str
    number: str
    name: str = "model"
    agreement: float | None = None
    tolerance: float | None = None
    max_drop: float | None = None
    threshold: float | None = None  # a score decides by `score > threshold`
    keep_weights: bool = False  # only round the trained weights, and never retune them
    keep_samples: bool = False  # let the output folder hold rows of the user's samples
    interval: int | None = None
    lanes: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # layer, axis, lanes
    dsp: tuple[int, int] = (27, 18)  # the widths of a hard multiplier's ports
    lut_inputs: int = 6
    cpu: str = "host"
    ram: int | None = None
    syntax: str = "plain"
    closed: bool = False  # one expression for each output, with no intermediate variables
    stateful: bool = False
    board: Mapping[str, Any] | None = None  # the whole of its file, so a design stands alone
    levels: float | None = None  # of logic that the board's clock has time for; fitting sets it

    @property
    def hardware(self) -> bool:
        return self.target in ("verilog", "hls")

    @property
    def decides(self) -> bool:
        """Whether a goal speaks of classes."""
        return self.agreement is not None or self.max_drop is not None

    @property
    def compresses(self) -> bool:
        """Whether an unrolled design's LUTs have room for full adders beside the carry chains."""
        return self.target == "verilog" and self.lut_inputs >= 6

    @property
    def splits_memories(self) -> bool:
        """Whether the part may be one of AMD's, for which Vivado rounds a memory's depth up."""
        return self.lut_inputs >= 6


UNROLL_BY_DEFAULT = 20_000  # multiply-accumulates
LANES_BY_DEFAULT = 64  # of a larger model

DEFAULT_NUMBER = {"formula": "float64", "c": "float32", "hls": "fixed", "verilog": "fixed"}
TARGETS = tuple(DEFAULT_NUMBER)
NUMBERS = ("fixed", "int8", "int16", "float32", "float64", "float80", "float128")
CPUS = ("host", "cortex-m4", "cortex-m0", "rv32imc", "avr")
SYNTAXES = ("plain", "scalar", "paceval", "latex", "sympy")
