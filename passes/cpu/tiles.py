"""Running a large batch a few rows at a time, so that its tensors stay in the cache."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.dims import Dim
from onnxjit.compiler.ir.graph import Graph, Value
from onnxjit.compiler.ir.types import TensorType, byte_size
from onnxjit.lowering.registry import is_random, rule_of

from ..driver import rebuild
from ..dynamic.rows import Role, role_of
from ..folding import fold_constants

# For a tile's largest tensor. The memory that a call takes then does not grow with the batch.
_TILE_BYTES = 4 * 2**20
_BATCH = dims.symbol("rows of a tile")


@dataclass(frozen=True)
class Tiling:
    batch: int
    rows: int
    # Which inputs are cut. All the outputs are joined.
    batched: tuple[bool, ...]


def outgrows_a_tile(graph: Graph) -> bool:
    return any((byte_size(v.type) or 0) > _TILE_BYTES for n in graph.nodes for v in n.results)


def tile_batch(graph: Graph, inputs: Mapping[Value, Value]) -> tuple[Graph, Tiling] | None:
    """The graph of one tile, for these inputs, if the rows are independent and tiles pay."""
    first = next(iter(inputs.values()), None)
    batch = first.shape[0] if first and first.data is None and first.shape else 0
    if not isinstance(batch, int) or batch < 2:
        return None

    def with_rows(count: Dim) -> Graph:
        substitutes = dict(inputs)
        for old, new in inputs.items():
            if new.data is None and new.dtype is not None and new.shape and new.shape[0] == batch:
                substitutes[old] = Value(new.name, TensorType(new.dtype, (count, *new.shape[1:])))
        return fold_constants(rebuild(graph, substitutes=substitutes))

    general = with_rows(_BATCH)
    rows = _rows_per_tile(general)
    if 2 * rows > batch or not _has_independent_rows(general):
        return None
    rows = -(-batch // -(-batch // rows))
    return with_rows(rows), Tiling(batch, rows, tuple(map(_is_batched, general.inputs)))


def _is_batched(value: Value) -> bool:
    return (value.shape or ())[:1] == (_BATCH,)


def _rows_per_tile(graph: Graph) -> int:
    """As many as fit, but enough to outweigh reading the weights again for each tile."""
    per_row = [
        byte_size(TensorType(value.dtype, value.shape[1:])) or 1
        for node in graph.nodes
        for value in node.results
        if _is_batched(value) and value.dtype is not None and value.shape is not None
    ] or [1]
    read_whole = {
        value for node in graph.nodes if not rule_of(node).looks_up for value in node.operands
    }
    weights = sum(value.data.nbytes for value in read_whole if value.data is not None)
    return max(_TILE_BYTES // max(per_row), weights // sum(per_row) + 1)


def _has_independent_rows(graph: Graph) -> bool:
    roles = dict.fromkeys(filter(_is_batched, graph.inputs), Role.ROWS)
    for node in graph.nodes:
        if any(given := [roles.get(value) for value in node.operands]):
            if (role := role_of(node, given, _BATCH)) is None:
                return False
            roles.update(dict.fromkeys(node.results, role))
    draws = any(map(is_random, graph.walk()))
    return not draws and all(roles.get(value) is Role.ROWS for value in graph.outputs)
