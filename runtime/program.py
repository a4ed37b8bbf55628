"""A graph ready to run, segment by segment."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax

from onnxjit.compiler.ir.dag import closed, upstream
from onnxjit.compiler.ir.graph import Graph, Node, Value
from onnxjit.errors import InputError, ModelError, UnsupportedError
from onnxjit.lowering.evaluation import evaluate, naming_errors
from onnxjit.lowering.registry import PADDED, static_operands
from onnxjit.lowering.settings import computing_now
from onnxjit.passes import rebuild
from onnxjit.passes.dynamic.masks import mask_selections
from onnxjit.passes.dynamic.segments import Kind, Segment, split_segments
from onnxjit.passes.dynamic.sizes import expose_sizes
from onnxjit.passes.state.group_query import expose_caches
from onnxjit.passes.tables import expose_tables

from .control.host import run_on_host
from .control.switches import Switches, is_whole_number
from .devices import to_host
from .dispatch import Tracing
from .dispatch.columns import dispatcher_for
from .dispatch.shortcut import Shortcut
from .dispatch.signatures import Call
from .recent import Recent
from .target import Target

# By name, which is all that a value has in common with what a pass makes of it.
Environment = dict[str, Any]

_MOST_VARIANTS = 16
_NOT_TRACEABLE = "the model cannot be traced whole"
_OTHER_WAYS = (
    "call it outside the JAX transformation, or compile the part before that node with outputs="
)


class Program:
    def __init__(self, graph: Graph, target: Target, *, in_loop: bool = False) -> None:
        self.graph, self._target = graph, target
        self.masked = mask_selections(graph) if target.options.optimize else graph
        self.exposed = (
            expose_tables(expose_caches(self.masked)) if target.options.optimize else self.masked
        )
        self.segments = split_segments(expose_sizes(self.exposed), in_loop=in_loop)
        self.has_cuts = any(segment.waiting for segment in self.segments)
        self._dispatchers = {
            segment.graph: dispatcher_for(segment, target)
            for segment in self.segments
            if segment.kind is not Kind.HOST
        }
        self._subprograms = {
            subgraph: Program(_closed(subgraph), target, in_loop=in_loop or node.op == "Loop")
            for segment in self.segments
            if segment.kind is Kind.HOST_CONTROL
            for node in segment.graph.nodes
            for subgraph in node.subgraphs.values()
        }
        is_direct = not target.placement.is_mesh and Shortcut.suits(self.exposed, self.segments)
        self._shortcut = (
            Shortcut(self.exposed, self.segments, self._dispatchers) if is_direct else None
        )
        self._switches = Switches.find(graph, self.segments) if target.options.optimize else None
        self._by_setting, self._by_decisions = (Recent[Program](_MOST_VARIANTS) for _ in range(2))

    def run_again(self, feeds: Mapping[str, Any]) -> list[Any] | None:
        """NumPy arrays like those of an earlier call need no checks and no conversion."""
        if self._switches is not None:
            variant = self._by_setting.get(self._switches.setting(feeds))
            return variant.run_again(feeds) if variant else None
        return None if self._shortcut is None else self._shortcut(feeds)

    def whole(self, feeds: Mapping[str, Any]) -> Program:
        """The program for inputs of these shapes, whatever they hold."""
        return self

    def variant(self, feeds: Mapping[str, Any]) -> Program:
        """The program without the branches that these inputs rule out."""
        if self._switches is None or (setting := self._switches.setting(feeds)) is None:
            return self
        if (known := self._by_setting.get(setting)) is not None:
            return known
        return self._by_setting.put(setting, self._decided(self._switches.decide(feeds)))

    def variants(self, feeds: Mapping[str, Any]) -> list[Program]:
        """That one, or those for both outcomes of a condition if both suit the inputs' shapes."""
        if self._switches is None or not self._switches.are_optional:
            return [self.variant(feeds)]
        return [self._decided((outcome,)) for outcome in (False, True)]

    def _decided(self, decisions: tuple[bool, ...]) -> Program:
        assert self._switches is not None
        with self._target.lock:
            return self._by_decisions.get(decisions) or self._by_decisions.put(
                decisions, Program(self._switches.graph_for(decisions), self._target)
            )

    def obstacles(self) -> Iterator[str]:
        """What has prevented bucketing."""
        yield from (why for each in self._dispatchers.values() for why in each.obstacles())
        for program in (*self._subprograms.values(), *dict(self._by_decisions.items()).values()):
            yield from program.obstacles()

    def run(self, feeds: Mapping[str, Any], tracing: Tracing | None = None) -> list[Any]:
        """The graph's outputs, on the host or the device."""
        env = self._run_segments(self.segments, feeds, tracing)
        params = (tracing and tracing.params) or {}
        return [
            env[value.name] if value.data is None else params.get(value.name, value.data)
            for value in self.graph.outputs
        ]

    def warm(self, feeds: Mapping[str, Any], *, is_range: bool) -> None:
        """Compile for these inputs. Earlier segments have to run, for the sizes of later ones."""
        env = dict(feeds)
        for segment in self.segments:
            if dispatcher := self._dispatchers.get(segment.graph):
                dispatcher.warm(_call(segment, env), is_range=is_range or bool(segment.waiting))
            if segment is not self.segments[-1]:
                env = self._run_segments([segment], env, None)

    def _run_segments(
        self, segments: Sequence[Segment], feeds: Mapping[str, Any], tracing: Tracing | None
    ) -> Environment:
        env = dict(feeds)
        arrays = jax.tree.leaves([[*feeds.values()], tracing.params]) if tracing else []
        is_traced = any(isinstance(array, jax.core.Tracer) for array in arrays)
        for segment in segments:
            outputs = None
            if dispatcher := self._dispatchers.get(segment.graph):
                call = _call(segment, env, _known_trip_counts(segment, env) if is_traced else ())
                try:
                    outputs = dispatcher.trace(call, tracing) if tracing else dispatcher.run(call)
                except ModelError as error:
                    _raise_if_data_is_at_fault(error, segment, call)
                    raise
            if outputs is not None:
                env.update(
                    zip((value.name for value in segment.graph.outputs), outputs, strict=True)
                )
                continue
            (node,) = segment.graph.nodes
            if tracing:
                raise UnsupportedError(f"{node} needs Python, so {_NOT_TRACEABLE}; {_OTHER_WAYS}")
            results = zip(node.outputs, self._run_in_python(node, env), strict=False)
            env.update((value.name, result) for value, result in results if value)
        return env

    def _run_in_python(self, node: Node, env: Environment) -> Sequence[Any]:
        operands = [value and env.get(value.name, value.data) for value in node.inputs]
        if not node.subgraphs:
            return evaluate(node, [to_host(x) if isinstance(x, jax.Array) else x for x in operands])
        captured = {value.name: env[value.name] for value in node.operands if value.data is None}

        def run(subgraph: Graph, *inputs: Any) -> list[Any]:
            feeds = zip((value.name for value in subgraph.inputs), inputs, strict=True)
            return self._subprograms[subgraph].run(captured | dict(feeds))

        with naming_errors(node, operands), computing_now():
            return run_on_host(
                node, operands, **{k: partial(run, v) for k, v in node.subgraphs.items()}
            )


