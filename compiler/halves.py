"""One operator written as several nodes, without overflow or rounding in 16 bits between them."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
import onnx

from .builder import Builder
from .ir import Value
from .protos import write_dtype
from .types import HALVES

F = TypeVar("F", bound=Callable[..., Any])


def in_float32(function: F) -> F:
    """Widen the 16-bit operands of a function that builds nodes, and narrow its results again."""

    @wraps(function)
    def wrapped(build: Builder, *operands: Value | None, **attrs: Any) -> Any:
        floats = (x.dtype for x in operands if x and x.dtype in (*HALVES, np.float32))
        dtype = next(floats, None)
        if dtype is None or dtype not in HALVES:
            return function(build, *operands, **attrs)

        def wide(x: Value | None) -> Value | None:
            return build("Cast", x, to=onnx.TensorProto.FLOAT) if x and x.dtype in HALVES else x

        def narrow(y: Value | None) -> Value | None:
            return build("Cast", y, to=write_dtype(dtype)) if y and y.dtype == np.float32 else y

        results = function(build, *map(wide, operands), **attrs)
        return narrow(results) if isinstance(results, Value) else [*map(narrow, results)]

    return cast(F, wrapped)
