"""Keys for random operators. An executable takes the seed of each run as an argument."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from onnxjit.compiler.ir.graph import Node


@dataclass(frozen=True)
class _Stream:
    # Two words that stand for the model's seed, and the number of the run.
    run_seed: jax.Array | None = None
    # The counters of the enclosing loops.
    iterations: tuple[jax.Array, ...] = ()


_stream: ContextVar[_Stream] = ContextVar("random_stream")


@contextmanager
def _using(stream: _Stream) -> Iterator[None]:
    token = _stream.set(stream)
    try:
        yield
    finally:
        _stream.reset(token)


def drawing_from(run_seed: jax.Array | None) -> AbstractContextManager[None]:
    return _using(_Stream(run_seed))


def in_iteration(counter: jax.Array) -> AbstractContextManager[None]:
    """A loop's body is traced once, and must still draw anew each time round."""
    outer = _stream.get(_Stream())
    return _using(replace(outer, iterations=(*outer.iterations, counter)))


def key_for(node: Node) -> jax.Array:
    """A key that no other draw has. The node's own `seed` takes the place of the model's.

    It goes by the node's name and not by its position, so that rewrites change no value.
    """
    stream, seed = _stream.get(_Stream()), node.attrs.get("seed")
    if stream.run_seed is None:
        raise NotImplementedError(
            "in a trace it would draw the same values on every call; use model.apply with rng="
        )
    words = stream.run_seed[:2] if seed is None else jnp.array([seed], np.float64).view(np.uint32)
    key: jax.Array = jax.random.wrap_key_data(words, impl="threefry2x32")
    name = jnp.uint32(zlib.crc32(ascii(node.name).encode()))
    for number in (stream.run_seed[2], name, *stream.iterations):
        key = jax.random.fold_in(key, number)
    return key
