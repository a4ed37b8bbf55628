import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.thorough


def start(*arguments, **variables):
    return subprocess.Popen(
        [sys.executable, "-m", "tests.runtime.sharded", *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | variables,
        stdout=subprocess.PIPE,
        text=True,
    )


def finish(*processes):
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return outputs


def test_four_devices():
    pytest.importorskip("onnxruntime")
    finish(start("one_process"))


def test_two_processes_joined_over_loopback():
    pytest.importorskip("onnxruntime")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    finish(*(start("two_processes", port, index) for index in range(2)))


def cache_counts(folder, seed):
    """XLA's hits and misses, and the modules that LLVM compiles."""
    (output,) = finish(start("cached", folder, PYTHONHASHSEED=seed))
    return [*map(int, output.split())]


@pytest.mark.usefixtures("cpu_with_kernels")
def test_a_second_process_finds_everything_in_the_compilation_cache(tmp_path):
    _, compiled, modules = cache_counts(tmp_path, "1")
    assert compiled >= 2
    files, entries = sorted(tmp_path.iterdir()), sorted(tmp_path.glob("onnxjit-*"))
    assert len(entries) >= 2
    assert cache_counts(tmp_path, "2") == [compiled, 0, modules - len(entries)]
    assert sorted(tmp_path.iterdir()) == files
    for index, entry in enumerate(entries):
        data = entry.read_bytes()
        entry.write_bytes([data[:99], data[:99] + bytes(8) + data[107:], b""][index % 3])
    assert cache_counts(tmp_path, "3") == [compiled, 0, modules]
