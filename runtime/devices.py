"""Choosing the device."""

from __future__ import annotations

from typing import Any, TypeAlias

import jax

from onnxjit.compiler.errors import DeviceError

# jax.Device, which has no type stubs.
Device: TypeAlias = Any


def find_device(device: str | Device | None, index: int = 0) -> Device:
    if device is None:
        with jax.core.eval_context():
            return jax.device_put(0).device
    if isinstance(device, jax.Device):
        return device
    if device not in ("cpu", "gpu", "tpu"):
        raise DeviceError(f"device must be 'cpu', 'gpu', 'tpu' or a jax.Device, not {device!r}")
    try:
        return jax.local_devices(backend=device)[index]
    except (RuntimeError, IndexError) as error:
        raise DeviceError(f"JAX has no {device} device: {error}") from error
