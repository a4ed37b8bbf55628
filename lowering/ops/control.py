"""Control flow."""

from __future__ import annotations

from typing import Any

import numpy as np
from jax import Array, lax

from onnxjit.compiler.types import NDArray

from ..faults import current_log
from ..interpreter import Subgraph
from ..registry import op


@op("If", inspects="condition")
def branch(
    condition: Array | NDArray, *, then_branch: Subgraph, else_branch: Subgraph
) -> tuple[Any, ...]:
    if isinstance(condition, np.ndarray):
        return then_branch() if condition.item() else else_branch()
    try:
        results, fault = lax.cond(condition.reshape(()), then_branch.isolated, else_branch.isolated)
    except TypeError as error:
        raise NotImplementedError("data picks between branches of different shapes") from error
    current_log().merge(fault)
    return tuple(results)
