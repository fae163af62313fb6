"""Finds the spectral front end of a model, whose values need far more bits than its network's.

A logarithm gives a quiet band as much weight as a loud one. So everything before it must resolve
the quietest band while holding the loudest, and a power needs twice the bits of its signal.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from ...ir import Expr, Op, Stage, Type
from ...ir.expr import FUNCTIONS, walk
from ...ir.match import is_square, is_static, sum_of_products

_COMPRESSING = (Op.LOG, Op.LOG1P, Op.POW)
_BENDING = FUNCTIONS | {Op.MAX, Op.MIN}


@dataclass(frozen=True)
class FrontEnd:
    """The names of a front end's values. All three sets are empty if the model has none."""

    signals: frozenset[str]  # from the samples up to the spectrum
    powers: frozenset[str]  # from its magnitudes up to their logarithm
    features: frozenset[str]  # what the network is given: the logarithms, or else the magnitudes

    def __contains__(self, name: str) -> bool:
        return name in self.signals or name in self.powers


def find_front_end(stages: Mapping[str, Stage], origins: Mapping[str, Iterable[str]]) -> FrontEnd:
    """Return the values that lead to the logarithm of a power, or to the magnitudes of an FFT.

    `origins` gives the values behind each one that no stage computes, such as a state.
    """

    def upstream(names: Iterable[str], stops: Callable[[Stage], bool]) -> set[str]:
        """Return these values and those behind them, up to and including any stage that `stops`."""
        found, pending = set(), list(names)
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                if name not in stages:
                    pending += origins.get(name, ())
                elif not stops(stages[name]):
                    pending += stages[name].reads
        return found

    squaring = {name for name, stage in stages.items() if _squares(stage)}
    powers: set[str] = set()
    features: set[str] = set()
    for name, stage in stages.items():
        if any(node.op in _COMPRESSING and not is_static(node) for node in walk(stage.value)):
            behind = upstream(stage.reads, lambda s: _squares(s) or _is_network_layer(s))
            if name in squaring:
                features.add(name)
            elif behind & squaring:
                features.add(name)
                powers |= behind
    spectra = {name for name in squaring if not all(n.load.is_affine for n in stages[name].loads)}
    features |= spectra - powers
    reads = [read for name in squaring & (powers | features) for read in stages[name].reads]
    signals = upstream(reads, _is_network_layer) - powers
    return FrontEnd(frozenset(signals), frozenset(powers), frozenset(features - powers))


def _squares(stage: Stage) -> bool:
    """Return whether the stage squares a real value."""
    nodes = walk(stage.value)
    return any(is_square(node) and node.type is Type.REAL and not is_static(node) for node in nodes)


def _is_network_layer(stage: Stage) -> bool:
    """Return whether the stage applies a function, or weights and then an activation."""

    def is_weighted(node: Expr) -> bool:
        return sum_of_products(node, weight=is_static) is not None

    ops = {node.op for node in walk(stage.value) if not is_static(node)}
    return bool(ops & FUNCTIONS or (ops & _BENDING and any(map(is_weighted, stage.reductions))))
