"""Choosing the plan for each call of a segment: an exact executable, tiles, or a bucket.

A call waits for a compilation only if nothing can serve it. What it would be better served by is
compiled in the background, once calls have wasted as much work as that takes.
"""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxjit.compiler.ir.graph import Graph
from onnxjit.errors import Error
from onnxjit.lowering.settings import computing_now
from onnxjit.passes.cost import WORK_PER_CALL
from onnxjit.passes.dynamic.buckets.limits import SLACK, Purpose
from onnxjit.passes.dynamic.buckets.padder import Unpaddable
from onnxjit.passes.dynamic.segments import Kind, Segment
from onnxjit.passes.specialize import specialize, specialize_bucket

from ..cpu.heap import without_collections
from ..cpu.tiled import Tiled
from ..executable import Executable
from ..recent import Recent
from ..target import Target
from .buckets import Bucket
from .cache import MOST_EXECUTABLES, Entry, PlanCache, Route
from .signatures import Call, History

# What a signature has wasted fades over this many calls of the segment.
_MEMORY = 256
# One that wastes this share of each call earns an exact executable within about 32 calls.
_NOTICEABLE, _LEAST_WASTE = 0.02, 1 / 32
# What padding and cutting add to a call.
_BUCKET_WORK = WORK_PER_CALL // 2
# `warm` leaves no call to do more than this many times the work that it would in a snug bucket.
_COARSEST_WARMED = 2


@dataclass(frozen=True)
class Tracing:
    """A run that is part of the caller's trace."""

    # All the weights, if they are not the model's own.
    params: Mapping[str, Any] | None = None
    run_seed: Any = None


