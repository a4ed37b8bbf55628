"""RNN, GRU and LSTM, as scans. The input projection of all steps is one matrix product."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from onnxjit.compiler.ir.graph import Node
from onnxjit.compiler.ir.types import Shape
from onnxjit.compiler.read.expansions import MICROSOFT

from ..faults import require
from ..registry import op
from ..settings import varying
from . import activations as formulas
from .common import widened
from .elementwise import materialize
from .inference import shape_of
from .integer_products import integer_matmul
from .linalg import matmul, matmul_transposed
from .quantization import quantize_dynamically

Activation = Callable[[Array], Array]
State = tuple[Array, ...]

# Each function with the parameters that it takes and their defaults.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], dict[str, float]]] = {
    "relu": (formulas.relu, {}),
    "tanh": (jnp.tanh, {}),
    "sigmoid": (formulas.sigmoid, {}),
    "softsign": (formulas.softsign, {}),
    "softplus": (formulas.softplus, {}),
    "elu": (formulas.elu, {"alpha": 1.0}),
    "leakyrelu": (formulas.leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (formulas.thresholded_relu, {"alpha": 1.0}),
    "hardsigmoid": (formulas.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1.0, "beta": 0.0}),
    "scaledtanh": (lambda x, alpha, beta: alpha * jnp.tanh(beta * x), {"alpha": 1.0, "beta": 1.0}),
}


@dataclass(frozen=True)
class _Direction:
    """The parameters of one direction, as a cell needs them."""

    index: int
    multiply: Callable[[Array, slice], Array]
    recurrence_bias: Array
    activations: Sequence[Activation]
    clip: float | None

    def activate(self, which: int, x: Array) -> Array:
        return self.activations[which](
            x if self.clip is None else jnp.clip(x, -self.clip, self.clip)
        )

    def recur(self, h: Array, gates: slice = slice(None)) -> Array:
        return self.multiply(h, gates) + self.recurrence_bias[gates]


# From the direction, one step's projected input and the state, to the next state.
Cell = Callable[[_Direction, Array, State], State]


@dataclass(frozen=True)
class _Weights:
    """(directions, gates * hidden, inputs), with a scale and a zero point if quantised."""

    matrices: Array
    quantization: tuple[Array, Array] | None = None

    def for_every_step(self, direction: int) -> Callable[[Array, slice], Array]:
        """XLA would otherwise slice and transpose the matrix anew in each step."""
        if self.quantization is not None:
            return partial(self.multiply, direction)
        matrix = materialize(widened(self.matrices[direction]).T)
        return lambda x, gates: matmul(x, matrix[:, gates])

    def multiply(self, direction: int, x: Array, gates: slice = slice(None)) -> Array:
        matrix = self.matrices[direction, gates]
        if self.quantization is None:
            return matmul_transposed(x, widened(matrix))
        (codes, x_scale, x_zero), (scale, zero) = quantize_dynamically(x), self.quantization
        product = integer_matmul(codes, matrix.T, x_zero, zero[direction])
        return product.astype(x.dtype) * (x_scale * scale[direction])


def _activations(names: Sequence[str], **parameters: Sequence[float]) -> list[Activation]:
    """The lists of parameters have entries only for the functions that take them."""
    supplies = {name: iter(values) for name, values in parameters.items()}
    chosen = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise NotImplementedError(f"activation {name!r} is not supported")
        function, defaults = _ACTIVATIONS[name.lower()]
        chosen.append(partial(function, **{k: next(supplies[k], v) for k, v in defaults.items()}))
    return list(chosen)


def _layer(
    cell: Cell,
    default_activations: str,
    x: Array,
    weights: tuple[_Weights, _Weights],
    bias: Array | None,
    lengths: Array | None,
    initial: Sequence[Array | None],
    *,
    direction: str,
    layout: int,
    hidden_size: int | None = None,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> State:
    w, r = (each.matrices for each in weights)
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    if not len(w) == len(r) == len(backwards) or hidden_size not in (None, r.shape[2]):
        raise ValueError("the weights do not fit direction and hidden_size")
    per_cell = len(default_activations.split())
    names = activations or default_activations.split() * len(backwards)
    functions = _activations(names, alpha=activation_alpha, beta=activation_beta)

    steps = widened(x.swapaxes(0, layout))
    blank = jnp.zeros((len(r), steps.shape[1], r.shape[2]), steps.dtype)
    states = [blank if s is None else widened(s.swapaxes(0, layout)) for s in initial]
    biases = jnp.zeros((len(r), 2 * r.shape[1]), steps.dtype) if bias is None else widened(bias)
    if lengths is not None:
        require((lengths >= 0) & (lengths <= steps.shape[0]), "a sequence length is out of range")

    results = []
    for index, reverse in enumerate(backwards):
        input_bias, recurrence_bias = jnp.split(biases[index], 2)
        own = functions[index * per_cell :][:per_cell]
        once = partial(weights[1].multiply, index)
        multiply = once if steps.shape[0] == 1 else weights[1].for_every_step(index)
        side = _Direction(index, multiply, recurrence_bias, own, clip)
        projected = weights[0].multiply(index, steps) + input_bias
        start = tuple(state[index] for state in states)
        results.append(_unroll(partial(cell, side), projected, start, lengths, reverse))
    y, *final = (jnp.stack(parts).astype(x.dtype) for parts in zip(*results, strict=True))
    y = y.transpose(2, 1, 0, 3) if layout else y.swapaxes(0, 1)
    return y, *(state.swapaxes(0, layout) for state in final)


def _unroll(
    cell: Callable[[Array, State], State],
    inputs: Array,
    start: State,
    lengths: Array | None,
    reverse: bool,
) -> State:
    """The hidden state of every step, and the last state. Past a row's length, outputs are 0."""

    def step(state: State, item: tuple[Array, Array]) -> tuple[State, Array]:
        time, projected = item
        # XLA does not vectorise a loop that has the slicing of this step fused into it.
        new = cell(materialize(projected), state)
        if lengths is None:
            return new, new[0]
        active = (time < lengths)[:, None]
        kept = tuple(jnp.where(active, *pair) for pair in zip(new, state, strict=True))
        return kept, jnp.where(active, new[0], 0)

    final, hidden = lax.scan(
        step, varying(start), (jnp.arange(inputs.shape[0]), inputs), reverse=reverse
    )
    if lengths is not None:
        final = tuple(jnp.where(lengths[:, None] > 0, state, 0) for state in final)
    return hidden, *final