def warm_all(calls: Iterable[tuple[Program, Mapping[str, Any]]]) -> None:
    """A made-up input may be out of range. That is an error only if no call could be made."""
    errors, programs = list[InputError](), list(calls)
    counts = Counter(program for program, _ in programs)
    for program, feeds in programs:
        try:
            program.warm(feeds, is_range=counts[program] > 1)
        except InputError as error:
            errors.append(error)
    if errors and len(errors) == len(programs):
        raise errors[0]


def _closed(subgraph: Graph) -> Graph:
    """The subgraph with what it captures as further inputs, cut off from their producers."""
    graph = closed(subgraph)
    captured = graph.inputs[len(subgraph.inputs) :]
    return rebuild(graph, substitutes={value: Value(value.name, value.type) for value in captured})


def _sources(graph: Graph, values: Iterable[Value]) -> set[Value]:
    """The graph's inputs that these values are made from."""
    return set(graph.inputs).intersection(upstream(graph, values).inputs)


def _known_trip_counts(segment: Segment, env: Environment) -> set[Value]:
    """Numbers that are not traced and decide how often a Loop runs. Fixed, it has a gradient."""
    loops = (node for node in segment.graph.walk() if node.op == "Loop")
    bounds = [value for loop in loops for value in loop.inputs[:2] if value]
    numbers = filter(is_whole_number, _sources(segment.graph, bounds) if bounds else ())
    return {value for value in numbers if not isinstance(env[value.name], jax.core.Tracer)}


def _raise_if_data_is_at_fault(error: ModelError, segment: Segment, call: Call) -> None:
    """It is, if the node that fails takes a size or an axis from the data."""
    failing = (node for node in segment.graph.walk() if node.name == error.node_name)
    sources = _sources(segment.graph, (v for node in failing for v in static_operands(node)))
    given = [f"{v.name!r} is {data.tolist()}" for v, data in call.static.items() if v in sources]
    if given:
        raise InputError(f"{error} ({', '.join(given)})") from error


def _call(segment: Segment, env: Environment, fixed: Collection[Value] = ()) -> Call:
    static, dynamic = {}, {}
    for value in segment.graph.inputs:
        item = env[value.name]
        if value not in segment.static_inputs and value not in fixed:
            dynamic[value] = item
        elif isinstance(item, jax.core.Tracer):
            user = next(node for node in segment.graph.nodes if value in node.operands)
            ways = _OTHER_WAYS
            if value.producer is not None and value.producer.op.startswith(PADDED):
                ways = f"give its largest size as bounds={{{value.producer.name!r}: N}}, {ways}"
            raise UnsupportedError(
                f"{user} takes a size from the data in {value.name!r}, so {_NOT_TRACEABLE}; {ways}"
            )
        else:
            static[value] = to_host(item).copy()
    return Call(static, dynamic)
