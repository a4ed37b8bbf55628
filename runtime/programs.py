"""A model's programs, and the way from a caller's arguments to the one that serves them."""

import enum
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onnxjit.compiler.ir.graph import Graph, Value
from onnxjit.compiler.ir.limits import check_tensor_sizes
from onnxjit.compiler.ir.open_dims import DimKey, size_combinations
from onnxjit.compiler.ir.types import STRING, OptionalType, with_unnamed_dims
from onnxjit.errors import InputError, ModelError, TooLargeError
from onnxjit.lowering import xla
from onnxjit.lowering.evaluation import without_starting_jax
from onnxjit.lowering.forks import check_not_forked
from onnxjit.lowering.settings import computing_now
from onnxjit.lowering.support import check_supported
from onnxjit.passes import optimize, rebuild
from onnxjit.passes.dynamic.bounds import with_counts
from onnxjit.passes.state.wiring import implied_sizes
from onnxjit.passes.training import in_training_mode, running_statistics, untie_batch_norms
from onnxjit.passes.weights import align_tables, mark_weights

from .arguments import blank_feeds, convert_feeds, find_clash, holds_str
from .control.bounded import BoundedProgram
from .cpu.results import own_copy
from .dispatch import Tracing
from .program import Program
from .target import Target

_MOST_ACCEPTED = 4096


class Mode(enum.Enum):
    INFERENCE = enum.auto()
    # The running statistics are weights, so a call may give others.
    OWN_STATISTICS = enum.auto()
    # So too, and their new values follow the outputs.
    TRAINING = enum.auto()


class _Form(NamedTuple):
    """What a call needs a graph of its own for."""

    # The initializers that it overrides.
    overridden: frozenset[str] = frozenset()
    # Whether it has two sizes for one named dim, so that no rewrite may take them to be equal.
    untied: bool = False
    mode: Mode = Mode.INFERENCE


