"""The kernels that are chosen for resizing, joining, LRN, whole pools and bfloat16 images."""

import numpy as np
import pytest

import onnxjit
from onnxjit.lowering.cpu.codegen.isa import host_isa
from onnxjit.lowering.cpu.kernels.dots import HALVES
from onnxjit.passes.targets import Tuning
from onnxjit.passes.weights import mark_weights
from tests.helpers import (
    assert_close,
    assert_matches_ort,
    kernel_plan,
    needs_kernels,
    parse,
    random,
    run_ort,
)

pytestmark = needs_kernels


def after_a_layer(nodes, **stored):
    text = f"g (float[2,4,21,18] x) => (y) {{ c = Conv(x, w) {nodes} }}"
    return parse(text, w=random(48, 4, 1, 1) / 2, **stored)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("placing", ["half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize("operands", ["scales", ", sizes"])
def test_resize(mode, placing, operands):
    attrs = f'mode="{mode}", coordinate_transformation_mode="{placing}"'
    stored = {"scales": np.float32([1, 1, 1, 2.5]), "sizes": np.array([2, 48, 8, 37])}
    model = after_a_layer(f"r = Resize<{attrs}>(c, , {operands}) y = Relu(r)", **stored)
    assert "resize[Relu]" in kernel_plan(model)
    assert_matches_ort(model, atol=5e-5)


@pytest.mark.parametrize(
    ("nodes", "copies"),
    [
        ("a, b = Split<axis=1, num_outputs=2>(c) n = Exp(a) y = Concat<axis=1>(b, n, c)", 2),
        ("a = Slice(c, first, last, axis) y = Concat<axis=1>(c, a)", 1),
        ("a = Slice(c, first, last, axis, step) y = Concat<axis=1>(c, a)", 1),
        ("y = Concat<axis=2>(c, c)", 0),
    ],
)
def test_channels_are_split_and_joined(nodes, copies):
    numbers = {"first": -30, "last": 99, "axis": 1, "step": 2}
    model = after_a_layer(nodes, **{name: np.array([n]) for name, n in numbers.items()})
    assert sum(step.startswith("copy") for step in kernel_plan(model)) == copies
    assert_matches_ort(model)


@pytest.mark.parametrize(("beta", "step"), [(0.75, "norm[]"), (0.6, "LRN")])
def test_local_response_norm(beta, step):
    model = after_a_layer(f"y = LRN<size=5, alpha=0.3, bias=2.0, beta={beta}>(c)")
    assert step in kernel_plan(model)
    assert_matches_ort(model)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "AveragePool<count_include_pad=1"])
def test_a_window_far_larger_than_the_image(op):
    opened = f"{op}, " if "<" in op else f"{op}<"
    model = after_a_layer(f"y = {opened}kernel_shape=[99,99], strides=[99,99], ceil_mode=1>(c)")
    assert "pool[]" in kernel_plan(model)
    assert_matches_ort(model)


@pytest.mark.parametrize("attrs", ["strides=[2,2], pads=[1,1,1,1]", "group=2"])
def test_a_convolution_in_bfloat16_is_exact_on_operands_of_that_type(attrs):
    x, w = (
        np.rint(random(*shape) * 9)
        for shape in ((1, 32, 8, 7), (24, 16 if "group" in attrs else 32, 3, 3))
    )
    model = parse(f"g (float[1,32,8,7] x) => (y) {{ y = Conv<{attrs}>(x, w) }}", w=w)
    coarse = onnxjit.compile(model, precision="bfloat16")
    assert_close([coarse(x)], run_ort(model, {"x": x}), rtol=0, atol=0)
    # A change that bfloat16 cannot hold is lost.
    assert (coarse(x * np.float32(1.001)) == coarse(x)).all() == HALVES.is_in(host_isa())


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
@pytest.mark.parametrize(("top", "step"), [(3, "resize[]"), (-1, "Pad")])
def test_a_border_of_copied_pixels(mode, top, step):
    pads = np.int64([0, 0, top, 0, 0, 0, 1, 4])
    model = after_a_layer(f'y = Pad<mode="{mode}">(c, pads)', pads=pads)
    model.opset_import[0].version = 19
    assert step in kernel_plan(model)
    assert_matches_ort(model)


@pytest.mark.parametrize("attrs", ["pads=[1,2,1,0]", "strides=[2,3], dilations=[1,2]"])
def test_a_convolution_to_one_channel(attrs):
    stored = {"v": random(1, 48, 3, 3) / 20, "b": random(1)}
    model = after_a_layer(f"d = Conv<{attrs}>(c, v, b) y = Tanh(d)", **stored)
    assert "conv[Add,Tanh]" in kernel_plan(model)
    assert_matches_ort(model)


def test_batch_norm_in_float16_joins_its_convolution():
    numbers = {name: np.float16(abs(random(20, seed=ord(name))) + 0.5) for name in "sbmv"}
    model = parse(
        """g (float16[1,4,9,9] x) => (y)
        { c = Conv(x, w) n = BatchNormalization(c, s, b, m, v) y = Relu(n) }""",
        w=np.float16(random(20, 4, 1, 1)),
        **numbers,
    )
    graph = Tuning("cpu", is_local=True).apply(mark_weights(onnxjit.load(model)))
    assert "BatchNormalization" not in {node.op for node in graph.nodes}
    x = np.float16(random(1, 4, 9, 9))
    plain = onnxjit.compile(model, optimize=False)(x)
    assert_close([onnxjit.compile(model)(x)], [plain], rtol=2e-3, atol=2e-3)


