"""One closed expression for each output, where that stays within reason."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal

from ...errors import Error

MOST_CHARACTERS = 50_000_000

_NAME = re.compile(r"(\b[a-z]\w*_\d+\b)")


def require_closable(formulas: Mapping[str, str], wanted: Sequence[str]) -> None:
    """Each formula comes after those that it reads."""
    sizes: dict[str, int] = {}
    for name, text in formulas.items():
        reads = (read for read in _NAME.findall(text) if read in sizes)
        sizes[name] = len(text) + sum(sizes[read] + 2 - len(read) for read in reads)
    if (size := sum(sizes.get(name, 0) for name in wanted)) > MOST_CHARACTERS:
        raise Error(
            f"closed expressions would take {Decimal(size):.2e} characters, "
            f"and the limit is {MOST_CHARACTERS:,}",
            "leave out --closed, so that intermediate variables keep the size linear",
        )


def closed_formulas(formulas: Mapping[str, str], wanted: Sequence[str]) -> dict[str, str]:
    """The wanted formulas, with every intermediate variable substituted."""
    require_closable(formulas, wanted)

    def substituted(name: str) -> str:
        texts, stack = [], _NAME.split(formulas[name])[::-1]
        while stack:
            part = stack.pop()
            if part in formulas:
                stack += [")", *_NAME.split(formulas[part])[::-1], "("]
            else:
                texts.append(part)
        return "".join(texts)

    return {name: substituted(name) for name in wanted if name in formulas}
