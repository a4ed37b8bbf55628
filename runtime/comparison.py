"""How far two results are apart."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from onnxjit.compiler.types import is_float


def relative_error(actual: Any, expected: Any) -> float:
    """The largest difference as a share of the largest finite magnitude that is expected.

    It is infinite for any difference in shape, type, integers, text, NaN or infinities.
    """
    if isinstance(expected, dict) and isinstance(actual, dict) and list(actual) == list(expected):
        return relative_error(np.array(list(actual.values())), np.array(list(expected.values())))
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        return max(map(relative_error, actual, expected), default=0)
    if not isinstance(actual, np.ndarray) or not isinstance(expected, np.ndarray):
        return 0 if actual is expected else math.inf
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if not is_float(expected.dtype):
        return 0 if np.array_equal(actual, expected) else math.inf
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    error = np.abs(actual[finite] - expected[finite]).max(initial=0)
    return float(error and error / max(np.abs(expected[finite]).max(), np.finfo(np.float32).tiny))
