"""Keys for random operators. An executable takes its entropy as an argument."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True)
class _Stream:
    # Two words that stand for the model's seed, and the number of the run.
    entropy: jax.Array | None = None
    # The counters of the enclosing loops.
    iterations: tuple[jax.Array, ...] = ()
    draws: Iterator[int] = field(default_factory=itertools.count)


_stream: ContextVar[_Stream] = ContextVar("random_stream")


@contextmanager
def _using(stream: _Stream) -> Iterator[None]:
    token = _stream.set(stream)
    try:
        yield
    finally:
        _stream.reset(token)


def drawing_from(entropy: jax.Array | None) -> AbstractContextManager[None]:
    return _using(_Stream(entropy))


def in_iteration(counter: jax.Array) -> AbstractContextManager[None]:
    """A loop's body is traced once, and must still draw anew each time round."""
    outer = _stream.get(_Stream())
    return _using(replace(outer, iterations=(*outer.iterations, counter)))


def next_key(seed: float | None) -> jax.Array:
    """A key that no other draw has. A node's own `seed` takes the place of the model's."""
    stream = _stream.get(_Stream())
    if stream.entropy is None:
        raise NotImplementedError(
            "under a JAX transformation it would draw the same values on every call"
        )
    words = stream.entropy[:2] if seed is None else jnp.array([seed], np.float64).view(np.uint32)
    key: jax.Array = jax.random.wrap_key_data(words, impl="threefry2x32")
    for number in (stream.entropy[2], jnp.uint32(next(stream.draws)), *stream.iterations):
        key = jax.random.fold_in(key, number)
    return key
