"""Lists of named passes, with an optional legality check and dump after each.

Both are off by default, since a check proves every range anew. `observing` switches them on.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ..ir import Program
from ..ir.check import IllegalProgram, check

Pass = tuple[str, Callable[[Program], Program]]  # the name of a phase, and its rewrite
Check = Callable[[Program], None]  # raises IllegalProgram
DumpSink = Callable[[str, Program], None]  # takes the name of a phase, and the program after it

_checking: ContextVar[bool] = ContextVar("checking", default=False)
_sink: ContextVar[DumpSink | None] = ContextVar("sink", default=None)


@contextmanager
def observing(check: bool = False, dump: DumpSink | None = None) -> Iterator[None]:
    """Check the program after every phase, or hand it to `dump`, or both, inside this context.

    What an enclosing context has switched on stays on, though a new sink replaces the old one.
    """
    checking, sink = _checking.set(check or _checking.get()), _sink.set(dump or _sink.get())
    try:
        yield
    finally:
        _checking.reset(checking)
        _sink.reset(sink)


def run_passes(program: Program, passes: Iterable[Pass], check: Check = check) -> Program:
    """Apply the passes in order, and `record` the result of each under its name."""
    for name, rewrite in passes:
        program = record(name, rewrite(program), check)
    return program


def record(phase: str, program: Program, check: Check = check) -> Program:
    """Check and dump the program that a phase has made, as `observing` asks, and return it."""
    if _checking.get():
        try:
            check(program)
        except IllegalProgram as fault:
            fault.add_note(f"after the phase {phase!r}")
            raise
    if sink := _sink.get():
        sink(phase, program)
    return program
