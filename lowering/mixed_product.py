"""uint8 by int8, the one product of bytes that x86 has an instruction for.

XLA has a kernel for it, but JAX widens operands of unlike types first, which is ten times slower.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import batching, mlir

_PRODUCT = Primitive("mixed_product")


def mixed_product(a: Array, b: Array) -> Array:
    """A uint8 tensor times an int8 matrix, as int32."""
    product: Array = _PRODUCT.bind(a, b)
    return product


def _portable(a: Array, b: Array) -> Array:
    shifted = jnp.matmul((a ^ np.uint8(128)).view(np.int8), b, preferred_element_type=np.int32)
    return shifted + 128 * b.sum(0, np.int32)


def _result(a: Any, b: Any) -> Any:
    return a.update(shape=(*a.shape[:-1], b.shape[1]), dtype=np.dtype(np.int32))


def _batched(operands: Any, axes: Any) -> tuple[Array, int]:
    return jax.vmap(_portable, axes)(*operands), 0


_lower_portably = mlir.lower_fun(_portable, multiple_results=False)


def _lower_for_cpu(context: mlir.LoweringRuleContext, a: Any, b: Any) -> Any:
    # An export may run on a CPU without the instruction.
    if context.module_context.lowering_parameters.for_export:
        return _lower_portably(context, a, b)
    *rows, _ = a.type.shape
    result = ir.RankedTensorType.get([*rows, b.type.shape[1]], ir.IntegerType.get_signless(32))
    numbers = stablehlo.DotDimensionNumbers.get([], [], [len(rows)], [0])
    operations: Any = stablehlo
    return [operations.dot_general(result, a, b, numbers)]


_PRODUCT.def_impl(_portable)
_PRODUCT.def_abstract_eval(_result)
batching.primitive_batchers[_PRODUCT] = _batched
mlir.register_lowering(_PRODUCT, _lower_portably)
mlir.register_lowering(_PRODUCT, _lower_for_cpu, platform="cpu")
