"""The builder of graphs on padded tensors, and the registry of the rules that use it.

A padded tensor has its true elements first along every axis. The rest holds anything, NaN
included, so a rule masks it wherever it could reach a true element or fail a check.
"""

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.builder import Builder, Names, Operand, Results
from onnxjit.compiler.ir.dims import Dim, Expr
from onnxjit.compiler.ir.graph import INTERNAL, Node, Value
from onnxjit.compiler.ir.protos import write_dtype
from onnxjit.compiler.ir.types import NDArray, Shape, TensorType, Type, is_float, static_shape
from onnxjit.lowering.registry import is_pure

from ...inference import infer_node
from ...redundancy import computation

type Table = Callable[[Mapping[str, int]], NDArray]


class Unpaddable(Exception):
    """The node is not provably right on padded tensors."""


def demand(condition: bool, reason: str) -> None:
    if not condition:
        raise Unpaddable(reason)


def true_shape(value: Value) -> Shape:
    if value.shape is None:
        raise Unpaddable("a rank is not known")
    return value.shape


def holds_floats(value: Value) -> bool:
    return value.dtype is not None and is_float(value.dtype)


def known_shape(padded: Value | None) -> list[int]:
    assert padded is not None
    return [dim for dim in true_shape(padded) if isinstance(dim, int)]


def known_ints(value: Value | None) -> list[int]:
    contents = () if value is None else value.type.contents
    numbers = [item for item in contents or () if isinstance(item, int)]
    demand(contents is not None and len(numbers) == len(contents), "its axes or counts vary")
    return numbers


def varying_axes(value: Value, among: Iterable[int] | None = None) -> list[int]:
    shape = true_shape(value)
    axes = range(len(shape)) if among is None else (axis % len(shape) for axis in among)
    return [axis for axis in axes if isinstance(shape[axis], Expr)]


def is_dense(axes: Shape) -> bool:
    """Whether, flattened, these axes still have all their padding at the end."""
    return not any(isinstance(dim, Expr) for dim in [dim for dim in axes if dim != 1][1:])


def has_varying_contents(value: Value) -> bool:
    return any(isinstance(item, Expr) for item in value.type.contents or ())


def varies(value: Value) -> bool:
    return has_varying_contents(value) or static_shape(value.type) is None


