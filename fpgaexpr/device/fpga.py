"""The families of FPGAs: what their LUTs, DSPs and RAMs can do, and how synthesis fills them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from .memories import BLOCK_DEPTHS

_UART = ("clock", "rx", "tx")


@dataclass(frozen=True)
class Device:
    """A family of FPGAs, as synthesis fills it."""

    flow: str  # nextpnr, vivado or quartus
    settings: tuple[str, ...]  # the keys of a board's [tool] table
    dsp: tuple[int, int]
    block_depths: Mapping[int, int]  # of a block RAM, by its width
    block_worth: int  # the bits of flip-flops that synthesis gives up to save one block
    lut_inputs: int
    lut_ram_luts: int  # for four bits of distributed RAM, or 0 where there is none
    # LUTs for each six-input LUT of `schedule.cost`, for each pipeline register, and for the link
    # to the host; then the delay of a level in `schedule.pipeline`. For the open flows, these were
    # fitted to nextpnr's figures.
    per_lut: float
    per_register: float
    link_luts: int
    level_ns: float
    pins: tuple[str, ...] = _UART
    deepest_lut_ram: int | None = None  # anything deeper is forced into block RAM
    block_readers: int = 2  # of a ROM in one block, at up to 18 bits
    narrowest_product: tuple[int, int] = (2, 4)  # that gets a DSP: a factor's bits, and its own
    rounds_depth: bool = False  # whether synthesis rounds a block memory's depth up to a power of 2


def _depths(words: int, *widths: int) -> dict[int, int]:
    return {width: words >> n for n, width in enumerate(widths)}


_4K, _9K = _depths(2048, 2, 4, 8, 16), _depths(8192, 1, 2, 4, 9, 18, 36)

_ICE40 = Device(
    flow="nextpnr",
    settings=("device", "package"),
    dsp=(16, 16),
    block_depths=_4K,
    block_worth=64,
    lut_inputs=4,
    lut_ram_luts=0,
    block_readers=1,
    per_lut=1,
    per_register=0.8,
    link_luts=450,
    level_ns=3.6,
    narrowest_product=(2, 11),
)
_ECP5 = Device(
    flow="nextpnr",
    settings=("device", "package", "speed"),
    dsp=(18, 18),
    block_depths=BLOCK_DEPTHS,
    block_worth=128,
    lut_inputs=4,
    lut_ram_luts=6,
    per_lut=1.65,
    per_register=0,
    link_luts=400,
    level_ns=1.25,
)
_XILINX = Device(
    flow="vivado",
    settings=("io_standard",),
    dsp=(25, 18),
    block_depths=BLOCK_DEPTHS,
    block_worth=512,
    lut_inputs=6,
    lut_ram_luts=4,
    per_lut=1,
    per_register=0,
    link_luts=250,
    level_ns=0.8,
    rounds_depth=True,
)

DEVICES = {
    "ice40": _ICE40,
    "ecp5": _ECP5,
    "gowin": replace(
        _ECP5,
        settings=("device", "series"),
        lut_ram_luts=8,
        deepest_lut_ram=32,  # it takes a whole tile for 64 bits
        narrowest_product=(4, 8),
        per_lut=1.35,
        per_register=0.1,
        level_ns=1.8,
    ),
    "xilinx7": _XILINX,
    "zynq7": replace(_XILINX, settings=("board_part",), link_luts=3000, pins=()),
    "max10": replace(
        _ICE40,
        flow="quartus",
        settings=("io_standard",),
        dsp=(18, 18),
        block_depths=_9K,
        block_readers=2,
        level_ns=1.25,
    ),
}
# The device that is assumed where no board is named.
ULTRASCALE_PLUS = replace(_XILINX, dsp=(27, 18))
