"""Making one graph of static shapes serve a range of sizes, by padding its tensors.

The graph that comes in has dims in the symbols of a probe. Whatever inference and the rules
here assume of the sizes ends up among the probe's guards.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxjit.compiler.ir.builder import Names
from onnxjit.compiler.ir.dims import Expr, Probe
from onnxjit.compiler.ir.graph import Graph, Node, Value
from onnxjit.compiler.ir.types import Shape, TensorType, static_shape

from ...driver import rebuild
from .padder import PADDING_RULES, Padder, Unpaddable, demand, has_varying_contents, true_shape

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


def pad_graph(graph: Graph, probe: Probe, limits: Mapping[str, int]) -> PaddedGraph:
    """`limits` has the largest value of each symbol. Raises Unpaddable, naming the node."""
    pad = Padder(Names(value.name for value in graph.values()), probe, limits)
    inputs = [value for value in graph.inputs if not has_varying_contents(value)]
    for value in inputs:
        if isinstance(value.type, TensorType) and _varies(value):
            padded = TensorType(value.type.dtype, tuple(pad.limits(true_shape(value))))
            pad.images[value] = Value(value.name, padded)
    for node in _computing_nodes(graph):
        pad.begin(node.name)
        try:
            _pad_node(node, pad)
        except Unpaddable as error:
            raise Unpaddable(f"node {node.name!r}: {error}") from None

    outputs = tuple(pad[value] for value in graph.outputs)
    arguments = (*(pad[value] for value in inputs), pad.sizes_input)
    sizes = Value(pad.sizes_input.name, TensorType(np.dtype(np.int64), (len(pad.sizes),)))
    draft = replace(
        graph, inputs=arguments, outputs=outputs, nodes=tuple(pad.nodes), inferred=False
    )
    return PaddedGraph(
        rebuild(draft, substitutes={pad.sizes_input: sizes}),
        tuple(pad.sizes),
        tuple(true_shape(value) if _varies(value) else () for value in graph.outputs),
    )


def _varies(value: Value) -> bool:
    return has_varying_contents(value) or static_shape(value.type) is None


def _computing_nodes(graph: Graph) -> list[Node]:
    """Those that the outputs need, when whatever inference knows of sizes comes from the host."""
    live, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if any(value in live and not has_varying_contents(value) for value in node.results):
            live.update(node.operands)
            kept.append(node)
    return kept[::-1]


def _pad_node(node: Node, pad: Padder) -> None:
    if not any(map(_varies, (*node.operands, *node.results))):
        pad.nodes.append(node)
        return
    demand(node.op in PADDING_RULES, f"{node.op} has no rule for padded tensors")
    replacement = PADDING_RULES[node.op](node, pad)
    results = [replacement] if isinstance(replacement, Value) else replacement
    for value, result in zip(node.outputs, results, strict=False):
        if value is not None and result is not None:
            result = pad.conformed(result, true_shape(value))
            if _varies(value):
                pad.images[value] = result
            else:
                # The nodes that are kept as they are still read the old value.
                pad.nodes.append(Node("Identity", node.name, (result,), (value,), {}))
