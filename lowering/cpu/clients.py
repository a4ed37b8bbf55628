"""The CPU devices that onnxjit computes on: they run in the caller's thread, and keep denormals.

XLA flushes denormals unless a compiler option says otherwise, and on jax 0.10 even then. There, a
generated handler changes the mode of the threads that only these devices use, once, and that of the
caller's thread at the start of each call. XLA restores the latter as the call ends.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import xla
from ..settings import computing_now
from .codegen.cores import fetch_and_add, load, pause, stop_flushing
from .codegen.emit import I32, I64, PTR, Value
from .codegen.flow import function, loop, while_
from .codegen.isa import Isa, host_isa
from .codegen.memory import Pointer, on_stack
from .codegen.module import Module, Symbol, new_module
from .ffi import (
    API_COUNT_THREADS,
    API_SCHEDULE,
    FRAME_RESULTS,
    buffer_data,
    call_runtime,
    foreign_function,
    handler_function,
)

T = TypeVar("T")

_THIS_THREAD, _WHOLE_POOL = "onnxjit_keep_denormals", "onnxjit_keep_denormals_in_pool"

_CREATING = threading.Lock()


def own_device(*, has_threads: bool) -> Any:
    """None if this JAX cannot make one."""
    with _CREATING:
        return _device(has_threads)


@cache
def _device(has_threads: bool) -> Any:
    device = xla.synchronous_cpu_device(has_threads=has_threads)
    if device is not None and _needs_handlers():
        _run(lambda: _call(_WHOLE_POOL), device)
    return device


def keeping_denormals(compute: Callable[[], T]) -> T:
    """Trace the whole of a function that is to run on one of these devices."""
    if not _needs_handlers():
        return compute()
    specs = []

    def computed() -> T:
        specs.append(jax.tree.map(jax.typeof, results := compute()))
        return results

    def never() -> Any:
        zero = _call(_THIS_THREAD)
        return jax.tree.map(lambda spec: jnp.full(spec.shape, zero, spec.dtype), specs[0])

    # Nothing but a branch on its result would make XLA call the handler first.
    results: T = lax.switch(_call(_THIS_THREAD), [computed, never])
    return results


def _needs_handlers() -> bool:
    return host_isa() is not None and _always_flushes()


@cache
def _always_flushes() -> bool:
    return not _run(lambda x: x + x, jax.local_devices(backend="cpu")[0], np.float32(1e-40))


def _run(function: Callable[..., Any], device: Any, *arguments: Any) -> Any:
    with computing_now():
        sharding = jax.sharding.make_single_device_sharding(device)
        lowered = jax.jit(function, out_shardings=sharding).lower(*arguments)
        return np.asarray(lowered.compile(xla.cpu_compiler_options())(*arguments))


def _call(handler: str) -> Any:
    """Its result is 0."""
    return foreign_function(
        Symbol(handler, _module(host_isa())), jax.ShapeDtypeStruct((), np.int32)
    )()


@cache
def _module(isa: Isa) -> Module:
    with new_module(isa) as module:
        with handler_function(_THIS_THREAD) as frame:
            stop_flushing()
            _return_zero(frame)
        with function("visit", PTR, private=True) as (tally,):
            _visit(Pointer(tally, I64))
        with handler_function(_WHOLE_POOL) as frame:
            _visit_every_thread(frame)
            _return_zero(frame)
    return module


def _return_zero(frame: Value) -> None:
    buffer_data(frame, FRAME_RESULTS, 0, I32)[0] = 0


def _visit_every_thread(frame: Value) -> None:
    """A tally has the number of threads, and how often a task has begun or ended."""
    tally = on_stack(I64, 2)
    tally[0], tally[1] = 0, 0
    call_runtime(frame, API_COUNT_THREADS, tally.address)
    for _ in loop(tally[0]):
        call_runtime(frame, API_SCHEDULE, Value(PTR, "@visit"), tally.address)
    _wait_for(tally + 1, tally[0] * 2)


def _visit(tally: Pointer) -> None:
    """No task ends before all have begun, so each thread gets one."""
    stop_flushing()
    fetch_and_add(tally + 1, 1)
    _wait_for(tally + 1, tally[0])
    fetch_and_add(tally + 1, 1)


def _wait_for(counter: Pointer, count: Value) -> None:
    with while_(lambda: load(counter) < count):
        pause()
