import numpy as np
import pytest

import onnxjit
from tests.helpers import assert_close, assert_matches_ort, one_node, parse, random, run, run_ort

X = random(2, 3, 4, 5)


def model_of(nodes, opset, **initializers):
    text = f"g (float[n,3,4,5] x) => (float[] y) {{ {nodes} }}"
    return parse(text, opset=opset, **initializers)


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (7, "y = Clip<min=-0.5>(x)"),
        (7, "y = Pad<pads=[0,0,1,2,0,0,2,1], value=1.5>(x)"),
        (7, "y = Upsample<scales=[1.0,1.0,2.0,1.5]>(x)"),
        (7, 'y = Upsample<scales=[1.0,1.0,2.0,2.0], mode="linear">(x)'),
        (7, "y = Dropout<ratio=0.3>(x)"),
        (9, "y = Slice<starts=[1,-3], ends=[3,99], axes=[1,3]>(x)"),
        (9, "a, y = Split<axis=3, split=[2,3]>(x)"),
        (9, "a, y = Split<axis=2>(x)"),
        (9, "u = Unsqueeze<axes=[0,5]>(x) y = Squeeze<axes=[5]>(u)"),
        (9, "y = ReduceSum<axes=[1,2], keepdims=0>(x)"),
        (9, "y = Softmax(x)"),
        (10, "s = Constant<value=float[4] {1,1,0.6,1.7}>() y = Resize(x, s)"),
        (10, 's = Constant<value=float[4] {1,1,0.6,1.7}>() y = Resize<mode="linear">(x, s)'),
        (11, "y = LogSoftmax<axis=2>(x)"),
        (11, "y = Hardmax<axis=-2>(x)"),
        (11, "y = Softmax<axis=3>(x)"),
        (17, "y = ReduceMean<axes=[-1]>(x)"),
    ],
)
def test_old_form_matches_ort(opset, nodes):
    assert_matches_ort(model_of(nodes, opset))


B = random(3, 4)
C = random(3)


# onnxruntime does not load these opsets, so the expected values are the specification's.
@pytest.mark.parametrize(
    ("opset", "nodes", "expected"),
    [
        (6, "y = Add<broadcast=1, axis=1>(x, b)", X + B[:, :, None]),
        (6, "y = Mul<broadcast=1, axis=1>(x, c)", X * C[:, None, None]),
        (6, "y = PRelu(x, c)", np.where(X < 0, X * C[:, None, None], X)),
        (6, "y = Dropout<is_test=1>(x)", X),
        (4, "y = Reshape<shape=[0,-1]>(x)", X.reshape(2, -1)),
        (3, "y = Concat(x, x)", np.concatenate([X, X], 1)),
        (5, 'd = Cast<to="DOUBLE">(x) y = Cast<to="FLOAT">(d)', X),
        (1, "y = Relu<consumed_inputs=[0]>(x)", np.maximum(X, 0)),
        (1, "y = Pad<paddings=[0,0,0,1,0,0,0,1]>(x)", np.pad(X, [(0, 0)] * 3 + [(1, 1)])),
        (1, "y = Upsample<height_scale=2.0, width_scale=1.0>(x)", X.repeat(2, 2)),
        (1, "k = Constant<value=int64 {2}>() y = Tile(x, k, k)", np.tile(X, (1, 1, 2, 1))),
    ],
)
def test_ancient_form(opset, nodes, expected):
    model = model_of(nodes, opset, b=B, c=C)
    for optimize in (True, False):
        assert_close(run(model, {"x": X}, optimize=optimize), [expected])
    assert_close(run_ort(onnxjit.load(model).to_onnx(), {"x": X}), [expected])


def test_batch_norm_per_activation():
    statistics = {name: np.exp(random(3, 4, 5, seed=i)) for i, name in enumerate("sbmv")}
    assert_matches_ort(
        model_of("y = BatchNormalization<spatial=0>(x, s, b, m, v)", 7, **statistics)
    )


def test_group_norm_parameters_per_group():
    text = "g (float[n,6,2] x) => (float[] y) { y = GroupNormalization<num_groups=3>(x, s, b) }"
    x = random(2, 6, 2)
    groups = x.reshape(2, 3, 4)
    normal = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    expected = (normal * C[:, None] - C[:, None]).reshape(x.shape)
    assert_close(run(parse(text, opset=18, s=C, b=-C), {"x": x}), [expected])


@pytest.mark.parametrize("past", [0, 2])
def test_a_mask_of_one_column_broadcasts_only_in_the_first_attention(past):
    q, k, v = (random(1, 2, 3, 4, seed=seed) for seed in range(3))
    pasts = [random(1, 2, past, 4, seed=seed) for seed in (3, 4)] if past else []

    def attended(mask, opset):
        proto, feeds = one_node("Attention", q, k, v, mask, *pasts, opset=opset)
        results = run(proto, feeds)
        assert_close(run(onnxjit.load(proto).to_onnx(), feeds), results)
        return results

    column = random(3, 1)
    assert_close(attended(column, 23), attended(None, 23))
    assert_close(attended(column, 24), attended(np.tile(np.arange(3 + past) == 0, (3, 1)), 23))
