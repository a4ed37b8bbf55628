"""Normalisation layers."""

from collections.abc import Callable
from functools import partial

import numpy as np

from onnxjit.compiler.ir.graph import Node, Value
from onnxjit.compiler.ir.types import Shape, static_shape

from ..driver import Rewriter
from ..matching import Either, Op, Pattern, number_in, replaces


def _square(x: Pattern) -> Either:
    return Either(Op("Pow", x, 2), Op("Mul", x, x))


def _inverse(x: Pattern) -> Either:
    return Either(Op("Reciprocal", x), Op("Div", 1, x))


def _deviation(x: Pattern) -> Op:
    return Op("Sqrt", Op("Add", Op("ReduceMean", _square(x), "square_axes", keepdims=1), "epsilon"))


def _divided(x: Pattern, divisor: Pattern) -> Either:
    return Either(Op("Div", x, divisor), Op("Mul", x, _inverse(divisor)))


_MEAN = Op("ReduceMean", "x", "axes", keepdims=1)
_CENTRED = Op("Sub", "x", _MEAN)
# TensorFlow multiplies out (x - mean) * factor.
_FACTOR = Op("Mul", _inverse(_deviation(_CENTRED)), "scale")


def _normalized(op: str, build: Rewriter, x: Value, epsilon: Value, *axes: Value) -> Value | None:
    """With a scale of ones, if all the axes are the same trailing ones of a fixed size."""
    number, rank = number_in(epsilon), x.rank
    # In 16 bits the written-out form overflows, and in 64 an attribute would round epsilon.
    if number is None or not rank or x.dtype != np.float32 or (epsilon.rank or 0) > rank:
        return None
    lists = [value.type.contents or () for value in axes]
    trailing = list(range(rank - len(lists[0]), rank))
    if not trailing or any(
        sorted(a % rank for a in each if isinstance(a, int)) != trailing for each in lists
    ):
        return None
    sizes = [dim for dim in (x.shape or ())[trailing[0] :] if isinstance(dim, int) and dim > 0]
    if len(sizes) != len(trailing):
        return None
    return build(op, x, np.ones(sizes, np.float32), axis=-len(sizes), epsilon=number)


@replaces(_divided(_CENTRED, _deviation(_CENTRED)))
def layer_norm(
    build: Rewriter, x: Value, epsilon: Value, axes: Value, square_axes: Value
) -> Value | None:
    return _normalized("LayerNormalization", build, x, epsilon, axes, square_axes)


@replaces(Op("Add", Op("Mul", "x", _FACTOR), Op("Sub", "bias", Op("Mul", _MEAN, _FACTOR))))
def multiplied_out_layer_norm(
    build: Rewriter,
    x: Value,
    epsilon: Value,
    axes: Value,
    square_axes: Value,
    scale: Value,
    bias: Value,
) -> Value | None:
    y = _normalized("LayerNormalization", build, x, epsilon, axes, square_axes)
    return y and build("Add", build("Mul", y, scale), bias)


def _keras_layer_norm(mean: Callable[[Pattern], Op]) -> Op:
    """It takes the moments of the centred values, whose own mean is only a rounding error."""
    centred = Op("Sub", "x", mean("x"))
    variance = Op("Max", Op("Sub", mean(_square(centred)), _square(mean(centred))), 0)
    factor = _inverse(Op("Sqrt", Op("Add", variance, "epsilon")))
    return Op("Mul", centred, Op("Mul", factor, "scale"))


@replaces(
    Either(
        _keras_layer_norm(lambda x: Op("ReduceMean", x, "axes", keepdims=1)),
        _keras_layer_norm(partial(Op, "GlobalAveragePool")),
    )
)
def keras_layer_norm(
    build: Rewriter, x: Value, epsilon: Value, scale: Value, axes: Value | None = None
) -> Value | None:
    axes = axes or build.constant([*range(2, x.rank or 0)], np.int64)
    y = _normalized("LayerNormalization", build, x, epsilon, axes)
    return y and build("Mul", y, scale)


