"""The primitive: a kernel on one CPU, and the ordinary rule under everything else."""

import sys
from functools import partial

import jax
import numpy as np
import pytest

import onnxjit
from onnxjit.lowering.cpu.call import call_kernel
from onnxjit.lowering.cpu.codegen import isa
from tests.helpers import assert_close, needs_kernels, parse, random
from tests.kernels.drawing import KINDS, Draw

pytestmark = needs_kernels
# No transformation sees the others, which only buckets and direct calls have.
TRANSFORMED = [
    pytest.param(kind, marks=[pytest.mark.thorough] * (index >= 6))
    for index, kind in enumerate(KINDS)
    if kind not in ("lookup", "extremes", "samplewise", "normal_noise")
    # `drawn` wants small operands, with floats first.
    if kind not in ("deep_product", "regions")
]
LAYER = parse("g (float[n,8] x) => (y) { m = MatMul(x, w) y = Softmax(m) }", w=random(8, 5))


def drawn(kind):
    """The call, the ordinary rule, and small operands."""
    draws = (Draw(isa.host_isa(), [KINDS.index(kind), seed]).case(kind) for seed in range(99))
    cases = ((kernel, operands()) for kernel, operands in draws)
    kernel, arrays = next(
        (kernel, arrays)
        for kernel, arrays in cases
        if arrays[0].dtype == np.float32 and kernel.data_operands
        if all(x.size < 20_000 and not (x.dtype.kind == "f" and (x < -9).any()) for x in arrays)
        if kernel.epilogue.steps or not kernel.takes_epilogue
    )
    return partial(call_kernel, kernel=kernel), kernel.ordinary, list(map(np.nan_to_num, arrays))


def has_kernel(lowered):
    return "custom_call @onnxjit_" in lowered.as_text()


@pytest.mark.parametrize("kind", TRANSFORMED)
def test_vmap_folds_its_axis_into_the_rows(kind):
    call, ordinary, (x, *others) = drawn(kind)
    axes, stacked = (1, *[None] * len(others)), np.stack([x, -x, 2 * x], 1)
    mapped = jax.jit(jax.vmap(call, axes))
    assert has_kernel(mapped.lower(stacked, *others))
    assert_close(
        [mapped(stacked, *others)], [jax.vmap(ordinary, axes)(stacked, *others)], atol=1e-4
    )


@pytest.mark.parametrize("kind", ["dense", "depthwise", "matmul", "attention", "norm"])
@pytest.mark.thorough
def test_vmap_over_any_one_operand(kind):
    call, ordinary, arrays = drawn(kind)
    for index, x in enumerate(arrays):
        axes = tuple(0 if other == index else None for other in range(len(arrays)))
        given = *arrays[:index], np.stack([x, -x]), *arrays[index + 1 :]
        results = [jax.jit(jax.vmap(function, axes))(*given) for function in (call, ordinary)]
        assert_close(results[:1], results[1:], atol=1e-4)


@pytest.mark.parametrize("kind", TRANSFORMED)
def test_gradients_and_other_platforms_get_the_rule(kind):
    call, ordinary, arrays = drawn(kind)
    got, wanted = (
        jax.jit(
            jax.grad(lambda given, f=f: (f(*given) ** 2).sum(dtype=np.float32), allow_int=True)
        )(arrays)
        for f in (call, ordinary)
    )
    assert_close(*([y for y in each if y.dtype != jax.dtypes.float0] for each in (got, wanted)))
    traced = jax.jit(call).trace(*arrays)
    assert has_kernel(traced.lower(lowering_platforms=("cpu",)))
    for platform in ("cuda", "tpu"):
        assert not has_kernel(traced.lower(lowering_platforms=(platform,)))


def test_products_stay_exact_on_other_platforms():
    traced = jax.jit(onnxjit.compile(LAYER, device="cpu")).trace(random(3, 8))
    assert "HIGHEST" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_a_linear_model_is_transposed():
    w, y = random(8, 5), random(3, 5)
    model = onnxjit.compile(parse("g (float[3,8] x) => (y) { y = MatMul(x, w) }", w=w))
    assert_close(jax.linear_transpose(model, random(3, 8))(y), [y @ w.T])


def test_no_export_calls_a_kernel():
    model, x = onnxjit.compile(LAYER, device="cpu"), random(3, 8)
    for exported in (model.export(x, platforms="cpu"), jax.export.export(jax.jit(model))(x)):
        assert "custom_call @onnxjit_" not in exported.mlir_module()
        assert_close([exported.call(x)], [model(x)])


def test_the_callers_jit_and_apply_run_kernels():
    model, x = onnxjit.compile(LAYER, device="cpu"), random(3, 8)
    assert has_kernel(jax.jit(model).lower(x))
    assert has_kernel(jax.jit(model.apply).lower(model.params, x))


def test_the_report_counts_those_of_the_last_call():
    model = onnxjit.compile(LAYER, device="cpu")
    assert model.report().kernels == {}
    model(random(3, 8))
    assert model.report().kernels == {"dense": 1, "softmax": 1}
    assert "kernels: 1 dense, 1 softmax" in str(model.report())
    model(random(0, 8))
    assert model.report().kernels == {}


def test_without_llvmlite_the_rules_run_and_the_report_says_so(monkeypatch):
    x, expected = random(3, 8), onnxjit.compile(LAYER)(random(3, 8))
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    monkeypatch.setattr(isa, "runnable", getattr(isa.runnable, "__wrapped__", tuple))
    model = onnxjit.compile(LAYER, device="cpu")
    assert_close([model(x)], [expected])
    assert model.report().kernels == {}
    assert "need llvmlite" in str(model.report())