class Dispatcher:
    def __init__(self, segment: Segment, target: Target) -> None:
        self._segment, self._target = segment, target
        self._pads = target.bucketing and segment.kind is Kind.COMPILED
        self._cache, self._histories = PlanCache(), Recent[History](MOST_EXECUTABLES)
        self._run_seeds, self._names = target.run_seeds(), [v.name for v in segment.graph.inputs]
        # The first is held for moments, and the second while something is built that a call needs.
        self._lock, self._building = threading.Lock(), threading.RLock()
        # Why the last attempt at a bucket failed.
        self._obstacle: str | None = None

    def obstacles(self) -> list[str]:
        return [self._obstacle] if self._obstacle else []

    def run_again(self, env: Mapping[str, Any]) -> Sequence[Any] | None:
        """On NumPy arrays by name, if a call of their signature has been made."""
        inputs = [env[name] for name in self._names]
        route = self._cache.routes.peek(tuple([(x.shape, x.dtype) for x in inputs]))
        if route is None or route.plan is None:
            return None
        if self._is_due(route):
            self._improve(
                route, Call({}, dict(zip(self._segment.graph.inputs, inputs, strict=True)))
            )
        return route.plan(inputs)

    def run(self, call: Call) -> Sequence[Any] | None:
        """None if the segment needs host control flow."""
        route = self._cache.routes.get(call.signature) or self._route(call, math.inf)
        if self._is_due(route):
            self._improve(route, call)
        return None if route.plan is None else route.plan(list(call.dynamic.values()))

    def warm(self, call: Call, *, is_range: bool) -> None:
        """Compile what serves such calls well enough, and keep it for good."""
        route = self._route(call, _COARSEST_WARMED if is_range else math.inf)
        route.entry.is_warmed = True
        if route.entry.compiled is not None:
            route.entry.compiled.prepare(list(call.dynamic.values()), for_good=True)

    def trace(self, call: Call, tracing: Tracing) -> Sequence[Any] | None:
        """The caller compiles for each shape in any case, so buckets would gain nothing."""
        tunable = tracing.params is not None
        key = Tracing, tunable, call.signature
        if (route := self._cache.routes.get(key)) is None:
            with self._building:
                route = self._cache.exact(key) or self._cache.add_exact(
                    key, self._exact(call, tunable=tunable)
                )
        route.entry.last_call = next(self._cache.clock)
        if not isinstance(compiled := route.entry.compiled, Executable | Tiled):
            return None
        weights = map((tracing.params or {}).get, route.entry.weights)
        return compiled.trace([*call.dynamic.values(), *weights], tracing.run_seed)

    def _is_due(self, route: Route) -> bool:
        """Count a call. Whether such calls have now wasted enough to earn a better executable."""
        entry = route.entry
        entry.last_call = now = next(self._cache.clock)
        if not (route.waste or route.excess) or entry.is_warmed:
            return False
        route.wasted = route.wasted * math.exp((route.last_call - now) / _MEMORY) + route.waste
        route.last_call = now
        entry.wasted += route.excess
        return route.wasted >= 1 or (entry.wasted >= 1 and route.excess > 0)

    def _improve(self, route: Route, call: Call) -> None:
        start, blank = self._target.background.start, call.without_data()
        if route.wasted >= 1:
            if start(self._promote, blank):
                route.waste = route.excess = 0
        elif start(self._tighten, blank):
            route.entry.wasted = 0

    def _route(self, call: Call, coarseness: float) -> Route:
        """A bucket will do if its work is at most this many times that of a snug one."""
        if route := self._existing(call, coarseness):
            return route
        with self._building, without_collections(), computing_now():
            for purpose, all_open in self._attempts(call, is_warming=coarseness < math.inf):
                if route := self._existing(call, coarseness):
                    return route
                if self._add_bucket(call, purpose, all_open=all_open):
                    coarseness = math.inf
            route = self._existing(call, coarseness)
            return route or self._cache.add_exact(call.signature, self._exact(call))

    def _attempts(self, call: Call, *, is_warming: bool) -> Iterator[tuple[Purpose, bool]]:
        """The buckets to try, each with whether it opens the dims that have not changed too."""
        if not self._pads:
            return
        history, is_free = self._history(call), self._target.tuning.uses_kernels
        purpose = Purpose.COVER if history.has_changed else Purpose.IN_CASE
        if is_warming:
            # The largest sizes come first, but behind a cut nobody knows what they will be.
            purpose = Purpose.COVER if self._segment.waiting else Purpose.TIGHTEN
        if history.may_open_all and (is_warming or is_free):
            yield purpose, True
        if history.has_changed:
            yield purpose, False

    def _history(self, call: Call) -> History:
        """That of the call's form, with the call in it."""
        form, numbers = call.parts
        with self._lock:
            history = self._histories.get(form) or self._histories.put(
                form, History(numbers, call.declared())
            )
            history.record(numbers)
        return history

    def _existing(self, call: Call, coarseness: float) -> Route | None:
        """Through the best executable that there is for the call."""
        if route := self._cache.exact(call.signature):
            return route
        self._history(call)
        fits = [
            (fit, entry, entry.compiled)
            for entry in self._cache.entries
            if isinstance(entry.compiled, Bucket) and (fit := entry.compiled.fit(*call.parts))
        ]
        if not fits:
            return None
        fit, entry, bucket = min(fits, key=lambda found: found[0].work)
        compiling, wasted = bucket.graph.costs.compiling, fit.work + _BUCKET_WORK - fit.exact_work
        excess = max(fit.work - (1 + 2 * SLACK) * fit.snug_work, 0) / compiling
        # A call that would waste more than a compilation takes is done sooner by waiting.
        if fit.work > coarseness * fit.snug_work or (excess > 1 and not entry.is_warmed):
            return None
        waste = max(wasted / compiling, _LEAST_WASTE * (wasted > _NOTICEABLE * fit.exact_work))
        route = Route(entry, bucket.plan(fit), waste, excess)
        return self._cache.routes.put(call.signature, route)

    def _add_bucket(self, call: Call, purpose: Purpose, *, all_open: bool) -> bool:
        (form, numbers), history = call.parts, self._history(call)
        sizes, shape_env = history.generalize(numbers, all_open=all_open)
        if not shape_env.sample:
            return False
        inputs, seen = call.substitutes(sizes), history.largest(shape_env.sample)
        try:
            graph = specialize_bucket(
                self._segment, inputs, shape_env, self._target.tuning, seen, purpose
            )
            bucket = Bucket(form, sizes, graph, self._executable(graph.padded.graph))
            if bucket.fit(form, numbers) is None:
                return False
            bucket.prepare((), for_good=purpose is Purpose.TIGHTEN)
        except (Unpaddable, Error) as error:
            # If the model is at fault, the exact executable says so.
            if all_open:
                history.may_open_all = False
            else:
                self._obstacle = str(error)
            return False
        self._cache.add_bucket(bucket)
        return True

    def _exact(self, call: Call, *, tunable: bool = False) -> Entry:
        tuning = self._target.tuning
        found = specialize(self._segment, call.substitutes(), tuning, tunable=tunable)
        if found is None:
            return Entry(None)
        for watcher in self._target.graph_watchers:
            watcher(found.graph, found.tiling.batch / found.tiling.rows if found.tiling else 1)
        executable = self._executable(found.graph)
        return Entry(Tiled(executable, found.tiling) if found.tiling else executable, found.weights)

    def _promote(self, call: Call) -> None:
        entry = self._exact(call)
        assert isinstance(entry.compiled, Executable | Tiled)
        entry.compiled.prepare(list(call.dynamic.values()), for_good=True)
        self._cache.add_exact(call.signature, entry)

    def _tighten(self, call: Call) -> None:
        self._add_bucket(call, Purpose.TIGHTEN, all_open=False)

    def _executable(self, graph: Graph) -> Executable:
        waits = bool(self._segment.waiting)
        return Executable(graph, self._target, self._run_seeds, is_behind_a_cut=waits)
