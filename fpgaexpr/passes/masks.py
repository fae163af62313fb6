"""The search for masks: huge constants behind which a model hides values, as attention does.

No fixed-point format spans both the scores and a -1e8 among them. A marked mask is a choice between
the value and the constant `MASK`, which lies beyond every number that a model computes. Calibration
leaves such values out of its ranges, and they saturate at the end of the format.

A constant is a mask only if all that follows merely orders it or takes its exponential, and if the
model gives the same results once it is marked. Any other large number is just a number.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..ir import Array, Expr, Node, Op, Program, Scan, Stage, Type
from ..ir.domain import gather
from ..ir.evaluate import evaluate_stage, leaf_values
from ..ir.expr import (
    COMPARISONS,
    apply,
    broadcast_constant,
    const,
    load,
    replace_nodes,
    select,
    walk,
)
from ..ir.match import is_static
from ..ir.names import Namer
from .simplify import remove_dead_code

MASK = 2.0**200
MASKED = 2.0**150  # a value this large came from a marked mask, or is infinite

_SMALLEST_MASK = 1e4  # of a constant that may be a mask
_LARGEST_CODE = 1e7  # below this size, a constant in an output may mean "no result"
_LOWEST_FLOAT16 = -65504
_SCALING = 100  # by which a masked score may shrink on its way to an output
_TOLERANCE = 1e-6  # the relative difference that marking may make to an output

_HIDES = COMPARISONS | {Op.EXP, Op.EXPM1, Op.SIGMOID, Op.TANH}
_ORDERS = {Op.MAX, Op.MIN, Op.LARGEST, Op.SMALLEST, Op.SELECT, Op.ADD, Op.SUB, Op.NEG}

Run = Callable[[Program], Sequence[Array]]


@dataclass(frozen=True, eq=False)
class Masks:
    """The masks that were found in a program."""

    program: Program | None = None  # with its masks marked, if it has any
    flags: Mapping[str, Array] = field(default_factory=dict)  # input elements that switch one
    levels: Mapping[str, float] = field(default_factory=dict)  # below which a value is masked

    def unchanged_rows(self, original: Sequence[Array], marked: Sequence[Array]) -> Array:
        """Return, for each row, whether the outputs with masks marked equal the original ones."""
        assert self.program is not None
        same = []
        for output, before, after in zip(self.program.outputs, original, marked, strict=True):
            level = self.levels.get(output.source, -math.inf)
            is_masked = before <= level
            size = np.abs(before[~is_masked & np.isfinite(before)]).max(initial=0)
            is_close = np.isclose(before, after, 0, _TOLERANCE * size, equal_nan=True)
            same.append(np.where(is_masked, after <= -MASKED, is_close).reshape(len(before), -1))
        return np.asarray(np.hstack(same).all(1))


@dataclass(frozen=True, eq=False)
class _Site:
    """A node that may build a mask, and what it becomes once it is marked."""

    stage: Stage
    node: Expr
    marked: Expr
    level: float  # the model's own constant
    helpers: tuple[Stage, ...] = ()  # new stages that say what is kept
    flags: tuple[tuple[Stage, Expr], ...] = ()  # loads that are taken to be 0 or 1


def find_masks(
    program: Program, runner: Callable[[Mapping[str, Array]], Run], exact: bool
) -> Masks:
    """Find the constants that act as masks, and return the program with them marked.

    `runner(flags)` returns a function that runs programs on rows in which those flags are 0 or 1.
    If the rows are `exact`, as samples are, marking must change none. Synthetic rows may well hide
    every score, so of those it need only leave half as they were.
    """
    if not any(map(_may_be_huge, walk(*(stage.value for stage in program.stages())))):
        return Masks()
    sites = [site for site in _SiteFinder(program).sites() if _is_only_ordered(program, site)]

    def try_marking(chosen: Sequence[_Site]) -> Masks | None:
        masks = _mark(program, chosen)
        assert masks.program is not None
        run = runner(masks.flags)
        with np.errstate(all="ignore"):
            same = masks.unchanged_rows(run(program), run(masks.program))
        return masks if same.mean() >= (1 if exact else 0.5) else None

    if sites and (masks := try_marking(sites)):
        return masks
    sites = [site for site in sites if len(sites) > 1 and try_marking([site])]
    return (try_marking(sites) if sites else None) or Masks()


def _may_be_huge(node: Expr) -> bool:
    """Return whether the node can bring in a huge value: as a constant, a fill or a logarithm."""
    if node.op is Op.LOAD:
        source = node.load.source
        ends = [] if isinstance(source, str) else [source.data.min(), source.data.max()]
        return bool(np.abs([node.load.fill, *ends]).max() >= _SMALLEST_MASK)
    return node.op is Op.LOG or (node.op is Op.CONST and abs(node.number) >= _SMALLEST_MASK)


def _mark(program: Program, sites: Sequence[_Site]) -> Masks:
    """Mark these sites, and collect the input flags and the thresholds that go with them."""
    helpers = {helper.name: helper for site in sites for helper in site.helpers}

    def change(stage: Stage) -> list[Stage]:
        own = {site.node: site for site in sites if site.stage is stage}
        done: dict[Expr, Expr] = {}
        for node in walk(stage.value):
            if node in own:  # its parts may hold masks of their own
                done[node] = replace_nodes(own[node].marked, done)
        needed = (helpers.pop(h.name, None) for site in own.values() for h in site.helpers)
        return [*filter(None, needed), replace(stage, value=replace_nodes(stage.value, done))]

    flags = {source.name: np.zeros(source.shape, bool) for source in program.inputs}
    for stage, node in (flag for site in sites for flag in site.flags):
        if (marks := flags.get(str(node.load.source))) is not None:
            read = gather(replace(node.load, fill=-1), np.arange(marks.size)[None], stage.domain)
            marks.flat[read[read >= 0]] = True
    levels: dict[str, float] = {}
    for site in (site for site in sites if site.level < 0):
        for name in _reached_values(program, site) or ():
            levels[name] = max(levels.get(name, -math.inf), site.level / _SCALING)
    return Masks(remove_dead_code(program.map_stages(change)), flags, levels)


def _is_only_ordered(program: Program, site: _Site) -> bool:
    """Return whether the size of the site's constant cannot matter to the model's results."""
    reached = _reached_values(program, site)
    if reached is None:
        return False
    if reached.isdisjoint(program.sinks):
        return True
    # A table that hides the same outputs every time may just as well be their offset.
    is_switched = site.marked.op is Op.SELECT and not is_static(site.marked.args[0])
    return is_switched and site.level < 0 and not _may_be_a_code(site.level)


def _may_be_a_code(level: float) -> bool:
    """Return whether a constant may be a sentinel, such as -99999 or -32768, which must be kept.

    Masks are round, as -1e4 is.
    """
    is_round = level == float(f"{level:.1e}") or level == _LOWEST_FLOAT16
    return abs(level) < _LARGEST_CODE and not is_round


def _reached_values(program: Program, site: _Site) -> set[str] | None:
    """Return the values that the constant gets into, or None if its size matters to any."""
    reached: set[str] = set()
    nodes: list[Node] = list(program.nodes)
    while nodes:
        node = nodes.pop(0)
        if isinstance(node, Scan):
            if reached & set(node.reads):
                return None
            nodes[:0] = node.step.nodes
            continue
        if node is not site.stage and reached.isdisjoint(node.reads):
            continue
        huge: set[Expr] = set()
        for inner in walk(node.value):
            is_source = inner.reads_value and inner.load.source in reached
            if is_source or (node is site.stage and inner is site.node):
                huge.add(inner)
            elif huge.intersection(inner.args) and not _absorbs(inner, site.level):
                is_scaled = inner.op in (Op.MUL, Op.DIV) and any(map(is_static, inner.args))
                if not (is_scaled or inner.op in _ORDERS):
                    return None
                huge.add(inner)
        if node.value in huge:
            reached.add(node.name)
    return reached


def _absorbs(node: Expr, level: float) -> bool:
    """Return whether an operation's result is an ordinary number although an argument is huge."""
    passes_over = (Op.LARGEST, Op.MAX) if level < 0 else (Op.SMALLEST, Op.MIN)
    return node.op in _HIDES or node.op in passes_over


