"""The rules that every program keeps. A failure here is a bug in the pass that built it."""

from __future__ import annotations

import math
from collections import Counter

import numpy as np

from .expr import FUNCTIONS, Op, is_reduction, walk
from .intervals import Intervals, declared_interval, prove_intervals
from .load import Indirect, Table
from .names import VALUE_NAME
from .program import Input, Program, Scan, Signature, Stage
from .types import Type


class IllegalProgram(AssertionError):
    """A program breaks a rule of the IR."""


def check(program: Program) -> None:
    """Raise `IllegalProgram` unless the program keeps the rules that hold in every phase.

    Names, shapes, types and axes must fit together. The proved intervals must show that no shift
    count is negative, that no lookup leaves its table, and that each state stays in its declared
    range.
    """
    _check_structure(program)
    _check_ranges(program, prove_intervals(program))


def check_typed(program: Program) -> None:
    """Run `check`, and require that every real value has been given a number format."""
    check(program)
    for stage in program.stages():
        for node in walk(stage.value):
            _require(node.type is not Type.REAL, stage.name, "still has a real value")


def check_lowered(program: Program) -> None:
    """Run `check_typed`, and require that every elementary function has been expanded."""
    check_typed(program)
    for stage in program.stages():
        for node in walk(stage.value):
            _require(node.op not in FUNCTIONS, stage.name, f"still has {node.op.value}")


def _require(condition: object, name: str, fault: str) -> None:
    if not condition:
        raise IllegalProgram(f"{name} {fault}")


def _check_structure(program: Program) -> None:
    """Check that names are unique and written before they are read, and that sizes agree."""
    written = [name for node in program.nodes for name in node.writes]
    _require(len(program.values) == len(program.sources) + len(written), "a name", "is used twice")
    for name, count in Counter(program.names()).items():
        _require(count == 1, name, "is used twice")
        _require(VALUE_NAME.fullmatch(name), name, "did not come from a Namer")
    known = {source.name: program.values[source.name] for source in program.sources}
    for source in program.sources:
        bounded = source.low is not None and source.high is not None
        _require(bounded == (source.type is Type.INT), source.name, "has limits unfit for its type")
    for node in program.nodes:
        for name in node.reads:
            _require(name in known, node.name, f"reads {name}, which does not come before it")
        if isinstance(node, Stage):
            _check_stage(node, known)
        else:
            _check_structure(node.step)
        known.update({name: program.values[name] for name in node.writes})
    for output in program.outputs:
        size = known[output.source].size
        _require(size == math.prod(output.shape), output.source, "changes size")
    for name, source, repeats in _step_feeds(program):
        expected = (repeats * math.prod(source.shape), source.type)
        _require((known[name].size, known[name].type) == expected, name, f"is no {source.name}")


def _check_stage(stage: Stage, known: dict[str, Signature]) -> None:
    """Check a stage's axes, reductions and loads, given the values that come before it."""
    name, axis_names = stage.name, {axis.name for axis in stage.domain}
    _require(len(axis_names) == len(stage.domain), name, "repeats an axis")
    _require(all(axis.size > 0 for axis in stage.domain), name, "has an empty axis")
    _require(stage.value.axes <= set(stage.domain), name, "uses an axis that it does not have")
    _require(stage.reductions or not stage.reduce_axes, name, "reduces nothing")
    for node in walk(stage.value, stop=is_reduction):
        if is_reduction(node):
            _require(not any(map(is_reduction, walk(*node.args))), name, "nests reductions")
        elif not node.args:
            _require(node.axes <= set(stage.axes), name, "uses a reduction axis outside")
    for node in walk(stage.value):
        _require(node.op is not Op.CELL, name, "has a netlist cell")
        if node.op in (Op.SELECT, Op.LOOKUP, Op.FOREST, Op.FROM_BITS):
            _require(node.args[0].type is Type.INT, name, f"needs an integer for {node.op.value}")
        if node.op is Op.FOREST:
            wanted = node.forest.thresholds.type
            are_scalars = all(x.type is wanted and not x.axes for x in node.args[1:])
            _require(are_scalars, name, "gives a forest features that are no scalars of its type")
        if node.op is not Op.LOAD:
            continue
        load = node.load
        source = load.source if isinstance(load.source, Table) else known[load.source]
        _require(source.type is node.type, name, f"reads {load} as the wrong type")
        _require(math.prod(source.shape) == math.prod(load.view), name, f"resizes {load}")
        _require(len(load.index) == len(load.view), name, f"has the wrong rank in {load}")
        for index in load.index:
            if isinstance(index, Indirect):
                inside = index.position.low >= 0 and index.position.high < len(index.table.data)
                _require(inside, name, f"runs off {index}")


def _step_feeds(program: Program) -> list[tuple[str, Input, int]]:
    """Return each value that feeds a step's input or state, that input, and the steps it covers."""
    found = [(state.next, state.input, 1) for state in program.states]
    for scan in program.scans:
        repeats = [scan.length] * len(scan.sequences) + [1] * len(scan.initial)
        found += zip(scan.sequences + scan.initial, scan.step.sources, repeats, strict=True)
    return found


def _check_ranges(program: Program, found: Intervals) -> None:
    """Check the rules that rest on the proved intervals."""
    for name, source, repeats in _step_feeds(program):
        if source.type is Type.INT:
            given = found.values[name].through_view(
                program.values[name].shape, (repeats, *source.shape)
            )
            allowed = declared_interval(source)
            inside = np.all(given.lows >= allowed.lows) and np.all(given.highs <= allowed.highs)
            _require(inside, name, f"can leave the range of {source.name}")
    for stage in program.nodes:
        if isinstance(stage, Scan):
            _check_ranges(stage.step, found)
            continue
        ranges = found.nodes[stage.name]
        for node in stage.forests:
            column, count = ranges[node.args[0]], node.forest.leaves.shape[1]
            _require(0 <= column.low <= column.high < count, stage.name, "runs off a forest")
        for node in walk(stage.value):
            if node.op in (Op.SHL, Op.SHR, Op.BIT_LENGTH, Op.LOOKUP, Op.FROM_BITS):
                operand = ranges[node.args[-1]]
                _require(operand.low >= 0, stage.name, f"can give {node.op.value} a negative")
                if node.op is Op.LOOKUP:
                    _require(operand.high < len(node.table.data), stage.name, "runs off a table")
