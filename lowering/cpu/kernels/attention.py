"""Attention, a block of queries by a block of keys at a time, with a running softmax.

Scores are held transposed: a vector has those of several queries for one key. So keys and values
are read where they lie, and the softmax never has to sum across a vector.

Masked keys at the end are skipped, once it is sure that they would change nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jax import Array

from onnxjit.compiler.ir.dims import Dim, are_equal, broadcasts_to
from onnxjit.compiler.ir.types import DType

from ...ops.attention import canonical_attention
from ..codegen.elementary import exp_of_nonpositive, tanh
from ..codegen.emit import (
    F32,
    I32,
    Index,
    Value,
    at_least,
    broadcast,
    ceil_div,
    constant,
    floats,
    lanes,
    largest,
    maximum,
    minimum,
    select,
    total,
    vector,
)
from ..codegen.flow import blocks, loop, spans, when, while_
from ..codegen.memory import Span, Variable
from ..kernel import FLOAT32, Buffer, Job, Kernel, Output, Sizes, broadcast_index, require
from .tile import Matrix, multiply_matrices, widest
from .transpose import transpose

_KEYS = 96
# A score this far below the largest has a weight of exactly 0. Masks are lower by far.
_NEGLIGIBLE, _MASKED = 128, 1000
_FEWEST_SKIPPED = 8


@dataclass(frozen=True, kw_only=True)
class Attention(Kernel):
    """Takes the queries, keys, values and perhaps a bias; see `canonical_attention`."""

    kind = "attention"
    takes_epilogue = False
    heads: int
    shared_heads: int
    key_size: int
    value_size: int
    scale: float
    softcap: float = 0
    window: tuple[int, int] = -1, -1
    has_past: bool = False
    is_guarded: bool = False
    has_bias: bool = False
    # Whether the bias has a row for each query, and not one for all.
    bias_per_query: bool = False

    @property
    def data_operands(self) -> int:
        return len(self.dtypes)

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return (FLOAT32,) * (3 + self.has_bias)

    def rule(self, *operands: Array) -> Array:
        return canonical_attention(
            *operands,
            heads=self.heads,
            shared_heads=self.shared_heads,
            scale=self.scale,
            softcap=self.softcap,
            window=self.window,
            has_past=self.has_past,
            is_guarded=self.is_guarded,
        )

    def shape(self, q: Sizes, k: Sizes, v: Sizes, bias: Sizes = ()) -> Sizes:
        require(len(q) > 2 and len(k) > 2 and self.heads % self.shared_heads == 0)
        batch, queries, keys = q[0], q[-2], k[-2]

        def laid_out(x: Sizes, heads: int, length: Dim, size: int) -> Sizes:
            return (batch, length, heads * size) if len(x) == 3 else (batch, heads, length, size)

        require(are_equal(q, laid_out(q, self.heads, queries, self.key_size)))
        require(are_equal(k, laid_out(k, self.shared_heads, keys, self.key_size)))
        require(are_equal(v, laid_out(v, self.shared_heads, keys, self.value_size)))
        if self.has_bias:
            require(are_equal(bias[2:], (queries if self.bias_per_query else 1, keys)))
            require(broadcasts_to(bias[:2], (batch, self.heads)))
        return laid_out(q, self.heads, queries, self.value_size)

    def work(self, *shapes: Sizes) -> Any:
        return shapes[1][-2] * ((self.key_size + self.value_size + 16) // self.value_size)

    def emit(self, job: Job, y: Output, q: Buffer, k: Buffer, v: Buffer, *bias: Buffer) -> None:
        batch, queries, keys, most = q.shape[0], q.shape[-2], k.shape[-2], widest(self.isa)
        block = _QueryBlock(self, job, keys - queries if self.has_past else 0)
        for sample, head, piece in job.tasks(batch, self.heads, ceil_div(queries, most)):
            first, shared = piece * most, head // (self.heads // self.shared_heads)
            own = _head(q, sample, head, self.key_size)
            block.start(own, first, minimum(queries - first, most))
            biases = None
            for buffer in bias:
                sizes = [batch, constant(self.heads)]
                index = broadcast_index(sample * self.heads + head, sizes, buffer.shape[:2])
                biases = Matrix(buffer.row(index * buffer.shape[2]), keys)
            values = _head(v, sample, shared, self.value_size)
            block.attend(_head(k, sample, shared, self.key_size), values, biases, keys)
            block.finish(_head(y.buffer, sample, head, self.value_size), values, keys)


def _head(x: Buffer, sample: Value, head: Value, size: int) -> Matrix:
    """A row for each token, whether the heads are an axis or lie side by side."""
    if len(x.shape) == 3:
        return Matrix(x.row(sample * x.shape[1]) + head * size, x.columns)
    return Matrix(x.row((sample * x.shape[1] + head) * x.shape[2]), size)


class _QueryBlock:
    """The state of some queries as the keys go by. Each of its matrices has a column for each."""

    def __init__(self, kernel: Attention, job: Job, position: Index) -> None:
        """`position` is where the first query of all stands among the keys."""
        self._kernel, self._position, most = kernel, position, widest(kernel.isa)

        def matrix(rows: int, *, fill: float | None = None) -> Matrix:
            return Matrix(job.scratch(F32, rows * most, fill=fill), most)

        self._queries, self._results = matrix(kernel.key_size, fill=0), matrix(kernel.value_size)
        self._scores = matrix(_KEYS)
        self._biases = matrix(_KEYS * kernel.bias_per_query, fill=0)
        # The largest score so far, and the sum of the weights relative to that.
        self._peak, self._total = matrix(1).data, matrix(1).data
        # Some bit is set once a bias has been other than -inf.
        self._sees = job.scratch(I32, most)

    def _spans(self) -> Iterator[Span]:
        """Whole vectors. What the lanes past the last query hold is never read out."""
        return map(Span, loop(self._count, step=lanes()))

    def start(self, queries: Matrix, first: Value, count: Value) -> None:
        self._first, self._count = first, count
        transpose(self._queries, queries.at(first), count, self._kernel.key_size)
        for span in self._spans():
            for row in loop(self._kernel.key_size):
                self._queries[row][span] *= self._kernel.scale
            self._peak[span], self._total[span], self._sees[span] = -math.inf, 0, 0

    def attend(self, keys: Matrix, values: Matrix, biases: Matrix | None, count: Value) -> None:
        seen, hidden = self._reach(biases, count)
        start, stop = Variable(0), Variable(seen)
        with while_(lambda: start.value < stop.value):
            length = stop.value - start.value
            size = ceil_div(length, ceil_div(length, _KEYS))
            for first, taken in blocks(stop.value, size, start.value):
                self._take_keys(keys, biases, first, taken)
                self._take_values(values, first, taken)
            start.value = stop.value
            if hidden is not None:
                with when(stop.value < count):
                    rest = keys.at(seen), values.at(seen), count - seen
                    stop.value = select(self._can_skip(*rest, hidden), seen, count)

    def _reach(self, biases: Matrix | None, count: Value) -> tuple[Value, Value | None]:
        """Where the masked keys at the end begin, and a bias that none of those is above."""
        if biases and not self._kernel.bias_per_query:
            peaks, last = Variable(floats(-math.inf)), Variable(count)
            for span in spans(count):
                peaks.value = at_least(peaks.value, span.only(biases.data[span], -math.inf))
            limit, hidden = largest(peaks.value) - _MASKED, Variable(constant(-math.inf, F32))
            with while_(lambda: (last.value > 1) & (biases.data[last.value - 1] <= limit)):
                last.value -= 1
                hidden.value = maximum(hidden.value, biases.data[last.value])
            seen, bias = last.value, hidden.value
        elif 0 <= (right := self._kernel.window[1]) < 2**31:
            seen = maximum(self._position + self._first + self._count + right, 1)
            bias = constant(-math.inf, F32)
        else:
            return count, None
        return select(count - seen < _FEWEST_SKIPPED, count, seen), bias

    def _can_skip(self, keys: Matrix, values: Matrix, count: Value, bias: Value) -> Value:
        """Whether every query would give these keys weights of 0, and their values are finite."""
        kernel, extent, spoilt = self._kernel, Variable(floats(0)), Variable(floats(0))
        for key in loop(count):
            for span in spans(kernel.key_size):
                extent.value = at_least(extent.value, abs(entry := keys[key][span]))
                spoilt.value += entry - entry
            for span in spans(kernel.value_size):
                spoilt.value += (entry := values[key][span]) - entry
        furthest = largest(extent.value)
        for span in spans(self._count):
            norm = Variable(floats(0))
            for row in loop(kernel.key_size):
                norm.value += abs(self._queries[row][span])
            # Twice the bound on a score leaves room for every rounding.
            is_far = norm.value * (furthest * 2) + bias + _NEGLIGIBLE < self._peak[span]
            spoilt.value += span.only(select(is_far, floats(0), 1), 0)
        return total(spoilt.value).equals(0)

    def _take_keys(self, keys: Matrix, biases: Matrix | None, first: Value, count: Value) -> None:
        """Make the weights of these keys."""
        sizes: Any = {"rows": count, "width": self._count, "depth": self._kernel.key_size}
        multiply_matrices(self._scores, keys.at(first), self._queries, **sizes)
        if biases and self._kernel.bias_per_query:
            transpose(self._biases, biases.at(self._first, first), self._count, count)
        for span in self._spans():
            self._weigh(span, self._finish_scores(span, biases, first, count), first, count)

    def _finish_scores(
        self, span: Span, biases: Matrix | None, first: Value, count: Value
    ) -> Value:
        """Cap them and add the bias. Returns the largest so far."""
        softcap, peak, sees = (
            self._kernel.softcap,
            Variable(self._peak[span]),
            Variable(self._sees[span]),
        )
        for key in loop(count):
            score = self._scores[key][span]
            if softcap:
                score = tanh(score / softcap) * softcap
            if (bias := self._bias(biases, first, key, span)) is not None:
                score += bias
                sees.value |= bias.view(I32) ^ floats(-math.inf).view(I32)
            if softcap or bias is not None:
                self._scores[key][span] = score
            peak.value = at_least(peak.value, score)
        self._sees[span] = sees.value
        return peak.value

    def _weigh(self, span: Span, peak: Value, first: Value, count: Value) -> None:
        """Turn the scores into weights relative to this peak, and rescale what came before."""
        shift = select(peak.equals(-math.inf), 0, peak)
        fading = exp_of_nonpositive(self._peak[span] - shift, flushes=True)
        weights = Variable(floats(0))
        for key in loop(count):
            score = self._scores[key][span] - shift
            self._scores[key][span] = weight = exp_of_nonpositive(score, flushes=True)
            weights.value += weight
        self._total[span], self._peak[span] = self._total[span] * fading + weights.value, peak
        with when(first > 0):
            for row in loop(self._kernel.value_size):
                self._results[row][span] *= fading

    def _bias(self, biases: Matrix | None, first: Value, key: Value, span: Span) -> Value | None:
        """What is added to one key's scores: -inf where the key is hidden."""
        kernel, bias = self._kernel, None
        if biases:
            bias = self._biases[key][span] if kernel.bias_per_query else biases.data[first + key]
            bias = broadcast(bias, lanes())
        if max(kernel.window) < 0:
            return bias
        distance = first + key - (self._position + self._first + span.start)
        ahead = distance.cast("trunc", I32) - vector(range(lanes()), I32)
        left, right = (reach if 0 <= reach < 2**31 else 2**31 - 1 for reach in kernel.window)
        is_near = (ahead >= -left) & (ahead <= right)
        return select(is_near, floats(0) if bias is None else bias, -math.inf)

    def _take_values(self, values: Matrix, first: Value, count: Value) -> None:
        multiply_matrices(
            self._results,
            Matrix(values[first], 1),
            self._scores,
            rows=self._kernel.value_size,
            width=self._count,
            depth=count,
            step=values.stride,
            add=first > 0,
        )

    def finish(self, target: Matrix, values: Matrix, count: Value) -> None:
        """A query that sees no key at all gives zeros."""
        kernel = self._kernel
        may_hide = kernel.has_bias or max(kernel.window) >= 0
        for span in self._spans():
            factor, is_blind = 1 / self._total[span], self._sees[span].equals(0)
            for row in loop(kernel.value_size):
                result = self._results[row][span] * factor
                self._results[row][span] = select(is_blind, 0, result) if may_hide else result
        if kernel.is_guarded:
            self._replace_nan(values, count)
        transpose(target.at(self._first), self._results, kernel.value_size, self._count)

    def _replace_nan(self, values: Matrix, count: Value) -> None:
        """By what weights of 0 make of the values: 0, or NaN from one that is not finite."""
        found = Variable(floats(0))
        for row in loop(self._kernel.value_size):
            for span in spans(self._count):
                found.value += (result := self._results[row][span]) - result
        with when(~total(found.value).equals(0)):
            for row in loop(self._kernel.value_size):
                spoilt = Variable(constant(0, F32))
                for key in loop(count):
                    spoilt.value += (entry := values[key][row]) - entry
                for span in self._spans():
                    result = self._results[row][span]
                    self._results[row][span] = select(result.equals(result), result, spoilt.value)