def _recurrent_shapes(node: Node) -> list[Shape]:
    first, second, _ = shape_of(node.input(0))
    sides = 2 if node.attrs.get("direction") == "bidirectional" else 1
    size = node.attrs.get("hidden_size") or shape_of(node.input(2))[2]
    if node.attrs.get("layout"):
        return [(first, second, sides, size), *[(first, sides, size)] * 2]
    return [(first, sides, second, size), *[(sides, second, size)] * 2]


_layer_op = partial(
    op, shape=_recurrent_shapes, work=lambda x, weight, result: (2, *x[:2], *weight), sums=True
)


@_layer_op("RNN")
def rnn(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    **attrs: Any,
) -> State:
    def cell(side: _Direction, projected: Array, state: State) -> State:
        return (side.activate(0, projected + side.recur(state[0])),)

    return _layer(cell, "Tanh", x, (_Weights(w), _Weights(r)), bias, lengths, [h], **attrs)


@_layer_op("GRU")
def gru(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    *,
    linear_before_reset: int,
    **attrs: Any,
) -> State:
    gates, rest = slice(2 * r.shape[2]), slice(2 * r.shape[2], None)

    def cell(side: _Direction, projected: Array, state: State) -> State:
        (h,) = state
        recurred = side.recur(h) if linear_before_reset else side.recur(h, gates)
        update, reset = jnp.split(side.activate(0, projected[:, gates] + recurred[:, gates]), 2, 1)
        remembered = (
            reset * recurred[:, rest] if linear_before_reset else side.recur(reset * h, rest)
        )
        return ((1 - update) * side.activate(1, projected[:, rest] + remembered) + update * h,)

    return _layer(cell, "Sigmoid Tanh", x, (_Weights(w), _Weights(r)), bias, lengths, [h], **attrs)


@_layer_op("LSTM")
def lstm(x: Array, w: Array, r: Array, *rest: Array | None, **attrs: Any) -> State:
    return _lstm(x, (_Weights(w), _Weights(r)), *rest, **attrs)


@_layer_op(MICROSOFT + "DynamicQuantizeLSTM")
def quantized_lstm(
    x: Array, w: Array, r: Array, *rest: Any, direction: str = "forward", **attrs: Any
) -> State:
    weights = _Weights(w.mT, (rest[5], rest[6])), _Weights(r.mT, (rest[7], rest[8]))
    return _lstm(x, weights, *rest[:5], direction=direction, layout=0, **attrs)


def _lstm(
    x: Array,
    weights: tuple[_Weights, _Weights],
    bias: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    c: Array | None = None,
    peepholes: Array | None = None,
    *,
    input_forget: int = 0,
    **attrs: Any,
) -> State:
    def cell(side: _Direction, projected: Array, state: State) -> State:
        h, c = state
        *gates, candidate = jnp.split(projected + side.recur(h), 4, 1)

        def gate(which: int, memory: Array) -> Array:
            if peepholes is None:
                return side.activate(0, gates[which])
            return side.activate(
                0, gates[which] + peepholes[side.index].reshape(3, -1)[which] * memory
            )

        # ONNX orders the gates input, output, forget.
        admit = gate(0, c)
        c = (1 - admit if input_forget else gate(2, c)) * c + admit * side.activate(1, candidate)
        return gate(1, c) * side.activations[2](c), c

    return _layer(cell, "Sigmoid Tanh Tanh", x, weights, bias, lengths, [h, c], **attrs)
