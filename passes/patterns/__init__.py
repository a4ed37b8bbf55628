"""Recognising layers that exporters write out as several nodes."""

from __future__ import annotations

from onnxjit.compiler.ir import Graph

from ..driver import rebuild
from .softmax import SOFTMAXES


def recognize_layers(graph: Graph) -> Graph:
    """Replace each written-out layer with the one operator that means it."""
    return rebuild(graph, SOFTMAXES)
