"""Progress and notices, on standard error."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import Notice

_PATIENCE = 1.0  # seconds that a step may take unannounced
_ERASE = "\r\x1b[K"
_open_steps: list[object] = []


@contextmanager
def show_step(description: str) -> Iterator[None]:
    """Announce a step once it proves slow. A terminal gets a line that counts the seconds, and a
    log gets one plain line."""
    done, start, terminal = threading.Event(), time.monotonic(), sys.stderr.isatty()

    def announce() -> None:
        while not done.wait(_PATIENCE):
            if _open_steps[-1] is not done:
                continue
            if not terminal:
                return _write(f"{description} ...\n")
            _write(f"{_ERASE}{description[-64:]} ... {time.monotonic() - start:.0f} s")

    _open_steps.append(done)
    announcer = threading.Thread(target=announce, daemon=True)
    announcer.start()
    try:
        yield
    finally:
        done.set()
        announcer.join()
        _open_steps.pop()
        _write(_ERASE if terminal else "")


def show_warning(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
    kind = "note: " if issubclass(category, Notice) else "warning:"
    _write(f"{_ERASE if sys.stderr.isatty() else ''}{kind} {message}\n")


def _write(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
