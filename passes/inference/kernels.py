"""Types of the CPU kernels, of the weights that are laid out for them, and of their attention."""

from __future__ import annotations

import jax

from onnxjit.compiler.ir.graph import INTERNAL, Node
from onnxjit.compiler.ir.types import Shape, TensorType, Type
from onnxjit.lowering.cpu.call import KERNEL
from onnxjit.lowering.cpu.kernels.convolution import TAPS_BY_PHASE
from onnxjit.lowering.cpu.kernels.panels import PACK
from onnxjit.lowering.cpu.kernels.transforms import WINOGRAD_WEIGHTS

from .rules import numbers, shape_of, shape_rule, type_rule


def specs_of(call: Node) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(numbers(shape_of(x)), x.dtype) for x in call.operands]


@type_rule(KERNEL)
def kernel(node: Node) -> list[Type]:
    shape, dtype = node.attrs["kernel"].result(specs_of(node))
    return [TensorType(dtype, shape)]


@shape_rule(PACK)
def pack(node: Node) -> Shape:
    return tuple(node.attrs["panels"].shape)


@shape_rule(TAPS_BY_PHASE)
def taps_by_phase(node: Node) -> Shape:
    return shape_of(node.input(0))


@shape_rule(WINOGRAD_WEIGHTS)
def winograd_weights(node: Node) -> Shape:
    *_, channels, filters = shape_of(node.input(0))
    return (node.attrs["tile"] + 2) ** 2 * channels, filters


@shape_rule(INTERNAL + "Attention")
def attention(node: Node) -> Shape:
    (*leading, _), values = shape_of(node.input(0)), shape_of(node.input(2))
    size = values[-1] // node.attrs["shared_heads"] if len(values) == 3 else values[-1]
    return *leading, size * node.attrs["heads"] if len(leading) == 2 else size
