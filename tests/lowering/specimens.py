"""One small model for each operator, with ordinary inputs."""

import copy
import math

import numpy as np
from onnx import helper, numpy_helper

from tests.helpers import codes, one_node, random
from tests.lowering.test_node_cases import CASES, data_sets

ML, MS = "ai.onnx.ml::", "com.microsoft::"
F32, U8 = np.float32, np.uint8


def of_the_standard():
    """The smallest of ONNX's own cases that has room for the values, of floats if one is."""
    choices = {}
    for case in CASES.values():
        node, *others = case.model.graph.node
        feeds, _ = next(data_sets(case))
        if others or not all(isinstance(x, np.ndarray | np.generic) for x in feeds.values()):
            continue
        first = next(iter(feeds.values()), np.zeros(0))
        rank = (
            first.dtype != F32,
            -min(first.size, 12),
            sum(x.size for x in feeds.values()),
            case.name,
        )
        op = f"{node.domain}::{node.op_type}".removeprefix("::")
        choices.setdefault(op, []).append((rank, case.model, feeds))
    return {op: min(cases, key=lambda case: case[0])[1:] for op, cases in choices.items()}


X, ROWS, IMAGE, V = random(6, 4), random(2, 3, 8), random(1, 4, 3, 4), random(8)
W, IDS, CODES = random(4, 4), np.int32([[0, 2, 1], [3, 1, 0]]), codes(2, 3, 8)
SCALE, ZERO, PIXELS = F32(0.05), U8(120), codes(1, 4, 3, 4)
QUANTIZED = CODES, SCALE, ZERO
TREE = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [1, 0, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_values": [0.0, 0, 0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
}
LEAVES = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [0, 1], "weights": [1.0, 2.0]}
LINEAR = {"coefficients": random(8).tolist(), "intercepts": [0.5, -1.0]}
SVM = {"support_vectors": random(8).tolist(), "coefficients": [1.0, -0.5], "rho": [0.1]}
RBF = {"kernel_type": "RBF", "kernel_params": [0.3, 0, 0]}

