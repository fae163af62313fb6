"""The processors that C is tuned for."""

from __future__ import annotations

CPUS = ("host", "cortex-m4", "cortex-m0", "rv32imc", "avr")
