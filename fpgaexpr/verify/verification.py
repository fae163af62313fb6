"""What a successful `verify` reports, and the check of accuracy that is part of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from ..accuracy.metrics import Reference
from ..accuracy.record import measured_figures
from ..accuracy.wording import table_rows
from ..errors import Error
from ..folder.compiled import Compiled
from ..ir import Array
from ..passes.stateful import run_steps
from ..progress import step
from ..table import table
from .promise import Saturation, require_promise

if TYPE_CHECKING:
    from ..targets.c.run.emulator import Emulation


@dataclass(frozen=True)
class Verification:
    """What a check that passed has measured. The errors are against the float64 model."""

    exact: bool
    samples: int
    max_error: float
    agreement: float  # on the first output
    hard_inputs: int  # extreme and out-of-range rows, which were exact too
    measured: Mapping[str, int]  # by the simulator or the emulator
    clamped_inputs: int  # rows in which an input lay beyond the design's limits
    saturated_outputs: int  # rows in which the model's output lay beyond the design's ceiling
    accuracy: Mapping[str, Any] = field(repr=False)  # by column and by class, as in the manifest
    findings: str = field(repr=False)  # the same in words
    emulation: Emulation | None = None  # of a microcontroller
    device: str | None = None  # the serial port, or what stood in for the board
    device_rows: int = 0

    @property
    def interval(self) -> int | None:
        return self.measured.get("interval")

    @property
    def latency(self) -> int | None:
        return self.measured.get("latency")

    def as_dict(self) -> dict[str, Any]:
        """What `verify --json` prints."""
        keys: tuple[str, ...] = ("exact", "samples", "max_error", "agreement", "hard_inputs")
        keys += ("clamped_inputs", "saturated_outputs", "accuracy")
        entries = {key: getattr(self, key) for key in keys} | dict(self.measured)
        if self.emulation is not None:
            entries["layers"] = list(map(asdict, self.emulation.layers))
        if self.device is not None:
            entries |= {"device": self.device, "device_rows": self.device_rows}
        return entries

    def __str__(self) -> str:
        lines = []
        if self.emulation is not None:
            rows = len(self.emulation.outputs[0])
            lines += [f"It is exact in the emulator too, on {rows} rows:", str(self.emulation)]
        elif self.measured:
            counts = (f"{k.replace('_', ' ')} {v:,}" for k, v in self.measured.items())
            lines.append(f"Measured: {', '.join(counts)}.")
        if self.device is not None:
            link = f"the serial link to {self.device}"
            lines.append(f"It is exact over {link}, on {self.device_rows} rows.")
        return "\n\n".join(filter(None, [self.findings, "\n".join(lines)]))


def verify_accuracy(
    compiled: Compiled,
    inputs: Sequence[Array],
    stored: Sequence[Array],
    labels: Array | None,
    is_given: bool,
    hard: int,
) -> Verification:
    """Measure a design's `stored` outputs, already known to be exact, against the model.

    If the user gave the inputs, they must not show that the promise is missed. `hard` is the number
    of extreme rows that were exact too.
    """
    rows, goal = len(inputs[0]), compiled.goal
    with step("Running the model"):
        expected, _ = run_steps(compiled.model, inputs)
    got = compiled.decode([y[:rows] for y in stored])
    metrics = Reference(goal, expected, labels).measure(got)
    saturation = Saturation.of(compiled, inputs, expected)
    if labels is not None and not any(counts.labels for counts in metrics.classes):
        raise Error("the labels do not fit the model's decisions", "give a class for each decision")
    unasked = "stored" if compiled.request.keep_samples else "synthetic"
    kind = "given" if is_given else unasked
    parts = [f"The code is exact on {rows:,} {kind} inputs and {hard:,} extreme ones."]
    if is_given:
        require_promise(compiled, metrics, saturation)
        if compiled.lowered.accuracy is not None:
            parts[0] += " They show no miss of the goal."
        found = table_rows(goal, {kind: metrics}, len(got))
        parts.append(table(("Accuracy", "Measured", "Goal"), found))
        if any(encoding.is_integer for encoding in compiled.lowered.inputs):
            parts.append(str(saturation))
    else:
        parts[0] += " Give inputs of your own to check the goal too."
    return Verification(
        True,
        rows,
        metrics.largest_error,
        metrics.agreement,
        hard,
        {},
        saturation.clamped_inputs,
        saturation.saturated_outputs,
        measured_figures(goal, metrics, len(got)),
        "\n\n".join(parts),
    )