# The operators that ONNX has no fit case for: operands, and attributes.
OTHERS = {
    "NonZero": ([X], {}),
    "Where": ([X > 0, X, X[::-1]], {}),
    "SequenceConstruct": ([X, X], {}),
    "GlobalLpPool": ([IMAGE], {"opset": 21}),
    "MaxRoiPool": ([IMAGE, F32([[0, 0, 0, 3, 2]])], {"pooled_shape": [2, 2], "opset": 21}),
    "SimplifiedLayerNormalization": ([ROWS, V], {}),
    "Affine": ([X], {"alpha": 2.0, "beta": -60000.0, "opset": 9}),
    "Scale": ([X], {"scale": 0.5, "opset": 9}),
    "ImageScaler": ([IMAGE], {"scale": 2.0, "bias": [-60000.0] * 4, "opset": 9}),
    "ScaledTanh": ([X], {"alpha": 2.0, "beta": 3.0, "opset": 9}),
    "ParametricSoftplus": ([X], {"alpha": 0.25, "beta": 3.0, "opset": 9}),
    "Crop": ([IMAGE], {"border": [1, 0, 0, 1], "opset": 9}),
    "DynamicSlice": ([X, np.int64([1]), np.int64([5])], {"opset": 9}),
    ML + "FeatureVectorizer": ([X], {"inputdimensions": [4]}),
    ML + "Imputer": ([X], {"imputed_value_floats": [7.0], "replaced_value_float": np.nan}),
    ML + "LabelEncoder": ([X], {"keys_floats": [0, np.nan, np.inf], "values_int64s": [1, 2, 3]}),
    ML + "Normalizer": ([X], {"norm": "L1"}),
    ML + "Scaler": ([X], {"offset": [0.0], "scale": [3.0]}),
    ML + "OneHotEncoder": ([X], {"cats_int64s": [0, 1, -1]}),
    ML + "CategoryMapper": ([np.int64(IDS)], {"cats_int64s": [0], "cats_strings": ["a"]}),
    ML + "LinearRegressor": ([X], {**LINEAR, "targets": 2}),
    ML + "LinearClassifier": ([X], {**LINEAR, "classlabels_ints": [3, 4], "outputs": 2}),
    ML + "SVMRegressor": ([X], {**SVM, **RBF, "n_supports": 2}),
    ML + "SVMClassifier": (
        [X],
        {**SVM, **RBF, "classlabels_ints": [3, 4], "vectors_per_class": [1, 1], "outputs": 2},
    ),
    ML + "TreeEnsembleRegressor": (
        [X],
        {**TREE, **{f"target_{k}": v for k, v in LEAVES.items()}, "n_targets": 2},
    ),
    ML + "TreeEnsembleClassifier": (
        [X],
        {
            **TREE,
            **{f"class_{k}": v for k, v in LEAVES.items()},
            "classlabels_int64s": [3, 4],
            "outputs": 2,
        },
    ),
    **{MS + op: ([ROWS], {}) for op in ("Gelu", "QuickGelu")},
    **{MS + op: ([ROWS, V], {}) for op in ("BiasGelu", "FastGelu", "BiasSplitGelu")},
    **{MS + op: ([X, W], {"alpha": 1e-5}) for op in ("FusedMatMul", "TransposeMatMul")},
    MS + "GemmFastGelu": ([X, W, random(4)], {}),
    MS + "BiasAdd": ([ROWS, V, ROWS[::-1]], {}),
    MS + "FusedGemm": ([X, W], {"activation": "Tanh"}),
    MS + "FusedConv": ([IMAGE, random(2, 4, 1, 1), random(2)], {"activation": "Sigmoid"}),
    MS + "NhwcConv": ([IMAGE, random(2, 1, 1, 4), random(2)], {}),
    MS + "GroupNorm": ([IMAGE, V[:4], V[4:]], {"groups": 2, "activation": 1}),
    MS + "SkipGroupNorm": ([IMAGE, V[:4], V[4:], X[:1]], {"groups": 2, "activation": 0}),
    MS + "SkipLayerNormalization": ([ROWS, ROWS[::-1], V, V], {}),
    MS + "SkipSimplifiedLayerNormalization": ([ROWS, ROWS[::-1], V], {}),
    MS + "EmbedLayerNormalization": (
        [IDS, None, random(4, 8), random(3, 8), None, V, V],
        {"outputs": 2},
    ),
    MS + "CDist": ([X, W], {}),
    MS + "MurmurHash3": ([X], {}),
    MS + "Attention": ([ROWS, random(8, 24), random(24)], {"num_heads": 2}),
    MS + "MultiHeadAttention": ([ROWS, ROWS, ROWS, random(24)], {"num_heads": 2}),
    MS + "GroupQueryAttention": (
        [ROWS, ROWS, ROWS, None, None, np.int32([2, 2]), np.int32(3)],
        {"num_heads": 1, "kv_num_heads": 1, "outputs": 3},
    ),
    MS + "DecoderMaskedMultiHeadAttention": (
        [ROWS[:, :1], random(2, 2, 3, 4), random(2, 2, 3, 4, seed=1)],
        {"num_heads": 2},
    ),
    MS + "MoE": (
        [X, random(6, 2), random(2, 5, 4), None, random(2, 4, 5)],
        {"k": 2, "activation_type": "silu"},
    ),
    MS + "QMoE": (
        [
            X,
            random(6, 2),
            codes(2, 8, 4),
            random(2, 8) / 99,
            None,
            codes(2, 4, 4),
            random(2, 4) / 99,
        ],
        {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1, "expert_weight_bits": 8},
    ),
    MS + "MatMulBnb4": (
        [ROWS, codes(16), random(2)],
        {"K": 8, "N": 4, "block_size": 16, "quant_type": 1},
    ),
    MS + "CausalConvWithState": ([ROWS, random(3, 1, 2)], {"outputs": 2}),
    MS + "LinearAttention": (
        [ROWS, ROWS, ROWS],
        {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "linear", "outputs": 2},
    ),
    MS + "RotaryEmbedding": ([ROWS, np.int64(IDS), W, W.T], {}),
    MS + "QuantizeLinear": ([ROWS, SCALE, ZERO], {}),
    MS + "DequantizeLinear": (QUANTIZED, {}),
    MS + "DynamicQuantizeMatMul": ([ROWS, codes(8, 4), SCALE, ZERO], {}),
    MS + "MatMulIntegerToFloat": ([CODES, codes(8, 4), SCALE, SCALE, ZERO, ZERO], {}),
    MS + "DynamicQuantizeLSTM": (
        [ROWS, codes(1, 8, 8), codes(1, 2, 8), *[None] * 5, *[F32([0.01]), U8([120])] * 2],
        {"hidden_size": 2},
    ),
    MS + "QGemm": ([CODES[0], SCALE, ZERO, codes(8, 4), SCALE, ZERO], {}),
    MS + "QAttention": (
        [CODES, codes(8, 24), random(24), F32(0.01), F32(0.01), None, ZERO, ZERO],
        {"num_heads": 2},
    ),
    MS + "MatMulNBits": (
        [random(3, 16), codes(4, 1, 8), random(4), None, None, random(4)],
        {"K": 16, "N": 4, "block_size": 16},
    ),
    **{MS + f"QLinear{op}": ([*QUANTIZED * 2, F32(0.37), ZERO], {}) for op in ("Add", "Mul")},
    **{MS + f"QLinear{op}": ([*QUANTIZED, F32(0.03), ZERO], {}) for op in ("Sigmoid", "LeakyRelu")},
    MS + "QLinearSoftmax": ([*QUANTIZED, F32(1 / 256), U8(0)], {"opset": 13}),
    MS + "QLinearConcat": ([F32(0.03), ZERO, *QUANTIZED], {"axis": 0}),
    MS + "QLinearWhere": ([CODES > 99, *QUANTIZED * 2, F32(0.03), ZERO], {}),
    MS + "QLinearGlobalAveragePool": ([PIXELS, SCALE, ZERO, F32(0.031), ZERO], {}),
    MS + "QLinearAveragePool": ([PIXELS, SCALE, ZERO, F32(0.031), ZERO], {"kernel_shape": [3, 3]}),
}


