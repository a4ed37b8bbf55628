"""Each rewrite by itself: a graph on which it fires, and look-alikes that must stay."""

import numpy as np
import pytest
from scipy.special import erfc

import onnxjit
from onnxjit.passes import fold_constants, infer_shapes, rebuild, verify
from onnxjit.passes.folding import FOLDS
from onnxjit.passes.patterns import (
    LAYERS,
    activations,
    assignments,
    attention,
    normalization,
    resampling,
)
from onnxjit.passes.patterns import softmax as softmaxes
from onnxjit.passes.simplify import absorbing, chains
from onnxjit.passes.simplify.transposes import cancel_transposes
from tests.helpers import (
    assert_close,
    assert_matches_ort,
    parse,
    random,
    run,
    run_ort,
    sample_inputs,
)

NUMBERS = {
    "zero": 0,
    "one": 1,
    "two": 2,
    "three": 3,
    "six": 6,
    "half": 0.5,
    "eps": 1e-5,
    "root2": 2**0.5,
    "cubic": 0.044715,
    "gain": (2 / np.pi) ** 0.5,
    "lowest": -np.inf,
}
VECTORS = {
    **{f"i{n}".replace("-", "m"): [n] for n in range(-2, 5)},
    "middle": [1, 2],
    "apart": [1, 3],
    "wrapping": [-1, 0],
    "groups": [0, 2, -1],
    "image": [-1, 4, 6, 6],
    "blocks": [-1, 1, 2, 2, 6, 6],
    "shuffled": [-1, 1, 12, 12],
    "skewed": [-1, 1, 6, 24],
    "heads": [0, 0, 2, 2],
    "merged": [0, 0, 4],
    "stack": [-1, 6, 6],
    "border": [0, 0, 1, 1, 0, 0, 1, 0],
    "channels_last": [0, 0, 1, 0, 0, 2, 1, 0],
    "deeper": [0, 1, 1, 1, 0, 0, 1, 0],
    "doubling": [1, 1, 2, 2],
    "cropping": [0, 0, 1, -1, 0, 0, 1, 0],
}
CONSTANTS = {
    **{name: np.float32(number) for name, number in NUMBERS.items()},
    **{name: np.int64(items) for name, items in VECTORS.items()},
    "ones": np.ones(4, np.float32),
    "ones2": np.ones(2, np.float32),
    "zeros2": np.zeros(2, np.float32),
    "four": random(4),
    "column": random(4, 1),
    "channel": random(4, 1, 1),
    "width": random(6),
    "w": random(4, 4, 3, 3),
    "matrix": random(4, 4),
    "gates": random(1, 2, 4),
    "recurrence": random(1, 2, 2),
}
ROWS, IMAGE, HEADS = "float[n,4,4] x", "float[n,4,6,6] x", "float[n,2,4,4] x"
CENTRED = "m = ReduceMean(x, im1) c = Sub(x, m) q = Pow(c, two) v = ReduceMean(q, im1)"
DEVIATION = "e = Add(v, eps) d = Sqrt(e)"
SHIFTED = "m = ReduceMax(x, i1) c = Sub(x, m) e = Exp(c) s = ReduceSum(e, i1)"
RAMP = "a = Add(x, three) r = Clip(a, zero, six)"

