import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnxjit
from tests.helpers import assert_close, parse, random, run_ort

W = random(3, 40)
LINEAR = parse("g (float[n,3] x) => (float[n,40] y) { y = MatMul(x, w) }", w=W)
PAIR = parse("""g (float[n] a, float[n] "b:0") => (float[n] z, float[n] y) {
    z = Sub(a, "b:0") y = Add(a, "b:0") }""")


def echo(type):
    return onnxjit.compile(parse(f"g ({type}[n] x) => ({type}[n] y) {{ y = Identity(x) }}"))


def test_by_position_keyword_or_dict():
    model, expected = onnxjit.compile(PAIR), np.float32([[2], [4]])
    assert [value.name for value in model.inputs] == ["a", "b:0"]
    assert isinstance(model([3], [1]), tuple)
    assert_close(model([3], [1]), expected)
    assert_close(model([3], **{"b:0": [1]}), expected)
    named = model.run({"b:0": [1], "a": [3]})
    assert list(named) == ["z", "y"]
    assert_close(named.values(), expected)


def test_outputs_are_writable_and_alias_nothing():
    model = onnxjit.compile(
        parse(
            "g (float[64] x) => (float[64] x, float[64] w, float[64] y) { y = Identity(x) }",
            w=random(64, seed=1),
        )
    )
    x = random(64)
    for output in model(x):
        assert type(output) is np.ndarray
        output[:] = 0
    assert_close(model(x), [random(64), random(64, seed=1), random(64)])


def test_jax_arrays_in_give_jax_arrays_out():
    y = onnxjit.compile(LINEAR)(jnp.asarray(random(2, 3)))
    assert isinstance(y, jax.Array)
    assert_close([np.asarray(y)], [random(2, 3) @ W])


def test_under_the_callers_transformations():
    model, x = onnxjit.compile(LINEAR), random(2, 3)
    results = [
        jax.jit(model)(x),
        jax.vmap(model)(x[:, None])[:, 0],
        jax.jit(lambda: model(x))(),
        jax.grad(lambda x: model(x).sum())(x),
    ]
    assert_close(map(np.asarray, results), [x @ W] * 3 + [np.tile(W.sum(1), (2, 1))])


@pytest.mark.parametrize(
    ("type", "given", "expected"),
    [
        ("float", np.float64([0.5]), np.float32([0.5])),
        ("float", [1, 2], np.float32([1, 2])),
        ("float", np.array([1, 2], ">f4"), np.float32([1, 2])),
        ("float", np.float32([1, 2, 3])[::-2], np.float32([3, 1])),
        ("float16", [0.5], np.float16([0.5])),
        ("double", [0.1], np.float64([0.1])),
        ("int64", np.int32([7]), np.int64([7])),
        ("int64", [], np.int64([])),
        ("int32", np.int64([-(2**31)]), np.int32([-(2**31)])),
        ("bool", [True], np.array([True])),
    ],
)
def test_expected_conversions(type, given, expected):
    assert_close([echo(type)(given)], [expected], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("type", "given", "message"),
    [
        ("int64", [1.5], r"'x' must be i64\[n\], but is f64\[1\]"),
        ("int32", np.int64([2**31]), "do not fit"),
        ("uint8", [-1], "do not fit"),
        ("float", np.uint8([1]), r"but is u8\[1\]"),
        ("float16", np.float32([1e6]), r"but is f32\[1\]"),
        ("bool", [1], r"but is i64\[1\]"),
        ("float", ["a"], "but is an array that holds"),
        ("float", None, "'x' must be f32"),
        ("float", [[1], [2, 3]], "'x' must be f32"),
        ("float", np.float32([[1]]), r"must be f32\[n\], but is f32\[1,1\]"),
    ],
)
def test_refused_arguments(type, given, message):
    with pytest.raises(onnxjit.InputError, match=message):
        echo(type)(given)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ([[1]], {}, r"missing input b:0: f32\[n\]"),
        ([[1]] * 3, {}, "3 arguments for 2 inputs"),
        ([[1]], {"a": [1]}, "both by position and by name"),
        ([[1]], {"b:1": [1]}, "no input 'b:1'; did you mean 'b:0'"),
        ([[1, 2, 3], [1, 2]], {}, "n is 3 in input 'a'"),
    ],
)
def test_refused_calls(args, kwargs, message):
    with pytest.raises(onnxjit.InputError, match=message):
        onnxjit.compile(PAIR)(*args, **kwargs)


