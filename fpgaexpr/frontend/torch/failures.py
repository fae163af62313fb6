"""Keeps torch's own tracebacks and logs from the user, and says what went wrong in their place."""

from __future__ import annotations

import logging
import re
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from types import FrameType

import torch

from ...errors import Error
from ..boundary import source_line
from ..values import Unsupported
from .graph import DATA_DEPENDENT_SIZE

_SCRIPT_TRACEBACK = "Traceback of TorchScript"
_LONGEST_CAUSE = 300  # characters; torch may go on to list every back end or overload
_TORCHS_ADVICE = re.compile(r"\. (This could be because|Please check|If this type)")

# The failures that torch's own words do not explain: a pattern, the cause and the way out.
_KNOWN_FAILURES = (
    ("DataDependent", *DATA_DEPENDENT_SIZE),
    (
        "in output, which is not a known type",
        "returns an object that is no tensor",
        "return tensors, in tuples, lists or dicts; for a distribution, its mean or its logits",
    ),
    (
        r"Could not run '[^']*' with arguments from the '(Quantized)?CPU' backend",
        "passes a real tensor to a quantised layer, or the reverse",
        "put a QuantStub before the quantised layers, and a DeQuantStub before any others",
    ),
)


@contextmanager
def quietly() -> Iterator[None]:
    """Silence torch, which remarks on its own internals and prints the graph if export fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(level)


@contextmanager
def explaining(failure: str, help: str) -> Iterator[None]:
    """Run the body quietly, and turn what it raises into an `Error` that names the user's line.

    `failure` and `help` word an exception that is not already a refusal of ours.
    """
    try:
        with quietly():
            yield
    except Unsupported as refusal:
        raise Error(f"{_place(refusal)} {refusal.message}", refusal.help) from None
    except Error:
        raise
    except Exception as error:  # this runs the user's own code, which can raise anything
        for pattern, cause, way_out in _KNOWN_FAILURES:
            if re.search(pattern, f"{type(error).__name__} {error}"):
                raise Error(f"{_place(error)} {cause}", way_out) from None
        raise Error(f"{_place(error)} {failure}: {cause_of(error)}", help) from None


def cause_of(error: BaseException) -> str:
    """Return the one line of an exception that says what is wrong."""
    text = str(error).strip()
    if _SCRIPT_TRACEBACK in text:  # the cause follows the traceback
        text = re.split(r"(?m)^[\w.]*(?:Error|Exception): ", text)[-1]
    line = _TORCHS_ADVICE.split(next(iter(text.splitlines()), ""))[0]
    if not line or not isinstance(error, RuntimeError):
        line = f"{type(error).__name__}: {line}".removesuffix(": ")
    return line if len(line) <= _LONGEST_CAUSE else f"{line[:_LONGEST_CAUSE]}..."


def _place(error: BaseException) -> str:
    """Name the layer that failed, or else the model, with the user's line if there is one."""
    causes = [error, error.__cause__] if error.__cause__ else [error]
    frames = [frame for cause in causes for frame in traceback.walk_tb(cause.__traceback__)]
    # TorchScript gives its own frames in the message.
    scripted = f"{error}\n{error.__cause__}".partition(_SCRIPT_TRACEBACK)[2]
    line = source_line(scripted.rpartition("original code")[2]) or source_line(stack_text(frames))
    owners = [
        frame.f_locals.get("self") for frame, _ in frames if frame.f_code.co_name == "forward"
    ]
    modules = [owner for owner in owners if isinstance(owner, torch.nn.Module)]
    paths = {id(part): path for path, part in modules[0].named_modules()} if modules else {}
    path = next((paths[id(part)] for part in modules[::-1] if paths.get(id(part))), "")
    path = path.removeprefix("_export_root").lstrip(".")  # torch.export wraps the model
    return (f"layer {path!r}" if path else "the model") + (f" ({line})" if line else "")


def stack_text(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Return stack frames as Python prints them, without reading their source files."""
    return "\n".join(f'File "{frame.f_code.co_filename}", line {line}' for frame, line in frames)
