"""Inputs whose size changes on every call, beside ONNX Runtime: `python -m benchmarks.sizes`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

import onnxjit

from . import networks, runtimes
from .runtimes import header, row
from .workloads import Feeds, Task, decode, listen, phonemes, tokens


def each_of(calls: Sequence[Feeds]) -> Task:
    return lambda run: [output for feeds in calls for output in run(feeds)]


def measure(name: str, proto: onnx.ModelProto, task: Task, tolerance: float = 1e-4) -> None:
    model = onnxjit.compile(proto, device="cpu")
    ours, theirs = runtimes.runner(model), runtimes.onnxruntime(proto)

    def timed(run: Any) -> tuple[float, list[Any]]:
        start, outputs = time.perf_counter(), task(run)
        return time.perf_counter() - start, outputs

    (first, actual), (_, expected) = timed(ours), timed(theirs)
    error = runtimes.checked_error(name, actual, expected, tolerance)
    del actual, expected
    second, peer = timed(ours)[0], timed(theirs)[0]
    report = model.report()
    ratios = (f"{seconds / peer:.2f}" for seconds in (first, second))
    row(name, len(report.segments), report.compilations, f"{peer:.2f}", *ratios, f"{error:.0e}")


def main() -> None:
    rng = np.random.default_rng(0)
    passes = "first pass", "second pass"
    header("workload", "segments", "compilations", "ONNX Runtime, s", *passes, "error")
    lengths = rng.permutation(256)[:200] + 1
    measure("MiniLM, 200 lengths", networks.minilm(), each_of([tokens(1, n) for n in lengths]))
    measure("distilgpt2, 128 tokens", networks.exported("distilgpt2"), decode)
    sentences = [phonemes(count) for count in rng.permutation(100)[:30] + 10]
    measure("Piper, 30 sentences", networks.piper(), each_of(sentences), tolerance=2e-3)
    measure("Silero VAD, 1,000 frames", networks.case("silero-vad/default_16k"), listen)


if __name__ == "__main__":
    main()
