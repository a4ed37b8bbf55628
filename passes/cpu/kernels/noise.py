"""The kernel for normal noise, which XLA is slow to compile and would draw for the padding too."""

import math

import numpy as np

from onnxjit.compiler.ir.graph import Value
from onnxjit.lowering.cpu.kernels.noise import Noise
from onnxjit.lowering.ops.random import SEED

from .layer import FEWEST_ELEMENTS, Layer, chooses, may_reach, with_rank


@chooses("RandomNormalLike")
def _noise(layer: Layer) -> Value | None:
    node, build = layer.node, layer.build
    if node.output.dtype != np.float32 or not may_reach(math.prod(layer.result), FEWEST_ELEMENTS):
        return None
    like = with_rank(node.input(0), max(len(layer.result), 2), build)
    y = layer.call(Noise, like, build(SEED, seed=node.attrs.get("seed")))
    scaled = build("Mul", y, build.constant_like(node.attrs["scale"], y))
    shifted = build("Add", scaled, build.constant_like(node.attrs["mean"], y))
    return build("Reshape", shifted, layer.result)
