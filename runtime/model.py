"""The callable that `onnxjit.compile` returns."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, BinaryIO, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onnxjit.compiler.ir.dims import Dim
from onnxjit.compiler.ir.graph import Graph, Value
from onnxjit.compiler.ir.limits import check_tensor_sizes
from onnxjit.compiler.ir.open_dims import Key, size_combinations
from onnxjit.compiler.ir.types import STRING, OptionalType, TensorType, with_unnamed_dims
from onnxjit.compiler.write.saving import save_model
from onnxjit.errors import InputError, ModelError, TooLargeError, UnsupportedError
from onnxjit.lowering.cpu.codegen.isa import host_isa
from onnxjit.lowering.evaluation import without_starting_jax
from onnxjit.lowering.forks import check_not_forked
from onnxjit.lowering.registry import runs_on_host
from onnxjit.lowering.settings import computing_now
from onnxjit.lowering.support import check_supported
from onnxjit.passes import optimize, rebuild
from onnxjit.passes.dynamic.segments import Kind
from onnxjit.passes.weights import align_tables, mark_weights, with_weights

from .arguments import blank_feeds, by_name, convert_feeds, find_clash
from .devices import to_host
from .dispatch import Tracing
from .exporting import Exporter, sample_spec
from .program import Program
from .report import Report, SegmentReport
from .target import Target, Watcher

_MOST_ACCEPTED = 4096
_NO_KERNELS = "none, since they need llvmlite and a CPU with AVX2 or NEON"


class _Form(NamedTuple):
    """What a call needs a graph of its own for."""

    # The initializers that it overrides.
    overridden: frozenset[str] = frozenset()
    # Whether it has two sizes for one named dim, so that no rewrite may take them to be equal.
    untied: bool = False


class Model:
    """A compiled model. XLA compiles it when it is called with shapes that are new."""

    def __init__(
        self, source: Graph, target: Target, unused: frozenset[str], is_rewritten: bool
    ) -> None:
        """`unused` inputs may be left out. A pass may rely on the names of dims."""
        self._source, self._target = align_tables(source), target
        self._unused, self._is_rewritten = unused, is_rewritten
        self._inputs = {value.name: value for value in (*source.inputs, *source.defaults)}
        self._absent = {v.name: None for v in source.inputs if isinstance(v.type, OptionalType)}
        self._required = {value.name for value in source.inputs} - unused - self._absent.keys()
        self._overridable = frozenset(value.name for value in source.defaults)
        marked = self._marked(_Form())
        self._weights = {value.name: value for value in marked.captures if value.is_weight}
        self._plain = self._prepare(marked)
        self._programs = {_Form(): self._plain}
        # The names, shapes and dtypes of calls that have needed no conversion.
        self._accepted: set[Hashable] = set()
        self._input_names = [value.name for value in self.inputs]
        self._output_names = [value.name for value in self.outputs]

    @property
    def graph(self) -> Graph:
        """The IR after the target-independent passes."""
        return self._plain.graph

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.graph.inputs

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.graph.outputs

    @property
    def params(self) -> dict[str, jax.Array]:
        """The weights, named and shaped as in the file."""
        # Arrays of the caller's own, who may donate them to a training step.
        check_not_forked()
        hold = self._target.placement.hold
        return {name: hold(v.data) for name, v in self._weights.items() if v.data is not None}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The one output, or a tuple of several. Inputs go by position or by name."""
        return _returned(self._run(by_name(self._input_names, args, kwargs)))

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, in the graph's order."""
        if not isinstance(feeds, Mapping):
            raise InputError(f"run takes a dict of inputs by name, not a {type(feeds).__name__}")
        return dict(zip(self._output_names, self._run(feeds), strict=True))

    def apply(
        self, params: Mapping[str, Any], /, *args: Any, rng: Any = None, **kwargs: Any
    ) -> Any:
        """A pure call with these weights in place of the model's own. `rng` is a JAX key."""
        check_not_forked()
        self._target.last_plan = {}
        with jax.enable_x64(True):
            weights = _map_tensors(_detached, self._converted(params))
            if len(weights) < len(self._weights):
                weights = self._own_params | weights
            run_seed = None if rng is None else _run_seed(rng)
            with self._accepting(by_name(self._input_names, args, kwargs)) as (program, feeds):
                return _returned(_traced(program, feeds, Tracing(weights, run_seed)))

    def save(
        self, path: str | os.PathLike[str] | BinaryIO, params: Mapping[str, Any] | None = None
    ) -> None:
        """Write the model as it was before any rewrite, with these weights in place of its own."""
        with jax.enable_x64(True):
            weights = {name: to_host(x) for name, x in self._converted(params or {}).items()}
        save_model(with_weights(self._source, weights), path)

    def export(
        self, /, *args: Any, platforms: Sequence[str] = ("cpu", "cuda", "tpu"), **kwargs: Any
    ) -> jax.export.Exported:
        """An artifact that runs with JAX alone, on inputs like these samples."""
        feeds = by_name(self._input_names, args, kwargs)
        if other := next((v for v in self.inputs if not isinstance(v.type, TensorType)), None):
            raise UnsupportedError(f"cannot export a model whose input {other} is no tensor")
        if odd := feeds.keys() ^ {value.name for value in self.inputs}:
            self._checked(feeds)
            raise InputError(f"export takes a sample for each of model.inputs, unlike {min(odd)!r}")
        check_not_forked()
        platforms = (platforms,) if isinstance(platforms, str) else tuple(platforms)
        with jax.enable_x64(True), self._accepting(feeds, whole=True) as (program, converted):
            samples = [sample_spec(feeds[v.name], converted[v.name]) for v in self.inputs]
            results = jax.eval_shape(self, *samples)
            return Exporter(program.masked, self._target, samples, [results], platforms).export()

    def warm(self, sizes: Mapping[Key, Iterable[int]]) -> None:
        """Compile for every combination of these sizes of open dims. Other dims are 1."""
        check_not_forked()
        combinations = size_combinations(self.inputs, sizes)

        def warm_with(chosen: Mapping[Dim, int], fill: int) -> Program:
            feeds = blank_feeds(self.inputs, chosen, fill)
            program = self._plain.variant(feeds)
            program.warm(self._absent | feeds, is_range=len(combinations) > 1)
            return program

        with computing_now():
            for chosen in combinations:
                if any(segment.waiting for segment in warm_with(chosen, 0).segments):
                    # Zeros and ones tend to give the two ends of a size that data decides.
                    with suppress(InputError):
                        warm_with(chosen, 1)

    def watch(self, watcher: Watcher) -> None:
        """Have each later compilation reported, with JAX's traced and compiled forms of it."""
        self._target.watchers.append(watcher)

    def report(self) -> Report:
        device = str(self._target.placement)
        parts = (part for part in self._plain.segments if part.kind is not Kind.HOST)
        on_host = (node for node in self.graph.walk() if runs_on_host(node) and not node.subgraphs)
        return Report(
            tuple(SegmentReport.of(part, device) for part in parts),
            tuple(dict.fromkeys(node.name for node in on_host)),
            self._target.compilations,
            tuple(why for program in list(self._programs.values()) for why in program.obstacles()),
            dict(sum(list(self._target.last_plan.values()), Counter[str]()).most_common()),
            _NO_KERNELS if self._target.tuning.uses_kernels and host_isa() is None else None,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy compiles again."""
        return Model, (self._source, self._target, self._unused, self._is_rewritten)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, values)) for values in (self.inputs, self.outputs))
        return f"<onnxjit.Model ({inputs}) -> ({outputs})>"

    @cached_property
    def _own_params(self) -> dict[str, jax.Array]:
        weights = Graph("weights", (), tuple(self._weights.values()), ())
        return dict(zip(self._weights, self._target.store.fetch(weights), strict=True))

    def _converted(self, params: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(params, Mapping):
            raise InputError(
                f"params must be a dict like model.params, not {type(params).__name__}"
            )
        return convert_feeds(self._weights, params, kind="weight")

    def _run(self, feeds: Mapping[str, Any]) -> list[Any]:
        check_not_forked()
        self._target.last_plan = {}
        outline = tuple([type(x) is np.ndarray and (k, x.shape, x.dtype) for k, x in feeds.items()])
        try:
            if outline in self._accepted and (outputs := self._plain.run_again(feeds)):
                return outputs
            with jax.enable_x64(True), self._accepting(feeds) as (program, converted):
                if all(outline) and self._fits_as_given(feeds, converted):
                    self._accepted.add(outline)
                    if len(self._accepted) > _MOST_ACCEPTED:
                        self._accepted.clear()
                return self._run_program(program, converted)
        except MemoryError as error:
            raise TooLargeError(f"the call needs more memory than there is: {error}") from error

    def _run_program(self, program: Program, feeds: dict[str, Any]) -> list[Any]:
        arrays = [x for x in jax.tree.leaves(list(feeds.values())) if isinstance(x, jax.Array)]
        if any(isinstance(array, jax.core.Tracer) for array in arrays):
            return _traced(program, feeds, Tracing())
        with computing_now():
            if not arrays:
                return [_map_tensors(_own_copy, y) for y in program.run(feeds)]
            outputs = program.run(_map_tensors(self._placed, feeds))
            return [_map_tensors(partial(self._placed, moves=False), y) for y in outputs]

    def _checked(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        feeds = convert_feeds(self._inputs, feeds)
        if missing := self._required - feeds.keys():
            wanted = (str(value) for value in self.inputs if value.name in missing)
            raise InputError(f"missing input {', '.join(wanted)}")
        return feeds

    @contextmanager
    def _accepting(
        self, feeds: Mapping[str, Any], *, whole: bool = False
    ) -> Iterator[tuple[Program, dict[str, Any]]]:
        """The converted feeds and their program, which has every branch only if `whole`.

        Exporters give one name to sizes that differ. That is an error only if the block fails.
        """
        feeds = self._checked(feeds)
        if (clash := find_clash(self._inputs, feeds)) and self._is_rewritten:
            raise clash
        program = self._program(_Form(self._overridable.intersection(feeds), clash is not None))
        try:
            yield program if whole else program.variant(feeds), self._absent | feeds
        except ModelError as error:
            if clash is None:
                raise
            raise clash from error

    def _fits_as_given(self, given: Mapping[str, Any], converted: Mapping[str, Any]) -> bool:
        plain = given.keys() == converted.keys() and self._overridable.isdisjoint(given)
        unchanged = plain and all(converted[name] is x for name, x in given.items())
        return unchanged and find_clash(self._inputs, given) is None

    def _placed(self, array: Any, *, moves: bool = True) -> Any:
        if array.dtype == STRING or (isinstance(array, jax.Array) and not moves):
            return _detached(array)
        return jax.device_put(_detached(array), self._target.placement.of_input(array.shape))

    def _program(self, form: _Form) -> Program:
        if form not in self._programs:
            with self._target.lock:
                if form not in self._programs:
                    self._programs[form] = self._prepare(self._marked(form))
        return self._programs[form]

    def _marked(self, form: _Form) -> Graph:
        """The graph for calls of this form. The initializers that they leave alone are fixed."""
        source, substitutes = self._source, {}
        for value in (*source.inputs, *source.defaults):
            if value in source.defaults and value.name not in form.overridden:
                substitutes[value] = Value.stored(value.name, source.defaults[value])
            elif form.untied:
                substitutes[value] = Value(value.name, with_unnamed_dims(value.type))
        graph = rebuild(source, substitutes=substitutes)
        graph = replace(graph, inputs=(*graph.inputs, *graph.defaults), defaults={})
        check_supported(graph, self._target.rules)
        return mark_weights(graph)

    def _prepare(self, graph: Graph) -> Program:
        # Until the first call, a process can still fork. What needs JAX to fold is folded then.
        with without_starting_jax():
            graph = optimize(graph) if self._target.options.optimize else graph
        check_tensor_sizes(graph)
        self._target.placement.check_types(graph)
        return Program(graph, self._target)


def _run_seed(key: Any) -> jax.Array:
    try:
        return jax.random.bits(key, (3,), np.uint32)
    except (TypeError, ValueError) as error:
        raise InputError(f"rng must be one key from jax.random.key, not {key!r}") from error


def _returned(outputs: list[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _traced(program: Program, feeds: Mapping[str, Any], tracing: Tracing) -> list[Any]:
    outputs = program.run(_map_tensors(_detached, feeds), tracing)
    return [_map_tensors(_as_jax, output) for output in outputs]


def _map_tensors(function: Callable[[Any], Any], item: Any) -> Any:
    """Like jax.tree.map on the arrays in the item, but dicts keep their order."""
    if isinstance(item, list):
        return [_map_tensors(function, x) for x in item]
    if isinstance(item, dict):
        return {key: _map_tensors(function, x) for key, x in item.items()}
    return function(item) if isinstance(item, np.ndarray | jax.Array) else item


def _own_copy(array: Any) -> Any:
    return to_host(array).copy()


def _detached(array: Any) -> Any:
    # JAX may still be reading a NumPy argument when the call has returned.
    return array.copy() if isinstance(array, np.ndarray) else array


def _as_jax(array: Any) -> Any:
    return array if array.dtype == STRING else jnp.asarray(array)
