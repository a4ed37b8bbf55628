"""What RNN, GRU and LSTM do in one step, given the products for their gates."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from . import activations as formulas

type State = tuple[Array, ...]
# From a hidden state and some of the gates, to its product and bias for each of those.
type Recur = Callable[[Array, slice], Sequence[Array]]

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
class Cell:
    """That of a plain RNN. Apart from `recur`, a cell is elementwise."""

    # Each with the values of its parameters.
    activations: tuple[tuple[str, tuple[float, ...]], ...]
    clip: float | None = None
    # GRU's linear_before_reset, and LSTM's input_forget.
    is_variant: bool = False

    gates: ClassVar[int] = 1
    states: ClassVar[int] = 1
    defaults: ClassVar[tuple[str, ...]] = ("Tanh",)

    @classmethod
    def for_each(cls, directions: int, attrs: Mapping[str, Any]) -> list[Cell]:
        """The lists of parameters have entries only for the functions that take them."""
        supplies = {name: iter(attrs.get(f"activation_{name}", ())) for name in ("alpha", "beta")}
        chosen, count = [], len(cls.defaults)
        for name in attrs.get("activations") or cls.defaults * directions:
            if name.lower() not in _ACTIVATIONS:
                raise NotImplementedError(f"activation {name!r} is not supported")
            usual = _ACTIVATIONS[name.lower()][1]
            chosen.append((name.lower(), tuple(next(supplies[k], v) for k, v in usual.items())))
        if len(chosen) < directions * count:
            raise ValueError(f"it needs {directions * count} activations")
        options = (
            attrs.get("clip"),
            bool(attrs.get("linear_before_reset") or attrs.get("input_forget")),
        )
        return [cls(tuple(chosen[side * count :][:count]), *options) for side in range(directions)]

    @property
    def resets_first(self) -> bool:
        """Whether its last gate's product is of the reset state, and so waits for another gate."""
        return False

    def activate(self, which: int, x: Array, *, clips: bool = True) -> Array:
        name, values = self.activations[which]
        function, usual = _ACTIVATIONS[name]
        if clips and self.clip is not None:
            x = jnp.clip(x, -self.clip, self.clip)
        return function(x, **dict(zip(usual, values, strict=True)))

    def __call__(self, recur: Recur, projected: Sequence[Array], state: State) -> State:
        return (self.activate(0, projected[0] + recur(state[0], slice(1))[0]),)


class GruCell(Cell):
    gates, defaults = 3, ("Sigmoid", "Tanh")

    @property
    def resets_first(self) -> bool:
        return not self.is_variant

    def reset(self, projected: Array, recurred: Array, x: Array) -> Array:
        """`x` through the second gate."""
        return self.activate(0, projected + recurred) * x

    def __call__(self, recur: Recur, projected: Sequence[Array], state: State) -> State:
        (h,) = state
        recurred = recur(h, slice(2 if self.resets_first else 3))
        update = self.activate(0, projected[0] + recurred[0])
        kept = self.reset(projected[1], recurred[1], h if self.resets_first else recurred[2])
        if self.resets_first:
            (kept,) = recur(kept, slice(2, 3))
        return ((1 - update) * self.activate(1, projected[2] + kept) + update * h,)


class LstmCell(Cell):
    gates, states, defaults = 4, 2, ("Sigmoid", "Tanh", "Tanh")

    def __call__(
        self, recur: Recur, projected: Sequence[Array], state: State, peepholes: Array | None = None
    ) -> State:
        h, c = state
        *gates, candidate = map(jnp.add, projected, recur(h, slice(4)), strict=True)

        def gate(which: int, memory: Array) -> Array:
            if peepholes is None:
                return self.activate(0, gates[which])
            return self.activate(0, gates[which] + peepholes.reshape(3, -1)[which] * memory)

        # ONNX orders the gates input, output, forget.
        admit = gate(0, c)
        c = (1 - admit if self.is_variant else gate(2, c)) * c + admit * self.activate(1, candidate)
        return gate(1, c) * self.activate(2, c, clips=False), c


CELLS: dict[str, type[Cell]] = {"RNN": Cell, "GRU": GruCell, "LSTM": LstmCell}
