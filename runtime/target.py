"""What all the programs of one model share."""

from __future__ import annotations

import itertools
import threading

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
        self._runs = itertools.count()

    def next_entropy(self) -> NDArray:
        """What random operators draw from in one run of an executable."""
        return np.array([*self._seed, next(self._runs) % 2**32], np.uint32)
