"""Layers of 16 bits in float32. XLA computes them so, but converts the weights in every call.

Between kernels, tensors stay in float32 too. Each node's result is still rounded to 16 bits.
"""

from weakref import WeakKeyDictionary

import numpy as np
from onnx import TensorProto

from onnxjit.compiler.ir.builder import Results
from onnxjit.compiler.ir.graph import INTERNAL, Graph, Node, Value
from onnxjit.compiler.ir.protos import write_dtype
from onnxjit.compiler.ir.storage import release
from onnxjit.compiler.ir.types import HALVES, DType, NDArray, is_float
from onnxjit.lowering.axes import Along
from onnxjit.lowering.cpu.kernels.convolution import TAPS_BY_PHASE
from onnxjit.lowering.ops import RESHAPES
from onnxjit.lowering.ops.block_products import N_BITS
from onnxjit.lowering.ops.contents import moved
from onnxjit.lowering.registry import operators

from ..driver import Rewriter, rebuild, rewrite
from ..matching import made_by

# A model with more is better served by the memory that 16 bits save.
_MOST_BYTES = 2**26
_PIECE = 2**15
_WIDEN, _ROUND_TO = INTERNAL + "Widen", INTERNAL + "RoundTo"
_READ_AS_STORED = {INTERNAL + "Attention": (4, 5, 7), N_BITS: (2, 3), "Resize": (1, 2)}

_LAYERS = {
    *operators(lambda rule: rule.sums),
    INTERNAL + "Attention",
    "RotaryEmbedding",
    "BatchNormalization",
}
# These need no rounding, since they only pass on elements.
_MOVING = {
    *operators(lambda rule: rule.contents is moved),
    "Split",
    "Pad",
    "MaxPool",
    "TopK",
    "Where",
}
_BETWEEN_LAYERS = {
    *operators(lambda rule: rule.elementwise or rule.shape_only or isinstance(rule.axes, Along)),
    *_MOVING,
    *("AveragePool", "GlobalAveragePool", "GlobalMaxPool"),
} - {"BitCast"}

_narrowest: WeakKeyDictionary[Value, DType | None] = WeakKeyDictionary()


def widen_halves(graph: Graph, *, has_kernels: bool = False) -> Graph:
    """Without kernels, which can widen a weight as they read it, a large model stays as it is."""
    has_halves = any(data.dtype in HALVES for data in graph.stored_data())
    widens = has_halves and (has_kernels or not is_large(graph))
    widening = rewrite(*_LAYERS, *_BETWEEN_LAYERS if has_kernels else ())(_Widening().rewrite)
    return rebuild(graph, [widening, _widened_weight]) if widens else graph


@rewrite("Cast")
def _widened_weight(node: Node, build: Rewriter) -> Value | None:
    x = node.input(0)
    widens = x.dtype in HALVES and node.output.dtype == np.float32 and build.is_fixed(x)
    return build(_WIDEN, x) if widens else None


class _Widening:
    def __init__(self) -> None:
        # For a tensor of 16 bits, one of float32 with the same elements.
        self._twins: dict[Value, Value] = {}
        self._rounded: set[Value] = set()

    def rewrite(self, node: Node, build: Rewriter) -> Value | Results | None:
        if node.op == "Cast":
            return self._cast(node, build)
        floats = _float_operands(node)
        half, *others = {x.dtype for x in floats} or {None}
        if half is None or half not in HALVES or others or not self._pays(node, floats, build):
            return None
        wide = {x: self._twins.get(x) or build("Cast", x, to=TensorProto.FLOAT) for x in floats}
        operands = (x and wide.get(x, x) for x in node.inputs)
        results = build.several(len(node.outputs), node.op, *operands, **node.attrs)
        return [
            self._narrowed(y, half, node.op in _MOVING, build) if old and old.dtype == half else y
            for old, y in zip(node.outputs, results, strict=True)
        ]

    def _pays(self, node: Node, floats: list[Value], build: Rewriter) -> bool:
        """A table or a cache is not widened to be moved."""
        if node.op in _LAYERS:
            return len(node.outputs) == 1 and node.input(0) in floats
        given = [x in self._twins for x in floats if not build.is_fixed(x)]
        return any(given) and (all(given) or node.op not in _MOVING)

    def _cast(self, node: Node, build: Rewriter) -> Value | None:
        x, half = node.input(0), node.output.dtype
        if x in self._twins:
            return build("Cast", self._twins[x], **node.attrs)
        narrows = x.dtype == np.float32 and half in HALVES and not build.is_fixed(x)
        if half is None or not narrows or x in self._rounded or x.type.contents:
            return None
        return self._narrowed(x, half, False, build)

    def _narrowed(self, y: Value, half: DType, is_exact: bool, build: Rewriter) -> Value:
        twin = y if is_exact else build(_ROUND_TO, y, to=write_dtype(half))
        self._rounded.add(twin)
        self._twins[narrow := build("Cast", twin, to=write_dtype(half))] = twin
        return narrow


def _float_operands(node: Node) -> list[Value]:
    """A cache stays as it is stored, and so do scales."""
    stored = _READ_AS_STORED.get(node.op, ())
    given = (x for index, x in enumerate(node.inputs) if x and index not in stored)
    return [x for x in given if x.dtype is not None and is_float(x.dtype)]


def narrowest(weight: Value) -> DType | None:
    """The type of 16 bits that holds it exactly, as it does for any checkpoint saved in that."""
    while move := made_by(weight, *RESHAPES, "Transpose", "Split", "Slice", TAPS_BY_PHASE, _WIDEN):
        weight = move.input(0)
    if weight.data is None or weight.data.dtype in HALVES:
        return None if weight.data is None else weight.data.dtype
    if weight not in _narrowest:
        _narrowest[weight] = next(
            (half for half in HALVES[::-1] if _holds(half, weight.data)), None
        )
        release([weight.data])
    return _narrowest[weight]


def _holds(half: DType, data: NDArray) -> bool:
    elements = data.ravel()
    pieces = (elements[start : start + _PIECE] for start in range(0, data.size, _PIECE))
    with np.errstate(all="ignore"):
        return all((piece.astype(half).astype(data.dtype) == piece).all() for piece in pieces)


def is_large(graph: Graph) -> bool:
    return sum(data.nbytes for data in graph.stored_data()) > _MOST_BYTES