class Padder(Builder):
    """Rules give it values of the symbolic graph, and get values of the padded one."""

    def __init__(self, names: Names, shape_env: dims.ShapeEnv, limits: Mapping[str, int]) -> None:
        super().__init__(names)
        self.shape_env, self._limits = shape_env, limits
        self._known_limits: dict[Dim, int] = {}
        self._fitting: set[tuple[Dim, int]] = set()
        self.padded: dict[Value, Value] = {}
        # The input that brings the true sizes, and where each lies in it.
        self.sizes_input = Value(
            names.claim("sizes"), TensorType(np.dtype(np.int64), (dims.fresh(),))
        )
        self.sizes: dict[Dim, int] = {}
        # Further inputs, each with the function that makes it from the values of the symbols.
        self.tables: dict[Value, Table] = {}
        self._made: dict[Hashable, Node] = {}
        # Padded tensors that are known to hold zeros from this size on, along this axis.
        self.zeros_from: dict[Value, tuple[Dim, int]] = {}

    def infer(self, node: Node) -> Sequence[Type]:
        return infer_node(node)

    def several(self, count: int, op: str, /, *operands: Operand, **attrs: Any) -> list[Value]:
        """Rules ask for the same sizes and masks over and over, and each is made once."""
        results = super().several(count, op, *operands, **attrs)
        node, is_plain = self.nodes[-1], all(isinstance(x, int | str) for x in attrs.values())
        first = (
            self._made.setdefault(computation(node), node) if is_plain and is_pure(node) else node
        )
        if first is node:
            return results
        self.nodes.pop()
        return list(first.results)

    def __getitem__(self, value: Value) -> Value:
        if value not in self.padded and has_varying_contents(value):
            assert value.dtype is not None
            sizes = self.vector(value.type.contents or (), static_shape(value.type))
            is_wide = value.dtype == sizes.dtype
            self.padded[value] = (
                sizes if is_wide else self("Cast", sizes, to=write_dtype(value.dtype))
            )
        return self.padded.get(value, value)

    def for_subgraph(self, captures: Iterable[Value]) -> Padder:
        """A builder that sees what this one has made, and keeps its own values to itself.

        The captures are padded out here, and so not in each iteration of a loop.
        """
        padded = {value: self[value] for value in captures if varies(value)}
        inner = copy.copy(self)
        inner.nodes, inner.padded, inner._made = [], self.padded | padded, dict(self._made)
        return inner

    def receive(self, inputs: Iterable[Value]) -> None:
        """Give these inputs of a graph their padded forms."""
        for value in inputs:
            if value.dtype is not None and static_shape(value.type) is None:
                type = TensorType(value.dtype, tuple(self.limits(true_shape(value))))
                self.padded[value] = Value(value.name, type)

    def define(self, value: Value, padded: Value) -> None:
        if varies(value):
            self.padded[value] = padded
        else:
            # The nodes that are kept as they are still read the old value.
            self.nodes.append(Node("Identity", self.origin, (padded,), (value,), {}))

    def takes(self, node: Node) -> bool:
        """Whether it has dealt with the node by itself, in place of a rule."""
        return False

    def again(self, node: Node, *operands: Operand, **attrs: Any) -> list[Value]:
        """The node on these first operands, and on the padded forms of its others."""
        others = (value and self[value] for value in node.inputs[len(operands) :])
        return self.several(
            len(node.outputs), node.op, *operands, *others, **{**node.attrs, **attrs}
        )

    def sample(self, dim: Dim) -> int:
        """The size in the call that the graph is first made for."""
        size = dims.substitute(dim, self.shape_env.sample)
        if not isinstance(size, int):
            raise Unpaddable("a size does not follow from those of the inputs")
        return size

    def limit(self, dim: Dim) -> int:
        """The size that a dim is padded to."""
        if dim not in self._known_limits:
            sample, largest = self.sample(dim), dims.substitute(dim, self._limits)
            self._known_limits[dim] = max(sample, largest) if isinstance(largest, int) else sample
        return self._known_limits[dim]

    def limits(self, shape: Shape) -> list[int]:
        return list(map(self.limit, shape))

    def size(self, dim: Dim) -> Value:
        """The true size, as a scalar."""
        if isinstance(dim, int):
            return self.constant(dim)
        return self("Gather", self.sizes_input, self.position(dim))

    def position(self, dim: Dim) -> int:
        """Where it lies among the true sizes."""
        if dim not in self.sizes:
            self.sample(dim)
        return self.sizes.setdefault(dim, len(self.sizes))

    def table(self, make: Table) -> Value:
        """A tensor that the host makes for each signature."""
        like = make(self.shape_env.sample)
        value = Value(self.names.claim("table"), TensorType(like.dtype, like.shape))
        self.tables[value] = make
        return value

    def vector(self, sizes: Sequence[Dim], shape: Any = -1) -> Value:
        """The true sizes, as a tensor of this shape."""
        positions = np.array([*map(self.position, sizes)], np.int64).reshape(shape)
        return self("Gather", self.sizes_input, positions)

    def positions(self, dim: Dim) -> Value:
        return self("Range", 0, self.limit(dim), 1)

    def is_true(self, shape: Shape, axis: int) -> Value:
        """Which positions along an axis are not padding, shaped to broadcast."""
        inside = self("Less", self.positions(shape[axis]), self.size(shape[axis]))
        return self("Reshape", inside, [-1, *[1] * (len(shape) - axis - 1)])

    def mask(self, x: Value, shape: Shape, axes: Iterable[int], fill: Any) -> Value:
        """The padded tensor `x` with `fill` in the padding of these axes."""
        for axis in axes:
            is_zero = self.zeros_from.get(x) == (shape[axis], axis % len(shape))
            if isinstance(shape[axis], Expr) and not (is_zero and fill == 0):
                filler = fill if isinstance(fill, Value) else self.constant_like(fill, x)
                x = self("Where", self.is_true(shape, axis % len(shape)), x, filler)
        return x

    def masked(self, value: Value, axes: Iterable[int] | None = None, fill: Any = 0) -> Value:
        return self.mask(self[value], true_shape(value), varying_axes(value, axes), fill)

    def take(self, x: Value, positions: Value, axis: int) -> Value:
        return self(INTERNAL + "Take", x, positions, axis=axis)

    def repeated(self, x: Value, shape: Shape) -> Value:
        """With the last true elements all through the padding, so that no check fails there."""
        for axis, dim in enumerate(shape):
            if isinstance(dim, Expr):
                x = self.take(x, self("Min", self.positions(dim), self.size(dim - 1)), axis)
        return x

    def resized(self, x: Value, sizes: Sequence[int], fill: Value | None = None) -> Value:
        """With more or less padding."""
        extra = [new - old for new, old in zip(sizes, self.stored_shape(x), strict=True)]
        return self("Pad", x, [0] * len(extra) + extra, fill) if any(extra) else x

    def conformed(self, x: Value, shape: Shape) -> Value:
        """Padded as every tensor of this true shape is, for the sizes at which `x` holds it."""
        for dim, stored in zip(shape, self.stored_shape(x), strict=True):
            self.demand_room(dim, min(stored, self.limit(dim)))
        return self.resized(x, self.limits(shape))

    def demand_room(self, dim: Dim, room: int) -> None:
        if (dim, room) not in self._fitting:
            self.sample(dim)
            demand(isinstance(dim, int) or dims.is_nonnegative(dim - 1), "a size that varies is 0")
            demand(dims.is_nonnegative(room - dim), "a result outgrows its padding")
            self._fitting.add((dim, room))

    def index_limit(self, size: Dim, indices: Value) -> Dim:
        """What indices into an axis of this size are checked against. Their padding is 0."""
        demand(dims.is_nonnegative(size - 1), "it indexes an empty axis")
        return size

    def divisor(self, dim: Dim) -> Value:
        """The true size, to divide positions by. Where it is 0, they are all padding."""
        return self.size(dims.maximum(dim, 1))

    def aligned(self, value: Value, shape: Shape, *, broadcasts: bool = True) -> Value:
        """The operand, padded to go with a tensor of this shape. Axes pair up from the last."""
        own, agreed = true_shape(value), []
        demand(len(own) <= len(shape), "the ranks do not agree")
        for dim, wanted in zip(own, shape[len(shape) - len(own) :], strict=True):
            if not (broadcasts and dim == 1) and dims.is_equal(dim, wanted):
                agreed.append(wanted)
            else:
                demand(broadcasts and dims.is_equal(dim, 1), "the shapes do not agree")
                agreed.append(1)
        return self[value] if tuple(agreed) == own else self.conformed(self[value], tuple(agreed))

    def stored_shape(self, x: Value) -> tuple[int, ...]:
        if (shape := static_shape(x.type)) is None:
            raise Unpaddable("a padded shape is not known")
        return shape


type PaddingRule = Callable[[Node, Padder], Value | Results]

PADDING_RULES: dict[str, PaddingRule] = {}


def padding_rule(*ops: str) -> Callable[[PaddingRule], PaddingRule]:
    """Register how a node is computed on padded tensors. Results may have any amount of padding."""

    def register(rule: PaddingRule) -> PaddingRule:
        PADDING_RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register
