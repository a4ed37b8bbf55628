"""Operators at the ends of real networks, each by itself: `python -m benchmarks.operators`."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import onnxjit

from .runtimes import checked_error, header, medians, onnxruntime, row, runner
from .workloads import once

_RNG = np.random.default_rng(0)
_STORED = {
    "one": np.int64(1),
    "k16": np.int64([16]),
    "k300": np.int64([300]),
    "all": np.int64([5000]),
    "last": np.int64([-1]),
    "rows": _RNG.integers(0, 1000, 500),
    "fourfold": np.float32([1, 1, 4, 4]),
    "small": np.int64([1, 3, 224, 224]),
    "basis": _RNG.standard_normal((514, 1, 512), np.float32),
    "taps": _RNG.standard_normal((64, 1, 4, 4), np.float32),
}
# Each has its node, and the shape of `x`.
_CASES = {
    "ArgMax of a text line": ("y = ArgMax<axis=-1>(x)", (8, 80, 6625)),
    "ArgMax of a segmentation": ("y = ArgMax<axis=1>(x)", (1, 21, 512, 512)),
    "TopK of neighbours": ("y, at = TopK(x, k16)", (1024, 1024)),
    "TopK of detections": ("y, at = TopK(x, k300)", (1, 24000)),
    "TopK as a sort": ("y, at = TopK(x, all)", (4, 5000)),
    "CumSum": ("y = CumSum(x, one)", (4, 1024, 256)),
    "Gather of tokens": ("y = Gather<axis=1>(x, rows)", (8, 1000, 256)),
    "norms of points": ("y = ReduceL2(x, last)", (300000, 3)),
    "Resize of logits": ('y = Resize<mode="linear">(x, "", fourfold)', (1, 21, 128, 128)),
    "Resize of a photo": (
        'y = Resize<mode="linear", antialias=1>(x, "", "", small)',
        (1, 3, 720, 1280),
    ),
    "MaxPool of a heat map": (
        "y = MaxPool<kernel_shape=[9,9], pads=[4,4,4,4]>(x)",
        (1, 1, 480, 640),
    ),
    "an inverse STFT": ("y = ConvTranspose<strides=[128]>(x, basis)", (1, 514, 500)),
    "depthwise upsampling": (
        "y = ConvTranspose<strides=[2,2], group=64>(x, taps)",
        (1, 64, 64, 64),
    ),
}


def network(node: str, shape: tuple[int, ...]) -> onnx.ModelProto:
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 20]> g () => (y) {{ {node} }}'
    )
    graph = model.graph
    graph.input.append(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape))
    names = _STORED.keys() & graph.node[0].input
    graph.initializer.extend(numpy_helper.from_array(np.asarray(_STORED[n]), n) for n in names)
    return model


def main() -> None:
    header("operator", "input", "onnxjit, ms", "to ONNX Runtime")
    for name, (node, shape) in _CASES.items():
        model, task = network(node, shape), once({"x": _RNG.standard_normal(shape, np.float32)})
        runners = runner(onnxjit.compile(model)), onnxruntime(model)
        checked_error(name, *map(task, runners), 1e-4)
        own, peer = medians(task, runners, 0.5)
        row(name, " x ".join(map(str, shape)), f"{own * 1e3:.2g}", f"{own / peer:.2f}")


if __name__ == "__main__":
    main()