class Programs:
    def __init__(
        self, source: Graph, target: Target, unused: frozenset[str], is_rewritten: bool
    ) -> None:
        """`unused` inputs may be left out. A pass may rely on the names of dims."""
        self.source = source = untie_batch_norms(align_tables(source))
        self.target, self._is_rewritten = target, is_rewritten
        self.inputs = {value.name: value for value in (*source.inputs, *source.defaults)}
        self.absent = {v.name: None for v in source.inputs if isinstance(v.type, OptionalType)}
        self._required = {value.name for value in source.inputs} - unused - self.absent.keys()
        self.required = [value for value in source.inputs if value.name in self._required]
        self.overridable = frozenset(value.name for value in source.defaults)
        marked = self._marked(_Form())
        self.weights = {value.name: value for value in marked.captures if value.is_weight}
        self.statistics = running_statistics(marked)
        self.plain = self._new_program(marked)
        self._programs = {_Form(): self.plain}
        # The names, shapes and dtypes of calls that have needed no conversion.
        self._accepted: set[Hashable] = set()

    def obstacles(self) -> tuple[str, ...]:
        return tuple(
            why for program in list(self._programs.values()) for why in program.obstacles()
        )

    def blanks[Key: DimKey](
        self, sizes: Mapping[Key, Iterable[int]]
    ) -> Iterator[tuple[Program, dict[str, Any]]]:
        """Made-up inputs for every combination of these sizes of open dims, with their program."""
        check_not_forked()
        graph = self.plain.graph
        for chosen in size_combinations(graph.inputs, sizes):
            chosen = implied_sizes(self.source, graph, chosen) | chosen
            zeros, ones = (self.absent | blank_feeds(graph.inputs, chosen, fill) for fill in (0, 1))
            programs = self.plain.whole(zeros).variants(zeros)
            yield from ((program, zeros) for program in programs)
            # These tend to give the other branch, or the other end of a size that data decides.
            if (other := self.plain.variant(ones)) not in programs or other.has_cuts:
                yield other, ones

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        check_not_forked()
        self.target.last_plan = {}
        outline = tuple(
            [
                type(x) is np.ndarray and (k, x.shape, x.dtype, x.dtype.hasobject and holds_str(x))
                for k, x in feeds.items()
            ]
        )
        try:
            if outline in self._accepted and (outputs := self.plain.run_again(feeds)):
                return outputs
            if not all(outline) and (views := self._host_views(feeds)):
                outputs = self.run(views)
                with jax.enable_x64(True):
                    return [map_tensors(self._as_own_jax_array, y) for y in outputs]
            with jax.enable_x64(True), self.accepting(feeds) as (program, converted):
                outputs = self._run_program(program, converted)
                if all(outline) and self._fits_as_given(feeds, converted):
                    self._accepted.add(outline)
                    if len(self._accepted) > _MOST_ACCEPTED:
                        self._accepted.clear()
                return outputs
        except MemoryError as error:
            raise TooLargeError(f"the call needs more memory than there is: {error}") from error

    def _host_views(self, feeds: Mapping[str, Any]) -> dict[str, Any] | None:
        """On a CPU, a call on JAX arrays goes the short way of one on NumPy's."""
        arrays = {name: x for name, x in feeds.items() if type(x) is not np.ndarray}
        placement = self.target.placement
        if not all(isinstance(x, jax.Array) and placement.has(x) for x in arrays.values()):
            return None
        if placement.is_mesh or placement.platform != "cpu":
            return None
        if not all(isinstance(x.dtype, np.dtype) for x in arrays.values()):
            return None
        return {**feeds, **{name: np.asarray(x) for name, x in arrays.items()}}

    def _as_own_jax_array(self, array: Any) -> Any:
        if array.dtype == STRING:
            return array
        return xla.put_on_one_device(array, self.target.placement.whole)

    def _run_program(self, program: Program, feeds: dict[str, Any]) -> list[Any]:
        arrays = [x for x in jax.tree.leaves(list(feeds.values())) if isinstance(x, jax.Array)]
        if any(isinstance(array, jax.core.Tracer) for array in arrays):
            return traced(program, feeds, Tracing())
        with computing_now():
            outputs = program.run(map_tensors(self.placed, feeds) if arrays else feeds)
            return self.delivered(outputs, in_jax=bool(arrays))

    def delivered(self, outputs: Iterable[Any], *, in_jax: bool) -> list[Any]:
        """As arrays of the caller's own."""
        convert = partial(self.placed, moves=False) if in_jax else own_copy
        return [map_tensors(convert, output) for output in outputs]

    def checked(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        feeds = convert_feeds(self.inputs, feeds)
        self.check_complete(feeds.keys())
        return feeds

    def check_complete(self, names: Set[str]) -> None:
        if missing := self._required - names:
            wanted = (str(value) for value in self.plain.graph.inputs if value.name in missing)
            raise InputError(f"missing input {', '.join(wanted)}")

    @contextmanager
    def accepting(
        self, feeds: Mapping[str, Any], *, whole: bool = False, mode: Mode = Mode.INFERENCE
    ) -> Iterator[tuple[Program, dict[str, Any]]]:
        """The converted feeds and their program, which has every branch only if `whole`.

        Exporters give one name to sizes that differ. That is an error only if the block fails.
        """
        feeds = self.checked(feeds)
        if (clash := find_clash(self.inputs, feeds)) and self._is_rewritten:
            raise clash
        program = self._program(
            _Form(self.overridable.intersection(feeds), clash is not None, mode)
        )
        try:
            yield program.whole(feeds) if whole else program.variant(feeds), self.absent | feeds
        except ModelError as error:
            if clash is None:
                raise
            raise clash from error

    def _fits_as_given(self, given: Mapping[str, Any], converted: Mapping[str, Any]) -> bool:
        plain = given.keys() == converted.keys() and self.overridable.isdisjoint(given)
        unchanged = plain and all(converted[name] is x for name, x in given.items())
        return unchanged and find_clash(self.inputs, given) is None

    def placed(self, array: Any, *, moves: bool = True) -> Any:
        if array.dtype == STRING or (isinstance(array, jax.Array) and not moves):
            return detached(array)
        return jax.device_put(detached(array), self.target.placement.of_input(array.shape))

    def _program(self, form: _Form) -> Program:
        if form not in self._programs:
            with self.target.lock:
                if form not in self._programs:
                    self._programs[form] = self._new_program(self._marked(form))
        return self._programs[form]

    def _marked(self, form: _Form) -> Graph:
        """The graph for calls of this form. The initializers that they leave alone are fixed."""
        source, substitutes = self.source, {}
        for value in (*source.inputs, *source.defaults):
            if value in source.defaults and value.name not in form.overridden:
                substitutes[value] = Value.stored(value.name, source.defaults[value])
            elif form.untied:
                substitutes[value] = Value(value.name, with_unnamed_dims(value.type))
        graph = rebuild(source, substitutes=substitutes)
        graph = replace(graph, inputs=(*graph.inputs, *graph.defaults), defaults={})
        check_supported(graph, self.target.rules)
        if form.mode is Mode.INFERENCE:
            return mark_weights(graph)
        graph = mark_weights(graph, statistics := running_statistics(graph))
        return in_training_mode(graph, statistics) if form.mode is Mode.TRAINING else graph

    def _new_program(self, graph: Graph) -> Program:
        if bounds := self.target.bounds:
            return BoundedProgram(with_counts(graph, bounds), self.target, self._prepare)
        return Program(self._prepare(graph), self.target)

    def _prepare(self, graph: Graph) -> Graph:
        # Until the first call, a process can still fork. What needs JAX to fold is folded then.
        with without_starting_jax():
            graph = optimize(graph) if self.target.options.optimize else graph
        check_tensor_sizes(graph)
        self.target.placement.check_types(graph)
        return graph


def traced(program: Program, feeds: Mapping[str, Any], tracing: Tracing) -> list[Any]:
    outputs = program.run(map_tensors(detached, feeds), tracing)
    return [map_tensors(_as_jax, output) for output in outputs]


def holds_jax_arrays(feeds: Mapping[str, Any]) -> bool:
    others = [x for x in feeds.values() if type(x) is not np.ndarray]
    return bool(others) and any(isinstance(x, jax.Array) for x in jax.tree.leaves(others))


def map_tensors(function: Callable[[Any], Any], item: Any) -> Any:
    """Like jax.tree.map on the arrays in the item, but dicts keep their order."""
    if type(item) is np.ndarray:
        return function(item)
    if isinstance(item, list):
        return [map_tensors(function, x) for x in item]
    if isinstance(item, dict):
        return {key: map_tensors(function, x) for key, x in item.items()}
    return function(item) if isinstance(item, np.ndarray | jax.Array) else item


def detached(array: Any) -> Any:
    # JAX may still be reading a NumPy argument when the call has returned.
    return array.copy() if isinstance(array, np.ndarray) else array


def _as_jax(array: Any) -> Any:
    return array if array.dtype == STRING else jnp.asarray(array)
