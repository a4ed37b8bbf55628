"""Brief nodes between kernels, which become kernels too so that a call needs no XLA."""

import numpy as np
import pytest

import onnxjit
from onnxjit.lowering.cpu.call import code_of
from onnxjit.runtime.cpu import recorded
from tests.helpers import assert_close, needs_kernels, parse, random, run_ort

pytestmark = needs_kernels

# Each takes `a`, which is 2 x 8 x 6 x 20, to `y`.
GAPS = [
    "y = Transpose<perm=[2,0,3,1]>(a)",
    "t = Transpose<perm=[0,2,1,3]>(a) y = Transpose<perm=[3,1,0,2]>(t)",
    "y = Slice(a, first, last, axes, steps)",
    "y = Gather<axis=2>(a, minus_two)",
    "y = Gather(a, one)",
    "y, z = Split<num_outputs=2>(a)",
    "y, z = Split<axis=3, num_outputs=2>(a)",
    "y = Concat<axis=1>(a, x, a)",
    "u = Unsqueeze(a, second) y = Expand(u, thrice)",
    *(f'y = Pad<mode="{mode}">(a, pads)' for mode in ("constant", "edge", "reflect", "wrap")),
    *(f'y = DepthToSpace<blocksize=2, mode="{mode}">(a)' for mode in ("DCR", "CRD")),
    "y = SpaceToDepth<blocksize=2>(a)",
    "y = ReduceSum(a, second)",
    "y = ReduceMean<keepdims=0>(a, axes)",
    "y = ReduceMax(a)",
    "y = LogSoftmax(a)",
    "s = ReduceMax(a) h = Mul(s, s) y = Div(a, h)",
    "r = ReduceMax(a, axes) c = ReduceMax(a, second) y = Mul(r, c)",
    "p = Reshape(a, pairs) m = ReduceMax(p, second) y = Add(p, m)",
    "z = Less(a, x) y = Where(z, a, x)",
    "f = Flatten<axis=3>(a) y = ArgMax<axis=1>(f) z = ArgMin<axis=-1, keepdims=0>(f)",
    "y = Flatten(a) z = Identity(a)",
]
CONSTANTS = {
    "w": random(20, 20) / 4,
    "first": np.int64([-1, 3]),
    "last": np.int64([0, 18]),
    "axes": np.int64([2, 3]),
    "steps": np.int64([-2, 4]),
    "minus_two": np.int64(-2),
    "pairs": np.int64([0, 8, -1, 2]),
    "one": np.int64(1),
    "second": np.int64([1]),
    "thrice": np.int64([1, 3, 1, 1, 1]),
    "pads": np.int64([0, 0, 2, 0, 0, 0, 1, 3]),
}


def after_a_kernel(gap, batch=2):
    outputs = "y, z" if "z =" in gap else "y"
    text = f"g (float[{batch},8,6,20] x) => ({outputs}) {{ a = MatMul(x, w) {gap} }}"
    return parse(text, 19, **CONSTANTS)


@pytest.fixture
def recordings(monkeypatch):
    made, build = [], recorded.Recorded.__init__

    def noting(self, recording, *others, **options):
        made.append(recording)
        build(self, recording, *others, **options)

    monkeypatch.setattr(recorded.Recorded, "__init__", noting)
    return made


@pytest.mark.parametrize("gap", GAPS)
def test_a_call_is_one_row_of_kernels(gap, recordings):
    proto, feeds = after_a_kernel(gap), {"x": random(2, 8, 6, 20)}
    model = onnxjit.compile(proto)
    for _ in range(2):
        outputs = list(model.run(feeds).values())
        assert_close(outputs, run_ort(proto, feeds), atol=1e-4)
        assert not any(np.shares_memory(outputs[0], other) for other in outputs[1:])
        outputs[0][...] = 0
    assert [recording.rest for recording in recordings] == [None]


