"""How the Thumb-2 code of a forest reads its features, and compares them with thresholds.

A float32 is compared by its bits: as signed with a positive threshold, and as unsigned with a
negative one. That sends a NaN left if its sign is set, and right if not. So the splits that want a
NaN on the left read through one pointer, and the others through a second. Both point at the
features, unless a scan finds a NaN. They then point at two copies, whose NaNs have those signs.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..plan.walks import Walk
from .thumb import float_bits, is_immediate, move

_SHORT_REACH = 32  # the elements that a 16-bit load reaches from one pointer
_MOST_EXTRA_POINTERS = 2
_WORTH_A_POINTER = 64  # splits, whose loads then each take two bytes fewer
# Tests of one feature in an inference. A float's load overlaps its threshold's, and so costs less.
_WORTH_A_REGISTER, _WORTH_A_REGISTER_FOR_FLOAT = 1.5, 3.0
_LOADED_TOGETHER, _LOADED_TOGETHER_FOR_FLOAT = 3, 4  # words; each after the first saves a cycle
_SIGN = 1 << 31
_SCANNED = ("r1", "r3", "r4", "r12")  # as many as one IT block can test
_SET_LIMIT = "mov lr, #0xff000000"  # shifted left by one bit, only a NaN is above this


class Operand(NamedTuple):
    """What a split reads."""

    nan_goes_left: int
    place: int


class Test(NamedTuple):
    """The code of a split, and the conditions on which it goes left and right."""

    code: list[str]
    left: str
    right: str


class Splits:
    """Writes the tests of a forest whose features r0 points at. It takes registers from `free`."""

    def __init__(self, walk: Walk, free: list[str]) -> None:
        forest, self._walk = walk.node.forest, walk
        sides = forest.missing_left.data * walk.compares_floats
        places = walk.places[forest.features.data]
        self._operands = list(map(Operand, sides.tolist(), places.tolist()))
        self._thresholds = forest.thresholds.data.tolist()
        self._pointers = {Operand(0, 0): "r0"}  # by the first element that each reaches
        self._loaded, self._constant = ["r1"], ""  # the registers for loads, and for a threshold
        if walk.compares_floats:
            self._loaded.append(free.pop(0))
            self._pointers[Operand(1, 0)] = free.pop(0)
        elif not all(is_immediate(abs(threshold)) for threshold in self._thresholds):
            self._constant = free.pop()
        together = _LOADED_TOGETHER_FOR_FLOAT if walk.compares_floats else _LOADED_TOGETHER
        self._loaded += [free.pop(0) for _ in range(together - len(self._loaded)) if free]
        self._extra: list[Operand] = []
        if not walk.feature.signed or walk.feature.size == 4:  # other loads have no short form
            uses = Counter(map(_block, self._operands)).most_common()
            blocks = [block for block, count in uses if block.place and count >= _WORTH_A_POINTER]
            self._extra = blocks[: min(_MOST_EXTRA_POINTERS, len(free))]
            self._pointers |= {block: free.pop(0) for block in self._extra}
        tests = np.bincount(2 * places + sides, forest.visits)
        worth = _WORTH_A_REGISTER_FOR_FLOAT if walk.compares_floats else _WORTH_A_REGISTER
        busiest = [Operand(n % 2, n // 2) for n in np.argsort(-tests).tolist() if tests[n] >= worth]
        self._kept = dict(zip(busiest, free, strict=False))
        self.registers = {self._constant, *self._pointers.values(), *self._kept.values()}
        self.registers.update(self._loaded, _SCANNED if walk.compares_floats else ())

    def begin(self, copying: str, ready: str) -> Iterator[str]:
        """Yield the code that sets the pointers and loads the features that stay in registers.

        On a NaN it branches to the label `copying`, whose code comes back to `ready`.
        """
        if self._walk.compares_floats:
            yield from self._scan()
            yield from [f"blo {copying}", f"mov {self._pointers[Operand(1, 0)]}, r0", f"{ready}:"]
        for block in self._extra:
            base = self._pointers[block._replace(place=0)]
            yield f"addw {self._pointers[block]}, {base}, #{block.place * self._walk.feature.size}"
        yield from (self._load(register, operand) for operand, register in self._kept.items())

    def copy_features(self, copying: str, ready: str) -> Iterator[str]:
        """Yield the code that writes both copies of float features to the array at r2."""
        if not self._walk.compares_floats:
            return
        left = self._pointers[Operand(1, 0)]
        size = 2 * self._walk.copied_words  # of one copy, in bytes
        yield from [f"{copying}:", *move("r4", size), f"add {left}, r2, r4", "3:"]
        yield "subs r4, #4; ldr r1, [r0, r4]; cmp lr, r1, lsl #1"
        yield f"it lo; biclo r1, r1, #{_SIGN}; str r1, [r2, r4]"
        yield f"it lo; orrlo r1, r1, #{_SIGN}; str r1, [{left}, r4]"
        yield f"cmp r4, #0; bne 3b; mov r0, r2; b {ready}"

    def tests(self, splits: Sequence[int], onward: Sequence[float]) -> Iterator[Test]:
        """Yield the tests of consecutive splits, given the chance of falling through each.

        Loads that follow one another overlap, so a test also loads for the next ones, if they are
        likely enough to be reached.
        """
        needs, held = list(map(self._needs, splits)), dict[Operand | int, str]()
        for first, split in enumerate(splits):
            loads = []
            if not held.keys() >= set(needs[first]):
                batch, chance = list(needs[first]), 1.0
                for later, falls_through in zip(needs[first + 1 :], onward[first:], strict=False):
                    more, chance = [x for x in later if x not in batch], chance * falls_through
                    # Now they take a cycle each. Later they would take one more, if reached.
                    pays = chance * (len(more) + 1) > len(more)
                    if not pays or len(batch) + len(more) > len(self._loaded):
                        break
                    batch += more
                held = dict(zip(batch, self._loaded, strict=False))
                loads = [self._load(register, word) for word, register in held.items()]
            code, left, right = self._compare(split, held)
            yield Test(loads + code, left, right)

    def _needs(self, split: int) -> list[Operand | int]:
        """Return what a split has to load: its feature, and the bits of a float threshold."""
        operand = self._operands[split]
        bits = float_bits(self._thresholds[split]) if self._walk.compares_floats else 0
        needs: list[Operand | int] = [] if operand in self._kept else [operand]
        return needs if is_immediate(bits) else [*needs, bits]

    def _compare(self, split: int, held: dict[Operand | int, str]) -> Test:
        """Return the test of a split, given the registers of what it needs."""
        operand, threshold = self._operands[split], self._thresholds[split]
        register = self._kept.get(operand) or held[operand]
        if self._walk.compares_floats:
            bits = float_bits(threshold)
            code = [f"cmp {register}, {held.get(bits, f'#{bits}')}"]
            return Test(code, "hs", "lo") if threshold < 0 else Test(code, "le", "gt")
        compare, size = "cmn" if threshold < 0 else "cmp", abs(threshold)
        if is_immediate(size):
            code = [f"{compare} {register}, #{size}"]
        else:
            code = [*move(self._constant, size), f"{compare} {register}, {self._constant}"]
        return Test(code, "le", "gt") if self._walk.feature.signed else Test(code, "ls", "hi")

    def _scan(self) -> Iterator[str]:
        """Yield the code that leaves the condition `lo` if any feature is a NaN."""
        places = np.unique(self._walk.places).tolist()
        yield _SET_LIMIT
        for first in range(0, len(places), len(_SCANNED)):
            batch = list(zip(_SCANNED, places[first:], strict=False))
            code = [f"ldr {register}, [r0, #{4 * place}]" for register, place in batch]
            if not first:
                code.append(f"cmp lr, {batch.pop(0)[0]}, lsl #1")
            code += [f"i{'t' * len(batch)} hs"] if batch else []
            yield "; ".join(code + [f"cmphs lr, {register}, lsl #1" for register, _ in batch])

    def _load(self, register: str, operand: Operand | int) -> str:
        if isinstance(operand, int):
            return f"ldr {register}, ={operand}"
        scalar = self._walk.feature
        block = _block(operand) if _block(operand) in self._pointers else operand._replace(place=0)
        width = {1: "b", 2: "h", 4: ""}[scalar.size]
        sign = "s" if scalar.signed and width else ""
        offset = (operand.place - block.place) * scalar.size
        return f"ldr{sign}{width} {register}, [{self._pointers[block]}, #{offset}]"


def _block(operand: Operand) -> Operand:
    """Return the first of the elements that short loads reach from one pointer with this one."""
    return operand._replace(place=operand.place - operand.place % _SHORT_REACH)
