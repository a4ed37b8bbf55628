"""ONNX's own inference, for operators that have no shape rule here."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
from onnx import helper, numpy_helper, shape_inference

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.graph import Node
from onnxjit.compiler.ir.protos import read_type, write_attribute, write_type
from onnxjit.compiler.ir.schemas import find_schema, unqualify
from onnxjit.compiler.ir.types import MOST_CONTENTS, UNKNOWN, Type


def infer_with_onnx(node: Node, bare: Sequence[Type]) -> Sequence[Type]:
    """The output types, or those of `bare` where ONNX has no answer."""
    schema = find_schema(node.op)
    if schema is None or node.subgraphs or any(value.type == UNKNOWN for value in node.operands):
        return bare
    inputs = [f"in{i}" if value else "" for i, value in enumerate(node.inputs)]
    outputs = [f"out{i}" if value else "" for i, value in enumerate(node.outputs)]
    domain, op_type = unqualify(node.op)
    proto = helper.make_node(op_type, inputs, outputs, domain=domain)
    proto.attribute.extend(
        write_attribute(name, value, schema.attribute_kinds.get(name))
        for name, value in node.attrs.items()
    )

    symbols: dict[str, dims.Expr] = {}

    def name_of(dim: dims.Expr) -> str:
        symbols[f"dim {dim}"] = dim
        return f"dim {dim}"

    operands = {name: value for name, value in zip(inputs, node.inputs, strict=True) if value}
    types = {name: write_type(value.type, name_of) for name, value in operands.items()}
    data = {
        name: numpy_helper.from_array(value.constant)
        for name, value in operands.items()
        if value.constant is not None and value.constant.size <= MOST_CONTENTS
    }
    try:
        inferred = shape_inference.infer_node_outputs(schema.proto, proto, types, data)
    except (shape_inference.InferenceError, onnx.checker.ValidationError):
        return bare
    found = (
        read_type(
            inferred.get(name, onnx.TypeProto()), lambda name: symbols.get(name) or dims.fresh()
        )
        for name in outputs
    )
    return [default if type == UNKNOWN else type for type, default in zip(found, bare, strict=True)]
