"""What the classifiers and regressors share: rows of features in, scores and labels out."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri

from ...registry import Ints
from ..reductions import first_extreme

Floats = Sequence[float]


def feature_rows(x: Array) -> Array:
    """One sample a row, in float32 unless it is float64. A vector is one sample."""
    if x.ndim not in (1, 2):
        raise ValueError("the input must be a vector or a matrix")
    return jnp.atleast_2d(x if x.dtype == np.float64 else x.astype(np.float32))


def matrix(values: Floats, rows: int, like: Array) -> Array:
    return jnp.asarray(np.asarray(values, like.dtype).reshape(rows, -1))


def transformed(scores: Array, transform: str) -> Array:
    match transform:
        case "NONE":
            return scores
        case "LOGISTIC":
            return lax.logistic(scores)
        case "PROBIT":
            return ndtri(scores)
        case "SOFTMAX":
            return jax.nn.softmax(scores)
        case "SOFTMAX_ZERO":
            return jax.nn.softmax(scores, where=scores != 0)
    raise ValueError(f"post_transform cannot be {transform!r}")


def for_both_classes(margin: Array) -> Array:
    """A binary model may have one column of scores, for the second class."""
    return jnp.hstack([-margin, margin])


def best_label(scores: Array, labels: Ints) -> Array:
    if len(labels) != scores.shape[1]:
        raise ValueError(f"it has {len(labels)} labels for {scores.shape[1]} classes")
    return jnp.asarray(labels, np.int64)[first_extreme(scores, 1, largest=True)[:, 0]]
