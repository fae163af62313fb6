"""Reads an ONNX file with its external weights, and runs it in onnxruntime for comparison."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from ...errors import Error
from ...ir import Array, Shape
from ..boundary import cast_input
from ..traced import ReferenceUnavailable
from .order import all_nodes

STANDARD_DOMAINS = ("", "ai.onnx")
OLDEST_RUNNABLE_OPSET = 7  # onnxruntime lacks the kernels of older ones
EXPORT_AGAIN = "export the model again, and check that the whole file was copied"

# What onnxruntime says of a sound file that is too new or too old for it, that needs a kernel which
# it lacks, or that was given an index out of range. Any other failure is the file's fault.
_BEYOND_THE_RUNTIME = re.compile(
    "NOT_IMPLEMENTED|not (yet |currently )?(supported|implemented)|unsupported|only support"
    "|is under development|out of (data )?(bounds|range)|corresponding Numpy type",
    re.IGNORECASE,
)
_RUNNABLE_DOMAINS = (*STANDARD_DOMAINS, "ai.onnx.ml", "com.microsoft")
_BOILERPLATE = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |\S*/\S+\.(cc|h):\d+ (\S+ )?")


def read(path: Path) -> onnx.ModelProto:
    """Read an ONNX file, and load into it any weights that it keeps in other files."""
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except DecodeError:
        raise Error(f"{path} is damaged, or is not an ONNX file", EXPORT_AGAIN) from None
    if not model.graph.output or not model.opset_import:
        raise Error(f"{path} is damaged, or is not an ONNX file: it is incomplete", EXPORT_AGAIN)
    for tensor in _stored_tensors(model.graph):
        if external_data_helper.uses_external_data(tensor):
            _load_external_data(tensor, path)
    return model


def standard_opset(model: onnx.ModelProto) -> int:
    """Return the version of ONNX's own operators, or the latest if the model imports none."""
    versions = [entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS]
    return max(versions, default=onnx.defs.onnx_opset_version())


def _stored_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """Yield the initialisers and tensor attributes of a graph and of its subgraphs."""
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("g"):
            yield from _stored_tensors(attribute.g)


def _load_external_data(tensor: onnx.TensorProto, path: Path) -> None:
    """Bring in one tensor's external data, which must lie in the model's own folder."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    place = f"{path} keeps {tensor.name!r} in {location!r}"
    help = "keep the weight file beside the model, under the name that it was exported with"
    folder = path.parent.resolve()
    try:
        source = (folder / location).resolve()
        if not source.is_relative_to(folder):
            raise Error(f"{place}, which is outside the model's folder", help)
        if not source.is_file():
            raise Error(f"{place}, which is missing", help)
        offset, size = int(entries.get("offset", 0)), source.stat().st_size
        length = int(entries.get("length", size - offset))
        if not 0 <= offset <= offset + length <= size:
            raise Error(f"{place}, which is too short", EXPORT_AGAIN)
        with source.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
    except (OSError, ValueError) as error:
        raise Error(f"{place}, which cannot be read: {error}", help) from None
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


class Runtime:
    """The model in onnxruntime, started on first use."""

    def __init__(
        self, model: onnx.ModelProto, inputs: Sequence[onnx.ValueInfoProto], name: str
    ) -> None:
        self._model, self._inputs, self._name = model, inputs, name
        self._is_old = standard_opset(model) < OLDEST_RUNNABLE_OPSET
        self._session = cache(self._start)

    def _start(self, shapes: Sequence[Shape]) -> Any:
        """Start an onnxruntime session that is silent, single-threaded and unoptimised."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = 1
        # Its fused integer kernels round differently from the graph that the file describes.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        model = self._upgrade(shapes) if self._is_old else self._model
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )

    def _upgrade(self, shapes: Sequence[Shape]) -> onnx.ModelProto:
        """Return the model in the oldest opset that onnxruntime runs, which needs fixed shapes."""
        model = copy.deepcopy(self._model)
        by_name = dict(zip((info.name for info in self._inputs), shapes, strict=True))
        for info in model.graph.input:
            if info.name in by_name:
                element_type = info.type.tensor_type.elem_type
                info.type.CopyFrom(
                    onnx.helper.make_tensor_type_proto(element_type, by_name[info.name])
                )
        return onnx.version_converter.convert_version(model, OLDEST_RUNNABLE_OPSET)

    def __call__(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """Run the model on one array for each input, and return its outputs."""
        for node in all_nodes(self._model.graph):
            if node.domain not in _RUNNABLE_DOMAINS:
                raise ReferenceUnavailable("onnxruntime has no QONNX operators")
            if node.op_type == "ConstantFill":
                raise ReferenceUnavailable("onnxruntime has no ConstantFill")
        feed = {}
        for info, x in zip(self._inputs, inputs, strict=True):
            dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
            feed[info.name] = cast_input(x, dtype)
        try:
            session = self._session(tuple(x.shape for x in inputs) if self._is_old else ())
            return [np.asarray(y) for y in session.run(None, feed)]
        except Exception as error:  # onnxruntime's own exceptions share no other base
            reason = _BOILERPLATE.sub("", str(error).strip().splitlines()[0]).strip(" .")
            if self._is_old or _BEYOND_THE_RUNTIME.search(str(error)):
                raise ReferenceUnavailable(f"onnxruntime cannot run it ({reason})") from None
            raise Error(
                f"{self._name} is not a valid model, as onnxruntime finds: {reason}",
                help="export the model again, and check that onnxruntime can run it",
            ) from None
