"""Weights that kernels read in fewer bits than they multiply in."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import onnxjit
from onnxjit.lowering.cpu.codegen.isa import host_isa
from onnxjit.lowering.cpu.kernels.dots import byte_dot
from onnxjit.lowering.ops.block_products import as_bytes_would_hold
from onnxjit.passes.cpu import halves
from tests.helpers import (
    assert_close,
    codes,
    kernel_plan,
    needs_kernels,
    one_node,
    parse,
    random,
    run,
    run_ort,
)

pytestmark = needs_kernels
X = random(2, 5, 200)


def in_blocks(bits, has_zeros, level, x=X):
    zeros = codes(70, -(-7 * bits // 8)) if has_zeros else None
    operands = x, codes(70, 7, 4 * bits), random(70, 7) / 2**bits / 9, zeros, None, random(70)
    attrs = {"K": 200, "N": 70, "bits": bits, "block_size": 32, "accuracy_level": level}
    return one_node("com.microsoft::MatMulNBits", *operands, stored=range(1, 6), **attrs)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_only_the_lowest_accuracy_level_rounds_the_rows(bits, has_zeros):
    exact, coarse = (in_blocks(bits, has_zeros, level) for level in (0, 4))
    assert kernel_plan(exact[0]) == kernel_plan(coarse[0]) == ["dense[Add]"]
    assert_close(run(*exact), run_ort(*exact))
    dot = byte_dot(host_isa(), is_small=bits < 8)
    rounds = dot.is_in(host_isa()) and not dot.may_overflow and (bits < 8 or not has_zeros)
    rows = np.asarray(as_bytes_would_hold(jnp.asarray(X), 32)) if rounds else X
    assert_close(run(*coarse), run_ort(exact[0], {"in0": rows}))


@pytest.mark.usefixtures("either_cpu")
@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize(("bits", "code", "zero"), [(4, 0, None), (4, 0, 255), (2, 255, 0)])
def test_the_largest_codes_do_not_overflow_a_sum(bits, code, zero, rows):
    zeros = None if zero is None else np.full((20, 1), zero, np.uint8)
    weights = np.full((20, 2, 16 * bits), code, np.uint8), np.ones((20, 2), np.float32), zeros
    attrs = {"K": 256, "N": 20, "bits": bits, "block_size": 128, "stored": (1, 2, 3)}
    operands = np.full((rows, 256), 255, np.float32), *weights
    exact, coarse = (
        one_node("com.microsoft::MatMulNBits", *operands, accuracy_level=level, **attrs)
        for level in (0, 4)
    )
    assert_close(run(*coarse), run(*exact), rtol=0, atol=0)


def test_rounded_rows_are_nearer_than_onnxruntimes():
    exact, coarse = (in_blocks(4, False, level) for level in (0, 4))
    ours, theirs = (np.std(each(*coarse)[0] - run_ort(*exact)[0]) for each in (run, run_ort))
    assert ours < theirs


def test_rounding_the_rows_leaves_the_gradient():
    exact, coarse = (onnxjit.compile(in_blocks(4, True, level)[0]) for level in (0, 4))
    gradients = (np.asarray(jax.grad(lambda x, f=f: f(x).sum())(X)) for f in (exact, coarse))
    assert_close(*([gradient] for gradient in gradients))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_value_spoils_its_own_row(bad):
    x = X.copy()
    x[1, 2, 150] = bad
    (y,) = run(*in_blocks(4, False, 4, x))
    assert (np.isfinite(y) == np.isfinite(x).all(-1, keepdims=True)).all()


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(
    ("attrs", "shape"), [("axis=0, block_size=32", (7, 6)), ("axis=1", (6,)), ("axis=1", ())]
)
def test_a_dequantised_weight_stays_packed(attrs, shape, dtype):
    model = parse(
        f"g (float[2,5,200] x) => (y) {{ k = DequantizeLinear<{attrs}>(w, s, z) y = MatMul(x,k) }}",
        21,
        w=codes(200, 6).astype(dtype),
        s=random(*shape) / np.float32(999),
        z=np.asarray(codes(*shape)).astype(dtype),
    )
    assert kernel_plan(model) == ["dense[]"]
    assert_close(run(model, {"x": X}), run_ort(model, {"x": X}))


@pytest.mark.parametrize(
    ("saved_as", "size"), [(ml_dtypes.bfloat16, 2), (np.float16, 2), (np.float32, 4)]
)
def test_a_large_models_weight_takes_16_bits_if_they_hold_it(saved_as, size, monkeypatch):
    monkeypatch.setattr(halves, "_MOST_BYTES", 100)
    w = random(200, 64).astype(saved_as).astype(np.float32)
    model = onnxjit.compile(parse("g (float[2,5,200] x) => (y) { y = MatMul(x, w) }", w=w))
    assert_close([model(X)], [X @ w], atol=2e-5)
    assert model._target.store.size == w.size * size


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_between_kernels_16_bits_are_held_as_float32_and_still_rounded(half):
    """Nothing here sums, so the results are those of the ordinary rules to the bit."""
    dtype = np.dtype(getattr(ml_dtypes, half, half))
    text = f"""g (float[1,16,24,24] x) => (y, at) {{
        h = Cast<to={TensorProto.DataType.Value(half.upper())}>(x) c = Conv(h, w) a = Mul(c, h)
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a) r = Resize(p, "", scales)
        s = Add(r, c) j = Concat<axis=1>(s, a) y = Div(j, third) at = ArgMax<axis=1>(y) }}"""
    constants = {"scales": np.float32([1, 1, 2, 2]), "third": dtype.type(1 / 3)}
    w = np.diag(random(16)).astype(dtype)[..., None, None]
    proto, feeds = parse(text, 22, w=w, **constants), {"x": random(1, 16, 24, 24) * 90}
    model = onnxjit.compile(proto, device="cpu")
    assert_close(model.run(feeds).values(), run(proto, feeds, optimize=False), rtol=0, atol=0)
    assert {"pool", "resize", "select"} <= model.report().kernels.keys()
