"""The kernel for non-maximum suppression."""

import numpy as np

from onnxjit.compiler.ir.builder import Results
from onnxjit.compiler.ir.dims import estimate
from onnxjit.lowering.cpu.kernels.suppression import Suppression
from onnxjit.lowering.ops.detection import BOX_BOUNDS, LIST_PICKS
from onnxjit.lowering.registry import PADDED

from ..layer import Layer, chooses

# Where the number of boxes varies, there is room for this many, or this many times those at hand.
_LEAST_ROOM, _GROWTH = 2**12, 4


@chooses(PADDED + "NonMaxSuppression", any_type=True, any_outputs=True)
def _suppression(layer: Layer) -> Results | None:
    node, build = layer.node, layer.build
    (boxes, scores), most = node.operands[:2], node.optional(2)
    thresholds = [node.optional(index) or build.constant(np.float32(0)) for index in (3, 4)]
    if most is None or most.constant is None or most.constant.size != 1 or node.optional(5):
        return None
    if any(x.dtype != np.float32 for x in (boxes, scores, *thresholds)) or boxes.rank != 3:
        return None
    match layer.shape(1), layer.shape(0)[-1], {x.shape for x in thresholds} <= {(), (1,)}:
        case (int(), int(), count), 4, True if most.constant.item() > 0:
            room = count if isinstance(count, int) else max(_LEAST_ROOM, _GROWTH * estimate(count))
        case _:
            return None
    picked = layer.call(
        Suppression,
        scores,
        build(BOX_BOUNDS, boxes, **node.attrs),
        build("Concat", *(build("Reshape", x, [1]) for x in thresholds), axis=0),
        most=min(most.constant.item(), room),
        room=room,
        has_least_score=node.optional(4) is not None,
    )
    return build.several(2, LIST_PICKS, picked)
