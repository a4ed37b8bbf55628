"""What all the programs of one model share."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator

import numpy as np

from onnxjit.compiler.types import NDArray
from onnxjit.lowering.registry import Rules

from .devices import Device
from .weight_store import WeightStore


class Target:
    def __init__(
        self, rules: Rules, device: Device, optimize: bool, bucketing: bool, seed: int | None
    ) -> None:
        self.rules, self.device, self.optimize = rules, device, optimize
        self.bucketing = bucketing and optimize
        self.compilations = 0
        self.store = WeightStore(device)
        self.lock = threading.RLock()
        self._seed = np.random.SeedSequence(seed).generate_state(2)

    def entropies(self) -> Iterator[NDArray]:
        """What the random operators of one segment draw from, run after run."""
        # Unlike a generator, a map can be advanced by several threads.
        return map(lambda run: np.array([*self._seed, run % 2**32], np.uint32), itertools.count())  # noqa: C417
