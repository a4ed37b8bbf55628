"""The elementwise nodes that a kernel applies to its results before it stores them.

Their code comes from the jaxpr of the operators' own rules, one JAX primitive at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from onnx import TensorProto

from onnxjit.compiler.ir.schemas import unqualify
from onnxjit.compiler.ir.types import DType, NDArray

from ..interpreter import literal
from ..registry import RULES
from .codegen.emit import (
    BOOL,
    I8,
    Value,
    lanes,
)
from .codegen.isa import Isa
from .primitives import emit_jaxpr, instruction_count, is_emittable, jaxpr_of


@dataclass(frozen=True, repr=False)
class Number:
    """A constant that is compiled in. It compares by its bits, as NaN and -0.0 need."""

    dtype: DType
    bits: bytes

    @property
    def data(self) -> NDArray:
        return np.frombuffer(self.bits, self.dtype).reshape(())


@dataclass(frozen=True)
class Operand:
    """The next of the kernel's further operands. Each broadcasts to the shape of the result."""

    dtype: DType


@dataclass(frozen=True)
class Apply:
    op: str
    # Earlier steps by their number, from 1. The kernel's own result is 0.
    inputs: tuple[int | None, ...]
    attrs: tuple[tuple[str, Any], ...] = ()


type Step = Number | Operand | Apply


@dataclass(frozen=True, repr=False)
class Epilogue:
    steps: tuple[Step, ...] = ()

    def __call__(self, result: jax.Array, *operands: jax.Array) -> jax.Array:
        """Apply the operators' rules."""
        values: list[Any] = [result]
        unread = iter(operands)
        for step in self.steps:
            match step:
                case Number():
                    values.append(step.data)
                case Operand():
                    values.append(next(unread))
                case Apply():
                    values.append(_applied(step, values))
        last: jax.Array = values[-1]
        return last

    @property
    def operands(self) -> list[Operand]:
        return [step for step in self.steps if isinstance(step, Operand)]

    def result_dtype(self, own: DType) -> DType:
        dtype: DType = _traced(self, own).out_avals[0].dtype if self.steps else own
        return dtype

    def emit(self, own: DType, result: Value, *operands: Value) -> Value:
        """Write the code for one vector of the kernel's result, whose type is `own`."""
        dtypes = own, *(operand.dtype for operand in self.operands)
        # In memory, a boolean is a byte.
        inputs = zip((result, *operands), dtypes, strict=True)
        vectors = (x.differs(0) if dtype == np.bool_ else x for x, dtype in inputs)
        y: Value = emit_jaxpr(_traced(self, own), [*map(np.array, vectors)])[0].item()
        return y.cast("zext", I8[lanes()]) if y.type.scalar == BOOL.scalar else y

    def length(self, own: DType, isa: Isa) -> int:
        """About how many instructions each vector takes."""
        return _length(self, own, isa)

    def can_be_emitted(self, own: DType, isa: Isa) -> bool:
        return _can_be_emitted(self, own, isa)

    def __repr__(self) -> str:
        ops = (unqualify(step.op)[1] for step in self.steps if isinstance(step, Apply))
        return f"[{','.join(ops)}]"


def _applied(step: Apply, values: Sequence[Any]) -> Any:
    rule = RULES[step.op]
    inputs = [None if number is None else values[number] for number in step.inputs]
    for index, x in enumerate(inputs):
        if isinstance(x, np.ndarray) and index not in rule.inspected:
            inputs[index] = literal(x)
    return rule.function(*[jnp][: rule.takes_xp], *inputs, **dict(step.attrs))


@lru_cache(maxsize=1024)
def _traced(epilogue: Epilogue, own: DType) -> Any:
    """The jaxpr for one element."""
    dtypes = own, *(operand.dtype for operand in epilogue.operands)
    specs = (jax.ShapeDtypeStruct((), dtype) for dtype in dtypes)
    return jaxpr_of(epilogue, *specs, x64=own == np.int64 or any(map(_has_int64, epilogue.steps)))


def _has_int64(step: Step) -> bool:
    if isinstance(step, Apply):
        return ("to", TensorProto.INT64) in step.attrs
    return bool(step.dtype == np.int64)


@lru_cache(maxsize=1024)
def _can_be_emitted(epilogue: Epilogue, own: DType, isa: Isa) -> bool:
    return is_emittable(lambda: _traced(epilogue, own), isa)


@lru_cache(maxsize=1024)
def _length(epilogue: Epilogue, own: DType, isa: Isa) -> int:
    return instruction_count(_traced(epilogue, own), isa)
