import jax
import numpy as np
import pytest
from scipy import stats

import onnxjit
from onnxjit.lowering.cpu.codegen.isa import host_isa
from tests.helpers import one_node, parse

COUNT = 20_000
# With a seed, these tests cannot fail by chance from one run to the next.
LEAST_P_VALUE = 1e-3


def draw(*arguments, **options):
    model, feeds = one_node(*arguments, **options)
    return onnxjit.compile(model, seed=0)(**feeds)


@pytest.mark.parametrize(("code", "dtype"), [(1, np.float32), (10, np.float16), (11, np.float64)])
@pytest.mark.parametrize(
    ("op", "attrs", "law"),
    [
        ("RandomNormal", {"mean": 1.0, "scale": 3.0}, stats.norm(1, 3)),
        ("RandomUniform", {"low": -1.0, "high": 2.0}, stats.uniform(-1, 3)),
    ],
)
@pytest.mark.thorough
def test_continuous_distributions(op, attrs, law, code, dtype):
    for values in (
        draw(op, shape=[COUNT], dtype=code, **attrs),
        draw(f"{op}Like", np.zeros(COUNT, dtype), **attrs),
    ):
        assert (values.shape, values.dtype) == ((COUNT,), dtype)
        assert stats.kstest(values.astype(float), law.cdf).pvalue > LEAST_P_VALUE
        assert values.max() < law.support()[1]


def test_bernoulli():
    values = draw("Bernoulli", np.tile(np.float32([0, 0.3, 1]), (COUNT, 1)), dtype=7)
    assert values.dtype == np.int64
    assert list(values.sum(0)[::2]) == [0, COUNT]
    assert stats.binomtest(values[:, 1].sum(), COUNT, 0.3).pvalue > LEAST_P_VALUE


def test_multinomial():
    logits = np.float32([[0, -np.inf, np.log(3), -np.inf], [-np.inf, 5, -np.inf, -np.inf]])
    values = draw("Multinomial", logits, sample_size=COUNT)
    assert (values.dtype, set(values[0]), set(values[1])) == (np.int32, {0, 2}, {1})
    assert stats.binomtest((values[0] == 0).sum(), COUNT, 0.25).pvalue > LEAST_P_VALUE


def test_dropout_in_training():
    y, mask = draw("Dropout", np.ones(COUNT, np.float32), np.float32(0.75), True, outputs=2)
    np.testing.assert_array_equal(y, mask * 4)
    assert stats.binomtest(mask.sum(), COUNT, 0.25).pvalue > LEAST_P_VALUE


def calls(attrs="", **options):
    text = f"""g () => (float[4] a, float[4] b) {{
        a = RandomNormal<shape=[4]{attrs}>() b = RandomNormal<shape=[4]{attrs}>() }}"""
    model = onnxjit.compile(parse(text), **options)
    values = np.array([model(), model()])
    assert len(np.unique(values)) == values.size, "each node and each call draws anew"
    return values.tobytes()


def test_seeds_make_the_calls_repeatable():
    assert calls() != calls()
    assert calls(seed=1) == calls(seed=1, optimize=False) != calls(seed=2)
    assert calls(", seed=1.0") == calls(", seed=1.0") != calls(", seed=2.0")


@pytest.mark.parametrize("trips", ["<int64 n = {5}>", ""], ids=["scan", "host"])
def test_each_iteration_draws_anew(trips):
    text = f"""g ({"" if trips else "int64 n"}) => (float[] y) {trips} {{
        y = Loop(n, "") <body = b (int64 i, bool c) => (bool d, float[2] r) {{
            d = Identity(c) r = RandomUniform<shape=[2]>() }}> }}"""
    assert len(np.unique(onnxjit.compile(parse(text), seed=0)(*[5][: not trips]))) == 10


def test_a_trace_does_not_freeze_the_values():
    model, feeds = one_node("RandomNormalLike", np.zeros(2, np.float32))
    with pytest.raises(onnxjit.UnsupportedError, match=r"node 'it'.*same values"):
        jax.jit(onnxjit.compile(model))(*feeds.values())


@pytest.mark.parametrize("trips", [0, 3])
def test_the_kernel_draws_what_jax_does(trips):
    nodes = "y = RandomNormalLike<mean=1.0, scale=3.0>(x)"
    if trips:
        nodes = """y = Loop(n, "") <body = b (int64 i, bool c) => (bool d, float[9000] r) {
            d = Identity(c) r = RandomNormalLike<seed=4.0>(x) }>"""
    proto = parse(f"g (float[9000] x) => (float[] y) {{ {nodes} }}", n=np.int64(trips))
    models = [onnxjit.compile(proto, seed=5, optimize=optimize) for optimize in (True, False)]
    for _ in range(2):
        drawn, expected = (model(np.zeros(9000, np.float32)) for model in models)
        # In the tails, versions of XLA differ by as much from each other.
        np.testing.assert_allclose(drawn, expected, rtol=1e-5, atol=1e-6)
    assert ("noise" in models[0].report().kernels) == (host_isa() is not None)
