"""Types of sequences and optionals. An unnamed dim of a sequence may differ between elements."""

from __future__ import annotations

from functools import reduce

import numpy as np
import onnx

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.graph import Node, Value
from onnxjit.compiler.ir.protos import read_dtype
from onnxjit.compiler.ir.types import (
    UNKNOWN,
    OptionalType,
    SequenceType,
    TensorType,
    Type,
    join,
    one_of_many,
)
from onnxjit.lowering.ops.common import axis_index

from .rules import replaced, type_rule


def element_of(sequence: Value) -> Type:
    type = sequence.type
    return one_of_many(type.element) if isinstance(type, SequenceType) else UNKNOWN


@type_rule("SequenceEmpty")
def empty(node: Node) -> list[Type]:
    dtype = read_dtype(node.attrs.get("dtype", onnx.TensorProto.FLOAT))
    return [SequenceType(TensorType(dtype, None))]


@type_rule("SequenceConstruct")
def construct(node: Node) -> list[Type]:
    return [SequenceType(reduce(join, (one_of_many(value.type) for value in node.operands)))]


@type_rule("SequenceInsert")
def insert(node: Node) -> list[Type]:
    return [SequenceType(join(element_of(node.input(0)), one_of_many(node.input(1).type)))]


@type_rule("SequenceErase")
def erase(node: Node) -> list[Type]:
    return [node.input(0).type]


@type_rule("SequenceAt")
def element_at(node: Node) -> list[Type]:
    return [element_of(node.input(0))]


@type_rule("SequenceLength")
def length(node: Node) -> list[Type]:
    return [TensorType(np.dtype(np.int64), ())]


@type_rule("SplitToSequence")
def split(node: Node) -> list[Type]:
    x = node.input(0).type
    if not isinstance(x, TensorType) or x.shape is None:
        return [SequenceType(x)]
    axis = axis_index(node.attrs["axis"], len(x.shape))
    if node.optional(1) is not None:
        shape = replaced(x.shape, axis, dims.fresh())
    else:
        shape = (*x.shape[:axis], *[1][: node.attrs["keepdims"]], *x.shape[axis + 1 :])
    return [SequenceType(TensorType(x.dtype, shape))]


@type_rule("ConcatFromSequence")
def concat(node: Node) -> list[Type]:
    element, added = element_of(node.input(0)), node.attrs["new_axis"]
    if not isinstance(element, TensorType) or element.shape is None:
        return [element]
    axis = axis_index(node.attrs["axis"], len(element.shape) + added)
    shape = (*element.shape[:axis], dims.fresh(), *element.shape[axis + 1 - added :])
    return [TensorType(element.dtype, shape)]


@type_rule("SequenceMap")
def map_sequence(node: Node) -> list[Type]:
    return [SequenceType(one_of_many(value.type)) for value in node.attrs["body"].outputs]


@type_rule("Optional")
def optional(node: Node) -> list[Type]:
    return [OptionalType(node.input(0).type if node.inputs else node.attrs["type"])]


@type_rule("OptionalGetElement")
def get_element(node: Node) -> list[Type]:
    type = node.input(0).type
    return [type.element if isinstance(type, OptionalType) else type]
