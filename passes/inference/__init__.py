"""Type inference for one node at a time.

What it says holds on every run in which the node succeeds. It never raises: where operands
cannot work together it says less, and the error comes when the node is traced.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxjit.compiler.ir.graph import INTERNAL, Node
from onnxjit.compiler.ir.schemas import element_types
from onnxjit.compiler.ir.types import UNKNOWN, TensorType, Type, without_shapes
from onnxjit.lowering.registry import PADDED

from .broadcasting import BROADCASTING, ELEMENTWISE
from .contents import with_contents
from .control import infer_subgraph
from .fallback import infer_with_onnx
from .rules import NOT_INFERABLE, SHAPE_RULES, TYPE_RULES

__all__ = ["BROADCASTING", "ELEMENTWISE", "infer_node", "infer_subgraph"]

# Importing a file registers its rules.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def infer_node(node: Node) -> Sequence[Type]:
    """A type for each of the node's outputs."""
    if node.op == "Identity":
        return [node.input(0).type]
    if node.op.startswith(PADDED) and node.op not in TYPE_RULES:
        # Nothing is known of the sizes that data decides, so the same holds with padding.
        exact = replace(node, op=node.op.removeprefix(PADDED), outputs=node.outputs[1:])
        return [TensorType(np.dtype(np.int64), (1,)), *infer_node(exact)]
    count = len(node.outputs)
    internal = node.op.startswith(INTERNAL)
    bare = [without_shapes(node.input(0).type)] * count if internal else element_types(node)
    try:
        if node.op in TYPE_RULES:
            return [*TYPE_RULES[node.op](node), *[UNKNOWN] * count][:count]
        if node.op not in SHAPE_RULES:
            return infer_with_onnx(node, bare)
        result = SHAPE_RULES[node.op](node)
        shapes = result if isinstance(result, list) else [result] * count
        types = [
            TensorType(type.dtype, shape) if isinstance(type, TensorType) else type
            for type, shape in zip(bare, shapes[:count], strict=True)
        ]
    except NOT_INFERABLE:
        return bare
    return [with_contents(node, types[0])] if count == 1 else types
