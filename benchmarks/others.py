"""Further networks beside ONNX Runtime: `python -m benchmarks.others`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator

import onnx

import onnxjit
from onnxjit.tools.samples import seeded_feeds
from onnxjit.tools.tensor_files import read_data_set

from . import classics, networks, runtimes
from .runtimes import header, row
from .workloads import Feeds, images, once

_LIGHT = "bvlc_alexnet densenet121 inception_v1 inception_v2 shufflenet squeezenet zfnet512"
_SHORTEST_SECONDS = 1e-3


def models() -> Iterator[tuple[str, onnx.ModelProto, Feeds]]:
    for name in networks.trained_cases():
        graph = onnxjit.load(proto := networks.case(name))
        data = networks.CASE_FOLDER / name / "test_data_set_0"
        yield name, proto, read_data_set(data, "input", [*graph.inputs, *graph.defaults])
    for name in (*_LIGHT.split(), "tiny_yolov2", "arcface", "emotion_ferplus"):
        proto = networks.light(name) if name in _LIGHT else getattr(classics, name)()
        yield name, proto, seeded_feeds(onnxjit.load(proto).inputs, {}, other_size=224)
    for network in (networks.resnet50, networks.mobilenet_v2):
        proto = networks.quantized(network(), images(1), "QOperator")
        yield f"quantised {network.__name__}", proto, images(1)


def main() -> None:
    header("network", "onnxjit, ms", "ONNX Runtime, ms", "ratio")
    ratios = []
    for name, proto, feeds in models():
        theirs, task = runtimes.onnxruntime(proto), once(feeds)
        expected, start = task(theirs), time.perf_counter()
        task(theirs)
        if time.perf_counter() - start > _SHORTEST_SECONDS:
            ours = runtimes.runner(onnxjit.compile(proto, device="cpu"))
            runtimes.checked_error(name, task(ours), expected, 1e-3)
            own, peer = runtimes.medians(task, [ours, theirs], 1)
            ratios.append(own / peer)
            row(name, f"{own * 1e3:.3g}", f"{peer * 1e3:.3g}", f"{own / peer:.2f}")
    print(f"\ngeometric mean: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
