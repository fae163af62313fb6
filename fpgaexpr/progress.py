"""Long steps announce themselves here; whoever owns the terminal decides how to show them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Display = Callable[[str], AbstractContextManager[object]]

_display: ContextVar[Display] = ContextVar("display", default=nullcontext)


def step(description: str) -> AbstractContextManager[object]:
    """Mark the body of a `with` block as one step that the user may have to wait for."""
    return _display.get()(description)


@contextmanager
def shown_by(display: Display) -> Iterator[None]:
    """Have `display` show every step inside this context."""
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)
