"""The layers that onnxruntime's optimisers fuse, taken apart again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from ..builder import Builder, Results
from ..expansions import MICROSOFT, expansion
from ..ir import Value
from .legacy import scaled

# The parameters of the activations that can be fused, in the order that they are listed in.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh", "HardSwish"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
}


def plus(build: Builder, x: Value, *terms: Value | None) -> Value:
    for term in filter(None, terms):
        x = build("Add", x, term)
    return x


@expansion(MICROSOFT + "Gelu", MICROSOFT + "BiasGelu")
def gelu(build: Builder, x: Value, bias: Value | None = None) -> Value:
    return build("Gelu", plus(build, x, bias))


@expansion(MICROSOFT + "FastGelu")
def fast_gelu(build: Builder, x: Value, bias: Value | None = None) -> Value:
    return build("Gelu", plus(build, x, bias), approximate="tanh")


@expansion(MICROSOFT + "QuickGelu")
def quick_gelu(build: Builder, x: Value, *, alpha: float = 1.702) -> Value:
    return build("Mul", x, build("Sigmoid", scaled(build, x, alpha)))


@expansion(MICROSOFT + "GemmFastGelu")
def gemm_fast_gelu(build: Builder, x: Value, weight: Value, bias: Value | None = None) -> Value:
    return fast_gelu(build, build("MatMul", x, weight), bias)


@expansion(MICROSOFT + "BiasSplitGelu")
def bias_split_gelu(build: Builder, x: Value, bias: Value) -> Value:
    signal, gate = build.several(2, "Split", build("Add", x, bias), axis=-1, num_outputs=2)
    return build("Mul", signal, build("Gelu", gate))


@expansion("SimplifiedLayerNormalization")
def simplified_layer_norm(
    build: Builder,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    return build("RMSNormalization", x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)


@expansion(MICROSOFT + "SkipLayerNormalization")
def skip_layer_norm(
    build: Builder,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: Sequence[bool],
) -> Results:
    total, count = plus(build, x, skip, bias), 3 if any(outputs[1:3]) else 1
    results = build.several(count, "LayerNormalization", total, scale, shift, epsilon=epsilon)
    return *results, *[None] * (3 - count), total


@expansion(MICROSOFT + "SkipSimplifiedLayerNormalization")
def skip_simplified_layer_norm(
    build: Builder,
    x: Value,
    skip: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> Results:
    total = plus(build, x, skip, bias)
    return build("RMSNormalization", total, scale, epsilon=epsilon), None, None, total


@expansion(MICROSOFT + "EmbedLayerNormalization")
def embed_layer_norm(
    build: Builder,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Results:
    length = build("Gather", build("Shape", ids), 1)
    total = plus(
        build,
        build("Gather", words, ids),
        build("Gather", positions, position_ids or build("Range", 0, length, 1)),
        build("Gather", segments, segment_ids) if segments and segment_ids else None,
    )
    if mask is None:
        lengths = build("Expand", np.int32(0), build("Shape", ids, end=1))
    else:
        ones = build("Cast", build("Equal", mask, np.int32(1)), to=onnx.TensorProto.INT32)
        lengths = build("ReduceSum", ones, [1], keepdims=0)
    return build("LayerNormalization", total, scale, shift, epsilon=epsilon), lengths, total


@expansion(MICROSOFT + "FusedMatMul", MICROSOFT + "TransposeMatMul")
def fused_matmul(
    build: Builder,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, transposed: int, rows_first: int) -> Value:
        # Unlike Transpose, Einsum can name the last axes of a tensor of any rank.
        equation = f"{'i...j' if rows_first else '...ij'}->...{'ji' if transposed else 'ij'}"
        return build("Einsum", x, equation=equation) if transposed or rows_first else x

    product = build("MatMul", arranged(a, transA, transBatchA), arranged(b, transB, transBatchB))
    return scaled(build, product, alpha)


def _activated(build: Builder, x: Value, name: str, parameters: Sequence[float]) -> Value:
    if name == "Clip":
        return build("Clip", x, *(build.constant_like(bound, x) for bound in parameters))
    if name and name not in _ACTIVATIONS:
        raise NotImplementedError(f"the activation is {name!r}")
    return build(name, x, **dict(zip(_ACTIVATIONS[name], parameters, strict=False))) if name else x


@expansion(MICROSOFT + "FusedConv")
def fused_conv(
    build: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attrs: Any,
) -> Value:
    y = plus(build, build("Conv", x, weight, bias, **attrs), residual)
    return _activated(build, y, activation, activation_params)


@expansion(MICROSOFT + "FusedGemm")
def fused_gemm(
    build: Builder,
    *operands: Value | None,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    **attrs: Any,
) -> Value:
    parameters = [item for item in (activation_alpha, activation_beta) if item is not None]
    return _activated(build, build("Gemm", *operands, **attrs), activation, parameters)