# A rewrite, its input, its nodes and what they become. Each `old: new` is one look-alike.
CASES = [
    (
        activations.gelu,
        ROWS,
        "d = Div(x, root2) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)",
        "Gelu",
        {"root2": "two", "(x, a)": "(d, a)", "y = Mul(m, half)": "h = Mul(m, half) y = Add(h, e)"},
    ),
    (
        activations.tanh_gelu,
        ROWS,
        "p = Pow(x, three) c = Mul(cubic, p) s = Add(x, c) g = Mul(gain, s) t = Tanh(g)"
        " a = Add(one, t) h = Mul(half, x) y = Mul(h, a)",
        "Gelu",
        {"three": "two", "gain": "one"},
    ),
    (
        normalization.keras_layer_norm,
        ROWS,
        "m = GlobalAveragePool(x) c = Sub(x, m) q = Mul(c, c) a = GlobalAveragePool(q)"
        " b = GlobalAveragePool(c) s = Mul(b, b) u = Sub(a, s) v = Max(u, zero)"
        f" {DEVIATION} r = Reciprocal(d) f = Mul(r, four) y = Mul(c, f)",
        "LayerNormalization Mul",
        {"(u, zero)": "(u, one)", "Pool(c)": "Pool(x)"},
    ),
    (
        chains.scatter_of_rows,
        "float[3,4,4] x",
        "s = ReduceSum(x, middle) t = Neg(s) k, r = TopK<axis=0>(t, i3) z = Shape(x)"
        " i = Expand(r, z) u = Neg(x) y = ScatterElements(x, i, u)",
        "ReduceSum Neg TopK Neg Flatten Cast ScatterND",
        {"ScatterElements": "ScatterElements<axis=1>"},
    ),
    (activations.silu, ROWS, "s = Sigmoid(x) y = Mul(s, x)", "Swish", {"(s, x)": "(s, s)"}),
    (
        activations.mish,
        ROWS,
        "s = Softplus(x) t = Tanh(s) y = Mul(x, t)",
        "Mish",
        {"Softplus": "Softsign"},
    ),
    (activations.hard_sigmoid, ROWS, f"{RAMP} y = Div(r, six)", "HardSigmoid", {"zero": "one"}),
    (
        activations.clipped_hard_swish,
        ROWS,
        f"{RAMP} m = Mul(x, r) y = Div(m, six)",
        "HardSwish",
        {"(x, r)": "(a, r)"},
    ),
    (
        activations.hard_swish,
        ROWS,
        "g = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, g)",
        "HardSwish",
        {"0.16666667": "0.2"},
    ),
    (
        normalization.layer_norm,
        ROWS,
        f"{CENTRED} {DEVIATION} y = Div(c, d)",
        "LayerNormalization",
        {"im1": "i1", "(q, im1)": "(q, i1)", "eps": "ones"},
    ),
    (
        normalization.multiplied_out_layer_norm,
        ROWS,
        f"{CENTRED} {DEVIATION} r = Reciprocal(d) f = Mul(r, four) a = Mul(x, f) b = Mul(m, f)"
        " s = Sub(ones, b) y = Add(a, s)",
        "LayerNormalization Mul Add",
        {"(ones, b)": "(b, ones)"},
    ),
    (
        normalization.rms_norm,
        ROWS,
        f"q = Mul(x, x) v = ReduceMean(q, im1) {DEVIATION} y = Div(x, d)",
        "RMSNormalization",
        {"ReduceMean": "ReduceSum", "im1": "i0"},
    ),
    (
        normalization.absorb_scale,
        ROWS,
        "l = LayerNormalization(x, ones) y = Mul(l, four)",
        "LayerNormalization",
        {"four": "column", "ones": "ones, ones"},
    ),
    (
        normalization.absorb_bias,
        ROWS,
        "l = LayerNormalization(x, four) y = Add(l, ones)",
        "LayerNormalization",
        {"ones": "column", "Layer": "RMS"},
    ),
    (
        normalization.group_norm,
        IMAGE,
        "r = Reshape(x, groups) i = InstanceNormalization(r, ones2, zeros2) s = Shape(x)"
        " y = Reshape(i, s)",
        "GroupNormalization",
        {"(i, s)": "(i, shuffled)"},
    ),
    (
        normalization.euclidean_norm,
        ROWS,
        "q = Pow(x, two) s = ReduceSum(q, i1) y = Sqrt(s)",
        "ReduceL2",
        {"two": "six"},
    ),
    (softmaxes.softmax, ROWS, f"{SHIFTED} y = Div(e, s)", "Softmax", {"(e, i1)": "(e, i2)"}),
    (
        softmaxes.log_softmax,
        ROWS,
        f"{SHIFTED} l = Log(s) y = Sub(c, l)",
        "LogSoftmax",
        {"(c, l)": "(x, l)"},
    ),
    (
        attention.attention,
        HEADS,
        "k = Transpose<perm=[0,1,3,2]>(x) p = MatMul(x, k) s = Div(p, two) b = Add(s, matrix)"
        " a = Softmax(b) y = MatMul(a, x)",
        "Transpose Transpose Attention",
        {"Softmax": "Softmax<axis=2>", "two": "four", "(a, x)": "(a, matrix)"},
    ),
    (
        attention.absorb_heads,
        ROWS,
        "r = Reshape(x, heads) h = Transpose<perm=[0,2,1,3]>(r) a = Attention(h, h, h)"
        " t = Transpose<perm=[0,2,1,3]>(a) y = Reshape(t, merged)",
        "Attention",
        {"[0,2,1,3]>(r)": "[0,3,1,2]>(r)", "merged": "groups"},
    ),
    (
        resampling.constant_scales,
        "float[1,1,h,v] x",
        's = Shape(x) z = Mul(s, doubling) y = Resize(x, "", "", z)',
        "Resize",
        {"Mul": "Add"},
    ),
    (
        resampling.pixel_shuffle,
        IMAGE,
        "b = Reshape(x, blocks) t = Transpose<perm=[0,1,4,2,5,3]>(b) y = Reshape(t, shuffled)",
        "DepthToSpace",
        {"4,2,5,3": "4,3,5,2", "shuffled": "skewed"},
    ),
    (
        chains.transpose_of_matrices,
        IMAGE,
        "r = Reshape(x, stack) t = Transpose<perm=[0,2,1]>(r) y = Reshape(t, image)",
        "Transpose",
        {"0,2,1": "1,0,2", "image": "shuffled"},
    ),
    (
        chains.merge_reshapes,
        IMAGE,
        "r = Flatten(x) y = Reshape(r, stack)",
        "Reshape",
        {"Flatten": "Transpose"},
    ),
    (
        chains.merge_reshapes,
        "float[n,1,4] x",
        "t = Transpose<perm=[1,0,2]>(x) y = Squeeze(t, i0)",
        "Squeeze",
        {"1,0,2": "1,2,0"},
    ),
    (
        chains.constant_reshape,
        IMAGE,
        "s = Shape<end=1>(x) z = Concat<axis=0>(s, i2, im1) y = Reshape(x, z)",
        "Reshape",
        {"(s, i2, im1)": "(i2, s, s, im1)"},
    ),
    (
        chains.merge_slices,
        ROWS,
        "a = Slice(x, i1, i3, i1) y = Slice(a, i0, im1, i2)",
        "Slice",
        {"im1, i2": "im1, im2"},
    ),
    (
        chains.rejoin_split,
        ROWS,
        "a, b = Split<axis=1, num_outputs=2>(x) c = Concat<axis=-2>(a, b) y = Neg(c)",
        "Neg",
        {"(a, b)": "(b, a)", "-2": "2"},
    ),
    (
        chains.merge_concats,
        ROWS,
        "c = Concat<axis=1>(x, x) y = Concat<axis=-2>(c, x)",
        "Concat",
        {"-2>(c, x)": "2>(c, c)"},
    ),
    (
        chains.merge_casts,
        ROWS,
        "c = Cast<to=11>(x) y = Cast<to=6>(c)",
        "Cast",
        {"to=11": "to=9", "11>(x) y = Cast<to=6": "7>(x) y = Cast<to=1"},
    ),
    (
        chains.needless_expand,
        ROWS,
        "s = Shape(x) e = Expand(four, s) y = Add(x, e)",
        "Add",
        {"(x, e)": "(one, e)"},
    ),
    (
        chains.late_expand,
        ROWS,
        "s = Shape(x) m = ReduceMax(x) e = Expand(m, s) y = Add(e, four)",
        "Shape ReduceMax Add Expand",
        {"y = Add(e, four)": "r = Softmax(e) y = Add(e, r)", "Add": "PRelu"},
    ),
    (
        chains.nonnegative_positions,
        ROWS,
        "z = Constant<value_int=0>() u = Constant<value_int=1>() n = Size(x) r = Range(z, n, u)"
        " y = GreaterOrEqual(r, z)",
        "Size Range Shape Expand",
        {"(r, z)": "(r, u)", "(z, n, u)": "(n, z, u)"},
    ),
    (
        cancel_transposes,
        ROWS,
        "t = Transpose<perm=[0,2,1]>(x) a = Add(t, four) r = Relu(a)"
        " y = Transpose<perm=[0,2,1]>(r)",
        "Transpose Transpose Add Relu",
        {"Relu": "Softmax", "(t, four)": "(x, x)"},
    ),
    (
        absorbing.absorb_pad,
        IMAGE,
        "p = Pad(x, border) y = Conv<pads=[1,0,0,1]>(p, w)",
        "Conv",
        {"border": "border, one", "Pad": 'Pad<mode="edge">', "(x, border)": "(x, cropping)"},
    ),
    (
        absorbing.absorb_pad,
        IMAGE,
        "p = Pad(x, border, lowest) y = MaxPool<kernel_shape=[2,2]>(p)",
        "MaxPool",
        {"lowest": "zero", "border": "deeper"},
    ),
    (
        absorbing.absorb_pad,
        "float[1,5,4,2] x",
        "r = Relu(x) p = Pad(r, channels_last) t = Transpose<perm=[0,3,1,2]>(p)"
        " y = MaxPool<kernel_shape=[3,3]>(t)",
        "Relu Transpose MaxPool",
        {"Relu": "Neg", "[0,3,1,2]": "[0,2,1,3]"},
    ),
    (
        absorbing.absorb_scale_or_bias,
        IMAGE,
        "c = Conv<pads=[1,1,1,1]>(x, w) y = Mul(channel, c)",
        "Conv",
        {"channel": "width", "Mul": "Sub", "(channel, c)": "(lowest, c)"},
    ),
    (
        assignments.slice_assignment,
        "float[n,4] x, float[n,2] v",
        "s = Shape(v) c = Shape<end=1>(v) k = Squeeze(c) z = Squeeze(i0) o = Squeeze(i1)"
        " r = Range(z, k, o) d = Unsqueeze(r, i1) a = Expand(d, s) b = Expand(middle, s)"
        " p = Unsqueeze(a, i2) q = Unsqueeze(b, i2) i = Concat<axis=-1>(p, q)"
        " y = ScatterND(x, i, v)",
        "Slice Slice Concat",
        {
            "Expand(middle": "Expand(apart",
            "Expand(middle,": "Expand(wrapping,",
            "ScatterND": 'ScatterND<reduction="add">',
            "Expand(d, s)": "Expand(i0, s)",
        },
    ),
    (
        absorbing.matmul_with_bias,
        "float[n,4] x",
        "m = MatMul(x, matrix) y = Add(four, m)",
        "Gemm",
        {"four": "channel"},
    ),
    (
        absorbing.absorb_transpose,
        "float[4,4] x",
        "t = Transpose(x) y = Gemm(t, matrix)",
        "Gemm",
        {"Transpose": "Transpose<perm=[0,1]>"},
    ),
    (
        absorbing.drop_zero_states,
        "float[n,m,4] x",
        "b = Shape<start=1, end=2>(x) s = Concat<axis=0>(i1, b, i2)"
        ' h = ConstantOfShape<value=float[1] {0}>(s)'
        ' y = RNN<hidden_size=2>(x, gates, recurrence, "", "", h)',
        "RNN",
        {"{0}": "{1}"},
    ),
]  # fmt: skip


