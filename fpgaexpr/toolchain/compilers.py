"""Finds C and C++ compilers, for this machine and for microcontrollers."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec

from ..errors import Error
from . import tools


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]  # with the options that choose its target
    env: Mapping[str, str] | None = None
    bare: tuple[str, ...] = ()  # what links a program that has no C library


# For each processor: GCC's possible names, its options, and zig's.
_CROSS = {
    "cortex-m4": (
        ["arm-none-eabi-gcc"],
        "-mcpu=cortex-m4 -mthumb -mfpu=fpv4-sp-d16 -mfloat-abi=hard",
        "-target thumb-freestanding-eabihf -mcpu=cortex_m4+vfp4d16sp",
    ),
    "cortex-m0": (
        ["arm-none-eabi-gcc"],
        "-mcpu=cortex-m0plus -mthumb",
        "-target thumb-freestanding-eabi -mcpu=cortex_m0plus",
    ),
    "rv32imc": (
        ["riscv64-unknown-elf-gcc", "riscv32-unknown-elf-gcc", "riscv-none-elf-gcc"],
        "-march=rv32imc -mabi=ilp32",
        "-target riscv32-freestanding-none -mcpu=generic_rv32+m+c",
    ),
    "avr": (["avr-gcc"], "", None),
}
_ZIG_OPTIONS = "-fomit-frame-pointer -fno-unwind-tables -fno-sanitize=undefined -g"


def host(language: str) -> Compiler:
    """The compiler that `CC` or `CXX` names, or else the usual one. `language` is c or c++."""
    if chosen := os.environ.get("CC" if language == "c" else "CXX"):
        return Compiler(tuple(shlex.split(chosen)))
    if language == "c++":
        tool = tools.find("c++")
        return Compiler((str(tool.path),), tool.env)
    for name in ("cc", "gcc", "clang"):
        if path := shutil.which(name):
            return Compiler((path,))
    raise Error("running C needs a C compiler", help="install GCC or Clang, or name one in CC")


def cross(cpu: str) -> Compiler | None:
    """The user's GCC for a microcontroller, or else the compiler of the `mcu` extra."""
    names, options, _ = _CROSS[cpu]
    for name in names:
        if path := shutil.which(name):
            return Compiler((path, *options.split()), bare=("-nostdlib", "-lgcc"))
    return zig(cpu)


def gcc(cpu: str) -> list[str]:
    """GCC's usual name for a microcontroller, and its options."""
    names, options, _ = _CROSS[cpu]
    return [names[0], *options.split()]


def zig(cpu: str) -> Compiler | None:
    """Clang, as the ziglang package ships it."""
    _, _, options = _CROSS[cpu]
    if options is None or not find_spec("ziglang"):
        return None
    command = sys.executable, "-m", "ziglang", "cc"
    return Compiler((*command, *options.split(), *_ZIG_OPTIONS.split()))
