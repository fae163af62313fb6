"""The families of microcontrollers that boards are built on."""

from __future__ import annotations

from dataclasses import dataclass

from .cpu import CPUS, Cpu


@dataclass(frozen=True)
class Chip:
    """A family of microcontrollers."""

    flow: str  # what builds its program: "firmware", which is fpgaexpr's own, or "platformio"
    cpu: str = ""  # a key of `CPUS`, or empty if each board names its own
    flash_at: int = 0  # the address at which the linker places the flash
    ram_at: int = 0  # and likewise the RAM
    # QEMU's command, with the firmware's UART last. A chip without one runs in simavr.
    emulator: tuple[str, ...] = ()
    pins: tuple[str, ...] = ()  # the signals for which a board file must choose a pin
    settings: tuple[str, ...] = ()  # the keys that a board file's `tool` table must have
    libc_starts_up: bool = False  # whether its C library brings start-up code and a linker script

    @property
    def processor(self) -> Cpu:
        """Return the record of the family's processor, for a family that names one."""
        return CPUS[self.cpu]


CHIPS = {
    "atmega328p": Chip("firmware", "avr", ram_at=0x800000, libc_starts_up=True),
    "nrf51": Chip(
        "firmware",
        "cortex-m0",
        0,
        0x20000000,
        # Without the timers of icount, QEMU can sleep through the start of this UART's receiver.
        ("qemu-system-arm", "-machine", "microbit", "-icount", "auto"),
        pins=("rx", "tx"),
    ),
    "stm32f4": Chip(
        "firmware",
        "cortex-m4",
        0x08000000,
        0x20000000,
        ("qemu-system-arm", "-machine", "netduinoplus2", "-serial", "null"),
    ),
    "fe310": Chip(
        "firmware",
        "rv32imc",
        0x20400000,
        0x80000000,
        ("qemu-system-riscv32", "-machine", "sifive_e"),
    ),
    "platformio": Chip("platformio", settings=("cpu", "platform", "board")),
}
