"""Weights for a product that multiplies its terms in pairs, which `paired_product` explains.

Rows and columns are scaled by powers of two, so that every element is of about size 1.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from onnxjit.compiler.ir.storage import lasting_bytes

from ...registry import Namespace, Tensor
from ..codegen.emit import ceil_div
from ..codegen.isa import Isa
from ..kernel import Sizes
from .panels import Panels

# A sum starts anew after at most this many terms.
LONGEST_RUN = 384
# A mean square is at most this many times the square of the mean magnitude. Noise has 1.6.
MOST_UNEVEN = 8
_TINY = float(np.finfo(np.float32).tiny)
_HOLE, _LEAST_FACTOR, _NEGLIGIBLE, _HUGE = 2.0**-8, 2.0**-30, 2.0**-100, 2.0**40


@dataclass(frozen=True)
class PairedPanels(Panels):
    """One vector: the panels, and then the parts that `starts` names.

    The rows come in runs of three equal parts. Those of the first pair up with those of the second.
    """

    @staticmethod
    def of(isa: Isa, depth: int, columns: int) -> PairedPanels:
        return PairedPanels(depth, columns, 2 * isa.lanes)

    @property
    def runs(self) -> int:
        """A sum of pairs has twice the squared error of a plain one. Two runs make up for that."""
        return max(ceil_div(self.depth, LONGEST_RUN), 2)

    @property
    def third(self) -> int:
        return ceil_div(self.depth, 3 * self.runs)

    @property
    def padded_depth(self) -> int:
        return 3 * self.third * self.runs

    @property
    def size(self) -> int:
        return self.padded_depth * self.width

    @property
    def starts(self) -> dict[str, int]:
        """Of each column's scale and sum of pairs, each row's factor, and each panel's flag."""
        columns = self.count * self.width
        sizes = self.count * self.size, columns, columns, self.padded_depth, self.count
        names = "scales", "excesses", "factors", "are_even", "end"
        return dict(zip(names, itertools.accumulate(sizes), strict=True))

    @property
    def shape(self) -> Sizes:
        return (self.starts["end"],)

    def unpack(self, packed: Array) -> Array:
        panels, scales, _, factors, *_ = jnp.split(packed, list(self.starts.values()))
        matrix = panels.reshape(self.count, -1, self.width).swapaxes(0, 1).reshape(len(factors), -1)
        return (matrix * factors[:, None] * scales)[: self.depth, : self.columns]

    def pack(self, xp: Namespace, matrix: Tensor) -> Tensor:
        matrix = matrix.reshape(self.depth, self.columns)
        if any(missing := (self.padded_depth - self.depth, -self.columns % self.width)):
            matrix = xp.pad(matrix, [(0, count) for count in missing])
        with np.errstate(all="ignore"):
            factors, scales, means = _equilibrium(xp, xp.abs(matrix))
            # Random signs keep the sums of pairs from drifting.
            factors = factors * np.random.default_rng(0).choice(
                np.array([-1, 1], np.float32), len(factors)
            )
            scaled = matrix * xp.where(factors == 0, 0, 1 / factors)[:, None]
            scaled *= 1 / scales
            thirds = scaled.reshape(self.runs, 3, self.third, -1)
            pairs = thirds[:, 0] * thirds[:, 1]
            is_even = _is_even(xp, scaled, pairs, means / scales, (factors == 0).sum())
            flags = (is_even | (means < _NEGLIGIBLE)).reshape(self.count, -1).all(1)
            excesses = pairs.sum((0, 1), dtype=np.float64)
            others = xp.where(means == 0, 0, scales), excesses, factors, flags
        panels = scaled.reshape(-1, self.count, self.width).swapaxes(0, 1)
        if xp is not np:
            return xp.concatenate([x.astype(np.float32).ravel() for x in (panels, *others)])
        packed = lasting_bytes(4 * self.shape[0]).view(np.float32)
        packed[: panels.size].reshape(panels.shape)[...] = panels
        packed[panels.size :] = np.concatenate(others)
        return packed


def _is_even(xp: Namespace, scaled: Tensor, pairs: Tensor, means: Tensor, empty_rows: Any) -> Any:
    """For each column: no large elements, no large pairs, and no more holes than noise has.

    A term has the error of an average one even where its weight is 0.
    """
    square = xp.einsum("kn,kn->n", scaled, scaled) / len(scaled)
    pair_square = xp.einsum("rkn,rkn->n", pairs, pairs) / (len(scaled) / 3)
    holes = (abs(scaled) < _HOLE).view(np.uint8).sum(0, dtype=np.uint32) - empty_rows
    is_level = (square <= MOST_UNEVEN * means**2) & (pair_square <= MOST_UNEVEN * square**2)
    return is_level & (holes <= 8 + 2 * _HOLE * len(scaled))


def _equilibrium(xp: Namespace, magnitudes: Tensor) -> tuple[Any, Any, Any]:
    """The factors of the rows, the scales of the columns, and their means after the factors.

    A matrix with values that could overflow stays as it is, and its means are NaN.
    """

    def nearest_power(x: Tensor) -> Any:
        return xp.ldexp(np.float32(1), xp.frexp(xp.maximum(x * np.float32(0.9), _TINY))[1])

    totals = magnitudes.sum(0)
    rows = xp.einsum("kn,n->k", magnitudes, 1 / nearest_power(totals))
    is_tame = (totals < _HUGE).all()
    factors = xp.where(is_tame, nearest_power(xp.fmax(rows / rows.max(), _LEAST_FACTOR)), 1)
    means = xp.einsum("kn,k->n", magnitudes, 1 / factors) / len(factors)
    factors = xp.where(is_tame & (rows == 0), 0, factors)
    return factors, xp.where(is_tame, nearest_power(means), 1), xp.where(is_tame, means, np.nan)
