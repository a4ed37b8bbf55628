"""What this CPU can do."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from onnxjit.compiler.types import DType

# What XLA has kernels for. It widens float16 again, which only costs time.
_FLAGS = {"bfloat16": {"avx512_bf16", "amx_bf16"}, "uint8": {"avx512_vnni", "avx_vnni"}}


@cache
def multiplies_natively(dtype: DType) -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and not _FLAGS.get(dtype.name, set()).isdisjoint(info.read_text().split())
