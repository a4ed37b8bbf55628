import subprocess
import sys

import jax
import numpy as np
import pytest

import onnxjit
from tests.helpers import assert_close, parse, random, run_ort
from tests.runtime.test_transformations import LOOKUP, NETWORK, X

POSITIONS = parse(
    """g (float[batch,length,4] x) => (y) {
        s = Shape<start=1, end=2>(x) p = Slice(table, start, s) a = Add(x, p)
        n = Squeeze(s) r = Range(zero, n, one) c = Cast<to=1>(r) m = Transpose<perm=[0,2,1]>(a)
        scaled = Mul(m, c) t = Concat<axis=0>(rest, s) y = Reshape(scaled, t) }""",
    table=random(16, 4),
    start=np.int64([0]),
    rest=np.int64([-1]),
    zero=np.int64(0),
    one=np.int64(1),
)


def assert_exported_matches(exported, proto, x):
    assert_close([np.asarray(exported.call(x))], run_ort(proto, {"x": x}))


@pytest.mark.parametrize("platforms", [("cpu",), ("cpu", "cuda", "tpu")])
def test_the_batch_stays_symbolic(platforms):
    exported = onnxjit.compile(NETWORK).export(X[:1], platforms=platforms)
    assert (exported.platforms, str(exported.in_avals[0].shape[0])) == (platforms, "n")
    for x in (X[:1], X):
        assert_exported_matches(exported, NETWORK, x)


def test_shape_arithmetic_stays_symbolic_within_what_the_model_allows():
    exported = onnxjit.compile(POSITIONS).export(random(2, 5, 4))
    for shape in [(1, 1, 4), (3, 16, 4)]:
        assert_exported_matches(exported, POSITIONS, random(*shape))
    with pytest.raises(ValueError, match="length"):
        exported.call(random(1, 17, 4))


def test_a_dim_that_cannot_be_symbolic_is_pinned_to_the_sample():
    proto = parse(
        'g (float[n,1,h] x) => (y) { y = Resize<mode="linear">(x, "", scales) }',
        scales=np.float32([1, 1, 1.7]),
    )
    exported = onnxjit.compile(proto).export(random(2, 1, 5))
    assert list(map(str, exported.in_avals[0].shape)) == ["n", "1", "5"]
    assert_exported_matches(exported, proto, random(3, 1, 5))


@pytest.mark.parametrize(
    ("type", "nodes", "sizes"),
    [
        ("[n,2,h]", "c = Conv(x, w) y = MaxPool<kernel_shape=[2], strides=[2]>(c)", (3, 2, 12)),
        ("[n,h,2]", 'y = RNN<hidden_size=2, direction="bidirectional">(x, w, w)', (1, 3, 2)),
    ],
)
def test_lengths_stay_symbolic_through_layers(type, nodes, sizes):
    proto = parse(f"g (float{type} x) => (y) {{ {nodes} }}", w=random(2, 2, 2))
    sample = random(*(2 if size == 2 else 7 for size in sizes))
    assert_exported_matches(onnxjit.compile(proto).export(sample), proto, random(*sizes))


def test_it_runs_with_jax_alone_and_x64_off(tmp_path):
    (tmp_path / "model").write_bytes(onnxjit.compile(LOOKUP).export(np.int32([1, 2])).serialize())
    script = """if True:
        import sys, pathlib, jax, numpy
        exported = jax.export.deserialize(bytearray(pathlib.Path(sys.argv[1]).read_bytes()))
        print(exported.call(numpy.int32([4, 0, 3]))[1].tolist(), "onnxjit" in sys.modules)"""
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model"], text=True)
    assert printed.strip() == f"{random(5, 3)[[4, 0, 3]].argmax(1).tolist()} False"


@pytest.mark.parametrize(
    ("precision", "wanted"), [(None, "HIGHEST"), ("tf32", "HIGH,"), ("bfloat16", "xbf16>")]
)
def test_an_accelerator_gets_the_precision_asked_for_and_no_cpu_rewrites(precision, wanted):
    text = onnxjit.compile(NETWORK, precision=precision).export(X, platforms="cuda").mlir_module()
    assert wanted in text.replace("#stablehlo<precision ", "").replace(">,", ",")
    assert "[b, f, 0, 1]x[o, i, 0, 1]" in text


def test_what_cannot_be_exported():
    model = onnxjit.compile(parse("g (float[n] x) => (y) { [find] y = NonZero(x) }"))
    with pytest.raises(onnxjit.UnsupportedError, match="'find'"):
        model.export(random(3))
    with pytest.raises(onnxjit.InputError, match="abacus"):
        onnxjit.compile(NETWORK).export(X, platforms=["abacus"])


@pytest.mark.parametrize(("type", "x"), [("int64", [2**40 + 1]), ("double", [1 + 2.0**-40])])
def test_64_bits_are_never_narrowed_in_silence(type, x):
    model, x = onnxjit.compile(parse(f"g ({type}[1] x) => (y) {{ y = Neg(x) }}")), np.array(x)
    exported = model.export(np.ones_like(x))
    closed_over = jax.jit(lambda params: model.apply(params, x))({})
    for y in (exported.call(x), model.apply({}, x), jax.vmap(model)(x[None]), closed_over):
        assert np.asarray(y).item() == -x.item()
    restored = jax.export.deserialize(exported.serialize())
    with pytest.raises(ValueError, match="64"):
        restored.call(x)
    with jax.enable_x64(True):
        assert restored.call(x).item() == -x.item()


def test_an_artifact_for_32_bits_refuses_what_does_not_fit():
    exported = onnxjit.compile(LOOKUP).export(np.int32([1, 2]))
    assert exported.call(np.int64([1, 2]))[1].shape == (2,)
    with pytest.raises(onnxjit.InputError, match="do not fit"):
        exported.call(np.int64([2**40 + 1, 2]))


def test_a_fault_in_exporting_is_not_taken_for_a_fixed_size(monkeypatch):
    def broken(free, probe):
        return {"a": 1}["b"] if free else {}

    monkeypatch.setattr("onnxjit.runtime.exporting._symbols", broken)
    with pytest.raises(KeyError):
        onnxjit.compile(NETWORK).export(X)
