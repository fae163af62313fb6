"""An estimate of Cortex-M cycles, by class of instruction and with no wait states.

It has never been checked against silicon. RISC-V cores differ too much to have one.
"""

from __future__ import annotations

import re
from collections.abc import Callable

import capstone

from ....device.cpu import Cpu

Instruction = tuple[str, str]  # a mnemonic, and its operands

_FLOAT_RESULT = re.compile("vn?(fm|ml|fnm)[as]|vn?mul|vadd|vsub|vcvt")
_ARMV7M_CYCLES = {"ldrd|strd": 3, "vn?(fm|ml|fnm)[as]": 3, "vdiv|vsqrt": 14, "[su]div": 7}


def block_cost(code: bytes, cpu: Cpu) -> tuple[int, int]:
    """Return the instructions and the cycles of a basic block, less those of a taken branch."""
    if cpu.instruction_set == "riscv32":
        position = count = 0
        while position < len(code):  # an instruction is compressed unless its low bits are 11
            position, count = position + (4 if code[position] & 3 == 3 else 2), count + 1
        return count, 0
    thumb = capstone.Cs(capstone.CS_ARCH_ARM, capstone.CS_MODE_THUMB | capstone.CS_MODE_MCLASS)
    block = [(name, operands) for _, _, name, operands in thumb.disasm_lite(code, 0)]
    if cpu.cycle_model is None:
        return len(block), 0
    return len(block), sum(map(CYCLE_MODELS[cpu.cycle_model], [("", ""), *block], block))


def _transfer_cycles(name: str, operands: str) -> int | None:
    """Return the cycles of a load or store of several registers, or None for anything else."""
    if not re.match("v?(ldm|stm|push|pop)", name):
        return None
    registers = re.findall(r"\w+", operands[operands.index("{") :])
    return 1 + sum(2 if register[0] == "d" else 1 for register in registers)


def _armv6m_cycles(_previous: Instruction, instruction: Instruction) -> int:
    """Return an instruction's cycles on a two-stage pipeline, where no two overlap."""
    return _transfer_cycles(*instruction) or (2 if re.match("ldr|str|bl$", instruction[0]) else 1)


def _armv7m_cycles(previous: Instruction, instruction: Instruction) -> int:
    """Return an instruction's cycles on a three-stage pipeline, given the one before it."""
    name, operands = instruction
    words, written = re.findall(r"\w+", operands), previous[1].partition(",")[0]
    after_load = re.match("v?ldr(?!d)", previous[0])
    fixed = [cycles for pattern, cycles in _ARMV7M_CYCLES.items() if re.match(pattern, name)]
    if known := _transfer_cycles(name, operands) or (fixed[0] if fixed else None):
        cycles = known
    elif re.match("v?ldr", name):  # neighbouring loads overlap, unless one gives the next's address
        cycles = 1 if after_load and written not in words[1:] else 2
        if words[0].startswith("d"):  # a double takes two transfers
            cycles += 1
    elif re.match("v?str", name):
        immediate = name[0] != "v" and not re.search(r"\[\w+, [a-z]", operands)
        cycles = 1 if after_load or immediate else 2
    else:
        cycles = 2 if name.startswith("vmov") and operands.count(",") > 1 else 1
    read = words if name.startswith("vstr") else words[1:]
    waits_for_float = _FLOAT_RESULT.match(previous[0]) and written in read
    return cycles + 1 if waits_for_float else cycles


# Each gives the cycles of an instruction, from the one before it and itself.
CYCLE_MODELS: dict[str, Callable[[Instruction, Instruction], int]] = {
    "armv6m": _armv6m_cycles,
    "armv7m": _armv7m_cycles,
}
