"""The IR: a graph of nodes in execution order, in SSA form, with a type on every value."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from itertools import chain, filterfalse
from types import MappingProxyType
from typing import Any

import networkx as nx
import onnx

from onnxjit.text import quote

from .types import DType, NDArray, Shape, TensorType, Type

# Operators of this domain exist only between the target rewrites and lowering.
INTERNAL = "onnxjit::"

_MOST_PICTURED = 2000

# What a graph can be turned into. The code for that needs the IR, and so registers itself here.
WRITERS: dict[str, Callable[..., Any]] = {}


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Value:
    """A graph input, a stored tensor or the result of a node. Compared by identity.

    Only the builder that makes a value assigns to it, and only until its graph is finished.
    """

    name: str
    type: Type
    producer: Node | None = None
    data: NDArray | None = None
    is_weight: bool = False

    @staticmethod
    def stored(name: str, data: NDArray, *, is_weight: bool = False) -> Value:
        data = data.view()
        data.flags.writeable = False
        return Value(name, TensorType.of(data), data=data, is_weight=is_weight)

    @property
    def constant(self) -> NDArray | None:
        """The data, if a rewrite may depend on it. A weight can be replaced at run time."""
        return None if self.is_weight else self.data

    @property
    def shape(self) -> Shape | None:
        return self.type.shape

    @property
    def rank(self) -> int | None:
        return None if self.type.shape is None else len(self.type.shape)

    @property
    def dtype(self) -> DType | None:
        return self.type.dtype if isinstance(self.type, TensorType) else None

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the producer, or a deep graph would overflow the stack. Its node restores it."""
        if self.data is None:
            return Value, (self.name, self.type)
        return partial(Value.stored, is_weight=self.is_weight), (self.name, self.data)

    def __repr__(self) -> str:
        return f"{quote(self.name)}: {self.type}"


type _Values = tuple[Value | None, ...]

