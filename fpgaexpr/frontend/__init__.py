"""Front ends, which turn a user's model into a real-valued `Program`.

From the bottom up: `values` is the graph that tracing records, `tracer` is the array that records
it, and `layers` writes every operator once on that array. `numpy`, `onnx` and `torch` are tables
from each framework's operators onto the layers. `formula` parses text, and stands apart.
"""
