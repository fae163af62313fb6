"""Runs AVR code in simavr, as firmware that reports over its serial port."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ....errors import Error, VerificationError
from ....toolchain import process
from .job import EmulatorJob, EmulatorTrace

# Each with its bytes of RAM and of flash that 16-bit pointers reach.
_CHIPS = {"atmega328p": (2048, 32768), "atmega1284p": (16384, 65536)}
_FIRMWARE_RAM, _FIRMWARE_FLASH = 96, 2048  # bytes that the harness takes
_MOST_VECTOR_BYTES = 2048  # of inputs, which are linked into the flash
_MOST_OPERATIONS = 5_000_000
_START_SECONDS, _SLOWEST_OPERATIONS_A_SECOND = 15, 2e4


def execute(job: EmulatorJob, records: Sequence[bytes]) -> EmulatorTrace:
    """Run as many of the records as fit, on the smallest chip that holds the design."""
    manifest = job.manifest
    rows = min(_MOST_VECTOR_BYTES // len(records[0]), _MOST_OPERATIONS // manifest.operations)
    records = records[: max(rows, 1)]
    ram = manifest.ram_bytes + _FIRMWARE_RAM + 4 * len(manifest.probes)
    flash = manifest.flash_bytes + _FIRMWARE_FLASH + sum(map(len, records))
    chips = [name for name, limits in _CHIPS.items() if ram <= limits[0] and flash <= limits[1]]
    if not chips:
        raise Error(
            f"the design and its test need {ram} bytes of RAM and about {flash} of flash, "
            "which is more than an emulated ATmega has",
            help="pass --ram, or use --number int8",
        )
    watch = f"-D{manifest.name.upper()}_WATCH=fpgaexpr_watch"
    image = job.build("simavr_main.c", [f"-mmcu={chips[0]}", watch], records=records)
    seconds = _START_SECONDS + len(records) * manifest.operations / _SLOWEST_OPERATIONS_A_SECOND
    report = process.run(
        ["sh", "-c", f"exec simavr -m {chips[0]} -f 16000000 image.elf 2>&1"],
        cwd=job.scratch,
        timeout=seconds,
        what=f"the generated C on an {chips[0]}",
    )

    def sent(tag: str) -> bytes:
        """Return the bytes that the firmware sent under a tag."""
        return bytes.fromhex("".join(re.findall(f"<{tag}([0-9a-f]*)>", report)))

    results, size, counts = sent("R"), sum(job.output_sizes), sent("T")
    if len(results) != size * len(records) or not sent("S"):
        raise VerificationError(f"the generated C did not finish on an {chips[0]}")
    trace = EmulatorTrace([results[at : at + size] for at in range(0, len(results), size)])
    for i, probe in enumerate(manifest.probes):
        trace.cycles[probe.name] = int.from_bytes(counts[4 * i : 4 * i + 4], "little")
    trace.sizes, trace.stack_bytes = image.sizes, int.from_bytes(sent("S"), "little")
    own = {name: n for name, n in image.sizes.items() if name.startswith(f"{manifest.name}_")}
    trace.static_bytes = own.pop(f"{manifest.name}_arena", 0)
    trace.flash_bytes = sum(own.values())
    return trace