def of_our_own(op, operands, attrs):
    if op == MS + "QLinearSoftmax":
        # Its attribute has the name of one of `one_node`'s own keywords.
        model, feeds = one_node(op, *operands)
        model.graph.node[0].attribute.append(helper.make_attribute("opset", attrs["opset"]))
        return model, feeds
    return one_node(op, *operands, **attrs)


SPECIMENS = of_the_standard() | {op: of_our_own(op, *parts) for op, parts in OTHERS.items()}


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def fast_gelu(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def silu(x):
    return x / (1 + np.exp(-x))


def in_two_groups(x, scale, shift):
    groups, axes = x.reshape(len(x), -1, 2, x.shape[-1] // 2), (1, 3)
    centred = groups - groups.mean(axes, keepdims=True)
    y = centred / np.sqrt((centred**2).mean(axes, keepdims=True) + 1e-5)
    return y.reshape(x.shape) * scale + shift


# What the specimens compute whose operators onnxruntime has only for a GPU.
FORMULAS = {
    MS + "BiasAdd": lambda x, bias, skip: x + bias + skip,
    MS + "BiasSplitGelu": lambda x, bias: (x + bias)[..., :4] * gelu((x + bias)[..., 4:]),
    MS + "GemmFastGelu": lambda x, w, bias: fast_gelu(x @ w + bias),
    MS + "GroupNorm": lambda *operands: silu(in_two_groups(*operands)),
    MS + "SkipGroupNorm": lambda x, scale, shift, skip: in_two_groups(x + skip, scale, shift),
    MS + "NhwcConv": lambda x, w, bias: x @ w[:, 0, 0].T + bias,
}


def retyped(model, feeds, stored=False):
    """The model with inputs like these feeds, or with them as constants."""
    model = copy.deepcopy(model)
    graph = model.graph
    del graph.input[:]
    for name, x in feeds.items():
        if stored:
            graph.initializer.append(numpy_helper.from_array(np.asarray(x), name))
        else:
            code = helper.np_dtype_to_tensor_dtype(x.dtype)
            graph.input.append(helper.make_tensor_value_info(name, code, x.shape))
    for output in graph.output:
        output.ClearField("type")
    return model
