"""Choosing the executable for each call of a segment: an exact one, or a bucket."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, cast

from onnxjit.compiler.ir.graph import Graph
from onnxjit.passes.cpu.tiles import Tiling
from onnxjit.passes.dynamic.buckets import Unpaddable
from onnxjit.passes.dynamic.segments import Kind, Segment
from onnxjit.passes.specialize import specialize

from .buckets import Bucket, Fit, Padded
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
    run_seed: Any = None


@dataclass(frozen=True)
class _Tunable:
    """An executable that takes these weights after its inputs, and so has no prologue for them."""

    executable: Executable
    weights: Sequence[str]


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


class _HostControl:
    """Stands for the executable of a control-flow node that cannot be traced at these shapes."""


# Each takes the inputs of a call, to run or to `prepare` for them.
Plan: TypeAlias = Executable | Tiled | Padded

_Entry: TypeAlias = Executable | Tiled | Bucket | _Tunable | _HostControl
_Made = TypeVar("_Made", bound=_Entry)


class Dispatcher:
    def __init__(self, segment: Segment, target: Target) -> None:
        self._segment, self._target = segment, target
        self._buckets = target.bucketing and segment.kind is Kind.COMPILED
        self._executables = Recent[_Entry](MOST_EXECUTABLES)
        self._routes = Recent[_Route](_MOST_ROUTES)
        self._histories = Recent[History](MOST_EXECUTABLES)
        self._calls, self._run_seeds = itertools.count(), target.run_seeds()
        # Why the last attempt at a bucket failed.
        self.obstacle: str | None = None

    def known_plan(self, signature: Hashable, *, is_call: bool = True) -> Plan | None:
        """What serves this signature, unless something has to be built for it first."""
        if (exact := self._executables.get(signature)) is not None:
            return exact if isinstance(exact, Executable | Tiled) else None
        route = self._routes.get(signature)
        if route is None or route.wasted >= 1:
            return None
        bucket = self._executables.get(route.bucket)
        if not isinstance(bucket, Bucket) or (is_call and route.earns_its_own(next(self._calls))):
            return None
        return Padded(bucket, route.fit)

    def plan(self, call: Call, *, is_call: bool = True) -> Plan | None:
        """None if the segment needs host control flow."""
        if known := self.known_plan(call.signature, is_call=is_call):
            return known
        route = self._routes.get(call.signature)
        if self._buckets and (route is None or route.wasted < 1):
            with self._target.lock:
                self._add_route(call)
            if known := self.known_plan(call.signature, is_call=is_call):
                return known
        exact = self._exact(call)
        if route is not None:
            # Should the exact executable be dropped, the bucket serves again.
            route.wasted = 0
        return None if isinstance(exact, _HostControl) else exact

    def trace(self, call: Call, tracing: Tracing) -> Sequence[Any] | None:
        """The caller compiles for each shape in any case, so buckets would gain nothing."""
        inputs = list(call.dynamic.values())
        if tracing.params is None:
            exact = self._exact(call)
            return (
                None if isinstance(exact, _HostControl) else exact.trace(inputs, tracing.run_seed)
            )
        tunable = self._cached((_Tunable, call.signature), lambda: self._build_tunable(call))
        if not isinstance(tunable, _Tunable):
            return None
        weights = map(tracing.params.get, tunable.weights)
        return tunable.executable.trace([*inputs, *weights], tracing.run_seed)

    def _add_route(self, call: Call) -> None:
        """Through a bucket that fits, or else a new one, if the segment can be padded."""
        if self._executables.get(call.signature) is not None:
            return
        form, numbers = call.split()
        history = self._histories.get(form) or self._histories.put(form, History(numbers))
        history.record(numbers)
        buckets = [item for item in self._executables.items() if isinstance(item[1], Bucket)]
        for key, bucket in sorted(buckets, key=lambda item: getattr(item[1], "work", 0)):
            if isinstance(bucket, Bucket) and (fit := bucket.fit(form, numbers)):
                self._routes.put(call.signature, _Route(key, fit))
                return

        sizes, shape_env = history.generalize(numbers)
        if not shape_env.sample:
            return
        try:
            bucket = Bucket(self._segment.graph, call, sizes, shape_env, self._build_padded)
        except Unpaddable as error:
            self.obstacle = str(error)
            return
        if (fit := bucket.fit(form, numbers)) is None:
            return
        self._executables.put(key := object(), bucket)
        self._routes.put(call.signature, _Route(key, fit))

    def _exact(self, call: Call) -> Executable | Tiled | _HostControl:
        return self._cached(call.signature, lambda: self._build_exact(call))

    def _cached(self, key: Hashable, make: Callable[[], _Made]) -> _Made:
        with self._target.lock:
            return cast(_Made, self._executables.get(key) or self._executables.put(key, make()))

    def _build_exact(self, call: Call) -> Executable | Tiled | _HostControl:
        match specialize(self._segment, call.substitutes(), self._target.tuning):
            case graph, None, _:
                return self._executable(graph)
            case graph, Tiling() as tiling, _:
                return Tiled(self._executable(graph), tiling)
        return _HostControl()

    def _build_tunable(self, call: Call) -> _Tunable | _HostControl:
        found = specialize(self._segment, call.substitutes(), self._target.tuning, tunable=True)
        return _Tunable(self._executable(found.graph), found.weights) if found else _HostControl()

    def _build_padded(self, graph: Graph) -> Executable:
        return self._executable(self._target.tuning.apply(graph))

    def _executable(self, graph: Graph) -> Executable:
        return Executable(graph, self._target, self._run_seeds)
