"""Winograd's 3x3 convolution, channels-last, which needs fewer multiplications.

F(m, 3) computes an m x m tile of the output from an (m + 2) x (m + 2) tile of the input.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnxjit.compiler.ir import INTERNAL
from onnxjit.compiler.types import NDArray

from ..registry import Namespace, Tensor, op
from ..windows import Window
from .common import along
from .elementwise import materialize
from .linalg import matmul

# Where the polynomials are evaluated, besides infinity, for each tile size.
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 0.5, -2)}


@cache
def _transforms(tile: int) -> tuple[NDArray, NDArray, NDArray]:
    """The Toom-Cook matrices for one axis of the kernel, the input and the output."""

    def evaluation(terms: int) -> NDArray:
        return np.vstack([np.vander(_POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])

    into, back = np.linalg.inv(evaluation(tile + 2)).T, evaluation(tile).T
    return evaluation(3), into.astype(np.float32), back.astype(np.float32)


@op(INTERNAL + "WinogradKernel")
def transform_kernel(xp: Namespace, w: Tensor, *, tile: int) -> Tensor:
    """From (3, 3, in, out) to one (in, out) matrix for each position in an input tile."""
    both_axes = np.kron(*[_transforms(tile)[0]] * 2).astype(np.float32)
    return (both_axes @ w.reshape(9, -1)).reshape(-1, *w.shape[2:])


def _mixed(matrix: NDArray, parts: Iterable[Array], axis: int) -> Array:
    """The matrix times the parts, along a new axis. XLA makes one pass over memory of this."""
    terms = (
        along(column, axis, part.ndim + 1) * jnp.expand_dims(part, axis)
        for column, part in zip(matrix.T, parts, strict=True)
    )
    return reduce(jnp.add, terms)


@op(INTERNAL + "WinogradConv")
def winograd_conv(x: Array, kernel: Array, *, tile: int, **attrs: Any) -> Array:
    _, into, back = _transforms(tile)
    (batch, *sizes, channels), filters = x.shape, kernel.shape[-1]
    padding = Window.of(attrs, (3, 3)).padding(sizes)
    height, width = (size + sum(pads) - 2 for size, pads in zip(sizes, padding, strict=True))
    rows, columns, side = -(-height // tile), -(-width // tile), tile + 2
    # More padding at the end makes the last tiles whole.
    (top, bottom), (left, right) = padding
    x = jnp.pad(x, [(0, 0), (top, bottom + -height % tile), (left, right + -width % tile), (0, 0)])

    def taps(x: Array, axis: int, count: int) -> list[Array]:
        x, span = materialize(x), (count - 1) * tile + 1
        return [lax.slice_in_dim(x, start, start + span, tile, axis) for start in range(side)]

    spectrum = _mixed(into, taps(_mixed(into, taps(x, 1, rows), 0), 3, columns), 1)
    products = matmul(spectrum.reshape(side * side, -1, channels), kernel)
    products = products.reshape(side, side, batch, rows, columns, filters)
    across = materialize(_mixed(back, (products[:, index] for index in range(side)), 4))
    y = _mixed(back, (across[index] for index in range(side)), 2)
    return y.reshape(batch, rows * tile, columns * tile, filters)[:, :height, :width]
