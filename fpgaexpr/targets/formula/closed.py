"""One closed expression for each output, where that stays within reason."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal

from ...errors import Error

MOST_CHARACTERS = 50_000_000

_NAME = re.compile(r"(\b[a-z]\w*_\d+\b)")  # of one element, such as dense_12


def require_closable(formulas: Mapping[str, str], wanted: Sequence[str]) -> None:
    """Raise an error if substituting into the `wanted` formulas would make them too long.

    `formulas` maps names to texts, each after those that it reads. Only lengths are computed.
    """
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
    """Return the wanted formulas, with every intermediate variable substituted."""
    require_closable(formulas, wanted)

    def expand(name: str) -> str:
        """Substitute with a stack of its own, since a chain of variables can be very long."""
        texts, stack = [], _NAME.split(formulas[name])[::-1]
        while stack:
            part = stack.pop()
            if part in formulas:
                stack += [")", *_NAME.split(formulas[part])[::-1], "("]
            else:
                texts.append(part)
        return "".join(texts)

    return {name: expand(name) for name in wanted if name in formulas}
