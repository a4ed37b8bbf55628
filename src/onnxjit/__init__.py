"""A graph compiler from ONNX to jitted JAX functions."""

from onnxjit import backend
from onnxjit.compiler.errors import DeviceError, Error, InputError, ModelError, UnsupportedError
from onnxjit.compiler.ir import Graph, Node, Value
from onnxjit.passes import optimize
from onnxjit.runtime.entry import compile, load
from onnxjit.runtime.model import Model

__all__ = [
    "DeviceError",
    "Error",
    "Graph",
    "InputError",
    "Model",
    "ModelError",
    "Node",
    "UnsupportedError",
    "Value",
    "backend",
    "compile",
    "load",
    "optimize",
]
