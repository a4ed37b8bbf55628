"""A graph compiler from ONNX to jitted JAX functions."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from onnxjit.errors import DeviceError, Error, InputError, ModelError, UnsupportedError

if TYPE_CHECKING:
    from onnxjit import backend
    from onnxjit.compiler.ir.graph import Graph, Node, Value
    from onnxjit.passes import optimize
    from onnxjit.runtime.entry import compile, load
    from onnxjit.runtime.model import Model
    from onnxjit.runtime.state import Stateful

__all__ = [
    "DeviceError",
    "Error",
    "Graph",
    "InputError",
    "Model",
    "ModelError",
    "Node",
    "Stateful",
    "UnsupportedError",
    "Value",
    "backend",
    "compile",
    "load",
    "optimize",
]

# JAX and ONNX take a second to import, which `onnxjit --help` should not wait for.
_HOMES = {
    **dict.fromkeys(("Graph", "Node", "Value"), "compiler.ir.graph"),
    **dict.fromkeys(("compile", "load"), "runtime.entry"),
    "optimize": "passes",
    "Model": "runtime.model",
    "Stateful": "runtime.state",
}


def __getattr__(name: str) -> Any:
    if name in ("backend", "passes"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def _before_a_fork() -> None:
    """The child must learn whether JAX was running, even if no model has been compiled yet."""
    if "jax" in sys.modules:
        importlib.import_module(f"{__name__}.lowering.forks")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_a_fork)


def __dir__() -> list[str]:
    return __all__