@replaces(_divided("x", _deviation("x")))
def rms_norm(build: Rewriter, x: Value, epsilon: Value, square_axes: Value) -> Value | None:
    return _normalized("RMSNormalization", build, x, epsilon, square_axes)


def _is_filled(value: Value, number: int) -> bool:
    return value.constant is not None and bool((value.constant == number).all())


def _parameter(value: Value, norm: Node, build: Rewriter) -> Value | None:
    """The value in the shape of the layer's scale, if it varies only where that does."""
    own, shape = static_shape(norm.input(1).type), value.shape
    if own is None or shape is None or len(shape) > (norm.output.rank or 0):
        return None
    spread: Shape = own
    if norm.op == "GroupNormalization":
        spread = (*own, *[1] * ((norm.output.rank or 0) - 2))
    leading, rest = shape[: -len(spread)], shape[-len(spread) :]
    fits = rest == spread and set(leading) <= {1} and build.is_fixed(value)
    return (value if shape == own else build("Reshape", value, list(own))) if fits else None


def _norms(*operands: Pattern) -> Either:
    ops = ("LayerNormalization", "RMSNormalization", "GroupNormalization")
    return Either(*(Op(op, "x", *operands, name="norm") for op in ops))


@replaces(Op("Mul", Either(_norms("ones"), _norms("ones", "zeros")), "scale"))
def absorb_scale(
    build: Rewriter, norm: Node, ones: Value, scale: Value, zeros: Value | None = None
) -> Value | None:
    plain = _is_filled(ones, 1) and (zeros is None or _is_filled(zeros, 0))
    given = _parameter(scale, norm, build) if plain else None
    return given and build(norm.op, norm.input(0), given, zeros, **norm.attrs)


@replaces(Op("Add", Either(_norms("scale"), _norms("scale", "zeros")), "bias"))
def absorb_bias(
    build: Rewriter, norm: Node, scale: Value, bias: Value, zeros: Value | None = None
) -> Value | None:
    plain = norm.op != "RMSNormalization" and (zeros is None or _is_filled(zeros, 0))
    given = _parameter(bias, norm, build) if plain else None
    return given and build(norm.op, norm.input(0), scale, given, **norm.attrs)


_GROUPS = Op("InstanceNormalization", Op("Reshape", "x", "rows"), "scale", "bias", name="norm")


@replaces(Op("Reshape", _GROUPS, "shape", name="root"))
def group_norm(
    build: Rewriter, x: Value, scale: Value, bias: Value, norm: Node, root: Node
) -> Value | None:
    """PyTorch writes it as an InstanceNormalization of each group's elements in a row."""
    match x.shape, norm.output.shape:
        case (batch, int(channels), _, *_), (same, int(groups), *_) if batch == same and groups:
            restored = root.output.shape == x.shape or root.input(1).type.contents == x.shape
            if (
                restored
                and channels % groups == 0
                and all(build.is_fixed(v) and v.shape == (groups,) for v in (scale, bias))
            ):
                owners = np.arange(groups).repeat(channels // groups)
                scale, bias = (build("Gather", each, owners) for each in (scale, bias))
                return build("GroupNormalization", x, scale, bias, num_groups=groups, **norm.attrs)
    return None


@replaces(Op("Sqrt", Op("ReduceSum", _square("x"), "axes", name="total")))
def euclidean_norm(build: Rewriter, x: Value, axes: Value, total: Node) -> Value | None:
    """Dividing by it stays a node: LpNormalization has no epsilon, and gives 0 for 0 / 0."""
    reduces = x.dtype == np.float32 and x.rank and axes.type.contents
    return build("ReduceL2", x, axes, **total.attrs) if reduces else None


NORMALIZATIONS = (
    layer_norm,
    multiplied_out_layer_norm,
    keras_layer_norm,
    rms_norm,
    absorb_scale,
    absorb_bias,
    group_norm,
    euclidean_norm,
)
