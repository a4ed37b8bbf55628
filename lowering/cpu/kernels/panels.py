"""Weights as the inner loop reads them: in panels of a few vectors' width, each contiguous."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jax import Array

from onnxjit.compiler.ir.graph import INTERNAL, Node
from onnxjit.compiler.ir.storage import lasting_bytes
from onnxjit.compiler.ir.types import TensorType, Type

from ...registry import Namespace, Tensor, op
from ..codegen.emit import Value, ceil_div, constant, select
from ..codegen.flow import cases
from ..codegen.isa import Isa
from ..codegen.parameters import parameter
from ..kernel import Sizes
from .dots import COLUMNS_PER_BIT, FLOATS, Dot

PACK = INTERNAL + "Pack"

# A panel is read again for each tile of rows, so it should stay in the second-level cache.
_MOST_BYTES = 2**19
# Two weights with a sum up to this, times any unsigned bytes, fit 16 bits.
_LARGEST_PAIR = 128


@dataclass(frozen=True)
class Panels:
    """The layout of a matrix of `depth` rows, with `columns` in each of its groups."""

    depth: int
    columns: int
    width: int
    groups: int = 1
    dot: Dot = FLOATS

    @staticmethod
    def choose(
        isa: Isa,
        depth: int,
        columns: int,
        groups: int = 1,
        dot: Dot = FLOATS,
        *,
        in_slabs: bool = False,
    ) -> Panels:
        """The widest that fit the cache, whole or `in_slabs`, made as equal as they can be."""
        fitting = max(
            _MOST_BYTES // (dot.right.itemsize * (1 if in_slabs else depth) * isa.lanes), 2
        )
        vectors = ceil_div(columns, isa.lanes)
        count = ceil_div(vectors, min(len(isa.tile_heights), fitting))
        return Panels(depth, columns, ceil_div(vectors, count) * isa.lanes, groups, dot)

    @property
    def per_group(self) -> int:
        return ceil_div(self.columns, self.width)

    @property
    def count(self) -> int:
        return self.groups * self.per_group

    @property
    def words(self) -> int:
        """The rows of a panel. Each has the terms of one word side by side for every column."""
        return self.depth // self.dot.terms

    @property
    def rows(self) -> int:
        """Where products may overflow, a panel ends with the bytes that say where they do."""
        return self.words + self.dot.may_overflow * ceil_div(self.words, 4 * self.width)

    @property
    def shape(self) -> Sizes:
        return self.count, self.rows, self.width * self.dot.terms

    @property
    def size(self) -> int:
        """The words of one panel."""
        return self.rows * self.width

    def group_of(self, panel: Value) -> Value:
        return panel // parameter(self.per_group) if self.groups > 1 else constant(0)

    def first_column(self, panel: Value) -> Value:
        # The columns by which each group falls short of its panels.
        spare = parameter(self.per_group * self.width - self.columns) if self.groups > 1 else 0
        return panel * self.width - self.group_of(panel) * spare

    def widths(self, panel: Value) -> Iterator[int]:
        """Code for each width that the panel may have. The last of a group may be narrower."""
        last = self.columns - (self.per_group - 1) * self.width
        if self.per_group == 1 or last == self.width:
            return iter([last])
        is_last = (panel + 1).equals((self.group_of(panel) + 1) * parameter(self.per_group))
        return cases(select(is_last, last, self.width), (last, self.width))

    def pack(self, xp: Namespace, matrix: Tensor) -> Tensor:
        # Merging the leading axes of a transposed weight copies it, which can wait.
        is_split = matrix.shape[-1] == self.groups * self.columns
        groups = matrix.reshape(*matrix.shape[:-1] if is_split else [self.depth], self.groups, -1)
        if xp is not np:
            return self._in_panels(xp, groups)
        # A few panels at a time, which stay in the cache.
        step = max(_MOST_BYTES // (4 * self.size * self.groups), 1) * self.width
        packed = lasting_bytes(math.prod(self.shape) * self.dot.right.itemsize).view(self.dot.right)
        by_group = packed.reshape(self.groups, self.per_group, *self.shape[1:])
        for first in range(0, self.columns, step):
            part = by_group[:, first // self.width : (first + step) // self.width]
            part[...] = self._in_panels(np, groups[..., first : first + step]).reshape(part.shape)
            # Training decays unused weights to denormals, which some CPUs multiply very slowly.
            if packed.dtype == np.float32:
                part[np.abs(part) < np.finfo(np.float32).tiny] = 0
        return packed.reshape(self.shape)

    def _in_panels(self, xp: Namespace, groups: Tensor) -> Tensor:
        groups = groups.reshape(self.depth, self.groups, -1).astype(self.dot.right, copy=False)
        if missing := -groups.shape[-1] % self.width:
            groups = xp.pad(groups, [(0, 0), (0, 0), (0, missing)])
        words = groups.reshape(self.words, self.dot.terms, -1, self.width)
        panels = words.transpose(2, 0, 3, 1).reshape(-1, self.words, self.shape[2])
        if not self.dot.may_overflow:
            return panels
        pairs = panels[..., 0::2].astype(np.int16) + panels[..., 1::2]
        vectors = abs(pairs).reshape(len(panels), self.words, -1, 2 * COLUMNS_PER_BIT).max(-1)
        are_large = xp.packbits(vectors > _LARGEST_PAIR, -1, bitorder="little")[..., 0].view(
            np.int8
        )
        are_large = xp.pad(are_large, [(0, 0), (0, -self.words % self.shape[2])])
        return xp.concatenate([panels, are_large.reshape(len(panels), -1, self.shape[2])], 1)

    def unpack(self, packed: Array) -> Array:
        words = packed[:, : self.words].reshape(self.count, self.words, self.width, self.dot.terms)
        groups = words.transpose(1, 3, 0, 2).reshape(self.depth, self.groups, -1)
        return groups[..., : self.columns].reshape(self.depth, -1)


def _packed_type(node: Node) -> list[Type]:
    panels = node.attrs["panels"]
    return [TensorType(panels.dot.right, panels.shape)]


@op(PACK, types=_packed_type)
def pack(xp: Namespace, matrix: Tensor, *, panels: Panels) -> Tensor:
    return panels.pack(xp, matrix)