@pytest.mark.usefixtures("garbage_in_padding")
@pytest.mark.parametrize(
    "nodes",
    [
        'r = Resize<mode="linear">(c, , twice) y = Relu(r)',
        'y = Resize<mode="linear", axes=[2,3]>(c, , , fixed)',
        's = Shape(c) r = Resize<mode="cubic">(table, , , s) y = Add(c, r)',
    ],
)
def test_resize_at_sizes_that_vary(nodes):
    proto = parse(
        f"g (float[1,16,h,w] x) => (y) {{ c = Conv<pads=[1,1,1,1]>(x, k) {nodes} }}",
        19,
        k=random(16, 16, 3, 3) / 12,
        table=random(1, 16, 7, 7),
        twice=np.float32([1, 1, 2, 2]),
        fixed=np.int64([12, 9]),
    )
    model = onnxjit.compile(proto)
    for sizes in [(20, 21), (12, 9), (7, 7), (19, 3), (12, 14)]:
        feeds = {"x": random(1, 16, *sizes)}
        assert_close([model(**feeds)], run_ort(proto, feeds), atol=1e-4)
    assert model.report().kernels["resize"] == 1
    assert model.report().compilations <= 3


@pytest.mark.parametrize(
    ("attrs", "step"),
    [
        ('mode="linear"', "resize[Relu]"),
        ('mode="linear", padding_mode="border", align_corners=1', "resize[Relu]"),
        ('mode="nearest"', "resize[Relu]"),
        ('padding_mode="reflection"', "GridSample"),
    ],
)
def test_grid_sample(attrs, step):
    model = after_a_layer(f"s = GridSample<{attrs}>(c, grid) y = Relu(s)", grid=random(2, 5, 7, 2))
    model.opset_import[0].version = 20
    assert step in kernel_plan(model)
    assert_matches_ort(model, atol=2e-5)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("shape", [(2, 5, 40), (2, 40, 3), (30, 9, 1), (3, 2, 2, 2)])
def test_softmax_along_an_inner_axis(op, shape):
    model = parse(f"g (float{list(shape)} x) => (y) {{ y = {op}<axis=1>(x) }}")
    assert "softmax[]" in kernel_plan(model)
    assert_matches_ort(model)


def test_group_norm_keeps_its_digits_beside_a_large_mean():
    proto = parse(
        "g (float[1,16,90,70] x) => (y) { p = MaxPool<kernel_shape=[1,1]>(x)"
        " y = InstanceNormalization(p, ones, zeros) }",
        ones=np.ones(16, np.float32),
        zeros=np.zeros(16, np.float32),
    )
    x = random(1, 16, 90, 70) + np.float32(1000)
    x[..., :2, :] = 990
    exact = (x - x.mean((2, 3), np.float64, keepdims=True)) / x.std(
        (2, 3), np.float64, keepdims=True
    )
    np.testing.assert_allclose(onnxjit.compile(proto)(x), exact, atol=3e-4)


@pytest.mark.usefixtures("garbage_in_padding")
@pytest.mark.parametrize("placing", ["half_pixel", "output_half_pixel"])
def test_roi_align_on_any_number_of_regions(placing):
    attrs = "sampling_ratio=2, output_height=3, output_width=2"
    attrs += f', coordinate_transformation_mode="{placing}"'
    proto = parse(
        f"g (float[2,20,9,7] x, float[r,4] boxes, int64[r] images) => (y)"
        f" {{ y = RoiAlign<{attrs}, spatial_scale=0.75>(x, boxes, images) }}"
    )
    model = onnxjit.compile(proto)
    for count in (9, 6, 4):
        low = random(count, 2) * 4 + 3
        boxes = np.hstack([low, low + 5 * abs(random(count, 2, seed=1))])
        feeds = {"x": random(2, 20, 9, 7), "boxes": boxes, "images": np.arange(count) % 2}
        assert_close([model(**feeds)], run_ort(proto, feeds))
    assert (model.report().kernels["resize"], model.report().compilations) == (1, 2)


@pytest.mark.usefixtures("garbage_in_padding")
@pytest.mark.parametrize("operands", ["most, overlap, least", "most, overlap", "every"])
def test_suppression_on_any_number_of_boxes(operands):
    proto = parse(
        f"g (float[2,n,4] b, float[2,3,n] s) => (y) {{ y = NonMaxSuppression(b, s, {operands}) }}",
        most=np.int64([7]),
        every=np.int64([2**63 - 1]),
        overlap=np.float32([0.2]),
        least=np.float32([0.5]),
    )
    model = onnxjit.compile(proto)
    for count in (50, 33, 17, 1, 40):
        feeds = {"b": random(2, count, 4), "s": random(2, 3, count)}
        assert_close([model(**feeds)], run_ort(proto, feeds))
    assert model.report().kernels["suppression"] == 1
    assert model.report().obstacles == ()
