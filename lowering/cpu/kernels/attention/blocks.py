"""Attention for many queries: a block of them by a block of keys at a time, with a running softmax.

Scores are held transposed: a vector has those of several queries for one key. So keys and values
are read where they lie, and the softmax never has to sum across a vector.

Masked keys at the end are skipped, once it is sure that they would change nothing.
"""

import math
from collections.abc import Iterator
from typing import Any

from ...codegen.elementary import exp_of_nonpositive
from ...codegen.emit import (
    F32,
    I32,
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
from ...codegen.flow import loop, spans, unrolled_spans, when, while_
from ...codegen.memory import Span, Variable
from ...kernel import Job
from ..tile import TALLEST, Matrix, multiply_matrices, widest
from ..transpose import transpose
from .layer import MOST_KEYS, AttentionLayer, seen_bits
from .tensors import Keys, Tensors

# A score this far below the largest has a weight of exactly 0. Masks are lower by far.
_NEGLIGIBLE, _MASKED = 128, 1000
_FEWEST_SKIPPED = 8
_MOST_QUERIES = 64


def attend_in_blocks(layer: AttentionLayer, job: Job, tensors: Tensors) -> None:
    block, most = _QueryBlock(layer, job), _MOST_QUERIES
    for sample, head, piece in job.tasks(tensors.batch, layer.heads, ceil_div(tensors.count, most)):
        first, keys = piece * most, tensors.keys(sample, head // layer.group)
        block.start(
            tensors.queries(sample, head), keys, first, minimum(tensors.count - first, most)
        )
        block.attend(tensors.biases(sample, head), *tensors.opening(head))
        block.finish(tensors.results(sample, head))


class _QueryBlock:
    """The state of some queries as the keys go by. Each of its matrices has a column for each."""

    def __init__(self, kernel: AttentionLayer, job: Job) -> None:
        self._kernel, self._job, most = kernel, job, _MOST_QUERIES

        def matrix(rows: int, *, fill: float | None = None) -> Matrix:
            return Matrix(job.scratch(F32, rows * most, fill=fill), most)

        self._queries, self._results = matrix(kernel.key_size, fill=0), matrix(kernel.value_size)
        self._scores = matrix(MOST_KEYS + TALLEST)
        self._biases = matrix(MOST_KEYS * kernel.bias_per_query, fill=0)
        # The largest score so far, and the sum of the weights relative to that.
        self._peak, self._total = matrix(1).data, matrix(1).data
        # Some bit is set once a bias has been other than -inf.
        self._sees = job.scratch(I32, most)

    def _spans(self) -> Iterator[Span]:
        """Whole vectors. What the lanes past the last query hold is never read out."""
        return map(Span, loop(self._count, step=lanes()))

    def start(self, queries: Matrix, keys: Keys, first: Value, count: Value) -> None:
        self._keys, self._first, self._count = keys, first, count
        transpose(self._queries, queries.at(first), count, self._kernel.key_size)
        for span in self._spans():
            for row in loop(self._kernel.key_size):
                self._queries[row][span] *= self._kernel.scale

    def attend(self, biases: Matrix | None, peak: Value, weight: Value) -> None:
        for span in self._spans():
            self._peak[span], self._total[span], self._sees[span] = peak, weight, 0
        keys = self._keys
        seen, hidden = self._reach(biases, keys.stop)
        start, stop = Variable(keys.start), Variable(seen)
        with while_(lambda: start.value < stop.value):
            length = stop.value - start.value
            size = ceil_div(length, ceil_div(length, MOST_KEYS))
            for first, taken, own_keys, values in keys.blocks(start.value, stop.value, size):
                self._take_keys(own_keys, biases, first, taken)
                self._take_values(self._packed(values, taken), first, taken)
            start.value = stop.value
            if hidden is not None:
                with when(stop.value < keys.stop):
                    stop.value = select(self._can_skip(seen, hidden), seen, keys.stop)

    def _reach(self, biases: Matrix | None, count: Value) -> tuple[Value, Value | None]:
        """Where the masked keys at the end begin, and a bias that none of those is above."""
        least = self._keys.start + 1
        if biases and not self._kernel.bias_per_query:
            peaks, last = Variable(floats(-math.inf)), Variable(count)
            for span in spans(count):
                peaks.value = at_least(peaks.value, span.only(biases.data[span], -math.inf))
            limit, hidden = largest(peaks.value) - _MASKED, Variable(constant(-math.inf, F32))
            with while_(lambda: (last.value > least) & (biases.data[last.value - 1] <= limit)):
                last.value -= 1
                hidden.value = maximum(hidden.value, biases.data[last.value])
            seen, bias = last.value, hidden.value
        elif 0 <= (right := self._kernel.window[1]) < 2**31:
            seen = maximum(self._keys.position + self._first + self._count + right, least)
            bias = constant(-math.inf, F32)
        else:
            return count, None
        return select(count - seen < _FEWEST_SKIPPED, count, seen), bias

    def _can_skip(self, start: Value, bias: Value) -> Value:
        """Whether every query would give the keys from here on 0, and their values are finite."""
        kernel, extent, spoilt = self._kernel, Variable(floats(0)), Variable(floats(0))
        for _, count, keys, values in self._keys.blocks(start, self._keys.stop):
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
        multiply_matrices(self._scores, keys, self._queries, **sizes, in_whole_tiles=True)
        if biases and self._kernel.bias_per_query:
            transpose(self._biases, biases.at(self._first, first), self._count, count)
        for span in self._spans():
            self._weigh(span, self._finish_scores(span, biases, first, count), first, count)

    def _finish_scores(
        self, span: Span, biases: Matrix | None, first: Value, count: Value
    ) -> Value:
        """Cap them and add the bias. Returns the largest so far."""
        peak, sees = Variable(self._peak[span]), Variable(self._sees[span])
        for key in loop(count):
            score = self._kernel.capped(self._scores[key][span])
            if (bias := self._bias(biases, first, key, span)) is not None:
                score += bias
                sees.value |= seen_bits(bias)
            if self._kernel.softcap or bias is not None:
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
        with when(first > self._keys.start):
            for row in loop(self._kernel.value_size):
                self._results[row][span] *= fading

    def _bias(self, biases: Matrix | None, first: Value, key: Value, span: Span) -> Value | None:
        """What is added to one key's scores: -inf where the key is hidden."""
        kernel, bias = self._kernel, None
        if biases:
            bias = self._biases[key][span] if kernel.bias_per_query else biases.data[first + key]
            bias = broadcast(bias, lanes())
        distance = first + key - (self._keys.position + self._first + span.start)
        return kernel.windowed(bias, distance.cast("trunc", I32) - vector(range(lanes()), I32))

    def _packed(self, values: Matrix, count: Value) -> Matrix:
        """For several tiles to read. Among other heads, they would evict each other."""
        if widest(self._kernel.isa) >= _MOST_QUERIES:
            return values
        size = self._kernel.value_size
        packed = Matrix(self._job.scratch(F32, MOST_KEYS * size), size)
        for key in loop(count):
            for span in unrolled_spans(size):
                packed[key][span] = values[key][span]
        return packed

    def _take_values(self, values: Matrix, first: Value, count: Value) -> None:
        multiply_matrices(
            self._results,
            Matrix(values.data, 1),
            self._scores,
            rows=self._kernel.value_size,
            width=self._count,
            depth=count,
            step=values.stride,
            add=first > self._keys.start,
        )

    def finish(self, target: Matrix) -> None:
        """A query that sees no key at all gives zeros."""
        kernel = self._kernel
        for span in self._spans():
            factor, is_blind = (
                1 / self._total[span],
                kernel.is_blind(self._sees[span], self._keys.count),
            )
            for row in loop(kernel.value_size):
                result = self._results[row][span] * factor
                self._results[row][span] = select(is_blind, 0, result)
        if kernel.is_guarded:
            self._replace_nan()
        transpose(target.at(self._first), self._results, kernel.value_size, self._count)

    def _replace_nan(self) -> None:
        """By what weights of 0 make of the values: 0, or NaN from one that is not finite."""
        found = Variable(floats(0))
        for row in loop(self._kernel.value_size):
            for span in spans(self._count):
                found.value += (result := self._results[row][span]) - result
        with when(~total(found.value).equals(0)):
            for row in loop(self._kernel.value_size):
                spoilt = self._keys.spoilt(row)
                for span in self._spans():
                    result = self._results[row][span]
                    self._results[row][span] = select(result.equals(result), result, spoilt)
