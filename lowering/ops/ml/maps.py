"""Between maps and tensors, on the host."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxjit.compiler.ir.graph import Node
from onnxjit.compiler.ir.types import STRING, DType, NDArray

from ...registry import Ints, op
from ..casts import convert
from . import ML

CAST_TARGETS: dict[str, DType] = {
    "TO_FLOAT": np.dtype(np.float32),
    "TO_INT64": np.dtype(np.int64),
    "TO_STRING": STRING,
}


@op(ML + "ZipMap", host=True)
def zip_map(
    x: NDArray, *, classlabels_int64s: Ints = (), classlabels_strings: Sequence[str] = ()
) -> list[dict[Any, float]]:
    labels = classlabels_strings or classlabels_int64s
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()]


@op(ML + "DictVectorizer", host=True)
def dict_vectorizer(
    x: Mapping[Any, Any],
    *,
    node: Node,
    int64_vocabulary: Ints = (),
    string_vocabulary: Sequence[str] = (),
) -> NDArray:
    absent = "" if node.output.dtype == STRING else 0
    return np.array(
        [[x.get(key, absent) for key in string_vocabulary or int64_vocabulary]], node.output.dtype
    )


@op(ML + "CastMap", host=True)
def cast_map(x: Mapping[int, Any], *, cast_to: str, map_form: str, max_map: int) -> NDArray:
    keys = {"DENSE": sorted(x), "SPARSE": list(range(max_map))}[map_form]
    textual = any(isinstance(item, str) for item in x.values())
    items = np.array(
        [[x.get(key, "0" if textual else 0) for key in keys]], STRING if textual else np.float32
    )
    converted: NDArray = convert(np, items, CAST_TARGETS[cast_to])
    return converted