def operators_after(rewrite, inputs, nodes):
    proto = parse(f"g ({inputs}) => (y) {{ {nodes} }}", 24, 11, **CONSTANTS)
    plain = fold_constants(onnxjit.load(proto))
    graph = rebuild(plain, [*FOLDS, rewrite])
    verify(graph)
    feeds = sample_inputs(proto)
    expected = run_ort(proto, feeds)
    assert_close(run_ort(graph.to_onnx(), feeds), expected)
    assert_close(run(graph, feeds, optimize=False), expected)
    return [" ".join(node.op for node in each.nodes) for each in (plain, graph)]


@pytest.mark.parametrize(("rewrite", "inputs", "nodes", "result"), [case[:4] for case in CASES])
def test_it_fires(rewrite, inputs, nodes, result):
    assert operators_after(rewrite, inputs, nodes)[1] == result


@pytest.mark.parametrize(
    ("rewrite", "inputs", "nodes"),
    [
        (rewrite, inputs, nodes.replace(old, new))
        for rewrite, inputs, nodes, _, changes in CASES
        for old, new in changes.items()
    ],
)
def test_a_look_alike_stays(rewrite, inputs, nodes):
    before, after = operators_after(rewrite, inputs, nodes)
    assert after == before


@pytest.mark.parametrize(("factor", "after"), [("half", "Gelu"), ("two", "Neg Div Erfc Mul Mul")])
def test_the_gelu_of_keras(factor, after):
    """ONNX Runtime has no Erfc."""
    nodes = f"n = Neg(x) d = Div(n, root2) e = Erfc(d) h = Mul({factor}, x) y = Mul(h, e)"
    graph = onnxjit.load(parse(f"g ({ROWS}) => (y) {{ {nodes} }}", **CONSTANTS))
    graph, x = rebuild(graph, [activations.keras_gelu]), random(2, 4, 4) * 3
    assert " ".join(node.op for node in graph.nodes) == after
    assert_close(run(graph, {"x": x}), [np.float32(NUMBERS[factor] * x * erfc(-x / 2**0.5))])


def test_every_rewrite_has_a_case():
    assert {*LAYERS, *chains.CHAINS, *absorbing.ABSORBING} <= {
        activations.keras_gelu,
        *(case[0] for case in CASES),
    }


@pytest.mark.parametrize(("first", "count"), [(0, 2), (1, 3), (-2, 2), (-1, 2), (0, 4)])
def test_an_assignment_at_stored_indices(first, count):
    indices = np.stack(np.meshgrid(range(3), range(first, first + count), indexing="ij"), -1)
    text = f"g (float[3,4,2] x, float[3,{count},2] v) => (y) {{ y = ScatterND(x, i, v) }}"
    model = parse(text, i=indices)
    graph = rebuild(infer_shapes(onnxjit.load(model)), [assignments.slice_assignment])
    assert ("ScatterND" in {node.op for node in graph.nodes}) == (first < 0 < first + count)
    assert_matches_ort(model)
