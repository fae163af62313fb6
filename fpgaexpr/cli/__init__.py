"""The command line. Each command is a module with a `main`, imported only when it runs."""

from __future__ import annotations

import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from importlib import import_module

from .. import progress
from ..errors import Error
from .arguments import parser
from .display import show_step, show_warning

_BAD_INPUT, _FAULT, _INTERRUPTED = 2, 3, 128 + signal.SIGINT


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Return 0 on success, 1 if a check or a goal failed, and 2 for bad input."""
    args = parser().parse_args(argv)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up, as on Ctrl-C
    try:
        with warnings.catch_warnings(), progress.shown_by(show_step):
            warnings.showwarning = show_warning
            import_module(f".{args.command}", __package__).main(args)
            sys.stdout.flush()
    except Error as error:
        return _fail(str(error), error.exit_status)
    except BrokenPipeError:  # whoever was reading has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        return _fail(f"{place}{error.strerror or error}", _BAD_INPUT)
    except MemoryError:
        return _fail("out of memory\nhelp:  use fewer samples, or a smaller model", _BAD_INPUT)
    except KeyboardInterrupt:
        return _fail("interrupted", _INTERRUPTED)
    except Exception:
        traceback.print_exc()
        return _fail("this is a fault in fpgaexpr; please report the lines above", _FAULT)
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _fail(message: str, status: int) -> int:
    print(f"error: {message}", file=sys.stderr)
    return status