def _is_huge(values: Array | float) -> Array:
    return np.asarray((np.abs(values) >= _SMALLEST_MASK) & np.isfinite(values))


@dataclass(frozen=True, eq=False)
class _Penalty:
    """A term that is 0 where `kept` holds, and `level` elsewhere. Adding it applies a mask."""

    kept: Expr
    level: float
    helpers: tuple[Stage, ...] = ()
    flags: tuple[tuple[Stage, Expr], ...] = ()


class _SiteFinder:
    """A search for the ways that models build masks: padding, a select, or an added penalty."""

    def __init__(self, program: Program) -> None:
        self._stages = {stage.name: stage for stage in program.stages()}
        self._namer = Namer(program.names())
        self._kept_names: dict[str, str] = {}

    def sites(self) -> Iterator[_Site]:
        for stage in self._stages.values():
            for node in walk(stage.value):
                if node.type is Type.REAL and (site := self._site(stage, node)):
                    yield site

    def _site(self, stage: Stage, node: Expr) -> _Site | None:
        """Return the node as a site if it has one of the forms of a mask."""
        if node.reads_value and node.load.padded_dimensions and _is_huge(fill := node.load.fill):
            padded = load(replace(node.load, fill=math.copysign(MASK, fill)), node.type)
            return _Site(stage, node, padded, fill)
        if node.op is Op.SELECT:
            for index, arg in enumerate(node.args):
                if index and arg.op is Op.CONST and _is_huge(arg.number):
                    mask = const(math.copysign(MASK, arg.number), node.type)
                    args = (*node.args[:index], mask, *node.args[index + 1 :])
                    return _Site(stage, node, node.with_args(args), arg.number)
        if node.op not in (Op.ADD, Op.SUB):
            return None
        sign = 1 if node.op is Op.ADD else -1
        for value, term in [node.args, node.args[::-1]] if sign > 0 else [node.args]:
            if is_static(value):
                continue
            if term.reads_table and (site := self._table_site(stage, node, value, term, sign)):
                return site
            penalty = self._penalty(stage, term)
            if penalty is not None and (level := sign * penalty.level) < 0:
                marked = select(penalty.kept, value, -MASK)
                return _Site(stage, node, marked, level, penalty.helpers, penalty.flags)
        return None

    def _table_site(
        self, stage: Stage, node: Expr, value: Expr, term: Expr, sign: int
    ) -> _Site | None:
        """Return the site where `node` adds `sign * term` to `value`, if that table is a mask."""
        offsets = sign * leaf_values(term, stage, {})[0]
        hidden = _is_huge(offsets) & (offsets < 0)
        # A trained bias has entries of every size, and a mask has none near its own.
        others = np.abs(offsets[~hidden])
        if not hidden.any() or hidden.all() or others.max() > _SMALLEST_MASK / _SCALING:
            return None
        marked = np.where(hidden, -MASK, offsets)
        table = broadcast_constant(str(term.load.source), marked, stage.domain, node.type)
        return _Site(stage, node, value + table, float(offsets[hidden].max()))

    def _penalty(self, stage: Stage, term: Expr) -> _Penalty | None:
        """Return the term as a penalty if it is either 0 or a huge constant."""
        if term.op is Op.SELECT and all(arg.op is Op.CONST for arg in term.args[1:]):
            truth = apply(Op.NE, term.args[0], 0)
            return _two_levels(truth, term.args[2].number, term.args[1].number)
        if term.reads_value:
            return self._stored_penalty(term)
        # Try the term as arithmetic on one flag, as in `(1 - flag) * -1e9`.
        nodes = walk(term, stop=lambda node: node.op is Op.TO_FLOAT)
        variables = [n for n in nodes if n.op in (Op.TO_FLOAT, Op.LOAD, Op.INDEX)]
        if len(variables) != 1 or is_static(flag := variables[0]) or flag.type is not Type.REAL:
            return None
        if any(node in stage.reductions for node in walk(term)):
            return None
        held = (replace_nodes(term, {flag: const(level, flag.type)}) for level in (0, 1))
        off, on = (evaluate_stage(Stage("", (), (), x, stage.layer), {}, 1).item() for x in held)
        penalty = _two_levels(apply(Op.LT, 0.5, flag), off, on)
        return penalty and replace(penalty, flags=((stage, flag),) if flag.reads_value else ())

    def _stored_penalty(self, term: Expr) -> _Penalty | None:
        """Match a load of a penalty from another stage, as a transformer's layers share one."""
        source = self._stages.get(str(term.load.source))
        if source is None or source.reductions or term.load.padded_dimensions:
            return None
        if (penalty := self._penalty(source, source.value)) is None:
            return None
        if source.name not in self._kept_names:
            self._kept_names[source.name] = self._namer.value(f"{source.layer.name} kept")
        helper = replace(source, name=self._kept_names[source.name], value=penalty.kept)
        kept = load(replace(term.load, source=helper.name), Type.INT)
        return replace(penalty, kept=kept, helpers=(*penalty.helpers, helper))


def _two_levels(is_on: Expr, off: float, on: float) -> _Penalty | None:
    """Return the penalty for a term that is `on` or `off`, if one is 0 and the other huge."""
    if on == 0 and abs(off) >= _SMALLEST_MASK:
        return _Penalty(is_on, off)
    return _Penalty(1 - is_on, on) if off == 0 and abs(on) >= _SMALLEST_MASK else None
