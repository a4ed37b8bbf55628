"""What all the programs of one model share."""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeAlias

import jax
import numpy as np

from onnxjit.compiler.types import NDArray
from onnxjit.lowering.registry import Rules
from onnxjit.passes.targets import Tuning

from .devices import Placement
from .weight_store import WeightStore
from .workspace import Workspace

Watcher: TypeAlias = Callable[[jax.stages.Traced, jax.stages.Compiled], None]


class Target:
    def __init__(
        self, rules: Rules, placement: Placement, tuning: Tuning, bucketing: bool, seed: int | None
    ) -> None:
        self.rules, self.placement, self.tuning = rules, placement, tuning
        self.bucketing = bucketing and tuning.optimize
        self.compilations = 0
        self.watchers: list[Watcher] = []
        self.store = WeightStore(placement)
        # The kernels of each executable that the last call has run, by the executable's identity.
        self.last_plan: dict[int, Counter[str]] = {}
        self.workspace = Workspace()
        self.lock = threading.RLock()
        self._seed = np.random.SeedSequence(seed).generate_state(2)

    def entropies(self) -> Iterator[NDArray]:
        """What the random operators of one segment draw from, run after run."""
        # Unlike a generator, a map can be advanced by several threads.
        return map(self._entropy, itertools.count())

    def _entropy(self, run: int) -> NDArray:
        return np.array([*self._seed, run % 2**32], np.uint32)
