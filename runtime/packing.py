"""Having XLA's CPU kernels pack their weights once, and not in every call.

An executable then keeps a second copy of those weights, for each thread that is in it at a time.
"""

from __future__ import annotations

import math
import re
import threading
import weakref
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
from jax.extend.mlir import ir

from onnxjit.compiler.ir import Graph, Node, Value
from onnxjit.compiler.types import static_shape

_FEWEST_BYTES, _SPARE_BYTES, _MOST_BYTES = 2**16, 2**26, 2**29
# What JAX calls the elements of an executable's first argument.
_WEIGHT = re.compile(r'loc\("weights\[(\d+)\]"')


class Packing:
    """The weights that one executable packs."""

    def __init__(self, indices: Collection[int] = (), size: int = 0) -> None:
        self._indices, self.size = indices, size
        # Held during a call, so that many threads cannot multiply a large copy.
        self.turn: AbstractContextManager[Any] = (
            threading.Semaphore(_MOST_BYTES // size) if size else nullcontext()
        )

    def mark(self, lowered: jax.stages.Lowered) -> None:
        """Tell XLA that these arguments never change."""
        if not self._indices:
            return
        module: Any = lowered.compiler_ir()
        main: Any = ir.SymbolTable(module.operation)["main"]
        with module.context:
            constant = ir.DictAttr.get({"is_constant": ir.StringAttr.get("true")})
            marked = []
            for argument, own in zip(main.arguments, main.arg_attrs, strict=True):
                attrs = {entry.name: entry.attr for entry in own}
                if (found := _WEIGHT.match(str(argument.location))) and (
                    int(found[1]) in self._indices
                ):
                    attrs["mhlo.frontend_attributes"] = constant
                marked.append(ir.DictAttr.get(attrs))
            main.arg_attrs = ir.ArrayAttr.get(marked)


class PackingBudget:
    """A model's executables pack, first come, little more than one copy of its weights."""

    def __init__(self) -> None:
        self._granted: weakref.WeakSet[Packing] = weakref.WeakSet()

    def grant(self, body: Graph, weights: Mapping[Value, jax.Array], stored_bytes: int) -> Packing:
        reused = {value for node in body.nodes if _reuses_weights(node) for value in node.operands}
        sizes = {
            index: array.nbytes
            for index, (value, array) in enumerate(weights.items())
            if value in reused and array.ndim > 1
        }
        left = min(stored_bytes + _SPARE_BYTES, _MOST_BYTES) - sum(p.size for p in self._granted)
        if not _FEWEST_BYTES <= (size := sum(sizes.values())) <= left:
            return Packing()
        self._granted.add(packing := Packing(sizes, size))
        return packing


def _reuses_weights(node: Node) -> bool:
    """A table, or a matrix that multiplies one row, is read only once in any case."""
    shapes = (static_shape(value.type) or () for value in node.results)
    return node.op != "Gather" and any(math.prod(shape[:-1]) > 1 for shape in shapes)
