"""The operator table of each domain that an ONNX node may name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx

from .contrib import CONTRIB, UNOFFICIAL
from .control import CONTROL
from .file import OLDEST_RUNNABLE_OPSET, STANDARD_DOMAINS, standard_opset
from .legacy import BEFORE_OPSET_7, EXPERIMENTAL
from .ml import ML, ML_DOMAIN, ml_operators
from .node import Operator
from .operators import OPERATORS
from .order import all_nodes
from .qonnx import CHANNELS_LAST, ON_INTEGER_WEIGHTS, QONNX, QONNX_DOMAINS
from .qoperator import QOPERATOR

_OTHER_DOMAINS: dict[str, Mapping[str, Operator]] = {
    "com.microsoft": CONTRIB | QOPERATOR,
    "qonnx.custom_op.channels_last": CHANNELS_LAST,
    **dict.fromkeys(QONNX_DOMAINS, QONNX),
}

# What docs/operators.md lists beside the families of `operators`.
OTHER_FAMILIES: dict[str, Iterable[str]] = {
    "Control flow": CONTROL,
    "Dropped from ONNX": EXPERIMENTAL,
    "onnxruntime's fused operators": CONTRIB | UNOFFICIAL,
    "onnxruntime's quantised operators": QOPERATOR,
    "ONNX-ML": ML,
    "QONNX and FINN": QONNX,
    "QONNX, channels last": CHANNELS_LAST,
}


def operator_tables(model: onnx.ModelProto) -> dict[str, Mapping[str, Operator]]:
    """Return the operators of each domain, with the meanings that they have in this model."""
    standard = OPERATORS | EXPERIMENTAL | UNOFFICIAL
    if standard_opset(model) < OLDEST_RUNNABLE_OPSET:
        standard |= BEFORE_OPSET_7
    elif any(node.domain in QONNX_DOMAINS for node in all_nodes(model.graph)):
        standard |= ON_INTEGER_WEIGHTS
    return (
        dict.fromkeys(STANDARD_DOMAINS, standard)
        | _OTHER_DOMAINS
        | {ML_DOMAIN: ml_operators(model)}
    )
