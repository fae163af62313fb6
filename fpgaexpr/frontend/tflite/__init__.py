"""The TFLite front end, which reads `.tflite` files without TensorFlow."""

from .model import load

__all__ = ["load"]
