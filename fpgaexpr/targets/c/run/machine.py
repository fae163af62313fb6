"""Runs Cortex-M and RISC-V code in Unicorn, counting each basic block of the first inference."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import unicorn as _unicorn
from unicorn import arm_const, riscv_const

from ....device.cpu import CPUS, Cpu
from ....errors import VerificationError
from .cycles import block_cost
from .job import EmulatorJob, EmulatorTrace, Image

unicorn: Any = _unicorn  # it claims to be typed, but is not

_FLASH, _RAM, _PORTS, _STACK = 0, 0x2000_0000, 0x3000_0000, 0x3800_0000
_REGION_SIZE, _STACK_SIZE = 1 << 27, 1 << 16
_RETURN = _FLASH + _REGION_SIZE - 16  # the return address, at which emulation stops
_PAINT = b"\xa5"  # fills the stack, so that its deepest use shows
_START_SECONDS, _SLOWEST_OPERATIONS_A_SECOND = 15, 1e5
_PROFILE_SLOWDOWN = 20  # a profile calls Python for every block of instructions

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
    """Link the design with no C library, and call it on each record of inputs."""
    sizes = job.input_sizes + job.output_sizes
    addresses = list(accumulate((-(-size // 8) * 8 for size in sizes), initial=_PORTS))[:-1]
    (job.scratch / "link.ld").write_text(_LINKER_SCRIPT)
    options = ["-ffreestanding", "-fbuiltin", "-Wl,-T,link.ld", *job.compiler.bare]
    image = job.build("unicorn_main.c", options, addresses=addresses)
    machine = _Machine(CPUS[job.manifest.cpu], image)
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
    """An emulated core, with a program in its memory."""

    def __init__(self, cpu: Cpu, image: Image) -> None:
        self.cpu, self.image = cpu, image
        if cpu.instruction_set == "thumb":
            self.engine = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB)
            registers = "UC_ARM_REG_SP", "UC_ARM_REG_LR", "UC_ARM_REG_PC"
            constants: Any = arm_const
            self.return_address = _RETURN | 1  # an odd address keeps the core in Thumb state
        else:
            self.engine = unicorn.Uc(unicorn.UC_ARCH_RISCV, unicorn.UC_MODE_RISCV32)
            registers = "UC_RISCV_REG_SP", "UC_RISCV_REG_RA", "UC_RISCV_REG_PC"
            constants, self.return_address = riscv_const, _RETURN
        self.sp, self.link, self.pc = (getattr(constants, name) for name in registers)
        if cpu.core_model:
            self.engine.ctl_set_cpu_model(getattr(constants, cpu.core_model))
        self.engine.mem_map(_FLASH, _REGION_SIZE, unicorn.UC_PROT_READ | unicorn.UC_PROT_EXEC)
        for start, size in (_RAM, _REGION_SIZE), (_PORTS, _REGION_SIZE // 2), (_STACK, _STACK_SIZE):
            self.engine.mem_map(start, size, unicorn.UC_PROT_READ | unicorn.UC_PROT_WRITE)
        self.engine.mem_write(_STACK, _PAINT * _STACK_SIZE)
        for address, _, data in image.sections:
            self.engine.mem_write(address, data)

    def call(self, seconds: float) -> None:
        """Run one inference, and raise an error if it crashes or takes more than `seconds`."""
        self.engine.reg_write(self.sp, _STACK + _STACK_SIZE)
        self.engine.reg_write(self.link, self.return_address)
        try:
            self.engine.emu_start(self.image.entry, _RETURN, timeout=int(seconds * 1e6))
        except unicorn.UcError as error:
            raise VerificationError(
                f"the generated C crashed on {self.cpu.name}: {error}"
            ) from None
        if self.engine.reg_read(self.pc) != _RETURN:
            raise VerificationError(f"the generated C did not finish on {self.cpu.name}")

    def profile(self, seconds: float, stages: dict[str, str], trace: EmulatorTrace) -> None:
        """Run one inference, and charge each block to the stage whose function was entered last."""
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
        self.call(seconds * _PROFILE_SLOWDOWN)
        self.engine.hook_del(hook)
        for (name, address, size), times in runs.items():
            instructions, cycles = block_cost(bytes(self.engine.mem_read(address, size)), self.cpu)
            trace.instructions[name] += times * instructions
            trace.cycles[name] += times * cycles
        trace.cycles.update({name: times * self.cpu.branch_cycles for name, times in jumps.items()})
