"""Products with packed weights: convolutions of any kind, and dense layers as those of one tap."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
from jax import Array

from onnxjit.compiler.ir.graph import INTERNAL
from onnxjit.compiler.ir.types import DType

from ...ops.common import widened
from ...ops.convolution import conv_channels_last, conv_transpose_channels_last
from ...ops.inference import like_first_operand
from ...ops.integer_products import byte_matmul
from ...ops.linalg import matmul
from ...registry import Namespace, Tensor, op
from ..codegen.emit import constant
from ..kernel import Buffer, Job, Kernel, Output, Sizes, require
from .addresses import Border, Geometry
from .paired_panels import PairedPanels
from .paired_product import PairedProduct
from .panels import Panels
from .product import Product

TAPS_BY_PHASE = INTERNAL + "TapsByPhase"

ONE_TAP = Geometry((1,), (1,), (1,), ((0, 0),))


@dataclass(frozen=True, kw_only=True)
class _PackedProduct(Kernel):
    panels: Panels

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return self.panels.dot.left, self.panels.dot.right

    @property
    def own_dtype(self) -> DType:
        return self.panels.dot.sums

    def product(self, geometry: Geometry, y: Output, weights: Buffer) -> Product | PairedProduct:
        if isinstance(self.panels, PairedPanels):
            return PairedProduct(self.panels, geometry, y, weights)
        return Product(self.panels, geometry, y, weights)


@dataclass(frozen=True, kw_only=True)
class Dense(_PackedProduct):
    """The rows of a tensor times a matrix."""

    kind = "dense"

    def rule(self, x: Array, weights: Array) -> Array:
        matrix = self.panels.unpack(weights)
        if self.own_dtype == np.int32:
            return byte_matmul(x, matrix)
        return matmul(
            x.astype(self.own_dtype), widened(matrix) if self.panels.dot.widens else matrix
        )

    def shape(self, x: Sizes, weights: Sizes) -> Sizes:
        require(x[-1:] == (self.panels.depth,) and weights == self.panels.shape)
        return *x[:-1], self.panels.columns

    def work(self, *shapes: Sizes) -> int:
        return self.panels.words

    def emit(self, job: Job, y: Output, x: Buffer, weights: Buffer) -> None:
        line = Buffer(x.data, [constant(1), x.rows, x.columns])
        self.product(ONE_TAP, y, weights).emit(job, line, [1, x.rows])


@dataclass(frozen=True, kw_only=True)
class Convolution(_PackedProduct):
    """Channels-last. The weights' rows go by tap, those of each phase together, then by channel."""

    kind = "conv"
    geometry: Geometry
    border: Border = field(default_factory=Border)

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return *super().dtypes, *self.border.dtypes

    @property
    def channels(self) -> int:
        return self.panels.depth // math.prod(self.geometry.kernel) * self.panels.groups

    def rule(self, x: Array, weights: Array, *code: Array) -> Array:
        geometry, matrix = self.geometry, widened(self.panels.unpack(weights))
        taps = matrix.reshape(math.prod(geometry.kernel), -1, matrix.shape[1])
        if geometry.transposed:
            taps = taps[np.argsort(_tap_order(geometry))]
        convolve = conv_transpose_channels_last if geometry.transposed else conv_channels_last
        w = taps.reshape(*geometry.kernel, *taps.shape[1:])
        if self.own_dtype == np.int32:
            return geometry.convolve_bytes(x, w, self.border.of_arrays(code), self.panels.groups)
        return convolve(widened(x), w, group=self.panels.groups, **geometry.attrs)

    def shape(self, x: Sizes, weights: Sizes, *code: Sizes) -> Sizes:
        require(x[-1:] == (self.channels,) and weights == self.panels.shape and not any(code))
        require(self.channels // self.panels.groups % self.panels.dot.terms == 0)
        is_plain = self.panels.dot.terms == 1 and not isinstance(self.panels, PairedPanels)
        require(is_plain or not self.geometry.transposed)
        return self.geometry.output_shape(x, self.panels.groups * self.panels.columns)

    def work(self, *shapes: Sizes) -> int:
        return self.panels.words // len(self.geometry.phases)

    def emit(self, job: Job, y: Output, x: Buffer, weights: Buffer, *code: Buffer) -> None:
        geometry, fill = self.geometry, self.border.of_buffers(code, x)
        if self.panels.groups == 1 and has_solid_rows(geometry):
            geometry = replace(geometry, kernel=(*geometry.kernel[:-1], 1))
        run = self.geometry.kernel[-1] // geometry.kernel[-1]
        self.product(geometry, y, weights).emit(job, x, y.buffer.shape[:-1], run, fill)


@op(TAPS_BY_PHASE, shape=like_first_operand)
def taps_by_phase(xp: Namespace, taps: Tensor, *, geometry: Geometry) -> Tensor:
    return taps[np.array(_tap_order(geometry))]


def _tap_order(geometry: Geometry) -> list[int]:
    return [tap for phase in geometry.phases for tap in phase]


def has_solid_rows(geometry: Geometry) -> bool:
    """Whether the taps along the last axis see one stretch of memory, and so can count as one."""
    return not geometry.transposed and geometry.dilations[-1] == 1 and not any(geometry.borders[-1])
