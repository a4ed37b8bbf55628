"""Each kernel against its ordinary rule."""

import jax
import numpy as np
import pytest

from onnxjit.lowering.cpu.call import call_kernel
from onnxjit.lowering.cpu.codegen.isa import runnable
from tests.kernels.calling import assert_follows_rule, prepared
from tests.kernels.drawing import KINDS, Draw

every_kind = pytest.mark.parametrize("kind", KINDS)
every_isa = pytest.mark.parametrize(
    "isa",
    [
        pytest.param(isa, marks=[pytest.mark.thorough] * (isa != runnable()[0]))
        for isa in runnable()
    ],
    ids=str,
)


@every_isa
@every_kind
def test_odd_sizes_and_values_between_guard_pages(kind, isa, request):
    count = request.config.getoption("--kernels")
    for seed in range(count if isa == runnable()[0] else -(-count // 2)):
        draw = Draw(isa, [KINDS.index(kind), isa.lanes, seed])
        kernel, operands = draw.case(kind)
        finite = list(operands())
        spoilt, index = finite.copy(), draw.size(max(kernel.data_operands, 1)) - 1
        if finite[index].dtype.kind not in "iu":
            spoilt[index] = draw.spoil(finite[index])
        for arrays, threads, at_end in ((finite, 1, False), (finite, 5, True), (spoilt, 2, True)):
            assert_follows_rule(prepared(kernel, arrays, threads, at_end)(), kernel, arrays)


@every_isa
@pytest.mark.parametrize("kind", sorted({*KINDS} - {"extremes", "normal_noise"}))
def test_empty_tensors(kind, isa):
    kernel, operands = next(
        case for seed in range(9) if (case := Draw(isa, seed).case(kind))[0].data_operands
    )
    arrays = operands()
    shape, dtype = kernel.result(arrays)
    weights = range(kernel.data_operands, len(kernel.dtypes))
    empty = [x if index in weights else x[:0] for index, x in enumerate(arrays)]
    with jax.enable_x64(dtype == np.int64):
        result = jax.jit(lambda *given: call_kernel(*given, kernel=kernel))(*empty)
    assert (result.shape, result.dtype) == ((0, *shape[1:]), dtype)


@every_isa
@pytest.mark.parametrize("kind", sorted({*KINDS} - {"norm", "softmax", "elementwise"}))
def test_operands_that_do_not_fit_never_reach_the_code(kind, isa):
    kernel, operands = getattr(Draw(isa, 0), kind)()
    first, *others = operands()
    for wrong in (first[(0, 0)[: first.ndim]], first.astype(np.float64)):
        with pytest.raises(ValueError, match="do not fit"):
            kernel.result([wrong, *others])


@every_isa
@pytest.mark.parametrize("marker", [-3.4e38, 1e30, -32768, np.nan, np.inf])
def test_winograd_keeps_a_no_data_marker_to_its_windows(isa, marker):
    for seed in range(3):
        kernel, operands = Draw(isa, seed).winograd()
        x, *weights = operands()
        x = np.random.default_rng(seed).standard_normal((1, 13, 14, x.shape[-1]), np.float32)
        marked = x.copy()
        marked[0, [0, 5, 12], [13, 6, 3], 0] = marker
        clean, got = (prepared(kernel, [image, *weights], 2)() for image in (x, marked))
        untouched = (
            np.asarray(kernel.rule(np.where(marked == x, 0, np.float32("nan")), *weights)) == 0
        )
        np.testing.assert_allclose(got[untouched], clean[untouched], rtol=0, atol=3e-5)
