"""Making one graph of static shapes serve a range of sizes, by padding its tensors.

The graph that comes in has dims in the symbols of a shape environment. Whatever inference and the
rules here assume of the sizes ends up among its guards.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxjit.compiler.ir.builder import Names
from onnxjit.compiler.ir.dims import Expr, ShapeEnv
from onnxjit.compiler.ir.graph import Graph, Value
from onnxjit.compiler.ir.types import Shape, TensorType

from ...driver import rebuild
from .nodes import pad_nodes, varies
from .padder import Padder, Unpaddable, has_varying_contents, true_shape

__all__ = ["PaddedGraph", "Unpaddable", "pad_graph"]

# Importing a file registers its rules.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


@dataclass(frozen=True)
class PaddedGraph:
    # It takes the padded inputs, less those that are only sizes, and then the values of `sizes`.
    graph: Graph
    sizes: tuple[Expr, ...]
    output_shapes: tuple[Shape, ...]


def pad_graph(graph: Graph, shape_env: ShapeEnv, limits: Mapping[str, int]) -> PaddedGraph:
    """`limits` has the largest value of each symbol. Raises Unpaddable, naming the node."""
    pad = Padder(Names(value.name for value in graph.values()), shape_env, limits)
    inputs = [value for value in graph.inputs if not has_varying_contents(value)]
    pad.receive(inputs)
    outputs = pad_nodes(graph, pad)
    arguments = (*(pad[value] for value in inputs), pad.sizes_input)
    sizes = Value(pad.sizes_input.name, TensorType(np.dtype(np.int64), (len(pad.sizes),)))
    draft = replace(
        graph, inputs=arguments, outputs=outputs, nodes=tuple(pad.nodes), inferred=False
    )
    return PaddedGraph(
        rebuild(draft, substitutes={pad.sizes_input: sizes}),
        tuple(pad.sizes),
        tuple(true_shape(value) if varies(value) else () for value in graph.outputs),
    )
