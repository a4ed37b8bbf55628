"""TfIdfVectorizer. It belongs to the default domain, but is the last of the encoders."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from onnxjit.compiler.ir.graph import Node
from onnxjit.compiler.ir.types import NDArray, Shape

from ...registry import Ints, Namespace, Tensor, op
from ..common import lowest
from ..inference import shape_of
from .preprocessing import listed, positions_among
from .scores import Floats


def _ngram_counts_shape(node: Node) -> Shape:
    return *shape_of(node.input(0))[:-1], max(node.attrs["ngram_indexes"]) + 1


@op("TfIdfVectorizer", axes="..._->..._", shape=_ngram_counts_shape, identity=lowest)
def count_ngrams(
    xp: Namespace,
    x: Tensor,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Ints,
    ngram_indexes: Ints,
    weights: Floats = (),
    **attrs: Any,
) -> Tensor:
    vocabulary, pool = np.unique(listed(attrs, "pool"), return_inverse=True)
    tokens = positions_among(xp, xp.atleast_2d(x), vocabulary)
    width, first = max(ngram_indexes) + 1, 0
    # The last column takes the n-grams that are not in the pool.
    counts = xp.zeros((len(tokens), width + 1), np.float32)
    for length, bounds in enumerate(itertools.pairwise([*ngram_counts, len(pool)]), start=1):
        grams = pool[slice(*bounds)].reshape(-1, length)
        columns = xp.asarray([*ngram_indexes[first : first + len(grams)], width])
        first += len(grams)
        if min_gram_length <= length <= max_gram_length:
            skips = min(max_skip_count, tokens.shape[1]) if length > 1 else 0
            for stride in range(1, 2 + skips):
                found = _find(xp, tokens, grams, stride, len(vocabulary) + 1)
                counts = _counted(xp, counts, columns[found])

    factors = np.ones(width, np.float32)
    factors[list(ngram_indexes)] = weights or 1
    counts = counts[:, :width].reshape(*x.shape[:-1], width)
    return {"TF": counts, "IDF": xp.minimum(counts, 1) * factors, "TFIDF": counts * factors}[mode]


def _find(xp: Namespace, tokens: Tensor, grams: NDArray, stride: int, base: int) -> Tensor:
    """Which n-gram starts at each token, or else their number. Prefixes are numbered in turn."""
    starts = max(tokens.shape[1] - (grams.shape[1] - 1) * stride, 0)
    seen, wanted = xp.zeros((len(tokens), starts), np.int64), np.zeros(len(grams), np.int64)
    for step, column in enumerate(grams.T):
        keys, wanted = np.unique(wanted * base + column, return_inverse=True)
        seen = positions_among(xp, seen * base + tokens[:, step * stride :][:, :starts], keys)
    numbers = np.full(len(keys) + 1, len(grams))
    numbers[wanted] = np.arange(len(grams))
    return xp.asarray(numbers)[seen]


def _counted(xp: Namespace, counts: Tensor, columns: Tensor) -> Tensor:
    index = xp.arange(len(counts))[:, None], columns
    if xp is not np:
        return counts.at[index].add(1)
    np.add.at(counts, index, 1)
    return counts
