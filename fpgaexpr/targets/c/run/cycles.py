"""An estimate of Cortex-M cycles, by class of instruction and with no wait states.

It has never been checked against silicon. RISC-V cores differ too much to have one.
"""

from __future__ import annotations

import re

import capstone

TAKEN_BRANCH = {"cortex-m4": 2, "cortex-m0": 1, "rv32imc": 0}  # cycles to refill the pipeline

_FLOAT_RESULT = re.compile("vn?(fm|ml|fnm)[as]|vn?mul|vadd|vsub|vcvt")
_M4_CYCLES = {"ldrd|strd": 3, "vn?(fm|ml|fnm)[as]": 3, "vdiv|vsqrt": 14, "[su]div": 7}


def block_cost(code: bytes, cpu: str) -> tuple[int, int]:
    """The instructions and the cycles of one basic block."""
    if cpu == "rv32imc":
        position = count = 0
        while position < len(code):
            position, count = position + (4 if code[position] & 3 == 3 else 2), count + 1
        return count, 0
    thumb = capstone.Cs(capstone.CS_ARCH_ARM, capstone.CS_MODE_THUMB | capstone.CS_MODE_MCLASS)
    block = [(name, operands) for _, _, name, operands in thumb.disasm_lite(code, 0)]
    if cpu == "cortex-m0":
        return len(block), sum(_m0_cycles(*instruction) for instruction in block)
    earlier = [("", ""), *block]
    return len(block), sum(map(_m4_cycles, earlier, block))


def _transfer_cycles(name: str, operands: str) -> int | None:
    if not re.match("v?(ldm|stm|push|pop)", name):
        return None
    registers = re.findall(r"\w+", operands[operands.index("{") :])
    return 1 + sum(2 if register[0] == "d" else 1 for register in registers)


def _m0_cycles(name: str, operands: str) -> int:
    return _transfer_cycles(name, operands) or (2 if re.match("ldr|str|bl$", name) else 1)


def _m4_cycles(previous: tuple[str, str], instruction: tuple[str, str]) -> int:
    name, operands = instruction
    words, written = re.findall(r"\w+", operands), previous[1].partition(",")[0]
    after_load = re.match("v?ldr(?!d)", previous[0])
    fixed = [cycles for pattern, cycles in _M4_CYCLES.items() if re.match(pattern, name)]
    if known := _transfer_cycles(name, operands) or (fixed[0] if fixed else None):
        cycles = known
    elif re.match("v?ldr", name):  # neighbouring loads overlap, unless one gives the next's address
        cycles = (1 if after_load and written not in words[1:] else 2) + (words[0][0] == "d")
    elif re.match("v?str", name):
        immediate = name[0] != "v" and not re.search(r"\[\w+, [a-z]", operands)
        cycles = 1 if after_load or immediate else 2
    else:
        cycles = 2 if name.startswith("vmov") and operands.count(",") > 1 else 1
    read = words if name.startswith("vstr") else words[1:]
    return cycles + bool(_FLOAT_RESULT.match(previous[0]) and written in read)
