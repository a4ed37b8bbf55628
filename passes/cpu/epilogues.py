"""Moving elementwise nodes into the epilogue of the kernel that they follow."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.dims import Dim, Expr, broadcasts_to, estimate
from onnxjit.compiler.ir.graph import Node, Value
from onnxjit.compiler.ir.schemas import has_mixed_dtypes
from onnxjit.compiler.ir.types import Shape, bounded_shape
from onnxjit.lowering.cpu.call import KERNEL
from onnxjit.lowering.cpu.codegen.isa import host_isa
from onnxjit.lowering.cpu.epilogue import Apply, Epilogue, Number, Operand
from onnxjit.lowering.cpu.kernel import Kernel
from onnxjit.lowering.cpu.kernels.copy import COPY
from onnxjit.lowering.cpu.kernels.rows import Elementwise
from onnxjit.lowering.cpu.primitives import TYPES
from onnxjit.lowering.ops import BROADCASTING, ELEMENTWISE, RESHAPES
from onnxjit.lowering.ops.inference import shape_of
from onnxjit.lowering.registry import inspected_operands, rule_of

from ..driver import Rewrite, Rewriter, rewrite
from ..matching import made_by

# How far back a node looks for a kernel, and how long an epilogue may grow.
_MOST_NODES, _MOST_STEPS = 12, 48
# Less than this is not worth a kernel of its own.
_FEWEST_ELEMENTS, _FEWEST_COLUMNS = 2**13, 16
_ROUND_NUMBERS = frozenset([-1, 0, 0.5, 1, 2, 3, 6])


@rewrite(*ELEMENTWISE)
def fuse_epilogue(node: Node, build: Rewriter) -> Value | None:
    """Takes in all the nodes between a kernel and this one, if nothing else reads their results."""
    if node.output.dtype not in TYPES:
        return None
    before = _elementwise_before(node, build)
    kernels = {made_by(value, KERNEL) for each in before for value in each.operands}
    # The latest, since the others' results are in memory by then.
    for call in sorted(
        filter(build.holds, filter(None, kernels)), key=build.position, reverse=True
    ):
        nodes = _depending_on(call, before)
        others = {
            value
            for each in nodes
            for value in each.operands
            if value.producer not in (call, *nodes)
        }
        nodes = (
            sorted((n for x in others for n in _from_bytes(x, build)), key=build.position) + nodes
        )
        reads = Counter(value for each in nodes for value in each.operands)
        is_closed = all(build.uses(n.output) <= reads[n.output] for n in (call, *nodes[:-1]))
        keeps_shape = all(each.output.shape == call.output.shape for each in nodes)
        if is_closed and keeps_shape and (fused := _extended(call, nodes, build)):
            return fused
    return None


@rewrite(*ELEMENTWISE)
def late_reshape(node: Node, build: Rewriter) -> Value | None:
    """One that stands between a kernel and this node would end the epilogue."""
    shape = bounded_shape(node.output.type)
    calls = {x: c for x in node.operands if x.shape == shape and (c := _reshaped_call(x, build))}
    if not (shape and calls):
        return None
    x, call = next(iter(calls.items()))
    own = shape_of(call.output)

    def target(value: Value) -> Shape | None:
        if value.shape is None or value.shape == shape:
            return value.shape and own
        if set(value.shape) <= {1}:
            return ()
        return own[-1:] if set(value.shape[:-1]) <= {1} and own[-1] == shape[-1] else None

    targets = {value: target(value) for value in node.operands}
    if None in targets.values() or 0 in own or not _is_sound(node):
        return None
    shaped = {
        v: v if v.shape == to else build("Reshape", v, to)
        for v, to in targets.items()
        if v is not x
    }
    inputs = (call.output if value is x else value and shaped[value] for value in node.inputs)
    return build("Reshape", build(node.op, *inputs, **node.attrs), shape)


def _reshaped_call(value: Value, build: Rewriter) -> Node | None:
    """The kernel whose result this is, if nothing else reads that in any of its shapes."""
    inner = value
    while (reshape := made_by(inner, *RESHAPES)) and build.has_one_use(inner):
        inner = reshape.input(0)
    call = made_by(inner, KERNEL)
    is_alone = inner is not value and build.has_one_use(inner)
    return (
        call
        if call and is_alone and build.holds(call) and call.attrs["kernel"].takes_epilogue
        else None
    )


def _elementwise_before(node: Node, build: Rewriter) -> list[Node]:
    """The node, after some of the elementwise nodes that lead to it."""
    found = [node]
    for each in found:
        for producer in (made_by(value, *ELEMENTWISE) for value in each.operands):
            if (
                producer
                and producer not in found
                and build.holds(producer)
                and len(found) < _MOST_NODES
            ):
                found.append(producer)
    return [*sorted(found[1:], key=build.position), node]


def _depending_on(call: Node, nodes: list[Node]) -> list[Node]:
    reached = [call]
    for node in nodes:
        if any(value.producer in reached for value in node.operands):
            reached.append(node)
    return reached[1:]


def _from_bytes(value: Value, build: Rewriter) -> list[Node]:
    """The nodes that dequantise it, which take less time than writing its floats would."""
    chain: list[Node] = []
    while (
        (node := made_by(value, "Cast", "Sub", "Mul"))
        and build.holds(node)
        and build.has_one_use(value)
    ):
        chain.append(node)
        if (value := node.input(0)).dtype in (np.int8, np.uint8):
            return [] if build.is_fixed(value) or value.shape != chain[0].output.shape else chain
    return []


def _extended(call: Node, nodes: list[Node], build: Rewriter) -> Value | None:
    """The kernel with these nodes at the end of its epilogue, if it can have them."""
    kernel: Kernel = call.attrs["kernel"]
    steps, operands = list(kernel.epilogue.steps), list(call.operands)
    numbers: dict[Value | None, int | None] = {None: None, call.output: len(steps)}
    for node in nodes:
        if not _is_sound(node):
            return None
        for value in (value for value in node.operands if value not in numbers):
            if value.constant is not None and _is_compiled_in(value, node):
                steps.append(Number(value.constant.dtype, value.constant.tobytes()))
            elif value.dtype in TYPES and _spreads(value, node.output):
                steps.append(Operand(value.dtype))
                operands.append(value)
            else:
                return None
            numbers[value] = len(steps)
        inputs: list[Any] = [*map(numbers.get, node.inputs)]
        if rule_of(node).commutes:
            inputs.sort()
        steps.append(Apply(node.op, tuple(inputs), tuple(node.attrs.items())))
        numbers[node.output] = len(steps)

    epilogue = Epilogue(tuple(steps))
    fits = kernel.takes_epilogue and len(steps) <= _MOST_STEPS
    if not (fits and epilogue.can_be_emitted(kernel.own_dtype, kernel.isa)):
        return None
    build.begin(call.name)
    return build(KERNEL, *operands, **{**call.attrs, "kernel": replace(kernel, epilogue=epilogue)})


def _is_compiled_in(value: Value, reader: Node) -> bool:
    """Other numbers are operands, so that layers which differ only in those share their code."""
    if value.constant is None or value.constant.size != 1:
        return False
    if value in inspected_operands(reader) or value.dtype not in TYPES:
        return True
    return value.constant.item() in _ROUND_NUMBERS


def _spreads(value: Value, result: Value) -> bool:
    shape = bounded_shape(value.type)
    return shape is not None and broadcasts_to(shape, result.shape or ())


def _is_sound(node: Node) -> bool:
    """An epilogue has few types, and would broadcast and promote what the node itself refuses."""
    if node.output.dtype not in TYPES:
        return False
    fits = node.op in BROADCASTING or all(
        set(value.shape or ()) <= {1} for value in node.operands[1:]
    )
    return fits and not has_mixed_dtypes(node, [x.dtype if x else None for x in node.inputs])


def elementwise_kernels(threads: int | None) -> Rewrite:
    """A rewrite that starts a kernel at a large elementwise node whose operand is in memory."""

    @rewrite(*ELEMENTWISE)
    def start(node: Node, build: Rewriter) -> Value | None:
        shape = bounded_shape(node.output.type) or ()
        if len(shape) < 2 or (isinstance(shape[-1], int) and shape[-1] < _FEWEST_COLUMNS):
            return None
        if _is_large_outer(node):
            node = with_a_whole_operand(node, build)
        return as_elementwise(node, build, filter(is_worth_a_kernel, node.operands), threads)

    return start


def with_a_whole_operand(node: Node, build: Rewriter) -> Node:
    """A kernel starts from one that has the shape of the result."""
    if any(x.shape == node.output.shape for x in node.operands):
        return node
    first, *others = node.inputs
    return replace(node, inputs=(build("Expand", first, list(shape_of(node.output))), *others))


def _is_large_outer(node: Node) -> bool:
    """Whether it makes a matrix of vectors, as of a mask, which XLA would fill to its limits."""
    count = dims.product(node.output.shape or ())
    is_outer = all(x.shape != node.output.shape and x.dtype in TYPES for x in node.operands)
    return is_outer and isinstance(count, Expr) and _is_large(count)


def as_elementwise(
    node: Node, build: Rewriter, starts: Iterable[Value], threads: int | None
) -> Value | None:
    """A kernel that reads the first of these operands to have the shape of the result."""
    x, isa = next((x for x in starts if x.shape == node.output.shape), None), host_isa()
    if x is None or x.dtype not in TYPES or node.output.dtype not in TYPES or isa is None:
        return None
    copy = build(KERNEL, x, kernel=Elementwise(isa=isa, dtype=x.dtype), threads=threads)
    assert copy.producer is not None
    inputs = tuple(copy if value is x else value for value in node.inputs)
    return _extended(copy.producer, [replace(node, inputs=inputs)], build)


def is_worth_a_kernel(value: Value) -> bool:
    """Whether one should start at a brief node that reads the value.

    XLA fuses such a node with the one before, unless the value is in memory in any case. In a
    bucket it would also work through all the padding, and between kernels it would end their row.
    """
    if (shape := bounded_shape(value.type)) is None:
        return False
    count = dims.product(shape)
    while reshape := made_by(value, *RESHAPES):
        value = reshape.input(0)
    # A call's indices have to be checked, which no kernel does.
    is_input = value.producer is None and value.data is None and value.dtype != np.int64
    is_in_memory = is_input or made_by(value, KERNEL, COPY, "Concat") is not None
    is_large = _is_large(count)
    if isinstance(count, Expr):
        return is_in_memory or is_large
    return made_by(value, KERNEL) is not None or (is_in_memory and is_large)


def _is_large(count: Dim) -> bool:
    """Or would be in a wide bucket, as a mask for each pair of tokens."""
    return estimate(count) >= _FEWEST_ELEMENTS or dims.is_quadratic(count)
