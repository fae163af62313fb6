"""The one intermediate representation: programs of stages of scalar expressions."""

from .affine import Affine, Axis
from .expr import Expr, Op
from .load import Indirect, Load, Table
from .program import Input, Layer, Node, Output, PortFormat, Program, Scan, Stage, State
from .types import Array, Shape, Type

__all__ = [
    "Affine",
    "Array",
    "Axis",
    "Expr",
    "Indirect",
    "Input",
    "Layer",
    "Load",
    "Node",
    "Op",
    "Output",
    "PortFormat",
    "Program",
    "Scan",
    "Shape",
    "Stage",
    "State",
    "Table",
    "Type",
]
