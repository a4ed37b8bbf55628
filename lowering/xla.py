"""Every name of JAX and XLA that is not public. Each has a fallback, should it go."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import jax

from .settings import computing_now

# XLA stops at 256-bit vectors by default, even where the CPU has wider ones.
_WIDE_VECTORS = "xla_cpu_prefer_vector_width", 512
_DENORMALS = "xla_cpu_ftz", False

# By default it would expand every quantised weight first, and hold them all at once.
_LATE_EXPANSION = "xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"


def cpu_compiler_options(*, saves_memory: bool = False) -> dict[str, Any]:
    """Those that this XLA knows."""
    wanted = [_WIDE_VECTORS, _DENORMALS, *[_LATE_EXPANSION] * saves_memory]
    return {name: value for name, value in wanted if _is_known(name, value)}


@cache
def _is_known(name: str, value: Any) -> bool:
    try:
        with computing_now(), jax.default_device(jax.local_devices(backend="cpu")[0]):
            jax.jit(lambda: None).lower().compile({name: value})
    except jax.errors.JaxRuntimeError, ValueError:
        return False
    return True


def persistent_cache() -> Any:
    """JAX's folder of compiled code, with `get` and `put`. None unless that is on, and opens."""
    settings = jax.config.values
    if not (settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]):
        return None
    try:
        from jax._src.lru_cache import LRUCache

        most_bytes = settings["jax_compilation_cache_max_size"]
        return LRUCache(settings["jax_compilation_cache_dir"], max_size=most_bytes)
    except ImportError, TypeError, OSError, RuntimeError:
        return None


def embedding_constants(most_bytes: int) -> AbstractContextManager[Any]:
    """In this block, JAX makes no arguments of constants up to this size."""
    setting = getattr(sys.modules.get("jax._src.config"), "embedded_constants_max_bytes", None)
    return nullcontext() if setting is None else setting(most_bytes)


def is_running() -> bool:
    """Whether JAX has started its devices' threads. This takes no lock, so a fork hook may ask."""
    return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


def runs_here_on_one_device(lowering_context: Any) -> bool:
    """Whether what is being lowered is neither an export nor split over a mesh."""
    try:
        module = lowering_context.module_context
        return not module.lowering_parameters.for_export and module.axis_context.num_devices == 1
    except AttributeError:
        # Inside shard_map there is no count of devices either.
        return False


def put_on_one_device(array: Any, sharding: Any) -> jax.Array:
    """`jax.device_put` in a fifth of the time."""
    try:
        from jax._src.interpreters.pxla import batched_device_put

        type = jax.core.ShapedArray(array.shape, array.dtype)
        placed: jax.Array = batched_device_put(type, sharding, [array], list(sharding.device_set))
    except ImportError, TypeError:
        with computing_now():
            placed = jax.device_put(array, sharding)
    return placed


def synchronous_cpu_device(*, has_threads: bool) -> Any:
    """A device that computes in the caller's thread, or None.

    JAX has that only as a setting of the whole process, so the device is of a client of our own.
    """
    try:
        from jaxlib.xla_client import make_cpu_client

        with nullcontext() if has_threads else _one_worker():
            client: Any = make_cpu_client(asynchronous=False, num_devices=1)
    except ImportError, TypeError:
        return None
    return client.devices()[0]


@contextmanager
def _one_worker() -> Iterator[None]:
    """A new client reads the size of its thread pool from the environment alone."""
    before = os.environ.get(name := "PJRT_NPROC")
    os.environ[name] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
