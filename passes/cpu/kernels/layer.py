"""A node that may become a kernel, and the registry of the functions that choose one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from onnxjit.compiler.ir.builder import Results
from onnxjit.compiler.ir.dims import Dim, Expr, product
from onnxjit.compiler.ir.graph import Node, Value
from onnxjit.compiler.ir.types import bounded_shape
from onnxjit.lowering.cpu.call import KERNEL
from onnxjit.lowering.cpu.codegen.isa import Isa
from onnxjit.lowering.cpu.kernel import Kernel, Sizes
from onnxjit.lowering.cpu.kernels.dots import FLOATS, WIDENED, Dot
from onnxjit.lowering.cpu.kernels.paired_panels import PairedPanels
from onnxjit.lowering.cpu.kernels.panels import PACK, Panels
from onnxjit.lowering.ops.inference import shape_of

from ...driver import Rewriter
from ...prologue import is_stored
from ..halves import narrowest

# With fewer, XLA's fused loops are as fast.
FEWEST_ELEMENTS, FEWEST_CHANNELS = 2**12, 8
# A larger matrix is a classifier's or a vocabulary's, which meets few rows and is slow to scale.
_LEAST_DEPTH, _FEWEST_COLUMNS, _MOST_PAIRED = 192, 96, 2**23


@dataclass(frozen=True)
class Layer:
    """A node of bounded shapes, and the means to replace it."""

    node: Node
    build: Rewriter
    isa: Isa
    threads: int | None
    # Whether the model's weights are too many for the caches, so that their width matters.
    is_large: bool
    # Whether the user allows products in that type.
    in_bfloat16: bool

    def shape(self, index: int) -> Sizes:
        return bounded_shape(self.node.input(index).type) or ()

    @property
    def result(self) -> Sizes:
        return bounded_shape(self.node.output.type) or ()

    def is_stored(self, value: Value) -> bool:
        return self.build.is_fixed(value) and is_stored(value)

    def is_remade(self, value: Value) -> bool:
        """Whether it is a weight that each call makes anew, as a dequantised one is."""
        return self.build.is_fixed(value) and not is_stored(value)

    def call(self, kind: Callable[..., Kernel], *operands: Value | None, **fields: Any) -> Value:
        kernel = kind(isa=self.isa, **fields)
        kernel.result([x.type for x in operands if x])
        return self.build(KERNEL, *filter(None, operands), kernel=kernel, threads=self.threads)

    def float_dot(self, weight: Value) -> Dot:
        """In a large model, a weight that 16 bits hold exactly stays in those."""
        narrow = narrowest(weight) if self.is_large else None
        return FLOATS if narrow is None else WIDENED[narrow]

    def panels(self, depth: int, columns: int, dot: Dot) -> Panels:
        """The form of a weight does not depend on the number of rows, so all sizes share it."""
        pays = (
            depth >= _LEAST_DEPTH and columns >= _FEWEST_COLUMNS and depth * columns <= _MOST_PAIRED
        )
        if pays and dot == FLOATS and self.isa.has_spare_adders:
            return PairedPanels.of(self.isa, depth, columns)
        return Panels.choose(self.isa, depth, columns, dot=dot, in_slabs=dot.left == np.float32)

    def packed(self, weight: Value, panels: Panels) -> Value:
        return self.build(PACK, weight, panels=panels)


_Choose = Callable[[Layer], Value | Results | None]


class Chooser(NamedTuple):
    choose: _Choose
    any_type: bool
    any_outputs: bool


CHOOSERS: dict[str, Chooser] = {}


def chooses[C: _Choose](
    *ops: str, any_type: bool = False, any_outputs: bool = False
) -> Callable[[C], C]:
    """By default, the function sees only nodes of one output whose operands are all float32."""

    def register(choose: C) -> C:
        CHOOSERS.update(dict.fromkeys(ops, Chooser(choose, any_type, any_outputs)))
        return choose

    return register


def may_reach(count: Dim, least: int) -> bool:
    return isinstance(count, Expr) or count >= least


def with_rank(x: Value, rank: int, build: Rewriter) -> Value:
    return x if x.rank == rank else build("Unsqueeze", x, list(range(rank - (x.rank or 0))))


def around(x: Value, axis: int, build: Rewriter) -> Value:
    """With that axis as the second of three, or of two if nothing comes after it."""
    shape = shape_of(x)
    outer, inner = product(shape[:axis]), product(shape[axis + 1 :])
    return build("Reshape", x, [outer, shape[axis], *[inner] * (inner != 1)])
