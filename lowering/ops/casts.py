"""Conversions between element types."""

from __future__ import annotations

from onnxjit.compiler.protos import read_dtype
from onnxjit.compiler.types import DType, dtype_name

from ..registry import Namespace, Tensor, op


@op("Cast")
def cast(xp: Namespace, x: Tensor, *, to: int, saturate: int, round_mode: str) -> Tensor:
    return _convert(x, read_dtype(to))


@op("CastLike")
def cast_like(xp: Namespace, x: Tensor, like: Tensor, *, saturate: int, round_mode: str) -> Tensor:
    return _convert(x, like.dtype)


def _convert(x: Tensor, dtype: DType) -> Tensor:
    # `saturate` and `round_mode` concern only the types refused here.
    for end in (x.dtype, dtype):
        if end.kind not in "biu" and end.name not in ("float16", "bfloat16", "float32", "float64"):
            raise NotImplementedError(f"casts of {dtype_name(end)} are not supported")
    return x.astype(dtype)
