import numpy as np
import pytest

import onnxjit
from onnxjit.passes.cpu import tune_for_cpu
from onnxjit.passes.prologue import split_prologue
from onnxjit.passes.weights import mark_weights
from tests.helpers import assert_matches_ort, assert_rewrites, parse, random


def per_call_ops(model):
    _, body = split_prologue(tune_for_cpu(mark_weights(onnxjit.load(model))))
    return [node.op.removeprefix("onnxjit::") for node in body.nodes]


def test_channels_stay_last_between_layers():
    assert_rewrites(
        tune_for_cpu,
        """g (float[1,3,8,8] x) => (float[] y) {
            [conv] c = Conv(x, w)
            [relu] r = Relu(c)
            [pool] y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r) }""",
        """
        conv/Transpose: f32[1,8,8,3] = Transpose(x, perm=[0,2,3,1])
        conv/Conv: f32[1,6,6,4] = onnxjit::Conv(conv/Transpose, conv/Transpose_1, auto_pad='NOTSET', group=1)
        relu/Relu: f32[1,6,6,4] = Relu(conv/Conv)
        pool/MaxPool: f32[1,3,3,4] = onnxjit::MaxPool(relu/Relu, auto_pad='NOTSET', ceil_mode=0, kernel_shape=[2,2], storage_order=0, strides=[2,2])
        y: f32[1,4,3,3] = onnxjit::ChannelsFirst(pool/MaxPool)
        """,  # noqa: E501
        w=random(4, 3, 3, 3),
    )


@pytest.mark.parametrize(
    ("x", "w", "attrs", "kernel"),
    [
        ((2, 4, 5, 6), (8, 4, 1, 1), "", ["MatMul"]),
        ((2, 4, 5, 6), (8, 4, 1, 1), "strides=[2,3]", ["Slice", "MatMul"]),
        ((2, 4, 5, 6), (8, 4, 1, 1), "pads=[1,0,0,0]", ["Conv"]),
        ((2, 4, 5, 6), (8, 2, 1, 1), "group=2", ["Conv"]),
        (
            (2, 4, 9, 8),
            (4, 1, 3, 2),
            "group=4, strides=[2,1], dilations=[1,3], pads=[1,0,2,1]",
            ["DepthwiseConv"],
        ),
        ((2, 4, 9), (4, 1, 4), 'group=4, auto_pad="SAME_LOWER"', ["DepthwiseConv"]),
        ((2, 4, 9, 8), (8, 1, 3, 3), "group=4", ["Conv"]),
        ((1, 4, 7, 6), (32, 4, 3, 3), "strides=[2,1], pads=[1,1,1,1]", ["PatchConv"]),
        ((1, 64, 25, 22), (64, 64, 3, 3), "pads=[1,1,1,1]", ["WinogradConv"]),
        ((2, 64, 29, 18), (80, 64, 3, 3), "pads=[0,2,1,0]", ["WinogradConv"]),
        ((1, 64, 13, 14), (64, 64, 3, 3), 'auto_pad="SAME_UPPER"', ["WinogradConv"]),
        ((1, 64, 14, 14), (64, 64, 3, 3), "pads=[5,5,5,5]", ["WinogradConv"]),
        ((1, 64, 25, 22), (64, 64, 3, 3), "dilations=[2,1]", ["Conv"]),
        ((1, 64, 25, 22), (64, 64, 3, 3), "strides=[1,2]", ["Conv"]),
    ],
)
def test_kernel_choice(x, w, attrs, kernel):
    text = f"g (float{list(x)} x) => (float[] y) {{ y = Conv{attrs and f'<{attrs}>'}(x, w, b) }}"
    model = parse(text, w=random(*w) / np.float32(np.prod(w[1:])), b=random(w[0]))
    assert per_call_ops(model) == ["Transpose", *kernel, "Add", "ChannelsFirst"]
    assert_matches_ort(model)


CONSTANTS = {
    "w": random(4, 4, 1, 1),
    "channel": random(4, 1, 1),
    "row": random(4),
    "positive": np.exp(random(4)),
    "low": np.float32(-0.5),
    "pads": np.int64([0, 1, 2, 0, 0, 0, 1, 3]),
    "scales": np.float32([1, 1, 2, 1.5]),
    "starts": np.int64([0, 1, 2]),
    "ends": np.int64([1, 3, 4]),
    "spatial": np.int64([-1, 2]),
}


@pytest.mark.parametrize(
    "nodes",
    [
        "t = Mul(c, channel)",
        "t = Add(row, c)",
        "t = PRelu(c, channel)",
        "t = Clip(c, low)",
        "b = Greater(c, low) t = Where(b, c, channel)",
        "t = BatchNormalization(c, row, row, row, positive)",
        "t = Concat<axis=1>(c, c)",
        "t = Concat<axis=-1>(c, c)",
        "a, t = Split<axis=1, num_outputs=2>(c)",
        "t = Pad(c, pads, low)",
        "t = Slice(c, starts, ends)",
        't = Resize<mode="linear">(c, "", scales)',
        "t = LRN<size=3, alpha=0.5>(c)",
        "m = ReduceMean(c, spatial) t = Mul(c, m)",
        "m = GlobalAveragePool(c) t = Mul(c, m)",
    ],
)
def test_no_transposes_between_layers(nodes):
    model = parse(
        f"""g (float[2,4,4,4] x) => (float[] y) {{
            c = Conv(x, w) {nodes} y = AveragePool<kernel_shape=[2,2]>(t) }}""",
        **CONSTANTS,
    )
    ops = per_call_ops(model)
    assert (ops.count("Transpose"), ops.count("ChannelsFirst")) == (1, 1)
    assert_matches_ort(model)


def test_a_channels_last_model_needs_no_transposes():
    model = parse(
        """g (float[2,5,6,4] x) => (float[] y) {
            t = Transpose<perm=[0,3,1,2]>(x)
            c = Conv(t, w)
            y = Transpose<perm=[0,2,3,1]>(c) }""",
        w=random(4, 4, 1, 1),
    )
    assert per_call_ops(model) == ["MatMul"]
    assert_matches_ort(model)


def test_a_residual_that_feeds_a_product_is_computed_once():
    model = parse(
        """g (float[128,128] x) => (float[] y) {
            r = Relu(x) m = MatMul(r, w) s = Add(m, r) t = Relu(s) y = MatMul(t, w) }""",
        w=random(128, 128) / 16,
    )
    assert per_call_ops(model) == ["Relu", "Materialize", "MatMul", "Add", "Relu", "MatMul"]
    assert_matches_ort(model)


def test_gemm_weights_are_transposed_once():
    model = parse("g (float[2,3] x) => (float[] y) { y = Gemm<transB=1>(x, w) }", w=random(5, 3))
    prologue, body = split_prologue(tune_for_cpu(mark_weights(onnxjit.load(model))))
    assert [node.op for node in prologue.nodes] == ["Transpose"]
    assert [node.attrs["transB"] for node in body.nodes] == [0]
    assert_matches_ort(model)
