"""Kernels in a bucket. They work at the true sizes, and so need no masks.

A kernel's tensors are compact: the true elements lie at the start of a buffer, in row-major order
and without gaps, so a reshape is free. A copy goes between that form and the padded one of XLA.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.builder import Names
from onnxjit.compiler.ir.dims import Dim, ShapeEnv, estimate
from onnxjit.compiler.ir.graph import Node, Value
from onnxjit.compiler.ir.types import Shape
from onnxjit.lowering.cpu.call import BOUNDED_KERNEL, KERNEL, kernel_work
from onnxjit.lowering.cpu.codegen.isa import Isa
from onnxjit.lowering.cpu.handler import Signature
from onnxjit.lowering.cpu.kernel import Kernel
from onnxjit.lowering.cpu.kernels.copy import COPY, Copy, Move, View, copying_numbers, copying_work
from onnxjit.lowering.cpu.primitives import TYPES
from onnxjit.lowering.registry import rule_of

from .padder import PADDING_RULES, Padder, demand, is_dense, true_shape, varies
from .reshaping import draw


class CompactPadder(Padder):
    def __init__(
        self,
        names: Names,
        shape_env: ShapeEnv,
        limits: Mapping[str, int],
        isa: Isa,
        threads: int | None,
    ) -> None:
        super().__init__(names, shape_env, limits)
        self._isa, self._threads = isa, threads
        # The buffers. Their own shapes mean nothing.
        self.compact: dict[Value, Value] = {}

    def __getitem__(self, value: Value) -> Value:
        if value not in self.padded and value in self.compact:
            self.padded[value] = self._spread(self.compact[value], true_shape(value))
        return super().__getitem__(value)

    def for_subgraph(self, captures: Iterable[Value]) -> Padder:
        inner = super().for_subgraph(captures)
        assert isinstance(inner, CompactPadder)
        inner.compact = dict(self.compact)
        return inner

    def receive_compact(self, inputs: Iterable[Value]) -> None:
        """Those that kernels can read are to come compact, which is also the fastest to copy."""
        for value in inputs:
            if self._suits_kernels(value) and value in self.padded:
                self.compact[value] = self.padded.pop(value)

    def takes(self, node: Node) -> bool:
        if node.op == KERNEL:
            buffer = self._kernel(node)
        elif node.op == COPY:
            sources = [*map(self._compacted, node.operands)]
            buffer = self._copy(sources, node.attrs["moves"], node.attrs["shape"])
        elif rule_of(node).reshapes and self._suits_kernels(node.input(0)):
            counts = (dims.product(true_shape(value)) for value in (node.input(0), node.output))
            demand(dims.is_equal(*counts), "its sizes do not agree")
            buffer = self._compacted(node.input(0))
        elif self._only_draws(node):
            (buffer,) = self.again(node, self._compacted(node.input(0)))
        else:
            return False
        shape = true_shape(node.output)
        for dim in shape:
            self.demand_room(dim, self.limit(dim))
        if varies(node.output):
            self.compact[node.output] = buffer
        else:
            self.define(node.output, self._spread(buffer, shape))
        return True

    def _suits_kernels(self, value: Value) -> bool:
        """Indices are seldom read by one, unless one has made them."""
        return value in self.compact or (value.dtype in TYPES and value.dtype != np.int64)

    def _only_draws(self, node: Node) -> bool:
        """One number for each element of its operand."""
        if PADDING_RULES.get(node.op) is not draw or len(node.outputs) > 1:
            return False
        return node.input(0).dtype in TYPES and node.output.dtype in TYPES

    def _kernel(self, node: Node) -> Value:
        kernel, types = node.attrs["kernel"], [value.type for value in node.operands]
        signature = replace(Signature.of(kernel, types), is_bounded=True)
        numbers = [dim for value in (*node.operands, node.output) for dim in true_shape(value)]
        buffers, shape = [*map(self._compacted, node.operands)], true_shape(node.output)
        return self._call(kernel, signature, buffers, [kernel_work(node), *numbers], shape)

    def _copy(self, sources: Sequence[Value], moves: Sequence[Move], shape: Shape) -> Value:
        dtype = sources[0].dtype
        assert dtype is not None
        kernel = Copy(isa=self._isa, dtype=dtype, count=len(sources))
        numbers = [copying_work(shape), *copying_numbers(moves, shape)]
        return self._call(kernel, kernel.signature, sources, numbers, shape)

    def _call(
        self,
        kernel: Kernel,
        signature: Signature,
        buffers: Sequence[Value],
        numbers: Sequence[Dim],
        shape: Shape,
    ) -> Value:
        """The first number is its work."""
        return self(
            BOUNDED_KERNEL,
            *buffers,
            self.sizes_input,
            kernel=kernel,
            signature=signature,
            positions=tuple(map(self.position, numbers)),
            shape=tuple(self.limits(shape)),
            work=estimate(numbers[0]),
            most_work=self.limit(numbers[0]),
            threads=self._threads,
        )

    def _compacted(self, value: Value) -> Value:
        if value not in self.compact:
            padded, shape = self[value], true_shape(value)
            if is_dense(shape):
                return padded
            move = Move(shape, View.of(self.stored_shape(padded)), View.of(shape))
            self.compact[value] = self._copy([padded], [move], shape)
        return self.compact[value]

    def _spread(self, buffer: Value, shape: Shape) -> Value:
        limits = self.limits(shape)
        if is_dense(shape) and math.prod(self.stored_shape(buffer)) == math.prod(limits):
            return self("Reshape", buffer, limits)
        return self._copy([buffer], [Move(shape, View.of(shape), View.of(limits))], shape)
