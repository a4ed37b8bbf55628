"""The steps of RNN, GRU and LSTM. A dense kernel has projected the inputs of all of them."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from onnxjit.compiler.ir.types import DType

from ...ops.cells import Cell, GruCell, State
from ...ops.common import widened
from ...ops.linalg import matmul
from ...ops.recurrent import levels, quantized_product, stepper, unroll
from ..codegen.emit import (
    F32,
    I64,
    Index,
    Value,
    broadcast,
    ceil_div,
    floats,
    lanes,
    maximum,
    minimum,
    select,
)
from ..codegen.flow import cases, loop, spans, when
from ..codegen.memory import Pointer, Span, Variable, on_stack
from ..codegen.parameters import table
from ..kernel import FLOAT32, Buffer, Job, Kernel, Output, Sizes, require
from ..pool import equal_share
from ..primitives import emit_elementwise
from .panels import Panels
from .reductions import extremes_of
from .tile import TALLEST, Left, Matrix, Terms, height_for, multiply, store_tile, tile_of

# In multiply-adds of one step. Less than this takes no longer than waiting for another thread.
_LEAST_SHARE = 2**16


@dataclass(frozen=True, kw_only=True)
class Recurrence(Kernel):
    """Its operands are the projected inputs, the lengths, the first states, weights and biases.

    The batch comes first, and the directions lie side by side along the last axis. Each row of the
    result has the hidden state of every step, and then the last states.
    """

    kind = "recurrence"
    takes_epilogue = False
    cell: Cell
    backwards: tuple[bool, ...]
    # With a group for each gate of each direction.
    panels: Panels
    # Whether each step quantises its one row. A second row of the biases then has the scales.
    quantizes: bool = False

    @property
    def dtypes(self) -> tuple[DType, ...]:
        states = [FLOAT32] * self.cell.states
        return FLOAT32, np.dtype(np.int32), *states, self.panels.dot.right, FLOAT32

    @property
    def data_operands(self) -> int:
        return 0 if self.quantizes else 2 + self.cell.states

    def rule(self, projected: Array, lengths: Array, *others: Array) -> Array:
        (*states, weights, bias), sides = others, []
        tensors = projected.swapaxes(0, 1), widened(self.panels.unpack(weights)), bias, *states
        parts = (jnp.split(x, len(self.backwards), -1) for x in tensors)
        for reverse, inputs, matrix, own_bias, *start in zip(self.backwards, *parts, strict=True):
            if self.quantizes:
                step = stepper(
                    self.cell, partial(quantized_product, matrix, own_bias[1]), own_bias[0]
                )
            else:
                step = stepper(self.cell, partial(_product, matrix), own_bias)
            hidden, *last = unroll(
                step, inputs, tuple(start), lengths.clip(0, len(inputs)), reverse
            )
            sides.append(jnp.concatenate([hidden, jnp.stack(last)]))
        return jnp.concatenate(sides, -1).swapaxes(0, 1)

    def shape(self, projected: Sizes, lengths: Sizes, *others: Sizes) -> Sizes:
        width, groups = len(self.backwards) * self.panels.depth, self.panels.groups
        require(self.panels.depth == self.panels.columns)
        require(not (self.quantizes and self.cell.resets_first))
        require(len(projected) == 3 and groups == len(self.backwards) * self.cell.gates)
        batch, steps, columns = projected
        biases = (2, columns) if self.quantizes else (columns,)
        require(batch == 1 or not self.quantizes)
        expected = *[(batch, width)] * self.cell.states, self.panels.shape, biases
        require(columns == self.cell.gates * width and lengths == (batch,) and others == expected)
        return batch, steps + self.cell.states, width

    def work(self, *shapes: Sizes) -> int:
        return self.cell.gates * self.panels.depth

    def advance(self, *numbers: Array) -> State:
        """For one unit, from each gate's projection, each gate's product, and the state."""
        count = self.cell.gates
        projected, recurred, state = numbers[:count], numbers[count:][:count], numbers[2 * count :]
        return self.cell(lambda _, gates: recurred[gates], projected, state)

    def emit(self, job: Job, y: Output, projected: Buffer, *others: Buffer) -> None:
        """Threads take chains, or else share each step."""
        (batch, steps, _), panels = projected.shape, self.panels.per_group
        sides, size = len(self.backwards), self.panels.depth
        step = _Step(self, job, y.buffer, projected, *others)
        blocks = ceil_div(batch, height_for(self.isa, self.panels.width))
        height, pieces = ceil_div(batch, blocks), sides * blocks * panels
        worthwhile = pieces * (self.cell.gates * size * self.panels.width) // _LEAST_SHARE
        shares = minimum(minimum(job.size, pieces), worthwhile)

        stages = [step.reset, step.advance] if self.cell.resets_first else [step.advance]
        is_shared = sides * blocks < shares

        def run(round: Value, first: Value, count: Value | int) -> None:
            time = round // len(stages)
            # Going back and forth finds the weights that were used last still in the cache.
            for turn in loop(count):
                piece = first + select((time & 1).equals(0), turn, count - 1 - turn)
                chain, panel = piece // panels, piece % panels
                top = chain % blocks * height
                seat = select(is_shared, chain, job.seat)
                rows = _Chain(chain // blocks, top, minimum(batch - top, height), seat)
                for stage in cases(round % len(stages), range(len(stages))):
                    stages[stage](time, rows, panel)

        with when(~is_shared):
            for (chain,) in job.tasks(sides * blocks):
                for round in loop(steps * len(stages)):
                    run(round, chain * panels, panels)
        with when(is_shared):
            for round, share in job.rounds(steps * len(stages), shares):
                run(round, *equal_share(pieces, share, shares))


def _product(matrix: Array, h: Array, columns: slice) -> Array:
    return matmul(h, matrix[:, columns])


class _Chain(NamedTuple):
    """Some rows in one direction."""

    side: Value
    top: Value
    height: Value
    # Whose memory has what passes between the stages of a step.
    seat: Value


class _Step:
    """One step of some rows, for the units of one panel."""

    def __init__(
        self, kernel: Recurrence, job: Job, y: Buffer, projected: Buffer, *others: Buffer
    ) -> None:
        self._kernel, self._job, self._y, self._projected = kernel, job, y, projected
        self._lengths, *self._starts, self._weights, self._bias = others
        width, self._steps = kernel.cell.gates * kernel.panels.width, projected.shape[1]
        self._sums = Matrix(job.scratch(F32, TALLEST * width), width)
        pitch = kernel.panels.per_group * kernel.panels.width
        self._reset = Matrix(job.scratch(F32, TALLEST * pitch * kernel.cell.resets_first), pitch)
        self._levels, self._scale = job.scratch(F32, kernel.panels.depth), Variable(floats(1))

    def _place(self, time: Value, side: Value, row: Value) -> tuple[Value, Value, Value]:
        """Whether the row is still running, where this step lies, and where the last one did."""
        length = minimum(maximum(self._lengths.data[row].cast("sext", I64), 0), self._steps)
        is_running = time < length
        goes_back = table(self._kernel.backwards)[side].equals(1) & is_running
        now = select(goes_back, length - 1 - time, time)
        return is_running, now, select(goes_back, now + 1, now - 1)

    def _result(self, row: Value, position: Index) -> Value:
        return self._y.row(row * self._y.shape[1] + position).number

    def _old(self, state: int, time: Value, row: Value, position: Index) -> Pointer:
        first = self._starts[state].row(row).number
        return Pointer.at(select(time.equals(0), first, self._result(row, position)), F32)

    def reset(self, time: Value, chain: _Chain, panel: Value) -> None:
        """A GRU's first stage, which makes what its last gate multiplies."""
        cell, size, width = self._kernel.cell, self._kernel.panels.depth, self._kernel.panels.width
        assert isinstance(cell, GruCell)
        self._multiply(self._states(time, chain), chain, panel, range(1, 2))
        side, first, targets = chain.side, panel * width, self._reset_states(chain)
        column = (side * cell.gates + 1) * size + first
        for index in loop(chain.height):
            _, now, before = self._place(time, side, row := chain.top + index)
            inputs = self._projected.row(row * self._steps + now) + column
            old = self._old(0, time, row, before) + (side * size + first)
            for span in spans(minimum(size - first, width)):
                recurred = self._recurred(self._sums[index][span + width], span + column)
                targets[index][span + first] = emit_elementwise(
                    cell.reset, inputs[span], recurred, old[span]
                )

    def advance(self, time: Value, chain: _Chain, panel: Value) -> None:
        cell, width = self._kernel.cell, self._kernel.panels.width
        gates = range(1 if cell.resets_first else cell.gates)
        self._multiply(self._states(time, chain), chain, panel, gates)
        if cell.resets_first:
            self._multiply(Left.of(self._reset_states(chain)), chain, panel, range(2, 3))
        for index in loop(chain.height):
            sums = Matrix(self._sums[index], width)
            self._finish(time, chain.side, chain.top + index, sums, panel * width)

    def _reset_states(self, chain: _Chain) -> Matrix:
        return replace(self._reset, data=self._job.of_seat(chain.seat, self._reset.data))

    def _states(self, time: Value, chain: _Chain) -> Left:
        """The rows' old hidden states, as their products take them."""
        addresses, first = on_stack(I64, TALLEST), chain.side * self._kernel.panels.depth
        for index in loop(chain.height):
            *_, before = self._place(time, chain.side, row := chain.top + index)
            addresses[index] = self._old(0, time, row, before).number
        if not self._kernel.quantizes:
            return Left(Matrix(addresses, 0), offset=first)
        self._quantize(Pointer.at(addresses[0], F32) + first)
        return Left.of(Matrix(self._levels, 0))

    def _multiply(self, left: Left, chain: _Chain, panel: Value, gates: range) -> None:
        panels, side, height = self._kernel.panels, chain.side, chain.height
        weights = self._weights.data.to(panels.dot.stored_word)
        right = Matrix(weights + panel * panels.size, panels.width)
        apart = panels.per_group * panels.words
        own = right.at(side * self._kernel.cell.gates * apart)
        terms = Terms(left, own, panels.depth, dot=panels.dot)
        # One row would wait for its own sums, so it takes all the gates at once.
        with when(height.equals(1)):
            tile = tile_of(terms, 1, panels.width, [gate * apart * panels.width for gate in gates])
            store_tile(self._sums.at(0, gates.start * panels.width), tile, False)
        with when(height > 1):
            for gate in loop(gates.stop, gates.start):
                of_gate = replace(terms, right=own.at(gate * apart))
                multiply(self._sums.at(0, gate * panels.width), of_gate, height, panels.width)

    def _quantize(self, state: Pointer) -> None:
        size = self._kernel.panels.depth
        bounds = [broadcast(bound, lanes()) for bound in extremes_of(state, size)]
        for span in spans(size):
            self._levels[span], self._scale.value = emit_elementwise(levels, state[span], *bounds)

    def _recurred(self, sums: Value, span: Span) -> Value:
        """With its bias. `span` has its columns."""
        if self._kernel.quantizes:
            sums *= self._scale.value * self._bias.row(1)[span]
        return sums + self._bias.data[span]

    def _finish(self, time: Value, side: Value, row: Value, sums: Matrix, first: Value) -> None:
        kernel, steps = self._kernel, self._steps
        size, gates, states = kernel.panels.depth, range(kernel.cell.gates), kernel.cell.states
        is_running, now, before = self._place(time, side, row)
        inputs, unit = self._projected.row(row * steps + now), side * size + first
        columns = [(side * len(gates) + gate) * size + first for gate in gates]
        olds = [self._old(i, time, row, steps + i if i else before) + unit for i in range(states)]
        positions = now, *(steps + i for i in range(states))
        hidden, *lasts = (Pointer.at(self._result(row, at), F32) + unit for at in positions)
        for span in spans(minimum(size - first, kernel.panels.width)):
            with when(is_running):
                numbers = (
                    *(inputs[span + column] for column in columns),
                    *(self._recurred(sums[g][span], span + columns[g]) for g in gates),
                    *(old[span] for old in olds),
                )
                state = emit_elementwise(kernel.advance, *numbers)
                for target, new in zip((hidden, *lasts), (state[0], *state), strict=True):
                    target[span] = new
            with when(~is_running):
                hidden[span] = 0
                with when(time.equals(0)):
                    for last in lasts:
                        last[span] = 0
