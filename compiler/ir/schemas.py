"""What ONNX's operator schemas say, in the form that the compiler asks for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx.defs import OpSchema

from onnxjit.errors import ModelError

from .graph import Node
from .protos import read_attribute, read_dtype, read_tensor
from .types import UNKNOWN, DType, TensorType, Type

NEWEST_OPSET = onnx.defs.onnx_opset_version()

_DTYPES = {
    f"tensor({name.lower()})": read_dtype(code)
    for name, code in onnx.TensorProto.DataType.items()
    if code
}
_DTYPE_ATTRIBUTES = ("to", "dtype", "output_datatype", "output_dtype", "stash_type")

# The operand whose element type the results have, where no schema says so.
_TYPED_LIKE = {
    "DequantizeLinear": 1,
    "com.microsoft::Attention": 0,
    "com.microsoft::DecoderMaskedMultiHeadAttention": 0,
    "com.microsoft::DynamicQuantizeLSTM": 0,
    "com.microsoft::GroupQueryAttention": 0,
    "com.microsoft::MatMulNBits": 0,
    "com.microsoft::MoE": 0,
    "com.microsoft::MultiHeadAttention": 0,
    "com.microsoft::QAttention": 2,
    "com.microsoft::QMoE": 0,
    "com.microsoft::RotaryEmbedding": 0,
}


@dataclass(frozen=True)
class Formal:
    """An input or output as the schema declares it."""

    name: str
    # Formals with the same variable have the same type. None where each value has its own.
    variable: str | None
    dtypes: frozenset[DType]
    tensor_only: bool
    required: bool


@dataclass(frozen=True)
class Schema:
    proto: OpSchema
    inputs: tuple[Formal, ...]
    outputs: tuple[Formal, ...]
    attribute_kinds: Mapping[str, int]
    required_attributes: frozenset[str]
    defaults: Mapping[str, Any]

    def input(self, index: int) -> Formal:
        return self.inputs[min(index, len(self.inputs) - 1)]

    def output(self, index: int) -> Formal:
        return self.outputs[min(index, len(self.outputs) - 1)]

    def with_floats(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        """The attributes, with floats where a model's author wrote `alpha=1` for `alpha=1.0`."""
        typed = dict(attrs)
        for name, value in attrs.items():
            match self.attribute_kinds.get(name):
                case onnx.AttributeProto.FLOAT:
                    typed[name] = float(value)
                case onnx.AttributeProto.FLOATS:
                    typed[name] = tuple(map(float, value))
        return typed


def qualify(domain: str, op_type: str) -> str:
    return op_type if domain in ("", "ai.onnx") else f"{domain}::{op_type}"


def unqualify(op: str) -> tuple[str, str]:
    domain, _, op_type = op.rpartition("::")
    return domain, op_type


@cache
def find_schema(op: str, opset: int = NEWEST_OPSET) -> Schema | None:
    domain, op_type = unqualify(op)
    if not onnx.defs.has(op_type, opset, domain):
        return None
    proto = onnx.defs.get_schema(op_type, opset, domain)

    def formal(parameter: OpSchema.FormalParameter) -> Formal:
        return Formal(
            parameter.name,
            parameter.type_str if parameter.is_homogeneous else None,
            frozenset(_DTYPES[type] for type in parameter.types if type in _DTYPES),
            tensor_only=all(type in _DTYPES for type in parameter.types),
            required=parameter.option == OpSchema.FormalParameterOption.Single,
        )

    attributes = proto.attributes.items()
    return Schema(
        proto,
        tuple(map(formal, proto.inputs)),
        tuple(map(formal, proto.outputs)),
        {
            name: int(attribute.type.value)  # type: ignore[attr-defined]
            for name, attribute in attributes
        },
        frozenset(name for name, attribute in attributes if attribute.required),
        {
            name: read_attribute(attribute.default_value, read_tensor)
            for name, attribute in attributes
            if attribute.default_value.type
        },
    )


def explicit_attributes(node: Node) -> dict[str, Any]:
    """The node's attributes that differ from their defaults."""
    schema = find_schema(node.op)
    defaults = schema.defaults if schema else {}
    return {k: v for k, v in node.attrs.items() if k not in defaults or v != defaults[k]}


def element_types(node: Node) -> list[Type]:
    """The types of the node's outputs as far as its schema fixes them: dtypes, but no shapes."""
    schema = find_schema(node.op)
    like = node.optional(_TYPED_LIKE[node.op]) if node.op in _TYPED_LIKE else None
    if like and like.dtype is not None and not node.attrs.get("output_dtype"):
        return [TensorType(like.dtype, None)] * len(node.outputs)
    if schema is None:
        return [UNKNOWN] * len(node.outputs)
    formals = map(schema.output, range(len(node.outputs)))
    dtypes = (_output_dtype(node, schema, formal) for formal in formals)
    try:
        return [UNKNOWN if dtype is None else TensorType(dtype, None) for dtype in dtypes]
    except ModelError as error:
        raise ModelError(f"{node}: {error}") from error


def has_mixed_dtypes(node: Node, dtypes: Sequence[DType | None]) -> bool:
    """Whether inputs of these dtypes differ where the schema wants them alike."""
    schema = find_schema(node.op)
    bound: dict[str, DType] = {}
    for index, dtype in enumerate(dtypes):
        variable = schema.input(index).variable if schema else None
        if variable and dtype is not None and bound.setdefault(variable, dtype) != dtype:
            return True
    return False


def _output_dtype(node: Node, schema: Schema, formal: Formal) -> DType | None:
    alike = [
        value.dtype
        for index, value in enumerate(node.inputs)
        if value and formal.variable and schema.input(index).variable == formal.variable
    ]
    if formal.tensor_only and len(formal.dtypes) == 1:
        return next(iter(formal.dtypes))
    if alike or not formal.tensor_only:
        return next((dtype for dtype in alike if dtype is not None), None)
    if node.op == "ConstantOfShape":
        return node.attrs["value"].dtype if "value" in node.attrs else np.dtype("float32")
    code = next(filter(None, map(node.attrs.get, _DTYPE_ATTRIBUTES)), None)
    return None if code is None else read_dtype(code)
