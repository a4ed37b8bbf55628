"""The rewrite driver: it builds a graph anew, front to back, inferring types as it goes.

A rewrite sees a node whose operands are already rewritten. What it builds is offered to the
rewrites in turn, so it must make progress.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from onnxjit.compiler.ir.builder import Builder, Names, Results, with_length
from onnxjit.compiler.ir.graph import Graph, Node, Value
from onnxjit.compiler.ir.types import MOST_CONTENTS, Type
from onnxjit.errors import malformed
from onnxjit.lowering.registry import is_pure

from .inference import infer_node, infer_subgraph
from .rounding import nodes_before_steps

type RewriteFunction = Callable[[Node, "Rewriter"], Value | Results | None]


@dataclass(frozen=True)
class Rewrite:
    """A function that gives the values to replace a node's outputs, or None to leave it.

    Called on a graph, it is a pass.
    """

    function: RewriteFunction
    ops: frozenset[str]

    def __call__(self, graph: Graph) -> Graph:
        return rebuild(graph, [self])


def rewrite(*ops: str) -> Callable[[RewriteFunction], Rewrite]:
    """Declare a rewrite for nodes of these operators, or for all nodes if none is named."""
    return lambda function: Rewrite(function, frozenset(ops))


def infer_shapes(graph: Graph) -> Graph:
    """Work out every type from those of the inputs, in place of what the file declares."""
    return rebuild(graph, prune=False)


def rebuild(
    graph: Graph,
    rewrites: Sequence[Rewrite] = (),
    substitutes: Mapping[Value, Value] | None = None,
    *,
    prune: bool = True,
) -> Graph:
    """Apply the rewrites at every depth, and drop the nodes that are then dead.

    `substitutes` replace inputs and stored tensors. An input whose substitute is stored
    ceases to be an input.
    """
    sweep = _Sweep(graph, rewrites, substitutes or {}, prune)
    build = Rewriter(sweep)
    outputs = build.keep_names(graph.outputs, build.copy(graph))
    is_unchanged = (outputs, *build.nodes) == (graph.outputs, *graph.nodes)
    if is_unchanged and graph.inferred and not substitutes:
        return sweep.finish(graph)
    defaults = {sweep.mapped(value): data for value, data in graph.defaults.items()}
    result = sweep.finish(
        replace(
            graph,
            inputs=tuple(value for value in map(sweep.mapped, graph.inputs) if value.data is None),
            defaults={value: data for value, data in defaults.items() if value.data is None},
            outputs=outputs,
            nodes=tuple(build.nodes),
            inferred=True,
        )
    )
    if not sweep.aliases:
        return result
    # Made anew, the shared nodes can take their outputs' names.
    unalias = rewrite("Identity")(
        lambda n, _: n.input(0) if n.output.name in sweep.aliases else None
    )
    return rebuild(replace(result, inferred=False), [unalias], prune=prune)


def _output_names(node: Node) -> list[str | None]:
    return [value.name if value else None for value in node.outputs]


def _is_alike(old: Value | None, new: Value | None) -> bool:
    """Whether inference can tell no difference."""
    if old is new or old is None or new is None:
        return old is new
    if old.type is not new.type and old.type != new.type:
        return False
    if old.data is None or new.data is None:
        return old.data is new.data
    is_small = old.data.size <= MOST_CONTENTS and old.is_weight == new.is_weight
    return is_small and old.data.tobytes() == new.data.tobytes()


class _Sweep:
    """What the builders of a graph and of its subgraphs share during one rebuild."""

    def __init__(
        self,
        graph: Graph,
        rewrites: Sequence[Rewrite],
        substitutes: Mapping[Value, Value],
        prune: bool,
    ) -> None:
        self.names = Names(value.name for value in graph.values())
        self.rewrites_for = cache(
            lambda op: [r.function for r in rewrites if not r.ops or op in r.ops]
        )
        self.before_steps = cache(lambda: nodes_before_steps(graph))
        self.fixed: set[Value] = set()
        # Nodes that are as they were belong to both graphs, and their values cannot be renamed.
        self.shared: set[Node] = set()
        self.aliases: set[str] = set()
        self.uses, self._old_uses = defaultdict[Value, int](int), graph.uses
        self.inferred, self._prune = graph.inferred, prune
        self.new_values: dict[Any, Value] = dict(substitutes)

    def mapped(self, old: Value) -> Value:
        return self.new_values.get(old, old)

    def bind(self, olds: Iterable[Value | None], news: Results) -> None:
        for old, new in zip(olds, news, strict=True):
            if old is not None:
                assert new is not None, f"a rewrite gave no value for {old}"
                self.new_values[old] = new
                self.uses[new] += self._old_uses[old]

    def finish(self, graph: Graph) -> Graph:
        return graph.pruned() if self._prune else graph


class Rewriter(Builder):
    """The builder that rewrites get."""

    def __init__(self, sweep: _Sweep) -> None:
        super().__init__(sweep.names)
        self._sweep = sweep
        self._positions: dict[Node, int] = {}

    def uses(self, value: Value) -> int:
        """How often the value is read, by the nodes that are still to come as well."""
        return self._sweep.uses[value]

    def has_one_use(self, value: Value) -> bool:
        """Whether replacing the node at hand leaves this operand of it dead."""
        return self.uses(value) <= 1

    def is_fixed(self, value: Value) -> bool:
        """Whether the value follows from constants and weights, so it is computed only once."""
        return value.data is not None or value in self._sweep.fixed

    def feeds_a_step(self, node: Node) -> bool:
        """Whether a Floor, a comparison or the like would magnify a change in its last bit."""
        return node.name in self._sweep.before_steps()

    def holds(self, node: Node) -> bool:
        """Whether the node is of the graph being built, and not of one around it."""
        return node in self._positions

    def position(self, node: Node) -> int:
        return self._positions[node]

    def inline(self, graph: Graph) -> Results:
        """Take over the nodes of a subgraph that has no inputs."""
        self.nodes.extend(graph.nodes)
        return graph.outputs

    def reading(self, graph: Graph, substitutes: Mapping[Value, Value]) -> Graph:
        """A subgraph of the node at hand, with other values in place of these."""
        self._sweep.new_values.update(substitutes)
        return self._copy_subgraph(graph, [value.type for value in graph.inputs])

    def infer(self, node: Node) -> Sequence[Type]:
        return infer_node(node)

    def emit(
        self, op: str, inputs: Results, attrs: Mapping[str, Any], names: Sequence[str | None]
    ) -> Results:
        replacement = self._offer(node := self.make_node(op, inputs, attrs, names))
        if replacement is None:
            return with_length(node.outputs, len(names))
        return self.stand_in(replacement, names)

    def _offer(self, node: Node) -> Value | Results | None:
        """What a rewrite replaces the node with. If none does, the node is added."""
        sweep = self._sweep
        for function in sweep.rewrites_for(node.op):
            if (replacement := function(node, self)) is not None:
                return replacement
        if all(map(self.is_fixed, node.operands)) and is_pure(node):
            sweep.fixed.update(node.results)
        self._positions[node] = len(self.nodes)
        self.nodes.append(node)
        return None

    def copy(self, graph: Graph) -> tuple[Value, ...]:
        """Emit the graph's nodes, and return what has become of its outputs."""
        with malformed(lambda: node):
            for node in graph.nodes:
                self._copy_node(node)
        return tuple(map(self._sweep.mapped, graph.outputs))

    def _copy_node(self, node: Node) -> None:
        sweep, olds = self._sweep, node.inputs
        inputs = tuple([sweep.new_values.get(value, value) for value in olds])
        self.begin(node.name)
        if not sweep.inferred or node.subgraphs:
            twin = self._inferred_anew(node, inputs)
        elif inputs == olds:
            sweep.shared.add(twin := node)
        elif all(map(_is_alike, olds, inputs, strict=True)):
            twin = node.reading(inputs)
        else:
            twin = self._inferred_anew(node, inputs)
        if (replacement := self._offer(twin)) is None:
            sweep.bind(node.results, twin.results)
        else:
            sweep.bind(node.outputs, self.stand_in(replacement, _output_names(node)))

    def _inferred_anew(self, node: Node, inputs: Results) -> Node:
        attrs = node.attrs
        if node.subgraphs:
            copied = partial(infer_subgraph, node, inputs, retype=self._copy_subgraph)
            attrs = {**attrs, **{name: copied(graph) for name, graph in node.subgraphs.items()}}
        return self.make_node(node.op, inputs, attrs, _output_names(node))

    def _copy_subgraph(self, graph: Graph, types: Sequence[Type]) -> Graph:
        inputs = tuple(Value(old.name, type) for old, type in zip(graph.inputs, types, strict=True))
        self._sweep.bind(graph.inputs, inputs)
        inner = Rewriter(self._sweep)
        outputs = inner.copy(graph)
        return self._sweep.finish(Graph(graph.name, inputs, outputs, tuple(inner.nodes)))

    def keep_names(self, olds: Sequence[Value], news: Sequence[Value]) -> tuple[Value, ...]:
        """The new outputs under the names of the old ones, which callers know them by."""
        reserved = {old.name for old in olds}
        named: dict[str, Value] = {}
        for old, new in zip(olds, news, strict=True):
            renamable = new.producer is not None and new.name not in reserved
            if old.name in named or new.name == old.name:
                named.setdefault(old.name, new)
            elif new.constant is not None:
                named[old.name] = Value.stored(old.name, new.constant)
            elif renamable and new.producer not in self._sweep.shared:
                new.name = old.name
                named[old.name] = new
            else:
                self._sweep.aliases.update([old.name][:renamable])
                self.begin(old.producer.name if old.producer else old.name)
                self.nodes.append(self.make_node("Identity", [new], {}, [old.name]))
                named[old.name] = self.nodes[-1].output
        return tuple(named[old.name] for old in olds)
