"""The transforms of Winograd's F(m, 3), which makes an m x m tile of outputs from m + 2 x m + 2.

Input and weights are taken as polynomials, and evaluated at 0, at infinity and at some pairs of
opposite points. Their products at those points are those of the output, which is interpolated.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from onnxjit.compiler.ir.graph import INTERNAL, Node
from onnxjit.compiler.ir.types import Shape

from ...ops.inference import shape_of
from ...registry import Namespace, Tensor, op
from ..codegen.emit import F32, Value, at_least, floats, fma, lanes, largest, total
from ..codegen.flow import Routine, loop, spans
from ..codegen.memory import Pointer, Span, Variable, on_stack
from .tile import Matrix

WINOGRAD_WEIGHTS = INTERNAL + "WinogradWeights"

# For each size of tile, the positive points. Large and small ones would magnify the error.
_POINTS = {2: (1.0,), 4: (0.625, 1.5)}


def _transformed_shape(node: Node) -> Shape:
    *_, channels, filters = shape_of(node.input(0))
    return (node.attrs["tile"] + 2) ** 2 * channels, filters


@op(WINOGRAD_WEIGHTS, shape=_transformed_shape)
def transform_weights(xp: Namespace, w: Tensor, *, tile: int) -> Tensor:
    """From (3, 3, in, out) to a matrix that has `in` rows for each pair of points."""
    points = [0, *(sign * point for point in _POINTS[tile] for sign in (1, -1))]
    scales = [math.prod(p - other for other in points if other != p) for p in points]
    rows = np.vander(points, 3, increasing=True) / np.array(scales)[:, None]
    one_axis = np.vstack([rows, [0, 0, 1]])
    both_axes = np.kron(one_axis, one_axis).astype(np.float32)
    return (both_axes @ w.reshape(9, -1)).reshape(-1, w.shape[-1])


def _combined(coefficients: Iterable[float], values: Sequence[Value]) -> Value:
    """Their weighted sum, which starts from a term that needs no multiplication if there is one."""
    pairs = [(c, x) for c, x in zip(coefficients, values, strict=False) if c]
    (factor, first), *others = sorted(pairs, key=lambda pair: pair[0] != 1)
    start = first if factor == 1 else first * factor
    return reduce(lambda sum, pair: fma(pair[1], pair[0], sum), others, start)


def _evaluated(line: Sequence[Value]) -> list[Value]:
    """The input's transform along one axis."""
    points = _POINTS[len(line) - 2]
    everywhere = polyfromroots([point * point for point in points])
    results = [_combined(everywhere, line[0::2])]
    for point in points:
        elsewhere = polyfromroots([other * other for other in points if other != point])
        even, odd = _combined(elsewhere, line[2::2]), _combined(elsewhere, line[1::2])
        results += [fma(odd, point, even), fma(odd, -point, even)]
    return [*results, _combined(everywhere, line[1::2])]


def _interpolated(line: Sequence[Value]) -> list[Value]:
    """The output's transform along one axis."""
    at_zero, *paired, at_infinity = line
    pairs = list(zip(paired[0::2], paired[1::2], strict=True))
    parts = [a + b for a, b in pairs], [a - b for a, b in pairs]
    size = len(paired)
    return [
        _combined(
            [power == 0, power == size - 1, *(point**power for point in _POINTS[size])],
            [at_zero, at_infinity, *parts[power % 2]],
        )
        for power in range(size)
    ]


def _on_both_axes(
    transform: Callable[[Sequence[Value]], list[Value]],
    side: int,
    read: Callable[[int], Value],
    write: Callable[[int, Value], None],
) -> None:
    """Elements are numbered row by row. Each is read late and written early, to spare registers."""
    columns = [transform([read(i * side + j) for i in range(side)]) for j in range(side)]
    for i, row in enumerate(zip(*columns, strict=True)):
        for j, result in enumerate(line := transform(row)):
            write(i * len(line) + j, result)


def transform_input(tile: int, spectra: Matrix, pixels: Matrix, channels: int) -> Value:
    """Returns the largest magnitude in the tile. `pixels` has the address of one in each row."""
    Routine(_transform_input, (tile,))(spectra, pixels, channels, most := on_stack(F32, 1))
    return most[0]


def _transform_input(
    tile: int, spectra: Matrix, pixels: Matrix, channels: Value, most: Pointer
) -> None:
    peak = Variable(floats(0))

    def transform(span: Span) -> None:
        def read(index: int) -> Value:
            x = Pointer.at(pixels[index][0], F32)[span]
            peak.value = at_least(peak.value, abs(x))
            return x

        def write(index: int, x: Value) -> None:
            spectra[index][Span(span.start)] = x

        _on_both_axes(_evaluated, tile + 2, read, write)

    for span in spans(channels):
        transform(span)
    most[0] = largest(peak.value)


def transform_output(tile: int, results: Matrix, products: Matrix, width: int) -> Value:
    """Returns whether all the results are finite."""
    Routine(_transform_output, (tile,))(results, products, width, flaw := on_stack(F32, 1))
    return flaw[0].equals(0)


def _transform_output(
    tile: int, results: Matrix, products: Matrix, width: Value, flaw: Pointer
) -> None:
    probe = Variable(floats(0))

    def transform(span: Span) -> None:
        written = []

        def write(index: int, y: Value) -> None:
            results[index][span] = y
            written.append(y)

        _on_both_axes(_interpolated, tile + 2, lambda index: products[index][span], write)
        probe.value = fma(reduce(Value.__add__, written), 0, probe.value)

    for column in loop(width, step=lanes()):
        transform(Span(column))
    flaw[0] = total(probe.value)
