"""C99 for microcontrollers and for the host: no heap, no dependencies, and one arena."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ....errors import Error
from ....ir import Shape
from ....ir.names import comment
from ....lowered import Lowered
from ....request import Request
from ...manifest import CManifest, CStageEntry, common_fields
from ...target import Emitted, Vectors
from ..plan.fit import CpuPlan, LoopPlan
from ..plan.types import BY_DTYPE, FLOATS, UINT32
from .calls import Calls
from .port_macros import varying_run
from .ports import Port, ports, vector_files
from .rendering import render
from .stages import Function, StageWriter
from .tiles import TileWriter
from .unit import TranslationUnit

BENCH = "test/bench.c"

_FILES = {
    "{}.c": "model.c",
    "{}.h": "model.h",
    "{}_scale.h": "scale.h",
    "{}_self_test.c": "self_test.c",
    BENCH: "bench.c",
    "Makefile": "Makefile",
    "CMakeLists.txt": "CMakeLists.txt",
    "library.json": "library.json",
    "library.properties": "library.properties",
    "zephyr/module.yml": "module.yml",
}
_SELF_TEST_BYTES = 2048  # of inputs; there is always one vector
_MOST_SELF_TESTS = 4


def emit(fitted: CpuPlan, lowered: Lowered, request: Request, vectors: Vectors) -> Emitted:
    name, cpu = request.name, request.cpu
    plan = fitted.plan
    _check_floats(plan, cpu)
    unit = TranslationUnit(name, cpu, plan.program)
    functions = {
        stage: (TileWriter if nest.contractions else StageWriter)(unit, plan, nest).write()
        for stage, nest in plan.nests.items()
    }
    inputs, outputs = ports(lowered, plan.program)
    calls = Calls(unit, fitted, functions)
    calls.run([port.name for port in outputs])
    top = f"{name}_step" if plan.program.states else f"{name}_run"
    values: dict[str, Any] = {
        "name": name,
        "top": top,
        "unit": unit,
        "inputs": inputs,
        "outputs": outputs,
        "types": {port.name: unit.type_name(port.scalar) for port in inputs + outputs},
        "fitted": fitted,
        "calls": calls,
        "states": [calls.declaration(state.input.name) for state in plan.program.states],
        "resets": list(calls.reset_lines()),
        "members": dict.fromkeys([*calls.members, UINT32]),  # which aligns the arena
        "by_element": _by_element,
        "tester": TranslationUnit(name, cpu, plan.program),
        "tested": _self_tests(inputs, vectors),
    }
    files = {path.format(name): render(template, **values) for path, template in _FILES.items()}
    flash = unit.table_bytes + unit.code_bytes
    manifest = CManifest(
        **common_fields(lowered, request),
        top=top,
        sources=(f"{name}.c",),
        cpu=cpu,
        ram_bytes=fitted.ram_bytes,
        flash_bytes=flash,
        arena_bytes=fitted.arena.size,
        bench=BENCH,
        operations=plan.operations,
        stages=tuple(_stage_entry(plan, *each) for each in functions.items()),
        probes=tuple(calls.probes),
    )
    cost = (
        (
            "RAM",
            f"{fitted.ram_bytes:,} bytes: {fitted.arena.size:,} of arena, {plan.port_bytes:,} of "
            f"inputs and outputs, {fitted.stack_bytes:,} allowed for the stack",
        ),
        ("Flash", f"about {flash:,} bytes: {unit.table_bytes:,} of tables, and code by estimate"),
    )
    slowed = "To fit that RAM, some layers run in plain loops, which are several times slower."
    warnings = (slowed,) if fitted.slowed else ()
    every_file: dict[str, str | bytes] = {**files, **vector_files(lowered, vectors)}
    usage = render("usage.md", **values)
    return Emitted(every_file, manifest, usage, cost, warnings)


def _stage_entry(plan: LoopPlan, name: str, function: Function) -> CStageEntry:
    nest = plan.nests[name]
    ram = sum(plan.buffers[array].size for array in function.arrays if array in plan.buffers)
    return CStageEntry(
        name=name,
        layer=comment(nest.stage.layer.name),
        function=function.symbol,
        owns=tuple(function.owns),
        ram_bytes=ram + nest.scratch_bytes,
    )


def _check_floats(plan: LoopPlan, cpu: str) -> None:
    used = {buffer.scalar for buffer in plan.buffers.values()}
    widest = {"host": 16, "avr": 4}.get(cpu, 8)
    for type, scalar in FLOATS.items():
        if scalar in used and scalar.size > widest:
            raise Error(
                f"C compilers for {cpu} have no {type.value}",
                help="use --number float32, or --cpu host",
            )


def _self_tests(inputs: list[Port], vectors: Vectors) -> Vectors:
    each = sum(port.count * port.scalar.size for port in inputs)
    rows = min(max(_SELF_TEST_BYTES // each, 1), _MOST_SELF_TESTS)
    return Vectors(*(tuple(a[:rows] for a in side) for side in (vectors.inputs, vectors.outputs)))


def _by_element(
    unit: TranslationUnit, values: ArrayLike, shape: Shape, dtype: str
) -> tuple[list[str], str]:
    """Numbers that broadcast to `shape`: the rows of a table, and its index at element `i`.

    Where all are equal there is no table, and the second is the number itself.
    """
    (table, stride), scalar = varying_run(np.asarray(values, dtype), shape), BY_DTYPE[dtype]
    if len(table) == 1:
        return [], unit.literal(table.item(), scalar)
    return unit.rows(table, scalar), f"i / {stride} % {table.size}"
