"""The model as part of a JAX program."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import optax
import pytest

import onnxjit
from tests.helpers import assert_close, parse, random, run_ort

WEIGHTS = {
    "w": random(4, 2, 3, 3) / 4,
    "gamma": random(4, seed=1),
    "beta": random(4, seed=2),
    "head": random(3, 4),
}
NETWORK = parse(
    """g (float[n,2,6,6] x) => (float[n,3] y) {
        c = Conv(x, w) b = BatchNormalization(c, gamma, beta, mean, variance) r = Tanh(b)
        p = GlobalAveragePool(r) f = Flatten(p) y = Gemm<transB=1>(f, head) }""",
    mean=random(4, seed=3),
    variance=np.exp(random(4)),
    **WEIGHTS,
)
LOOKUP = parse(
    """g (int64[n] ids) => (rows, best) {
        rows = Gather(table, ids) best = ArgMax<axis=1, keepdims=0>(rows) }""",
    table=random(5, 3),
)
X = random(5, 2, 6, 6)


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def x64(request):
    with jax.enable_x64(request.param):
        yield


def host(*arrays):
    return [np.asarray(array) for array in arrays]


def test_params_are_the_weights_of_the_file():
    params = onnxjit.compile(NETWORK).params
    assert params.keys() == WEIGHTS.keys()
    assert_close(host(*map(params.get, WEIGHTS)), WEIGHTS.values())


def test_jit_vmap_and_scan(x64):
    model, (expected,) = onnxjit.compile(NETWORK), run_ort(NETWORK, {"x": X})
    results = [
        jax.jit(model)(X),
        jax.jit(model.apply)(model.params, X),
        jax.vmap(model)(X[:, None])[:, 0],
        jax.lax.scan(lambda _, x: (None, model(x)[0]), None, X[:, None])[1],
    ]
    assert_close(host(*results), [expected] * 4)


def test_an_ensemble_by_vmap_over_params():
    model = onnxjit.compile(NETWORK)
    heads = np.stack([WEIGHTS["head"], -WEIGHTS["head"]])
    both = jax.vmap(lambda head: model.apply({"head": head}, X))(heads)
    assert_close(host(*both), [model(X), -model(X)])


def test_gradients_pass_through_folded_and_relaid_weights(x64):
    def gradients(model):
        loss = lambda params, x: (model.apply(params, x) ** 2).sum()  # noqa: E731
        return host(*jax.tree.leaves(jax.jit(jax.grad(loss, (0, 1)))(model.params, X)))

    tuned, plain = (gradients(onnxjit.compile(NETWORK, optimize=on)) for on in (True, False))
    assert all(np.abs(gradient).max() > 1e-3 for gradient in plain)
    assert_close(tuned, plain, 1e-4)


def test_jvp_agrees_with_a_difference():
    model, step = onnxjit.compile(NETWORK), random(*X.shape, seed=1)
    _, slope = jax.jvp(model, (X,), (step,))
    assert_close(host(slope), [(model(X + step / 100) - model(X - step / 100)) * 50], atol=1e-3)


def test_int64_inside_whatever_the_caller_has(x64):
    model, ids = onnxjit.compile(LOOKUP), np.array([4, 0, 4])
    assert_close(host(*jax.jit(model)(ids)), run_ort(LOOKUP, {"ids": ids}))
    gradient = jax.jit(jax.grad(lambda p, i: model.apply(p, i)[0].sum()))(model.params, ids)
    assert gradient["table"][:, 0].tolist() == [1, 0, 0, 0, 2]


def test_tuned_weights_are_saved_for_other_runtimes(tmp_path):
    model = onnxjit.compile(NETWORK)
    optimizer, params = optax.sgd(0.1), model.params
    gradient = jax.grad(lambda params: model.apply(params, X).sum())(params)
    params = optax.apply_updates(params, optimizer.update(gradient, optimizer.init(params))[0])
    model.save(tmp_path / "tuned.onnx", params)
    (saved,) = run_ort(onnx.load(tmp_path / "tuned.onnx"), {"x": X})
    assert_close(host(model.apply(params, X)), [saved], 1e-4)
    assert np.abs(saved - model(X)).max() > 0.1


def test_a_weight_that_is_overridable_or_an_output(tmp_path):
    text = "g (float[2] x, float[2] w) => (y, v) { y = Mul(x, w) }"
    model = onnxjit.compile(parse(text, w=random(2), v=random(2)))
    params, expected = {"w": [2, 3], "v": [4, 5]}, [np.float32([2, 3]), np.float32([4, 5])]
    assert_close(host(*model.apply(params, [1, 1])), expected)
    model.save(tmp_path / "m.onnx", params)
    assert_close(onnxjit.compile(tmp_path / "m.onnx")([1, 1]), expected)


@pytest.mark.parametrize(
    ("params", "problem"),
    [({"haed": 0}, "did you mean 'head'"), ({"head": random(4, 3)}, r"f32\[3,4\]"), (X, "a dict")],
)
def test_params_are_checked(params, problem):
    with pytest.raises(onnxjit.InputError, match=problem):
        onnxjit.compile(NETWORK).apply(params, X)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_random_operators_take_their_key_from_rng(make_key):
    model = onnxjit.compile(parse("g (float[n] x) => (y) { [noise] y = RandomNormalLike(x) }"))
    draw = jax.jit(lambda key: model.apply({}, np.zeros(8), rng=key))
    first, again, other = (draw(make_key(seed)) for seed in (0, 0, 1))
    assert (first == again).all()
    assert (first != other).all()
    with pytest.raises(onnxjit.UnsupportedError, match=r"'noise'.*rng="):
        model.apply({}, np.zeros(8))


def test_a_model_with_a_cut_names_the_node_and_the_way_out():
    model = onnxjit.compile(parse("g (float[n] x) => (y) { [find] y = NonZero(x) }"))
    with pytest.raises(onnxjit.UnsupportedError, match=r"'find'.*outputs="):
        jax.jit(model)(jnp.ones(3))


def test_numpy_inputs_inside_a_trace_give_constants():
    model = onnxjit.compile(NETWORK)
    expected = model(X)
    assert_close(host(jax.jit(lambda a: a * model(X))(1.0)), [expected])


@pytest.mark.parametrize("precision", ["tf32", "bfloat16", "float16"])
def test_lower_precisions_keep_the_types_and_stay_near(precision):
    proto = parse("g (float[n,64] x) => (y) { y = MatMul(x, w) }", w=random(64, 32) / 8)
    y = onnxjit.compile(proto, precision=precision)(random(16, 64))
    assert_close([y], run_ort(proto, {"x": random(16, 64)}), 0, 0.03)


def test_an_unknown_precision():
    with pytest.raises(onnxjit.InputError, match="bfloat16"):
        onnxjit.compile(NETWORK, precision="fast")


@pytest.mark.parametrize(
    "nodes",
    [
        *(
            f"y = {op}(x)"
            for op in [
                "Elu",
                "Selu",
                "Celu",
                "Softplus",
                "Mish",
                "Gelu",
                "Sigmoid",
                "Swish",
                "Softmax",
                "LogSoftmax",
            ]
        ),
        'y = Gelu<approximate="tanh">(x)',
        "y = ReduceL2(x, last)",
        "y = ReduceLogSumExp(x, last)",
        "y = LpNormalization(x)",
        "y = LpPool<kernel_shape=[1,2]>(x)",
        "y = Attention(x, x, x, nothing)",
    ],
)
def test_no_nan_from_a_branch_that_is_not_taken(nodes):
    constants = {"last": np.int64([-1]), "nothing": np.zeros((2, 2), bool)}
    model = onnxjit.compile(parse(f"g (float[1,1,2,3] x) => (y) {{ {nodes} }}", 24, **constants))
    x = np.float32([[[[-1e4, 0, 1e4], [0, 0, 0]]]])
    assert np.isfinite(jax.grad(lambda x: model(x).sum())(x)).all()


@pytest.mark.parametrize(
    "op",
    [
        "Erf",
        "Gelu",
        "Sigmoid",
        "Softplus",
        "Mish",
        "Tanh",
        "Asinh",
        "Atan",
        "Sinh",
        "Tan",
        "Round",
        "Sign",
        "Softmax",
        "Det",
    ],
)
def test_float64_inside_a_trace_with_x64_off(op):
    proto = parse(f"g (float[3,3] x) => (y) {{ d = Cast<to=11>(x) y = {op}(d) }}", 22)
    model = onnxjit.compile(proto)
    assert_close(host(jax.jit(model)(random(3, 3))), [model(random(3, 3))], 1e-12, 1e-12)


def test_donating_the_params_leaves_the_model_whole():
    model = onnxjit.compile(NETWORK)
    expected = model(X)
    jax.jit(lambda params: jax.tree.map(jnp.negative, params), donate_argnums=0)(model.params)
    assert_close(
        [model(X), *host(model.apply(model.params, X), model.apply({}, X))], [expected] * 3
    )


def test_the_callers_stricter_settings_do_not_reach_the_rules():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.disable_jit():
        assert_close([onnxjit.compile(NETWORK)(X)], run_ort(NETWORK, {"x": X}))
