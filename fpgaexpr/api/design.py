"""A compiled model."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..accuracy.wording import method
from ..errors import Error
from ..folder import project
from ..folder.compiled import STORED, Compiled
from ..folder.writer import write_folder
from ..ir import Array, storage
from ..passes.stateful import run_steps
from ..progress import step
from ..report.summary import Summary
from ..samples.batch import Batch, as_steps
from ..samples.calibration import checked_labels
from ..targets.emitted import Emitted
from ..verify import onboard
from ..verify.bits import Verification, checked_manifest, verify, verify_on_port
from ..verify.execution import run_folder
from ..verify.vectors import stored_vectors
from .settings import ARITHMETIC, DATA, carried_over, checked_options

if TYPE_CHECKING:
    from ..boards.build import Built


class Design:
    """One arithmetic, and the code that computes it on one target.

    A design that was read from a folder simulates and verifies the files in that folder, as they
    are at that moment. With `stateful`, the rows of a batch are consecutive steps.
    """

    def __init__(
        self, compiled: Compiled, folder: Path | None = None, typical: Sequence[Array] | None = None
    ) -> None:
        self.compiled = compiled
        self._typical = typical  # a few of the user's samples, for the report; they are not stored
        self._folder = folder
        self._states: Sequence[Array] | None = None

    @staticmethod
    def generate(compiled: Compiled, typical: Sequence[Array] | None = None) -> Design:
        """A design whose code exists, so that whatever its target refuses has been refused."""
        design = Design(onboard.fitted(compiled), None, typical)
        design.emitted  # noqa: B018
        return design

    @staticmethod
    def read(folder: str | os.PathLike[str]) -> Design:
        """The design that `write` left in a folder."""
        project.read_manifest(Path(folder))
        return Design(Compiled.read(Path(folder)), Path(folder).absolute())

    def __call__(self, *inputs: object) -> Any:
        """Compute in NumPy, bit for bit, what the generated code computes. Values are real."""
        batch = self._batch(inputs)
        stored = self.compiled.encode(batch.arrays)
        outputs, self._states = run_steps(self.compiled.lowered.program, stored, self._states)
        return batch.result(self.compiled.decode(outputs))

    def reset(self) -> None:
        """Forget the steps that a stateful design has been called with."""
        self._states = None

    def simulate(self, *inputs: object) -> Any:
        """Build the generated code, and run it from a reset. Values are real."""
        batch = self._batch(inputs)
        return batch.result(self.compiled.decode(self.run_stored(batch.arrays)))

    def run(self, *inputs: object, port: onboard.Port) -> Any:
        """As `simulate`, on the board behind a serial port."""
        batch = self._batch(inputs)
        return batch.result(self.compiled.decode(self.run_stored(batch.arrays, port)))

    def run_stored(
        self, inputs: Sequence[Array], port: onboard.Port | None = None
    ) -> tuple[Array, ...]:
        """As `simulate`, on arrays of shape `(rows, *shape)`, with the outputs left as stored."""
        stored = self.compiled.encode(inputs)
        with self.on_disk() as folder:
            manifest = checked_manifest(folder, self.compiled)
            if port is not None:
                return onboard.run_on_port(manifest, self.compiled.options, port, stored)
            return run_folder(folder, manifest, stored).outputs

    def verify(
        self, *inputs: object, labels: object = None, port: onboard.Port | None = None
    ) -> Verification:
        """Demand this design's exact bits from the generated code, on the inputs (or else on the
        stored ones) and on extreme ones. Raises `VerificationError` if they differ, and `GoalError`
        if the inputs, with their `labels` if any, show that the design misses its goal. With a
        serial `port`, it demands the bits of the board there."""
        if len(inputs) == 1 and isinstance(inputs[0], tuple):
            inputs = inputs[0]
        if labels is not None and not inputs:
            raise Error("labels were given without inputs", help="give the inputs that they label")
        rows = self._batch(inputs, True).arrays if inputs else None
        truth = None if rows is None or labels is None else checked_labels(labels, len(rows[0]))
        with self.on_disk() as folder:
            if port is not None:
                return verify_on_port(folder, self.compiled, rows, truth, port)
            return verify(folder, self.compiled, rows, truth)

    def build(self, *, part: str | None = None, clock_mhz: float | None = None) -> Built:
        """Make the board's bitstream or firmware, in `build/` of the folder that this design was
        read from. With a `part`, synthesise the core alone for it, in the vendor's tool."""
        return onboard.build(self._own_folder(), self.compiled.options, part, clock_mhz)

    def flash(self, port: onboard.Port | None = None, trust: bool = False) -> str:
        """Build if need be, and call the board's programmer. Returns the command that was run.

        A programmer that no shipped board has is run only with `trust`.
        """
        return onboard.flash(self._own_folder(), self.compiled.options, port, trust)

    def _own_folder(self) -> Path:
        if self._folder is None:
            raise Error("a build needs a folder", help="`write` the design, and `Design.read` it")
        return self._folder

    def retarget(self, target: str, **options: Any) -> Design:
        """The same arithmetic for another target, with that target's options."""
        for key in options.keys() & {*ARITHMETIC, *DATA}:
            raise Error(
                f"retarget keeps the arithmetic, so it takes no {key}", help="compile again instead"
            )
        kept = carried_over(self.compiled.options, target, options.get("board") is not None)
        checked = checked_options(target, kept | options)
        return Design.generate(replace(self.compiled, options=checked), self._typical)

    def write(self, folder: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write to a new or empty folder, or over an earlier output. Files that were added there
        are kept, and those that were edited are replaced only with `force`."""
        with step(f"Writing {folder}"):
            files: dict[str, str | bytes] = {
                **self._code(),
                "README.md": project.readme(
                    self.manifest,
                    self.emitted.usage,
                    repr(self),
                    self.compiled.options.keep_samples,
                ),
                "report.html": self.report(),
                STORED: storage.dumps(self.compiled),
            }
            write_folder(Path(folder), files, force)

    def report(self) -> str:
        """The text of `report.html`."""
        from ..report.measure import measure
        from ..report.pages import design_page

        compiled, rows = self.compiled, self._typical or self.compiled.samples
        lowered, is_real = compiled.lowered, self._typical or compiled.options.keep_samples
        measured = measure(compiled.model, lowered, rows, compiled.encode(rows))
        notes = [*(method(lowered.accuracy) if lowered.accuracy else ()), *lowered.notes]
        kind = "typical" if is_real else "synthetic"
        return design_page(compiled.model, self.manifest, self.summary, notes, measured, kind)

    @cached_property
    def emitted(self) -> Emitted:
        compiled, options = self.compiled, self.compiled.options
        backend = import_module(
            f"..targets.{options.target.replace('c', 'c.emit')}.project", __package__
        )
        with step(f"Generating the {options.target} code"):
            emitted: Emitted = backend.emit(compiled.lowered, options, stored_vectors(compiled))
        return onboard.with_board(emitted, compiled)

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """What `manifest.json` says."""
        if self._folder is not None:
            return project.read_manifest(self._folder)
        return project.manifest(self.compiled.lowered, self.compiled.options, self.emitted)

    @property
    def summary(self) -> Summary:
        """The verdict, the figures of accuracy and cost, and the warnings."""
        return Summary.of(self.compiled.lowered, self.compiled.options, self.emitted)

    def __repr__(self) -> str:
        return str(self.summary)

    def _batch(self, inputs: Sequence[object], several_sequences: bool = False) -> Batch:
        model = self.compiled.model
        if model.states:
            inputs = as_steps(model.inputs, inputs, several_sequences)
        return Batch.for_program(model, inputs)

    def _code(self) -> dict[str, str | bytes]:
        manifest = project.manifest(self.compiled.lowered, self.compiled.options, self.emitted)
        return {**self.emitted.files, project.MANIFEST: project.manifest_text(manifest)}

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """The folder that the design was read from, or else a temporary one."""
        if self._folder is not None:
            yield self._folder
            return
        with tempfile.TemporaryDirectory(prefix="fpgaexpr-") as scratch:
            write_folder(Path(scratch), self._code())
            yield Path(scratch)
