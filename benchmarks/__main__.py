"""Check each workload against onnxruntime, then time the two side by side."""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import jax
import numpy as np
import onnx
import onnxruntime

import onnxjit

from .workloads import WORKLOADS, Workload

TOLERANCE = 1e-4
CALLS_PER_TURN = 5
# Long enough for the idle threads of the other runtime to stop spinning.
PAUSE_SECONDS = 0.1


def thread_count() -> int:
    """XLA uses every core that the process may run on, so onnxruntime gets as many."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def interleaved_medians(calls: Sequence[Callable[[], Any]], turns: int) -> list[float]:
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(turns):
        for call, record in zip(calls, times, strict=True):
            time.sleep(PAUSE_SECONDS)
            call()
            for _ in range(CALLS_PER_TURN):
                start = time.perf_counter()
                call()
                record.append(time.perf_counter() - start)
    return [statistics.median(record) for record in times]


def measure(name: str, workload: Workload, path: Path, turns: int) -> str:
    onnx.save(workload.network(), path)
    feeds = workload.feeds
    start = time.perf_counter()
    model = onnxjit.compile(path, device="cpu")
    ours = model.run(feeds).values()
    first = time.perf_counter() - start

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    pairs = zip(ours, session.run(None, feeds), strict=True)
    error = np.max([np.abs(got - want).max() / np.abs(want).max() for got, want in pairs])
    if not error <= TOLERANCE:
        raise SystemExit(f"{name}: differs from onnxruntime by {error:.1e} of the largest output")

    calls = [lambda: model.run(feeds), lambda: session.run(None, feeds)]
    own, peer = interleaved_medians(calls, turns)
    cells = (f"{own * 1e3:.2f}", f"{peer * 1e3:.2f}", f"{own / peer:.2f}", f"{first:.2f}")
    return f"| {name} | {' | '.join(cells)} | {error:.0e} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--turns", type=int, default=20, help="how often each runtime has a turn")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - WORKLOADS.keys():
        parser.error(f"there is no workload {min(unknown)!r}")

    print(f"jax {jax.__version__}, onnxruntime {onnxruntime.__version__}, {thread_count()} threads")
    print("\n| workload | onnxjit, ms | onnxruntime, ms | ratio | file to result, s | error |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.names or WORKLOADS:
            row = measure(name, WORKLOADS[name], Path(folder, f"{name}.onnx"), arguments.turns)
            print(row, flush=True)


if __name__ == "__main__":
    main()
