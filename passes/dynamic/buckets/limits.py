"""What a bucket costs, and so how wide it should be."""

import enum
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.dims import Dim, Expr, ShapeEnv, evaluated
from onnxjit.compiler.ir.graph import Graph
from onnxjit.compiler.ir.types import TensorType, Type
from onnxjit.lowering.cpu.call import KERNEL, kernel_work
from onnxjit.lowering.cpu.kernel import WORK_PER_ELEMENT
from onnxjit.lowering.cpu.kernels.copy import COPY
from onnxjit.lowering.registry import rule_of

from ...cost import WORK_PER_CALL, compiling_cost, running_cost
from ...prologue import split_prologue
from .padder import demand, has_varying_contents

type Sample = Mapping[str, int]

# Room that is never touched still costs a little to map, and is no use past a point.
_BYTES_PER_WORK, _MOST_BYTES = 2, 2**26
# Between kernels, XLA has little to fuse a node with and one thread to run it on.
_PER_LONE_ELEMENT, _PER_PADDED_BYTE = 80, 3
_SHARE_OF_MASKS = 0.25
# How many times its sample a size may be padded to, if kernels skip the padding and if none does.
_WIDEST_REACH, _MASKED_REACH = 256, 8
# The share of a call's work that a bucket may waste without anyone minding, or noticing.
SLACK, _UNNOTICED = 0.1, 0.03
# A compilation is spared if this many calls waste no more than it takes.
_CALLS_PER_COMPILATION = 32


class Purpose(enum.Enum):
    # Nothing has been seen to vary yet.
    IN_CASE = enum.auto()
    # A call is waiting, since no executable can serve its sizes.
    COVER = enum.auto()
    # Calls have wasted much in a bucket that is too large for them.
    TIGHTEN = enum.auto()


@dataclass(frozen=True)
class Costs:
    """In multiply-adds, by the symbols of a graph that is yet to be padded."""

    # That of the kernels, which skip the padding, and that of the nodes which do not.
    skipping: Dim
    padding: Dim
    # The bytes of the tensors that vary.
    tensors: tuple[Dim, ...]
    compiling: int

    @staticmethod
    def of(graph: Graph) -> Costs:
        _, body = split_prologue(graph)
        nodes = [node for node in body.walk() if not any(map(has_varying_contents, node.results))]
        work = Counter(map(kernel_work, nodes))
        others = [n for n in nodes if n.op not in (KERNEL, COPY) and not rule_of(n).reshapes]
        values = (*graph.inputs, *(value for node in nodes for value in node.results))
        tensors = set(map(_varying_bytes, {value.type for value in values}))
        # These all exist at one time.
        tensors.add(sum(_varying_bytes(value.type) for value in (*graph.inputs, *graph.outputs)))
        varying = tuple(size for size in tensors if isinstance(size, Expr))
        skipping = sum(each * count for each, count in work.items())
        padding = running_cost(others, WORK_PER_ELEMENT if skipping == 0 else _PER_LONE_ELEMENT)
        # What those read is padded for them, however small their own results are.
        read = {x for node in others for x in node.operands}
        read -= {y for node in others for y in node.results}
        padding += sum(_varying_bytes(x.type) for x in read) * _PER_PADDED_BYTE
        return Costs(skipping, padding, varying, compiling_cost(graph))

    def of_call(self, sizes: Sample, limits: Sample) -> int:
        return evaluated(self.skipping, sizes) + evaluated(self.padding, limits)

    def of_exact_call(self, sizes: Sample) -> int:
        return self.of_call(sizes, sizes) - int(evaluated(self.padding, sizes) * _SHARE_OF_MASKS)

    def room(self, limits: Sample) -> int:
        return max((evaluated(size, limits) for size in self.tensors), default=0)


def _varying_bytes(type: Type) -> Dim:
    size = (
        type.dtype.itemsize * dims.product(type.shape or ()) if isinstance(type, TensorType) else 0
    )
    return size if isinstance(size, Expr) else 0


def snug_limits(sizes: Sample) -> dict[str, int]:
    return {name: _step_up(size) for name, size in sizes.items()}


def choose_limits(
    costs: Costs, shape_env: ShapeEnv, seen: Sample, purpose: Purpose
) -> dict[str, int]:
    """The next step up for each size, and further ones while they cost little.

    `seen` has the largest of each size that has changed. Those come first, so that buckets do not
    multiply.
    """
    sample, limits = shape_env.sample, snug_limits(shape_env.sample)
    work = costs.of_call(sample, limits)
    if purpose is Purpose.IN_CASE:
        demand(work <= (1 + SLACK) * costs.of_call(sample, sample), "its padding would cost time")

    def cost(limits: Sample) -> int:
        return costs.of_call(sample, limits) + costs.room(limits) // _BYTES_PER_WORK

    least, most_bytes = cost(limits), max(_MOST_BYTES, 2 * costs.room(limits))

    def widen(goals: Sample, allowance: float) -> None:
        """Each size takes a step in turn."""
        growing = deque(goals)
        while growing:
            name = growing.popleft()
            wider = limits | {name: _step_up(limits[name] + 1)}
            is_cheap = cost(wider) <= least + allowance and costs.room(wider) <= most_bytes
            if limits[name] < goals[name] and is_cheap:
                limits.update(wider)
                growing.append(name)

    reach = _MASKED_REACH if costs.skipping == 0 else _WIDEST_REACH
    widest = {name: min([n * reach, *shape_env.upper_bounds(name)]) for name, n in sample.items()}
    generous = SLACK * work
    if purpose is Purpose.COVER:
        spared = costs.compiling / _CALLS_PER_COMPILATION
        widen(seen, generous := max(generous, min(spared, work - WORK_PER_CALL)))
    widen(widest, _UNNOTICED * work)
    widen({name: widest[name] for name in seen}, generous)
    return limits


def _step_up(size: int) -> int:
    """The first of 2, 3, 4, 6, 8, 12, 16, 24 and so on that holds the size."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power