@pytest.mark.thorough
@pytest.mark.usefixtures("garbage_in_padding")
@pytest.mark.parametrize("gap", GAPS)
def test_the_same_nodes_in_a_bucket(gap):
    model = onnxjit.compile(proto := after_a_kernel(gap, "n"))
    for batch in (2, 6, 14, 4):
        feeds = {"x": random(batch, 8, 6, 20)}
        assert_close(list(model.run(feeds).values()), run_ort(proto, feeds), atol=1e-4)


@pytest.mark.parametrize("labels", [[-3, 2**40], list(range(14))])
@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
def test_a_classical_pipeline_is_one_row_of_kernels(labels, transform, recordings):
    weights = random(len(labels) * 3).tolist()
    proto = parse(
        f"""g (float[19,3] x) => (label, y) {{
            a = ai.onnx.ml.Imputer<imputed_value_floats=[0.5], replaced_value_float=2.0>(x)
            b = ai.onnx.ml.Scaler<offset=[1.0, 0.0, -1.0], scale=[0.3, 2.0, 1.0]>(a)
            label, s = ai.onnx.ml.LinearClassifier<classlabels_ints={labels},
                coefficients={weights}, intercepts={weights[: len(labels)]},
                post_transform="{transform}">(b)
            y = ai.onnx.ml.Normalizer<norm="L1">(s) }}"""
    )
    x = np.rint(random(19, 3) * 2)
    assert_close(onnxjit.compile(proto)(x), run_ort(proto, {"x": x}))
    assert [recording.rest for recording in recordings] == [None]


def test_the_best_sample_of_each_column_is_not_found_sample_by_sample():
    proto = after_a_kernel("f = Flatten<axis=3>(a) y = ArgMax<axis=0>(f)")
    feeds = {"x": random(2, 8, 6, 20)}
    assert_close([onnxjit.compile(proto)(feeds["x"])], run_ort(proto, feeds))


def test_a_gap_that_needs_xla_stays_whole(recordings):
    proto = after_a_kernel("t = Transpose(a) y = CumSum(t, one)")
    feeds = {"x": random(2, 8, 6, 20)}
    assert_close(list(onnxjit.compile(proto).run(feeds).values()), run_ort(proto, feeds), atol=1e-4)
    (recording,) = recordings
    assert {"Transpose", "CumSum"} <= {node.op for node in recording.rest.nodes}


def test_layers_that_differ_in_sizes_and_numbers_share_their_code(recordings):
    sizes = [256, 512, 384, 1024]
    layers = " ".join(f"m{i} = MatMul(t{i}, w{i}) t{i + 1} = Mul(m{i}, s{i})" for i in range(3))
    scales = {f"s{i}": np.float32(0.3 + i) for i in range(3)}
    weights = {f"w{i}": random(*sizes[i : i + 2]) / 20 for i in range(3)}
    proto = parse(f"g (float[9,256] t0) => (t3) {{ {layers} }}", **weights, **scales)
    x = random(9, 256)
    assert_close([onnxjit.compile(proto)(x)], run_ort(proto, {"t0": x}))
    ((row,),) = (recording.rows for recording in recordings)
    codes = [code_of(command.call) for command in row]
    assert len({code.function for code in codes}) == 1
    assert len({code.handler.name for code in codes}) == 3


def test_a_large_result_is_reused_only_once_nothing_sees_it():
    model = onnxjit.compile(
        parse("g (float[4096,8] x) => (y) { y = MatMul(x, w) }", w=random(8, 1024))
    )
    x, other = random(4096, 8), random(4096, 8, seed=1)
    first = model(x)
    address, corner, expected = first.ctypes.data, first[-2:], first[-2:].copy()
    del first
    second = model(other)
    assert second.ctypes.data != address
    assert np.array_equal(corner, expected)
    del corner
    assert np.array_equal(model(other), second)


def test_a_copy_that_closes_a_gap_needs_its_tensors_whole(recordings):
    text = "g (float[50,64] x, float[4,6,8] z) => (y, t) { y = MatMul(x, w) t = Transpose(z) }"
    onnxjit.compile(parse(text, w=random(64, 64)))(random(50, 64), random(4, 6, 8))
    (recording,) = recordings
    assert recording.rest is None
    assert not recording.unpadded
