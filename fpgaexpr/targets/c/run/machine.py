"""Runs Cortex-M and RISC-V code in Unicorn, counting each basic block of the first inference."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import unicorn as _unicorn
from unicorn import arm_const, riscv_const

from ....errors import VerificationError
from .cycles import TAKEN_BRANCH, block_cost
from .job import EmulatorJob, EmulatorTrace, Image

unicorn: Any = _unicorn  # it claims to be typed, but is not

_FLASH, _RAM, _PORTS, _STACK = 0, 0x2000_0000, 0x3000_0000, 0x3800_0000
_REGION_SIZE, _STACK_SIZE = 1 << 27, 1 << 16
_RETURN = _FLASH + _REGION_SIZE - 16
_PAINT = b"\xa5"
_START_SECONDS, _SLOWEST_OPERATIONS_A_SECOND = 15, 1e5

_LINKER_SCRIPT = f"""
ENTRY(_start)
SECTIONS {{
  .text {_FLASH + 4096} : {{ *(.text*) *(.rodata*) *(.srodata*) }}
  . = {_RAM};
  .data : {{ *(.data*) *(.sdata*) }}
  .bss : {{ *(.bss*) *(.sbss*) *(COMMON) }}
  /DISCARD/ : {{ *(.ARM.exidx*) *(.ARM.extab*) *(.eh_frame*) }}
}}
"""


def execute(job: EmulatorJob, records: Sequence[bytes]) -> EmulatorTrace:
    sizes = job.input_sizes + job.output_sizes
    addresses = list(accumulate((-(-size // 8) * 8 for size in sizes), initial=_PORTS))[:-1]
    (job.scratch / "link.ld").write_text(_LINKER_SCRIPT)
    options = ["-ffreestanding", "-fbuiltin", "-Wl,-T,link.ld", *job.compiler.bare]
    image = job.build("bare_main.c", options, addresses=addresses)
    machine = _Machine(job.manifest.cpu, image)
    ports = list(zip(addresses, sizes, strict=True))
    seconds = _START_SECONDS + job.manifest.operations / _SLOWEST_OPERATIONS_A_SECOND

    trace = EmulatorTrace(sizes=image.sizes)
    trace.flash_bytes = sum(len(data) for _, _, data in image.sections)
    trace.static_bytes = sum(size for address, size, _ in image.sections if address >= _RAM)
    for record in records:
        for address, size in ports[: len(job.input_sizes)]:
            machine.engine.mem_write(address, record[:size])
            record = record[size:]
        if trace.results:
            machine.call(seconds)
        else:
            stages = {stage.function: stage.name for stage in job.manifest.stages}
            machine.profile(seconds, stages, trace)
        outputs = ports[len(job.input_sizes) :]
        trace.results.append(b"".join(machine.engine.mem_read(*port) for port in outputs))
    trace.stack_bytes = len(machine.engine.mem_read(_STACK, _STACK_SIZE).lstrip(_PAINT))
    return trace


class _Machine:
    def __init__(self, cpu: str, image: Image) -> None:
        self.cpu, self.image, self.thumb = cpu, image, cpu != "rv32imc"
        if self.thumb:
            self.engine = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB)
            self.engine.ctl_set_cpu_model(getattr(arm_const, f"UC_CPU_ARM_CORTEX_M{cpu[-1]}"))
            self.sp, self.link, self.pc = (
                getattr(arm_const, f"UC_ARM_REG_{name}") for name in ("SP", "LR", "PC")
            )
        else:
            self.engine = unicorn.Uc(unicorn.UC_ARCH_RISCV, unicorn.UC_MODE_RISCV32)
            self.sp, self.link, self.pc = (
                getattr(riscv_const, f"UC_RISCV_REG_{name}") for name in ("SP", "RA", "PC")
            )
        self.engine.mem_map(_FLASH, _REGION_SIZE, unicorn.UC_PROT_READ | unicorn.UC_PROT_EXEC)
        for start, size in (_RAM, _REGION_SIZE), (_PORTS, _REGION_SIZE // 2), (_STACK, _STACK_SIZE):
            self.engine.mem_map(start, size, unicorn.UC_PROT_READ | unicorn.UC_PROT_WRITE)
        self.engine.mem_write(_STACK, _PAINT * _STACK_SIZE)
        for address, _, data in image.sections:
            self.engine.mem_write(address, data)

    def call(self, seconds: float) -> None:
        self.engine.reg_write(self.sp, _STACK + _STACK_SIZE)
        self.engine.reg_write(self.link, _RETURN + self.thumb)
        try:
            self.engine.emu_start(self.image.entry, _RETURN, timeout=int(seconds * 1e6))
        except unicorn.UcError as error:
            raise VerificationError(f"the generated C crashed on {self.cpu}: {error}") from None
        if self.engine.reg_read(self.pc) != _RETURN:
            raise VerificationError(f"the generated C did not finish on {self.cpu}")

    def profile(self, seconds: float, stages: dict[str, str], trace: EmulatorTrace) -> None:
        """Call, and charge each block to the stage whose function was entered last."""
        entries = {at & ~1: stages[name] for name, at, _ in self.image.symbols if name in stages}
        runs: Counter[tuple[str, int, int]] = Counter()
        jumps: Counter[str] = Counter()
        stage, following = "", self.image.entry & ~1

        def count(_engine: object, address: int, size: int, _data: object) -> None:
            nonlocal stage, following
            jumps[stage] += address != following
            stage, following = entries.get(address, stage), address + size
            runs[stage, address, size] += 1

        hook = self.engine.hook_add(unicorn.UC_HOOK_BLOCK, count)
        self.call(seconds)
        self.engine.hook_del(hook)
        for (name, address, size), times in runs.items():
            instructions, cycles = block_cost(bytes(self.engine.mem_read(address, size)), self.cpu)
            trace.instructions[name] += times * instructions
            trace.cycles[name] += times * cycles
        trace.cycles.update({name: times * TAKEN_BRANCH[self.cpu] for name, times in jumps.items()})
