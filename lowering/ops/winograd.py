"""Winograd's 3x3 convolution, channels-last: fewer multiplications, as three matrix products.

F(m, 3) computes an m x m tile of the output from an (m + 2) x (m + 2) tile of the input.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from onnxjit.compiler.ir import INTERNAL
from onnxjit.compiler.types import NDArray

from ..registry import Namespace, Tensor, op
from ..windows import Window
from .linalg import matmul

# Where the polynomials are evaluated, besides infinity, for each tile size.
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 0.5, -2)}


@cache
def _transforms(tile: int) -> tuple[NDArray, NDArray, NDArray]:
    """The Toom-Cook matrices for the kernel, the input and the output, on flattened tiles."""

    def evaluation(terms: int) -> NDArray:
        return np.vstack([np.vander(_POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])

    matrices = evaluation(3), np.linalg.inv(evaluation(tile + 2)).T, evaluation(tile).T
    kernel, into, back = (np.kron(m, m).astype(np.float32) for m in matrices)
    return kernel, into, back


@op(INTERNAL + "WinogradKernel")
def transform_kernel(xp: Namespace, w: Tensor, *, tile: int) -> Tensor:
    """From (3, 3, in, out) to one (in, out) matrix for each position in an input tile."""
    return (_transforms(tile)[0] @ w.reshape(9, -1)).reshape(-1, *w.shape[2:])


@op(INTERNAL + "WinogradConv")
def winograd_conv(x: Array, kernel: Array, *, tile: int, **attrs: Any) -> Array:
    _, into, back = map(jnp.asarray, _transforms(tile))
    (batch, *sizes, channels), filters = x.shape, kernel.shape[-1]
    padding = Window.of(attrs, (3, 3)).padding(sizes)
    height, width = (size + sum(pads) - 2 for size, pads in zip(sizes, padding, strict=True))
    # More padding at the end makes the last tiles whole.
    (top, bottom), (left, right) = padding
    padding = [(top, bottom + -height % tile), (left, right + -width % tile)]
    tiles = Window((tile + 2,) * 2, (tile,) * 2, (1, 1), padding, "NOTSET", ceil_mode=False)

    inputs = jnp.stack(list(tiles.taps(x, first=1, fill=0)))
    positions, _, rows, columns, _ = inputs.shape
    spectrum = matmul(into, inputs.reshape(positions, -1)).reshape(positions, -1, channels)
    outputs = matmul(back, matmul(spectrum, kernel).reshape(positions, -1))
    y = outputs.reshape(tile, tile, batch, rows, columns, filters).transpose(2, 3, 0, 4, 1, 5)
    return y.reshape(batch, rows * tile, columns * tile, filters)[:, :height, :width]
