"""Resize."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.export import is_symbolic_dim

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.dims import Dim
from onnxjit.compiler.ir.graph import INTERNAL, Node
from onnxjit.compiler.ir.types import NDArray, Shape, TensorType, Type, is_float, static_shape

from ..axes import Along
from ..registry import Ints, Tensor, op
from .common import along, axis_indices, ints, widened
from .inference import contents_of, fresh_shape, numbers, numbers_in, replaced, shape_of, sizes_in
from .resize_taps import ResizedAxis, Taps, exact_ratio, resized_sizes

TAPS = INTERNAL + "Taps"


def _resized_shape(node: Node) -> Shape:
    shape = shape_of(node.input(0))
    axes = axis_indices(node.attrs.get("axes", range(len(shape))), len(shape))
    new = dict(zip(axes, _resized(node, tuple(shape[axis] for axis in axes)), strict=True))
    return tuple(new.get(axis, dim) for axis, dim in enumerate(shape))


def _resized(node: Node, old: Shape) -> Sequence[Dim]:
    scales, sizes, policy = (
        node.optional(2),
        node.optional(3),
        node.attrs["keep_aspect_ratio_policy"],
    )
    if sizes is not None and sizes.shape != (0,):
        if policy == "stretch":
            return sizes_in(sizes)
        if sizes.constant is not None and all(isinstance(dim, int) for dim in old):
            return resized_sizes(numbers(old), None, numbers_in(sizes), policy)[0]
    elif scales is not None and scales.constant is not None:
        pairs = zip(old, scales.constant.reshape(-1, 1), strict=True)
        return [
            resized_sizes([dim], scale, None, policy)[0][0]
            if isinstance(dim, int)
            else _scaled(dim, scale.item())
            for dim, scale in pairs
        ]
    return fresh_shape(len(old))


def _scaled(dim: Dim, scale: float) -> Dim:
    """Other scales than n and 1 / 2**n have a formula only up to some size."""
    numerator, denominator = scale.as_integer_ratio()
    if 1 not in (numerator, denominator):
        if not dims.is_bounded(dim) or not 2**-16 < scale < 2**16:
            return dims.fresh()
        numerator, denominator, most = exact_ratio(scale)
        if not dims.is_nonnegative(most - dim):
            return dims.fresh()
    return dim * numerator // denominator


def _unscaled(node: Node) -> Iterable[bool]:
    scales, crops = node.optional(2), node.attrs["coordinate_transformation_mode"].startswith("tf")
    return (
        () if crops or scales is None or scales.constant is None else scales.constant.ravel() == 1
    )


@op(
    "Resize",
    static="roi scales sizes",
    shape=_resized_shape,
    axes=Along("axes", idle=_unscaled),
    steps=lambda node: node.operands[1:],
)
def resize(
    x: Array,
    roi: NDArray | None = None,
    scales: NDArray | None = None,
    sizes: NDArray | None = None,
    *,
    axes: Ints | None = None,
    keep_aspect_ratio_policy: str,
    **attrs: Any,
) -> Array:
    roi, scales, sizes = (None if v is None or v.size == 0 else v for v in (roi, scales, sizes))
    chosen = axis_indices(range(x.ndim) if axes is None else axes, x.ndim)
    old = [x.shape[axis] for axis in chosen]
    wanted = None if sizes is None else ints(sizes)
    # The symbolic batch of an export counts as 1, so long as it stays as it is.
    if chosen[:1] == (0,) and is_symbolic_dim(old[0]):
        if (wanted[0] != old[0]) if wanted else (scales is None or scales[0] != 1):
            raise NotImplementedError("a symbolic size cannot be resized")
        old[0], wanted = 1, wanted and [1, *wanted[1:]]
    new, factors = resized_sizes(old, scales, wanted, keep_aspect_ratio_policy)
    crops = attrs["coordinate_transformation_mode"] == "tf_crop_and_resize"
    box = roi.reshape(2, -1) if crops and roi is not None else [[0] * len(old), [1] * len(old)]
    starts, ends = np.array(box, np.float32)

    by_size = scales is None and keep_aspect_ratio_policy == "stretch"
    plans = zip(
        chosen, map(ResizedAxis, old, new, factors, starts, ends, strict=False), strict=True
    )
    changed = {axis: plan for axis, plan in plans if not plan.is_unchanged}
    tables = (table for plan in changed.values() for table in plan.taps(attrs, by_size=by_size))
    y = resample(x, *tables, axes=list(changed))
    for axis, plan in changed.items() if crops else ():
        at = plan.coordinates(np.arange(plan.new, dtype=np.float32), "tf_crop_and_resize")
        outside = np.array(attrs["extrapolation_value"])
        y = jnp.where(
            along((at >= 0) & (at <= plan.old - 1), axis, x.ndim), y, outside.astype(x.dtype)
        )
    return y


def only_stretches(node: Node) -> bool:
    """Whether the taps along each axis follow from its two sizes and a known scale."""
    attrs, scales = node.attrs, node.optional(2)
    crops = attrs["coordinate_transformation_mode"] == "tf_crop_and_resize"
    shapes = static_shape(node.input(0).type), static_shape(node.output.type)
    # With antialiasing, the number of taps follows from the sizes too.
    is_plain = attrs["keep_aspect_ratio_policy"] == "stretch" and (
        not attrs["antialias"] or None not in shapes
    )
    is_known = scales is None or scales.constant is not None
    return is_plain and is_known and not crops and Along("axes").named(node) is not None


def _factors(node: Node) -> dict[int, Any]:
    scales = node.optional(2)
    given = () if scales is None or scales.constant is None else scales.constant
    return dict(zip(Along("axes").named(node) or (), given, strict=False))


def stretched_axes(node: Node) -> list[int]:
    old, new, factors = shape_of(node.input(0)), shape_of(node.output), _factors(node)
    return [i for i in range(len(old)) if old[i] != new[i] or factors.get(i, 1) != 1]


class Stretch(NamedTuple):
    """How such a Resize treats one axis, whatever its sizes."""

    # None if the sizes decide it.
    factor: float | None
    attrs: tuple[tuple[str, Any], ...]

    @staticmethod
    def of(node: Node, axis: int) -> Stretch:
        factors = _factors(node)
        return Stretch(float(factors.get(axis, 1)) if factors else None, (*node.attrs.items(),))

    def taps(self, old: int, new: int) -> Taps:
        scale = (
            np.float32(new) / np.float32(old) if self.factor is None else np.float32(self.factor)
        )
        plan = ResizedAxis(old, new, scale, np.float32(0), np.float32(1))
        return plan.taps(dict(self.attrs), by_size=self.factor is None)


def _taps_types(node: Node) -> list[Type]:
    shape = contents_of(node.input(0))[1], node.attrs["count"]
    return [TensorType(np.dtype(dtype), shape) for dtype in (np.int32, np.float32)]


@op(TAPS, static="sizes", types=_taps_types, numpy=True)
def kernel_taps(sizes: NDArray, *, stretch: Stretch, count: int) -> Taps:
    """From the old size and the new one. Each new sample has `count` of them."""
    positions, weights = stretch.taps(*ints(sizes))
    return positions, weights.astype(np.float32)


def _resampled_shape(node: Node) -> Shape:
    shape = shape_of(node.input(0))
    for axis, positions in zip(node.attrs["axes"], node.operands[1::2], strict=True):
        shape = replaced(shape, axis, shape_of(positions)[0])
    return shape


@op(INTERNAL + "Resample", shape=_resampled_shape)
def resample(x: Array, *tables: Tensor, axes: Ints) -> Array:
    """The tables are the positions and the weights of the taps, for each axis in turn."""
    mixes = any(table.shape[1] > 1 for table in tables)
    y = widened(x if is_float(x.dtype) else x.astype(np.float64)) if mixes else x
    for axis, positions, weights in zip(axes, tables[::2], tables[1::2], strict=True):
        terms = [_pick(y, column, axis) for column in positions.T]
        if mixes:
            factors = (along(column.astype(y.dtype), axis, x.ndim) for column in weights.T)
            terms = list(map(jnp.multiply, terms, factors, strict=True))
        y = sum(terms[1:], terms[0])
    if x.dtype.kind in "iu" and mixes:
        y = jnp.clip(jnp.rint(y), float(np.iinfo(x.dtype).min), float(np.iinfo(x.dtype).max))
    return y.astype(x.dtype)


def _pick(x: Array, positions: Tensor, axis: int) -> Array:
    repeats, is_known = len(positions) // max(x.shape[axis], 1), isinstance(positions, np.ndarray)
    if is_known and np.array_equal(positions, np.arange(x.shape[axis]).repeat(repeats)):
        return jnp.repeat(x, repeats, axis)
    return jnp.take(x, positions, axis, mode="clip")
