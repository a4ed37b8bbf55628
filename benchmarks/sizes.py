"""Inputs whose size changes on every call, beside ONNX Runtime: `python -m benchmarks.sizes`."""

import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import onnxjit
from onnxjit.tools.comparison import Tolerance

from . import networks, runtimes
from .runtimes import header, row
from .workloads import Feeds, Runner, Task, decode, listen, phonemes, tokens


def each_of(calls: Sequence[Feeds]) -> Task:
    return lambda run: [output for feeds in calls for output in run(feeds)]


def measure(name: str, proto: onnx.ModelProto, task: Task, tolerance: float) -> bool:
    """Whether the results agree. A first pass counts from the file, for both runtimes."""

    def timed(start: Callable[[], Runner]) -> tuple[float, list[Any], Runner]:
        began = time.perf_counter()
        outputs = task(run := start())
        return time.perf_counter() - began, outputs, run

    with tempfile.TemporaryDirectory() as folder:
        onnx.save(proto, path := Path(folder, "model.onnx"))
        del proto
        model = cache(partial(onnxjit.compile, path, device="cpu"))
        peer_first, expected, theirs = timed(lambda: runtimes.onnxruntime(path))
        first, actual, ours = timed(lambda: runtimes.runner(model()))
    error = Tolerance().compare(actual, expected).share
    del actual, expected
    second, peer = (timed(lambda run=run: run)[0] for run in (ours, theirs))
    ratios = f"{first / peer_first:.2f}", f"{second / peer:.2f}"
    row(name, model().report().compilations, f"{peer:.2f}", *ratios, f"{error:.0e}")
    return error <= tolerance


def lengths(rng: np.random.Generator) -> Task:
    return each_of([tokens(1, n) for n in rng.permutation(256)[:200] + 1])


def requests(rng: np.random.Generator) -> Task:
    """Each has up to 32 texts of up to 256 tokens, padded to the longest."""

    def request(counts: Any) -> Feeds:
        mask = (np.arange(counts.max()) < counts[:, None]).astype(np.int64)
        ids = rng.integers(1000, 30000, mask.shape) * mask
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}

    return each_of([request(rng.integers(8, 257, batch)) for batch in rng.integers(1, 33, 100)])


def sentences(rng: np.random.Generator) -> Task:
    return each_of([phonemes(count) for count in rng.permutation(100)[:30] + 10])


def resolutions(rng: np.random.Generator) -> Task:
    sizes = rng.integers(8, 33, (20, 2)) * 14
    return each_of([{"image": rng.standard_normal((1, 3, *size), np.float32)} for size in sizes])


def recordings(rng: np.random.Generator) -> Task:
    """Of one to five seconds."""
    counts = rng.integers(16000, 80000, 20)
    return each_of([{"sound": rng.standard_normal((1, n)).astype(np.float16)} for n in counts])


# The network, its calls, and the tolerance.
SERIES: dict[str, tuple[Callable[[], onnx.ModelProto], Callable[[Any], Task], float]] = {
    "minilm": (networks.minilm, lengths, 1e-4),
    "cross_encoder": (partial(networks.exported, "cross_encoder"), requests, 1e-4),
    "piper": (networks.piper, sentences, 2e-3),
    "dinov2": (partial(networks.exported, "dinov2"), resolutions, 1e-4),
    "wav2vec2": (partial(networks.exported, "wav2vec2"), recordings, 2e-2),
    "distilgpt2": (partial(networks.exported, "distilgpt2"), lambda _: decode, 1e-4),
    "silero": (partial(networks.case, "silero-vad/default_16k"), lambda _: listen, 1e-4),
}

if __name__ == "__main__":
    header("workload", "compilations", "ONNX Runtime, s", "first pass", "second pass", "error")
    differing = []
    for name in sys.argv[1:] or SERIES:
        network, series, tolerance = SERIES[name]
        if not measure(name, network(), series(np.random.default_rng(0)), tolerance):
            differing.append(name)
    if differing:
        raise SystemExit(f"beyond the tolerance: {', '.join(differing)}")
