"""The kernels' threads. How fast they are is for `benchmarks.threads` to say."""

import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnxjit
from onnxjit.lowering.cpu import call, pool
from onnxjit.lowering.cpu.codegen.isa import host_isa
from onnxjit.lowering.cpu.kernels.softmax import Softmax
from tests.helpers import assert_close, needs_kernels, parse, random
from tests.kernels.calling import prepared

pytestmark = needs_kernels
W = random(256, 256) / 16
MODEL = parse("g (float[n,256] x) => (y) { m = MatMul(x, w) t = Tanh(m) y = MatMul(t, w) }", w=W)


def test_callers_that_come_together_or_find_the_workers_asleep():
    def caller(seed):
        x = random(40 + seed, 300, seed=seed)
        expected = prepared(kernel, [x], 1)().copy()
        run = prepared(kernel, [x], 2 + seed % 4)
        for turn in range(1500):
            result = run()
            assert (result == expected).all()
            result[...] = 0
            time.sleep(0.002 * (turn % 100 == 0))

    kernel = Softmax(isa=host_isa())
    with ThreadPoolExecutor(8) as callers:
        list(callers.map(caller, range(8)))


def test_eight_threads_share_a_model():
    model, inputs = onnxjit.compile(MODEL), [random(3000, 256, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(8) as callers:
        results = list(callers.map(model, inputs * 4))
    assert_close(results, [np.tanh(x @ W) @ W for x in inputs] * 4)


@pytest.mark.parametrize(
    ("threads", "rows", "used"), [(None, 99, 4), (2, 99, 2), (9, 99, 4), (1, 99, 1)]
)
def test_threads_caps_the_pool(threads, rows, used, monkeypatch):
    monkeypatch.setattr(call, "usable_cores", lambda: 4)
    model, code = onnxjit.compile(MODEL, device="cpu", threads=threads), []
    model.watch(lambda traced, _: code.append(traced.lower().as_text()))
    assert_close([model(x := random(rows, 256))], [np.tanh(x @ W) @ W])
    assert re.findall(r"tensor<(\d+)x\d+xui8>", code[0]) == [str(used)] * 2


def test_a_small_kernel_stays_in_the_callers_thread():
    model, code = (
        onnxjit.compile(parse("g (float[2,9] x) => (y) { y = Softmax(x) }"), device="cpu"),
        [],
    )
    model.watch(lambda traced, _: code.append(traced.lower().as_text()))
    model(random(2, 9))
    assert re.findall(r"tensor<(\d+)x\d+xui8>", code[0]) == ["1"]


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2"])
def test_threads_must_be_a_count(threads):
    with pytest.raises(onnxjit.InputError, match="threads"):
        onnxjit.compile(MODEL, threads=threads)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu.max": "max 100000\n"}, pool.MOST_THREADS),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, pool.MOST_THREADS),
        ({}, pool.MOST_THREADS),
    ],
)
def test_a_containers_quota(files, cores, tmp_path):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert pool._quota(tmp_path) == cores


FORKING = """if True:
    import os, numpy
    from onnxjit.lowering.cpu.codegen.isa import host_isa
    from onnxjit.lowering.cpu.kernels.softmax import Softmax
    from tests.kernels.calling import prepared
    x, kernel = numpy.zeros((999, 64), "f"), Softmax(isa=host_isa())
    (run := prepared(kernel, [x], 3))()
    if child := os.fork():
        raise SystemExit(os.waitpid(child, 0)[1])
    os._exit(int((run() != 1 / 64).any() or (prepared(kernel, [x], 3)() != 1 / 64).any()))"""


def test_the_pool_survives_a_fork_and_lets_the_process_end(request):
    subprocess.run(
        [sys.executable, "-c", FORKING], cwd=request.config.rootpath, check=True, timeout=120
    )
