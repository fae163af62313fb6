"""Imports Keras on a backend that is installed."""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...errors import Error

_VARIABLE = "KERAS_BACKEND"
_INSTALL = "pip install 'fpgaexpr[keras]'"


def _configured_backend() -> str:
    """Return the backend that Keras would start on, by the rules that Keras documents."""
    if chosen := os.environ.get(_VARIABLE):
        return chosen
    settings = Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json").expanduser()
    with suppress(OSError, ValueError, LookupError, TypeError):
        return str(json.loads(settings.read_bytes())["backend"])
    return "tensorflow"


def _import_keras() -> Any:
    """Import Keras on the user's own backend, or on torch if that one is not installed.

    A process can start Keras only once. Choosing torch over a backend that works would therefore
    change what the user's own code gets from a later import.
    """
    before = os.environ.get(_VARIABLE)
    if "keras" not in sys.modules and find_spec(_configured_backend().partition(".")[0]) is None:
        os.environ[_VARIABLE] = "torch"
    try:
        module = import_module("keras")
    except ImportError as error:
        raise Error(f"Keras cannot start: {error}", _INSTALL) from None
    finally:
        os.environ.pop(_VARIABLE, None)
        if before is not None:
            os.environ[_VARIABLE] = before
    if int(module.__version__.partition(".")[0]) < 3:
        raise Error(
            f"Keras {module.__version__} is installed, and Keras 3 is needed",
            help=f"save the model as .h5, and load that in an environment made by {_INSTALL}",
        )
    return module


keras = _import_keras()