_NO_SUBGRAPHS: Mapping[str, Graph] = MappingProxyType({})


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Node:
    """One application of an operator, in the newest form that ONNX gives it.

    `op` is "Conv" in the default domain and "my.domain::Foo" elsewhere. An omitted operand or
    output is None. `attrs` includes the defaults; lists are tuples and subgraphs are Graphs.
    """

    op: str
    name: str
    inputs: _Values
    outputs: _Values
    attrs: Mapping[str, Any]

    # The outputs that are not omitted.
    results: tuple[Value, ...] = field(init=False)
    subgraphs: Mapping[str, Graph] = field(init=False)
    # Everything the node reads: its inputs, then what its subgraphs capture.
    operands: tuple[Value, ...] = field(init=False)

    def __init__(
        self, op: str, name: str, inputs: _Values, outputs: _Values, attrs: Mapping[str, Any]
    ) -> None:
        """Passes make very many, and a frozen dataclass is slow to set its fields one by one."""
        operands, subgraphs = tuple(filter(None, inputs)), _NO_SUBGRAPHS
        if Graph in map(type, attrs.values()):
            subgraphs = {key: attr for key, attr in attrs.items() if type(attr) is Graph}
            operands += tuple(dict.fromkeys(v for g in subgraphs.values() for v in g.captures))
        vars(self).update(
            op=op,
            name=name,
            inputs=inputs,
            outputs=outputs,
            attrs=attrs,
            results=tuple(filter(None, outputs)) if None in outputs else outputs,
            subgraphs=subgraphs,
            operands=operands,
        )

    def input(self, index: int) -> Value:
        """An operand that the operator requires."""
        value = self.inputs[index]
        assert value is not None
        return value

    def optional(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    @property
    def output(self) -> Value:
        """The first output, for operators that require it."""
        assert self.outputs[0] is not None
        return self.outputs[0]

    def reading(self, inputs: _Values) -> Node:
        """A twin with results of its own, for inputs of the same types."""
        outputs = tuple([value and Value(value.name, value.type) for value in self.outputs])
        twin = Node(self.op, self.name, inputs, outputs, self.attrs)
        for value in twin.results:
            value.producer = twin
        return twin

    def describe(self, types: Iterable[Type | None]) -> str:
        """The node as errors name it, given the types of its inputs."""
        operands = ", ".join("_" if type is None else str(type) for type in types)
        return f"node {self.name!r}, {quote(self.op)}({operands})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored_node, (self.op, self.name, self.inputs, self.outputs, dict(self.attrs))

    def __repr__(self) -> str:
        return self.describe(value.type if value else None for value in self.inputs)


def _restored_node(op: str, name: str, inputs: Any, outputs: Any, attrs: dict[str, Any]) -> Node:
    node = Node(op, name, inputs, outputs, MappingProxyType(attrs))
    for value in node.results:
        value.producer = value.producer or node
    return node


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A model or a subgraph. Value names are unique across a model and all its subgraphs."""

    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    # Initializers that a caller may override by name. They are not among `inputs`.
    defaults: Mapping[Value, NDArray] = field(default_factory=dict)
    # What the file said beside the computation: metadata, opsets and declared outputs.
    header: onnx.ModelProto = field(default_factory=onnx.ModelProto)
    # Whether the types come from inference. If not, they include the file's hints.
    inferred: bool = False

    @cached_property
    def dag(self) -> nx.DiGraph[Node]:
        """The nodes, with an edge from each to those that read one of its results."""
        dag: nx.DiGraph[Node] = nx.DiGraph()
        dag.add_nodes_from(self.nodes)
        makers = {value: node for node in self.nodes for value in node.results}
        dag.add_edges_from(
            (makers[value], node)
            for node in self.nodes
            for value in node.operands
            if value in makers
        )
        nx.freeze(dag)
        return dag

    @cached_property
    def captures(self) -> tuple[Value, ...]:
        """Values read but not defined here: stored tensors, and those of enclosing graphs."""
        defined = set(chain(self.inputs, self.defaults, *[node.results for node in self.nodes]))
        read = chain(*[node.operands for node in self.nodes], self.outputs)
        return tuple(dict.fromkeys(filterfalse(defined.__contains__, read)))

    @cached_property
    def uses(self) -> Counter[Value]:
        """How often each value is read or returned, at every depth."""
        nodes = list(self.walk())
        returned = [graph.outputs for node in nodes for graph in node.subgraphs.values()]
        return Counter(chain(*[node.operands for node in nodes], *returned, self.outputs))

    def stored_data(self) -> list[NDArray]:
        """That of the defaults, the constants and the weights."""
        return [*self.defaults.values(), *(v.data for v in self.captures if v.data is not None)]

    def walk(self) -> Iterator[Node]:
        """The nodes at every depth, each after all the nodes that it depends on or holds."""
        return iter(self._all_nodes)

    @cached_property
    def _all_nodes(self) -> list[Node]:
        nodes = list[Node]()
        for node in self.nodes:
            for subgraph in node.subgraphs.values():
                nodes += subgraph.walk()
            nodes.append(node)
        return nodes

    def values(self) -> Iterator[Value]:
        """The values at every depth, each once."""
        yield from (*self.inputs, *self.defaults, *self.captures)
        for node in self.walk():
            for subgraph in node.subgraphs.values():
                yield from subgraph.inputs
            yield from node.results

    def pruned(self, outputs: Iterable[Value] | None = None) -> Graph:
        """The graph with only the nodes that its outputs, or the given ones, depend on.

        Every pass ends with this, so it is a sweep: building the DAG would take longer.
        """
        outputs = self.outputs if outputs is None else tuple(outputs)
        live, kept = set(outputs), []
        for node in reversed(self.nodes):
            if not live.isdisjoint(node.results):
                live.update(node.operands)
                kept.append(node)
        if len(kept) == len(self.nodes) and outputs == self.outputs:
            return self
        return replace(self, outputs=outputs, nodes=tuple(reversed(kept)))

    def to_onnx(self, opset: int | None = None) -> onnx.ModelProto:
        """The graph as a model, by default at the lowest opset from 18 on that can express it."""
        model: onnx.ModelProto = WRITERS["onnx"](self, opset)
        return model

    def to_graphsurgeon(self) -> Any:
        """The graph as an `onnx_graphsurgeon.Graph`, which `load` and `compile` take back."""
        return WRITERS["graphsurgeon"](self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph, tuple(getattr(self, each.name) for each in fields(self))

    def __str__(self) -> str:
        return str(WRITERS["text"](self))

    def _repr_svg_(self) -> str | None:
        """How a notebook shows the graph, unless it is too large to take in."""
        return WRITERS["svg"](self) if len(self.nodes) <= _MOST_PICTURED else None

    def __repr__(self) -> str:
        return f"<Graph {self.name!r} of {len(self.nodes)} nodes>"
