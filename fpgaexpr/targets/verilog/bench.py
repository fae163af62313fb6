"""The files that test a design without fpgaexpr."""

from __future__ import annotations

import shlex

from ... import assets
from ..manifest import VerilogManifest
from .module import Module
from .shell import Core

_MAKEFILE = """\
# `make test` needs Verilator 5.036 or newer, and `make protocol` needs cocotb 2 as well.
SOURCES = {sources}

# fpgaexpr fetches a Verilator only where PATH has none that will do, so that one comes first.
IN_HOME = $(if $(filter Darwin,$(shell uname)),Library/Caches,.cache)
CACHES = $(or $(XDG_CACHE_HOME),$(HOME)/$(IN_HOME))
FETCHED = $(or $(FPGAEXPR_CACHE),$(CACHES)/fpgaexpr)/tools/verilator
WITH_TOOLS = if [ -f "$(FETCHED)/complete" ]; then \\
  PATH="$$(cd "$(FETCHED)/bin" && pwd):$$PATH"; unset VERILATOR_ROOT; fi &&

# Verilator cannot build under a path with spaces, so the work is done in a temporary folder.
IN_SCRATCH = $(WITH_TOOLS) work=$$(mktemp -d) && trap 'rm -rf "$$work"' EXIT && \\
  cp -R rtl bench vectors "$$work" && cd "$$work" &&
SIMULATE = $(MAKE) -s -f bench/simulate.mk SOURCES="$(SOURCES)" {settings}

test:
\t@$(IN_SCRATCH) $(SIMULATE) bulk && cd rtl && \\
\t  ../model/bulk ../vectors/inputs.hex ../got.hex {arguments} && \\
\t  cmp ../got.hex ../vectors/outputs.hex && echo "every output is exact"

protocol:
\t@$(IN_SCRATCH) $(SIMULATE) run-protocol \\
\t  INPUTS=../vectors/inputs.hex OUTPUTS=../vectors/outputs.hex

lint:
\t$(WITH_TOOLS) verilator --lint-only -Wall --top-module {top} $(SOURCES)

.PHONY: test protocol lint
.SUFFIXES:
"""


def bench_files() -> dict[str, str]:
    names = ("simulate.mk", "ports.vlt", "bulk.cpp", "protocol.py")
    return {f"bench/{name}": (assets.path("sim") / name).read_text("utf-8") for name in names}


def make_settings(manifest: VerilogManifest, rows: int = 0) -> list[str]:
    """The variables of simulate.mk and protocol.py."""
    settings = {
        "TOP": manifest.top,
        # Few clocks through much logic do not repay the C++ optimiser.
        "OPTIMISE": "-O1" if manifest.interval * max(rows, 20) > 200_000 else "-O0",
        "BEATS_IN": manifest.s_axis.beats,
        "BEATS_OUT": manifest.m_axis.beats,
        "INTERVAL": manifest.interval,
        "LATENCY": manifest.latency,
        "STATEFUL": "1" * manifest.keeps_state,
    }
    return [f"{name}={value}" for name, value in settings.items()]


def bulk_arguments(manifest: VerilogManifest) -> list[str]:
    patience = 2 * (manifest.interval + manifest.latency) + 200
    sizes = manifest.s_axis.beats, manifest.m_axis.beats, manifest.m_axis.bits
    return [str(number) for number in (*sizes, patience)]


def makefile(manifest: VerilogManifest) -> str:
    return _MAKEFILE.format(
        sources=" \\\n  ".join(manifest.sources),
        settings=shlex.join(make_settings(manifest)),
        arguments=" ".join(bulk_arguments(manifest)),
        top=manifest.top,
    )


def probes(core: Core) -> str:
    """A wrapper that prints inner values, for finding the first layer that goes wrong."""
    wrapper = Module(
        "bench", "probes", "Prints `probe VALUE POSITION NUMBER` for what each stage computes."
    )
    wrapper.ports = core.top.ports
    wrapper.instance(core.top, "core")
    for name, groups in core.probes.items():
        for n, probe in enumerate(groups):
            count = f"{name}_count_{n}"
            wrapper.add(f"integer {count} = 0;")
            lines = [
                f'$display("probe {name} %0d %0d", {count} + {position}, {signal});'
                for position, signal in probe.fields.items()
            ]
            wrapper.clocked(
                [*lines, f"{count} <= {count} + {probe.beat};"], f"!rst && {probe.valid}"
            )
    return wrapper.text()
