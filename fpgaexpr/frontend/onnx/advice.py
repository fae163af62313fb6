"""The ways out that the refusal of an ONNX file suggests."""

from __future__ import annotations

import math
import shlex
from collections.abc import Mapping, Sequence

import onnx

from ...ir import Input
from ..tracer import Tracer
from ..values import RunTimeValue, Unsupported, ancestors
from .file import STANDARD_DOMAINS
from .node import OnnxNode, text_of
from .order import names_read

USUAL_HELP = "docs/operators.md lists what is supported"

_RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomUniform")  # and those with "Like"
_HELP_BY_DOMAIN = {
    "com.microsoft.nchwc": "these weights are laid out for the processor that optimised the file; "
    "use the original, or optimise it at the level ORT_ENABLE_EXTENDED",
    "finn.custom_op.fpgadataflow": "use the file that FINN saved before it made hardware layers",
}
_SETTING_SIZE = 8  # an input with no more elements may be a setting, such as a rate or a shape
_MOST_CUT_VALUES = 6  # more than these are no longer a place at which a model can end


def advise_on_operator(node: onnx.NodeProto) -> tuple[str, str | None]:
    """Return what is wrong with a node whose operator no table lists, and any way out."""
    domain, operator = text_of(node.domain), text_of(node.op_type)
    if domain in STANDARD_DOMAINS and operator.startswith(_RANDOM):
        help = "export the model without sampling, or with its noise as an input"
        return f"draws random numbers, in {operator}", help
    helps = (help for start, help in _HELP_BY_DOMAIN.items() if domain.startswith(start))
    name = operator if domain in STANDARD_DOMAINS else f"{domain}.{operator}"
    return f"uses {name}, which is not supported", next(helps, None)


def advise_constant(error: Unsupported, node: OnnxNode) -> Unsupported:
    """Return a refusal that names the input to make constant, if the node lacked only a setting."""
    if not isinstance(error, RunTimeValue):
        return error
    for operand in node.inputs:
        if isinstance(operand, Tracer) and operand.dtype.kind != "f" and not operand.is_constant:
            origins = [value.origin for value in ancestors([operand.as_value()])]
            inputs = [origin for origin in origins if isinstance(origin, Input)]
            if len(inputs) == 1 and math.prod(inputs[0].shape) <= _SETTING_SIZE:
                name = inputs[0].label
                help = (
                    f"if the input {name!r} never changes, give its value with "
                    f"constants={{{name!r}: VALUE}}, or --constant {shlex.quote(name)}=VALUE"
                )
                return Unsupported(error.message, help)
    return error


def advise_outputs(graph: onnx.GraphProto, values: Mapping[str, object], may_cut: bool) -> str:
    """Return advice on which values to keep so that no refused node is needed, or "".

    `values` holds None for all that was not built. If no output was built and `may_cut`, the advice
    is to end the model before the refused nodes, provided that most of it comes before them.
    """

    def is_computed(name: str) -> bool:
        value = values.get(name)
        return isinstance(value, Tracer) and not value.is_constant

    if sound := [info.name for info in graph.output if is_computed(info.name)]:
        return f"or keep only the outputs that compile, with {_keep(sound)}"
    failed = [node for node in graph.node if any(values.get(name) is None for name in node.output)]
    cut = [*dict.fromkeys(filter(is_computed, (n for node in failed for n in names_read(node))))]
    is_inside = {info.name for info in graph.input}.isdisjoint(cut)
    is_late = 2 * len(failed) <= len(graph.node)
    if may_cut and is_inside and is_late and 0 < len(cut) <= _MOST_CUT_VALUES:
        return f"or end the model earlier with {_keep(cut)}, and do the rest in your application"
    return ""


def _keep(names: Sequence[str]) -> str:
    """Return the option that keeps these values, as Python and the command line spell it."""
    texts = list(map(text_of, names))
    return f"outputs={texts}, or " + " ".join(f"--keep-output {shlex.quote(n)}" for n in texts)
