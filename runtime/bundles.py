"""Passing an executable's many small weights as a few arguments.

With cold caches each argument costs a call microseconds, and a slice that XLA fuses costs nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from onnxjit.compiler.ir import Graph
from onnxjit.compiler.types import DType, NDArray
from onnxjit.passes.cost import costs_at_most

_MOST_BYTES = 2**16
_LONGEST_CALL, _MOST_NODES = 3 * 10**9, 500


def are_worth_bundling(graph: Graph) -> bool:
    """A slice's offset makes alike kernels differ, and XLA then compiles each of them."""
    return len(graph.nodes) <= _MOST_NODES and costs_at_most(graph, _LONGEST_CALL)


class Bundles:
    def __init__(self, weights: Sequence[jax.Array], *, enabled: bool) -> None:
        self._weights = weights
        by_dtype = defaultdict[DType, list[int]](list)
        for index, weight in enumerate(weights if enabled else ()):
            # The library that multiplies matrices would need a copy of its slice.
            is_matrix = weight.ndim > 1 and weight.shape[-2] > 1
            if not is_matrix and weight.nbytes <= _MOST_BYTES and weight.dtype.kind in "fiu":
                by_dtype[weight.dtype].append(index)
        self._members = [indices for indices in by_dtype.values() if len(indices) > 1]

    def pack(self, hold: Callable[[NDArray], jax.Array]) -> list[jax.Array | None]:
        """The weights, with None for each that is in a bundle, and then the bundles."""
        bundled = {index for indices in self._members for index in indices}
        bundles = (
            hold(np.concatenate([np.ravel(np.asarray(self._weights[i])) for i in indices]))
            for indices in self._members
        )
        return [*(None if i in bundled else x for i, x in enumerate(self._weights)), *bundles]

    def unpack(self, packed: Sequence[Any]) -> list[Any]:
        count = len(self._weights)
        weights = list(packed[:count])
        for indices, bundle in zip(self._members, packed[count:], strict=True):
            parts = jax.lax.split(bundle, [self._weights[index].size for index in indices])
            for index, part in zip(indices, parts, strict=True):
                weights[index] = part.reshape(self._weights[index].shape)
        return weights
