"""Choosing the executable for each call of a segment: an exact one, or a bucket."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, cast

from onnxjit.compiler.ir.graph import Graph, Node
from onnxjit.compiler.ir.types import lives_on_host
from onnxjit.lowering.staging import knowable_values
from onnxjit.passes import fold_constants, rebuild
from onnxjit.passes.cpu.tiles import outgrows_a_tile, tile_batch
from onnxjit.passes.dynamic.buckets import Unpaddable
from onnxjit.passes.dynamic.segments import Kind, Segment, is_traceable
from onnxjit.passes.weights import weights_as_inputs

from .buckets import Bucket, Fit
from .cpu.tiled import Tiled
from .executable import Executable
from .recent import Recent
from .signatures import Call, History
from .target import Target

MOST_EXECUTABLES = 48
_MOST_ROUTES = 4096
# A signature earns an exact executable once its calls have wasted as much work as compiling it
# takes. Each call counts for at least this share, and fades over this many calls.
_LEAST_WASTE = 1 / 32
_MEMORY = 256


@dataclass(frozen=True)
class Tracing:
    """A run that is part of the caller's trace."""

    # All the weights, if they are not the model's own.
    params: Mapping[str, Any] | None = None
    entropy: Any = None


@dataclass(frozen=True)
class _Tunable:
    """An executable that takes these weights after its inputs, and so has no prologue for them."""

    executable: Executable
    weights: list[str]


@dataclass
class _Route:
    """The way of one signature through a bucket."""

    bucket: Hashable
    fit: Fit
    wasted: float = 0
    last_call: int = 0

    def earns_its_own(self, now: int) -> bool:
        self.wasted *= math.exp((self.last_call - now) / _MEMORY)
        self.wasted += max(self.fit.waste, _LEAST_WASTE)
        self.last_call = now
        return self.wasted >= 1


class _Steered:
    """Stands for the executable of a control-flow node that cannot be traced at these shapes."""


_Entry: TypeAlias = Executable | Tiled | Bucket | _Tunable | _Steered
_Made = TypeVar("_Made", bound=_Entry)


class Dispatcher:
    def __init__(self, segment: Segment, target: Target) -> None:
        self._segment, self._target = segment, target
        self._buckets = target.bucketing and segment.kind is Kind.COMPILED
        self._executables = Recent[_Entry](MOST_EXECUTABLES)
        self._routes = Recent[_Route](_MOST_ROUTES)
        self._histories = Recent[History](MOST_EXECUTABLES)
        self._calls, self._entropies = itertools.count(), target.entropies()
        # Why the last attempt at a bucket failed.
        self.obstacle: str | None = None

    def compiled_for(self, signature: Hashable) -> Executable | None:
        known = self._executables.get(signature)
        return known if isinstance(known, Executable) else None

    def run(self, call: Call) -> Sequence[Any] | None:
        """None if the segment has to be steered."""
        inputs = list(call.dynamic.values())
        match self._choose(call, next(self._calls)):
            case (Executable() | Tiled()) as executable, _:
                return executable(inputs)
            case Bucket() as bucket, Fit() as fit:
                return bucket(inputs, fit)
        return None

    def trace(self, call: Call, tracing: Tracing) -> Sequence[Any] | None:
        """The caller compiles for each shape in any case, so buckets would gain nothing."""
        inputs = list(call.dynamic.values())
        if tracing.params is None:
            exact = self._exact(call)
            return None if isinstance(exact, _Steered) else exact.trace(inputs, tracing.entropy)
        tunable = self._cached((_Tunable, call.signature), lambda: self._build_tunable(call))
        if not isinstance(tunable, _Tunable):
            return None
        weights = map(tracing.params.get, tunable.weights)
        return tunable.executable.trace([*inputs, *weights], tracing.entropy)

    def prepare(self, call: Call) -> None:
        inputs = list(call.dynamic.values())
        match self._choose(call, None):
            case (Executable() | Tiled()) as executable, _:
                executable.prepare(inputs)
            case Bucket() as bucket, Fit() as fit:
                bucket.prepare(inputs, fit)

    def _choose(self, call: Call, now: int | None) -> tuple[object, Fit | None]:
        if (exact := self._executables.get(call.signature)) is not None:
            return exact, None
        route = self._routes.get(call.signature)
        bucket = route and self._executables.get(route.bucket)
        if bucket is None and self._buckets:
            with self._target.lock:
                route = self._find_route(call)
                bucket = route and self._executables.get(route.bucket)
        if route is None or bucket is None or (now is not None and route.earns_its_own(now)):
            return self._exact(call), None
        return bucket, route.fit

    def _find_route(self, call: Call) -> _Route | None:
        if self._executables.get(call.signature) is not None:
            return None
        form, numbers = call.split()
        history = self._histories.get(form) or self._histories.put(form, History(numbers))
        history.record(numbers)
        buckets = [item for item in self._executables.items() if isinstance(item[1], Bucket)]
        for key, bucket in sorted(buckets, key=lambda item: getattr(item[1], "work", 0)):
            if isinstance(bucket, Bucket) and (fit := bucket.fit(form, numbers)):
                return self._routes.put(call.signature, _Route(key, fit))

        sizes, probe = history.generalize(numbers)
        if not probe.sample:
            return None
        try:
            bucket = Bucket(self._segment.graph, call, sizes, probe, self._build)
        except Unpaddable as error:
            self.obstacle = str(error)
            return None
        if (fit := bucket.fit(form, numbers)) is None:
            return None
        self._executables.put(key := object(), bucket)
        return self._routes.put(call.signature, _Route(key, fit))

    def _exact(self, call: Call) -> Executable | Tiled | _Steered:
        return self._cached(call.signature, lambda: self._build_exact(call))

    def _cached(self, key: Hashable, make: Callable[[], _Made]) -> _Made:
        with self._target.lock:
            return cast(_Made, self._executables.get(key) or self._executables.put(key, make()))

    def _build_exact(self, call: Call) -> Executable | Tiled | _Steered:
        if (graph := self._specialized(call)) is None:
            return _Steered()
        may_tile = self._target.tuning.uses_kernels and self._segment.kind is Kind.COMPILED
        if may_tile and outgrows_a_tile(graph):
            match tile_batch(self._segment.graph, call.substitutes()):
                case tile, tiling:
                    return Tiled(self._build(tile), tiling)
        return self._build(graph)

    def _build_tunable(self, call: Call) -> _Tunable | _Steered:
        if (graph := self._specialized(call)) is None:
            return _Steered()
        graph, names = weights_as_inputs(graph)
        return _Tunable(
            Executable(self._target.tuning.apply(graph), self._target, self._entropies), names
        )

    def _specialized(self, call: Call) -> Graph | None:
        """None if even static shapes leave a control-flow node to be steered."""
        graph = rebuild(self._segment.graph, substitutes=call.substitutes())
        if self._target.tuning.optimize:
            graph = fold_constants(graph)
        return graph if self._segment.kind is not Kind.STEERED or _is_one_trace(graph) else None

    def _build(self, graph: Graph) -> Executable:
        return Executable(self._target.tuning.apply(graph), self._target, self._entropies)


def _is_one_trace(graph: Graph) -> bool:
    whole = Node("", "", (), (), {"body": graph})
    on_host = any(lives_on_host(value.type) for value in (*graph.inputs, *graph.outputs))
    return not on_host and is_traceable(whole, knowable_values(list(graph.walk())))