def test_one_compilation_per_signature_from_any_number_of_threads():
    model = onnxjit.compile(LINEAR, bucketing=False)
    assert model.report().compilations == 0
    inputs = [random(1 + index % 3, 3) for index in range(24)]
    with ThreadPoolExecutor(6) as pool:
        assert_close(pool.map(model, inputs), [x @ W for x in inputs])
    assert model.report().compilations == 3
    assert "compilations: 3" in str(model.report())


def test_weights_are_arguments_with_one_copy_for_all_signatures():
    model = parse("g (float[n,3] x) => (float[] y) { y = Gemm<transB=1>(x, w) }", w=random(4096, 3))
    compiled, before = onnxjit.compile(model), jax.live_arrays()
    for batch in (1, 2, 3):
        compiled(random(batch, 3))
    new = [array for array in jax.live_arrays() if not any(array is old for old in before)]
    assert len({array.unsafe_buffer_pointer() for array in new if array.size == 4096 * 3}) == 1
    inner = jax.make_jaxpr(compiled)(random(1, 3)).eqns[-1].params["jaxpr"]
    assert not inner.consts
    assert 4096 * 3 in [aval.size for aval in inner.in_avals]


def test_global_jax_state_is_left_alone():
    script = """if True:
        import os, jax, numpy, onnx
        before = dict(jax.config.values), dict(os.environ)
        import onnxjit
        text = '<ir_version: 8, opset_import: ["": 18]> g (int64 x) => (int64 y) { y = Neg(x) }'
        assert onnxjit.compile(onnx.parser.parse_model(text))(2**40) == -(2**40)
        assert (dict(jax.config.values), dict(os.environ)) == before
        assert jax.numpy.arange(2).dtype == numpy.int32
    """
    subprocess.run([sys.executable, "-c", script], check=True)


# With one size for `n`, both the Expand and the Slice would be removed.
TWO_SIZES = parse(
    """g (float[n] a, float[n] b) => (y, z, sum) {
        s = Shape(b) y = Slice(a, zero, s) e = Slice(b, zero, one) z = Expand(e, s)
        sum = Add(y, b) }""",
    zero=[0],
    one=[1],
)


def test_one_name_may_stand_for_two_sizes():
    model = onnxjit.compile(TWO_SIZES)
    for sizes in [(3, 3), (5, 2), (5, 2), (1, 4), (3, 3), (7, 3)]:
        feeds = {"a": random(sizes[0]), "b": random(sizes[1], seed=1)}
        expected = run_ort(TWO_SIZES, feeds)
        assert_close(model.run(feeds).values(), expected)
        for function in (jax.jit(model), model.export(**feeds).call):
            assert_close(map(np.asarray, function(*feeds.values())), expected)


@pytest.mark.parametrize(
    ("source", "sizes"), [(TWO_SIZES, (2, 3)), (onnxjit.optimize(onnxjit.load(TWO_SIZES)), (5, 2))]
)
def test_two_sizes_are_refused_if_the_graph_needs_them_equal(source, sizes):
    with pytest.raises(onnxjit.InputError, match=f"and n is {sizes[0]} in input 'a'"):
        onnxjit.compile(source)(*map(random, sizes))


class Capsule:
    """Offers DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(
    ("type", "array"),
    [
        ("float", np.arange(12, dtype=np.float32)[::2]),
        ("int64", np.array([2**40, -1])),
        ("bfloat16", jax.numpy.arange(3, dtype=jax.numpy.bfloat16)),
    ],
)
def test_a_dlpack_array_is_an_input(type, array):
    y = onnxjit.compile(parse(f"g ({type}[n] x) => (y) {{ y = Neg(x) }}"))(Capsule(array))
    assert isinstance(y, np.ndarray)
    assert (y.dtype, y.tolist()) == (array.dtype, (-array).tolist())
