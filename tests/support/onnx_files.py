"""Small ONNX models in text syntax, and the checks that the front end's tests share."""

import numpy as np
import onnx
from oracle import assert_matches

from fpgaexpr.frontend.onnx import trace
from fpgaexpr.frontend.options import LoadOptions


def parsed(text, opset=17, **weights):
    """A graph with its weights. Arrays of integers keep their type, and the rest are float32."""
    imports = f'["" : {opset}, "com.microsoft" : 1]'
    model = onnx.parser.parse_model(f"<ir_version: 8, opset_import: {imports}>\n{text}")
    for name, data in weights.items():
        is_integer = isinstance(data, np.ndarray | np.generic) and data.dtype.kind in "iub"
        array = np.asarray(data) if is_integer else np.float32(data)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def normal(*shape):
    """Random numbers that are the same for the same shape."""
    return np.random.default_rng(shape).normal(0, 0.5, shape).astype(np.float32)


def assert_runs_as_onnxruntime(model, inputs=None, share=1e-5, **options):
    """Returns the simplified program."""
    traced = trace(model, options=LoadOptions.of(**options))
    inputs = inputs or [normal(*source.shape) for source in traced.program.inputs]
    return assert_matches(traced, inputs, share=share)
