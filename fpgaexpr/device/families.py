"""The families of microcontrollers that boards are built on."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Chip:
    """A family of microcontrollers."""

    flow: str  # firmware or platformio
    cpu: str = ""  # or else the board names it
    flash_at: int = 0
    ram_at: int = 0
    emulator: tuple[str, ...] = ()  # with the firmware's UART last; simavr has its own harness
    pins: tuple[str, ...] = ()  # where the chip leaves a choice
    settings: tuple[str, ...] = ()


CHIPS = {
    "atmega328p": Chip("firmware", "avr"),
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
