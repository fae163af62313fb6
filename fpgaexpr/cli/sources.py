"""Opens what the command line names: models, designs and samples."""

from __future__ import annotations

import runpy
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from traceback import extract_tb
from typing import Any

from .. import ir
from ..api.design import Design
from ..api.program import Program, load, trace
from ..errors import Error
from ..folder.compiled import STORED
from ..samples import ReadOptions, read_samples
from ..samples.batch import Batch, as_steps, input_features, input_shapes
from .arguments import LOAD_FLAGS

_FORMS = {
    "shapes": "--shape x=1,10,3",
    "constants": "--constant sr=16000, --constant mask=1,1,0 or --constant table=FILE.npy",
    "states": "--state h_in=h_out",
}


def open_model(name: str, args: Namespace) -> Program:
    """Read a model file, or trace what `FILE.py:FUNCTION` returns."""
    options = _load_options(args)
    script, _, function = name.rpartition(":")
    if script.endswith(".py"):
        if options.pop("shapes", None):
            raise Error(f"--shape does not apply to {name}", "return examples of that shape")
        return _from_script(Path(script), function, options)
    samples = getattr(args, "samples", None) or getattr(args, "inputs", None)
    return load(name, trust=args.trust, **options).for_samples(samples)


def open_models_or_designs(names: Sequence[str], args: Namespace) -> list[Program | Design]:
    """Open each name. The flags that say how to load a model apply to all that are models."""
    compiled = [name for name in names if Path(name, STORED).exists()]
    if len(compiled) == len(names) and (options := _load_options(args)):
        raise Error(
            f"{LOAD_FLAGS[next(iter(options))]} does not apply to a compiled folder",
            help="give it when compiling",
        )
    return [Design.read(name) if name in compiled else open_model(name, args) for name in names]


def _load_options(args: Namespace) -> dict[str, Any]:
    """Return the keyword arguments of `load` for the flags that were given."""
    options: dict[str, Any] = {"outputs": args.outputs} if args.outputs else {}
    for option, parse in (("shapes", _sizes), ("constants", _value), ("states", str)):
        for text in getattr(args, option) or ():
            flag, (name, _, value) = LOAD_FLAGS[option], text.rpartition("=")
            if name in options.setdefault(option, {}):
                raise Error(f"{flag} names {name!r} twice")
            try:
                if not name:
                    raise ValueError(text)
                options[option][name] = parse(value)
            except ValueError:
                raise Error(f"cannot read {flag} {text}", f"write {_FORMS[option]}") from None
    return options


def _sizes(text: str) -> list[int]:
    return [int(size) for size in text.split(",")]


def _value(text: str) -> object:
    """Parse a number, numbers with commas between them, or the name of an .npy file."""
    if text.lower().endswith(".npy"):
        return read_samples(text, {"constant": ()})[0]
    return [int(n) if n.strip().lstrip("+-").isdigit() else float(n) for n in text.split(",")]


def reading_of(args: Namespace) -> ReadOptions:
    label_column = getattr(args, "label_column", None)
    return ReadOptions.of(args.columns, label_column, args.header, args.pixel_range)


def open_samples(path: Path, program: ir.Program, args: Namespace) -> tuple[ir.Array, ...]:
    return read_samples(path, input_shapes(program), reading_of(args), input_features(program))


def open_batch(program: ir.Program, args: Namespace) -> Batch:
    """Read the file that `--inputs` names as rows of the program's inputs."""
    arrays = open_samples(args.inputs, program, args)
    return Batch.for_program(
        program, as_steps(program.inputs, arrays) if program.states else arrays
    )


def _from_script(script: Path, function: str, options: dict[str, Any]) -> Program:
    """Run a function of the user's script, and trace the model and examples that it returns."""
    if not script.is_file():
        raise Error(f"{script} does not exist")
    sys.path.insert(0, str(script.resolve().parent))
    with _users_code(script):
        build = runpy.run_path(str(script)).get(function)
        if not callable(build):
            raise Error(f"{script} has no function {function!r}")
        result = build()
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise Error(f"{script}:{function} must return (module, example_inputs)")
    model, examples = result
    if ties := options.get("states"):  # a traced model's ports may be given by position
        options["states"] = {_port(source): _port(sink) for source, sink in ties.items()}
    return trace(
        model, *(examples if isinstance(examples, tuple | list) else [examples]), **options
    )


def _port(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


@contextmanager
def _users_code(path: Path) -> Iterator[None]:
    """Report an exception in the user's code as bad input, and keep its prints off stdout."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except Error:
        raise
    except Exception as error:
        lines = [f.lineno for f in extract_tb(error.__traceback__) if f.filename == str(path)]
        place = f"{path}:{lines[-1]}" if lines else path
        raise Error(f"{place}: {type(error).__name__}: {error}") from None
