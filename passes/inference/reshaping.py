"""Shapes of the operators that read shapes or rearrange elements."""

from __future__ import annotations

from contextlib import suppress

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.dims import Dim
from onnxjit.compiler.ir.graph import INTERNAL, Node
from onnxjit.compiler.ir.types import Shape
from onnxjit.lowering.ops.common import axis_index, axis_indices
from onnxjit.lowering.ops.shapes import equal_parts, range_length

from .broadcasting import broadcast_shapes
from .contents import whole_numbers
from .rules import (
    Undetermined,
    expect,
    fresh_shape,
    length_of,
    may_equal,
    numbers_in,
    replaced,
    shape_of,
    shape_rule,
    sizes_in,
)


@shape_rule("Shape")
def shape(node: Node) -> Shape:
    whole = node.input(0).shape
    return (
        dims.fresh() if whole is None else len(whole[node.attrs["start"] : node.attrs.get("end")]),
    )


@shape_rule("Size")
def size(node: Node) -> Shape:
    return ()


@shape_rule("Reshape")
def reshape(node: Node) -> Shape:
    old, entries = node.input(0).shape, node.input(1).type.contents
    if entries is None:
        return fresh_shape(length_of(node.input(1)))
    expect(entries.count(-1) <= 1 and all(e >= -1 for e in entries if isinstance(e, int)))
    new = tuple(
        _reshaped_dim(old, entries, axis, node.attrs["allowzero"]) for axis in range(len(entries))
    )
    if -1 not in new:
        expect(old is None or may_equal(dims.product(old), dims.product(new)))
        return new
    axis = new.index(-1)
    if old is None:
        return replaced(new, axis, dims.fresh())
    # Cancelling common dims first keeps sums and zeros out of the division.
    total, given = list(old), []
    for dim in new[:axis] + new[axis + 1 :]:
        if dim in total:
            total.remove(dim)
        else:
            given.append(dim)
    return replaced(new, axis, dims.product(total) // dims.product(given))


def _reshaped_dim(old: Shape | None, entries: Shape, axis: int, allowzero: int) -> Dim:
    """The size that an entry stands for. A symbolic one may turn out to be 0, or -1."""
    entry = entries[axis]
    if isinstance(entry, int) and (entry or allowzero):
        return entry
    if not (dims.is_nonnegative(entry) or entry in (old or ())):
        return dims.fresh()
    if allowzero or (old is not None and axis >= len(old)):
        return entry
    if old is None:
        return entry if dims.is_nonnegative(entry - 1) else dims.fresh()
    # Where 0 means an empty tensor and no other dim can be 0, the copied dim is 0 as well.
    others = entries[:axis] + entries[axis + 1 :]
    empties = dims.exact_quotient(dims.product(old), entry) is not None
    if empties and all(isinstance(other, int) and other > 0 for other in others):
        return entry
    return dims.first_nonzero(entry, old[axis])


@shape_rule("Flatten")
def flatten(node: Node) -> Shape:
    old, axis = node.input(0).shape, node.attrs["axis"]
    if old is None:
        return fresh_shape(2)
    expect(abs(axis) <= len(old))
    return dims.product(old[:axis]), dims.product(old[axis:])


@shape_rule("Squeeze")
def squeeze(node: Node) -> Shape:
    old, given = shape_of(node.input(0)), node.optional(1)
    if given is None or length_of(given) == 0:
        # A symbolic dim may be 1, and then even the rank is unknown.
        expect(all(isinstance(dim, int) or dims.is_nonnegative(dim - 2) for dim in old))
        return tuple(dim for dim in old if dim != 1)
    axes = {axis_index(axis, len(old)) for axis in numbers_in(given)}
    expect(all(may_equal(old[axis], 1) for axis in axes))
    return tuple(dim for axis, dim in enumerate(old) if axis not in axes)


@shape_rule("Unsqueeze")
def unsqueeze(node: Node) -> Shape:
    old = shape_of(node.input(0))
    rank = len(old) + length_of(node.input(1))
    if node.input(1).type.contents is None:
        return fresh_shape(rank)
    axes, rest = axis_indices(numbers_in(node.input(1)), rank), iter(old)
    return tuple(1 if axis in axes else next(rest) for axis in range(rank))


@shape_rule("Transpose")
def transpose(node: Node) -> Shape:
    if node.input(0).shape is None:
        return fresh_shape(len(node.attrs["perm"]))
    old = shape_of(node.input(0))
    perm = axis_indices(node.attrs.get("perm", range(len(old))[::-1]), len(old))
    expect(len(perm) == len(old))
    return tuple(old[axis] for axis in perm)


@shape_rule(INTERNAL + "ChannelsFirst")
def channels_first(node: Node) -> Shape:
    batch, *spatial, channels = shape_of(node.input(0))
    return batch, channels, *spatial


@shape_rule("Concat")
def concat(node: Node) -> Shape:
    shapes = [value.shape for value in node.operands if value.shape is not None]
    axis = axis_index(node.attrs["axis"], len(shapes[0]))
    result: list[Dim] = []
    for index, column in enumerate(zip(*shapes, strict=True)):
        if index == axis:
            result.append(sum(column) if len(shapes) == len(node.operands) else dims.fresh())
        else:
            result.append(next((dim for dim in column if isinstance(dim, int)), column[0]))
            expect(all(may_equal(dim, result[-1]) for dim in column))
    return tuple(result)


@shape_rule("Split")
def split(node: Node) -> list[Shape]:
    old, given, count = shape_of(node.input(0)), node.optional(1), len(node.outputs)
    axis = axis_index(node.attrs["axis"], len(old))
    whole = old[axis]
    if given is not None and length_of(given):
        parts = list(sizes_in(given))
        expect(may_equal(sum(parts), whole))
    elif isinstance(whole, int):
        parts = list(equal_parts(whole, count))
    else:
        part = dims.exact_quotient(whole, count)
        part = (whole + count - 1) // count if part is None else part
        parts = [dims.minimum(part, dims.maximum(whole - i * part, 0)) for i in range(count)]
    expect(len(parts) == count == node.attrs.get("num_outputs", count))
    return [replaced(old, axis, part) for part in parts]


def _sizes(entries: Shape) -> Shape:
    expect(all(entry >= 0 for entry in entries if isinstance(entry, int)))
    return entries


@shape_rule("Expand")
def expand(node: Node) -> Shape:
    return broadcast_shapes(shape_of(node.input(0)), _sizes(sizes_in(node.input(1))))


@shape_rule("Tile")
def tile(node: Node) -> Shape:
    pairs = zip(shape_of(node.input(0)), _sizes(sizes_in(node.input(1))), strict=True)
    return tuple(dim * count for dim, count in pairs)


@shape_rule("ConstantOfShape")
def constant_of_shape(node: Node) -> Shape:
    return _sizes(sizes_in(node.input(0)))


@shape_rule("Range")
def arange(node: Node) -> Shape:
    constants = [value.constant for value in node.operands if value.constant is not None]
    if len(constants) == 3:
        return (range_length(*constants),)
    with suppress(Undetermined):
        (start,), (limit,), (delta,) = map(whole_numbers, node.operands)
        if isinstance(delta, int) and delta:
            span = limit - start if delta > 0 else start - limit
            return (dims.maximum((span + abs(delta) - 1) // abs(delta), 0),)
    return fresh_shape(1)


@shape_rule("DepthToSpace", "SpaceToDepth")
def blocks(node: Node) -> Shape:
    (batch, channels, height, width), side = shape_of(node.input(0)), node.attrs["blocksize"]
    if node.op == "DepthToSpace":
        return batch, channels // (side * side), height * side, width * side
    return batch, channels * side * side, height // side, width // side
