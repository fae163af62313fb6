"""Opens what the command line names: models, designs and samples."""

from __future__ import annotations

import runpy
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from traceback import extract_tb

from .. import ir
from ..api.design import Design
from ..api.program import Program, load, trace
from ..errors import Error
from ..folder.compiled import STORED
from ..samples import ReadOptions, read_samples
from ..samples.batch import Batch, as_steps, input_shapes

_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".pkl", ".safetensors", ".h5", ".keras", ".tflite", ".py")


def open_model(name: str, trust: bool) -> Program:
    """Read a model file, or trace what `FILE.py:FUNCTION` returns."""
    script, _, function = name.rpartition(":")
    if script.endswith(".py"):
        return _from_script(Path(script), function)
    suffix = Path(name).suffix.lower()
    if suffix == ".pt2":
        return _from_exported(Path(name), trust)
    if suffix in _CHECKPOINTS:
        raise Error(
            f"{name} is no model that fpgaexpr reads",
            help="export to ONNX, or name FILE.py:FUNCTION, which returns (module, example_inputs)",
        )
    return load(name)


def open_model_or_design(name: str, trust: bool) -> Program | Design:
    return Design.read(name) if Path(name, STORED).exists() else open_model(name, trust)


def reading_of(args: Namespace) -> ReadOptions:
    label_column = getattr(args, "label_column", None)
    return ReadOptions.of(args.columns, label_column, args.header, args.pixel_range)


def open_samples(path: Path, program: ir.Program, args: Namespace) -> tuple[ir.Array, ...]:
    return read_samples(path, input_shapes(program), reading_of(args))


def open_batch(program: ir.Program, args: Namespace) -> Batch:
    """Read the file that `--inputs` names as rows of the program's inputs."""
    arrays = open_samples(args.inputs, program, args)
    return Batch.for_program(
        program, as_steps(program.inputs, arrays) if program.states else arrays
    )


def _from_script(script: Path, function: str) -> Program:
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
    return trace(model, *(examples if isinstance(examples, tuple | list) else [examples]))


def _from_exported(path: Path, trust: bool) -> Program:
    """Read a `.pt2` file. That can run code, so the user must have said `--trust`."""
    if not trust:
        raise Error(
            f"{path} can run any code when it is opened",
            help="add --trust if you know where it comes from, or use ONNX",
        )
    with _users_code(path):
        import torch

        from ..frontend.torch import from_exported

        exported = torch.export.load(path)
    return Program(from_exported(exported))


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
