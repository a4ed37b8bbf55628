"""The seam: one JAX primitive that is a kernel on one CPU, and the ordinary rule elsewhere.

Other platforms, exports, meshes and derivatives all get the ordinary rule.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from onnxjit.compiler.ir.dims import Dim, estimate
from onnxjit.compiler.ir.graph import INTERNAL, Node
from onnxjit.compiler.ir.types import TensorType, Type

from .. import xla
from ..registry import op
from ..settings import is_on_a_mesh, tracing
from .codegen.isa import runnable
from .codegen.native import compile_ahead
from .ffi import foreign_function
from .handler import LEAST_WORK_PER_THREAD, Code, Signature, doing_nothing, generate
from .kernel import Broadcast, Kernel, Rows, Sizes
from .pool import start_workers, usable_cores

KERNEL, BOUNDED_KERNEL = INTERNAL + "Kernel", INTERNAL + "BoundedKernel"


_PRIMITIVE = Primitive("onnxjit_kernel")


def _call_types(node: Node) -> list[Type]:
    shape, dtype = node.attrs["kernel"].result([x.type for x in node.operands])
    return [TensorType(dtype, shape)]


@op(KERNEL, types=_call_types)
def call_kernel(*operands: Array, kernel: Kernel, threads: int | None = None) -> Array:
    """`threads` is the most that it may use. By default that is all that the process may."""
    if is_on_a_mesh(operands) or any(x.size == 0 for x in operands):
        return _ordinary(*operands, kernel=kernel)
    result: Array = _PRIMITIVE.bind(*operands, kernel=kernel, threads=threads)
    return result


def _ordinary(*operands: Array, kernel: Kernel, threads: int | None = None) -> Array:
    # This may be traced long after the model was, under the caller's settings.
    with tracing(operands), jax.default_matmul_precision("highest"):
        return kernel.ordinary(*operands)


def _result(*operands: Any, kernel: Kernel, threads: int | None) -> Any:
    return jax.core.ShapedArray(*kernel.result(operands))


def _of_some(kernel: Kernel, operands: Sequence[Any], free: Sequence[bool]) -> Callable[..., Array]:
    """The ordinary rule as a function of the operands that are free."""

    def function(*given: Array) -> Array:
        unread = iter(given)
        merged = (next(unread) if is_free else x for x, is_free in zip(operands, free, strict=True))
        return _ordinary(*merged, kernel=kernel)

    return function


def _jvp(primals: Any, tangents: Any, *, kernel: Kernel, threads: int | None) -> Any:
    varies = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    points, directions = (
        [x for x, chosen in zip(group, varies, strict=True) if chosen]
        for group in (primals, tangents)
    )
    return jax.jvp(_of_some(kernel, primals, varies), points, directions)


def _transpose(cotangent: Any, *operands: Any, kernel: Kernel, threads: int | None) -> Any:
    is_linear = [ad.is_undefined_primal(x) for x in operands]
    unknown = (x.aval for x in operands if ad.is_undefined_primal(x))
    transposed = jax.linear_transpose(_of_some(kernel, operands, is_linear), *unknown)
    results = iter(transposed(ad.instantiate_zeros(cotangent)))
    return [next(results) if linear else None for linear in is_linear]


def _batched(
    operands: Sequence[Array], axes: Sequence[int | None], *, kernel: Kernel, threads: int | None
) -> tuple[Array, int]:
    """The new axis joins the result's first one, unless it runs through a weight."""
    own = len(kernel.dtypes)
    if any(axis is not None for axis in axes[kernel.data_operands : own]):
        return jax.vmap(partial(_ordinary, kernel=kernel), tuple(axes))(*operands), 0
    pairs = list(zip(operands, axes, strict=True))
    stacks = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    count = next(x.shape[axis] for x, axis in pairs if axis is not None)
    shape, _ = kernel.result([jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in stacks])

    def folded(index: int, stack: Array) -> Array:
        sizes, is_weight = stack.shape[1:], kernel.data_operands <= index < own
        if index >= own:
            is_weight = axes[index] is None and Broadcast.of(sizes, shape).rows is Rows.ONE
            sizes = (1,) * (len(shape) - len(sizes)) + sizes
        if is_weight:
            return operands[index]
        rest = sizes[1:]
        spread = jnp.broadcast_to(stack.reshape(len(stack), *sizes), (count, shape[0], *rest))
        return spread.reshape(count * shape[0], *rest)

    result = call_kernel(
        *map(folded, range(len(stacks)), stacks, strict=True), kernel=kernel, threads=threads
    )
    return result.reshape(count, *shape), 0


_lower_ordinarily = mlir.lower_fun(_ordinary, multiple_results=False)


def _lower_for_cpu(context: mlir.LoweringRuleContext, *operands: Any, **parameters: Any) -> Any:
    if not xla.runs_here_on_one_device(context):
        return _lower_ordinarily(context, *operands, **parameters)
    return mlir.lower_fun(_foreign_call, multiple_results=False)(context, *operands, **parameters)


def _foreign_call(*operands: Array, kernel: Kernel, threads: int | None) -> Array:
    shape, dtype = kernel.result(operands)
    if 0 in shape:
        return jnp.zeros(shape, dtype)
    signature, work = Signature.of(kernel, operands), kernel.total_work(operands)
    return _launch(kernel, signature, operands, shape, work, threads)


def _bounded_types(node: Node) -> list[Type]:
    return [TensorType(node.attrs["signature"].result[0], node.attrs["shape"])]


@op(BOUNDED_KERNEL, types=_bounded_types)
def call_bounded(
    *operands: Array,
    kernel: Kernel,
    signature: Signature,
    positions: tuple[int, ...],
    shape: Sizes,
    work: int,
    most_work: int,
    threads: int | None = None,
) -> Array:
    """A kernel in a bucket, whose last operand has the true sizes.

    `shape` and `most_work` are those at the bucket's limits, and `work` that at its sample. No
    transformation sees a bucket, so this needs no ordinary rule.
    """
    arguments = (*operands, np.array(positions, np.int64))
    return _launch(kernel, signature, arguments, shape, most_work, threads)


def _launch(
    kernel: Kernel,
    signature: Signature,
    arguments: Sequence[Any],
    shape: Sizes,
    work: int,
    threads: int | None,
) -> Array:
    code, count = generate(kernel, signature), _team_size(work, threads)
    start_workers(kernel.isa, count)
    workspace = jax.ShapeDtypeStruct((count, code.workspace_bytes), np.uint8)
    specs = jax.ShapeDtypeStruct(shape, signature.result[0]), workspace
    result: Array = foreign_function(code.handler, specs)(*arguments)[0]
    return result


def _team_size(work: int, threads: int | None) -> int:
    worthwhile = max(work // LEAST_WORK_PER_THREAD, 1)
    return min(worthwhile, usable_cores(), threads or worthwhile)


def workspace_shape(node: Node) -> tuple[int, int]:
    """The threads that a kernel's node may use, and the bytes that each needs."""
    work = node.attrs.get("most_work") or estimate(kernel_work(node))
    return _team_size(work, node.attrs.get("threads")), code_of(node).workspace_bytes


def prepare_kernels(nodes: Iterable[Node]) -> None:
    """Start compiling their code, to go on while weights are packed and the graph is traced."""
    threads = ThreadPoolExecutor(usable_cores(), "onnxjit-llvm")
    for code in map(code_of, filter(is_kernel, nodes)):
        compile_ahead(code.function.module, threads)
    threads.shutdown(wait=False)


def code_of(node: Node) -> Code:
    kernel, types = node.attrs["kernel"], [x.type for x in node.operands]
    return generate(kernel, node.attrs.get("signature") or Signature.of(kernel, types))


def is_kernel(node: Node) -> bool:
    return node.op in (KERNEL, BOUNDED_KERNEL)


def kernel_work(node: Node) -> Dim:
    """What a kernel's node does at the true sizes, in multiply-adds. Other nodes do none."""
    if node.op == KERNEL:
        work: Dim = node.attrs["kernel"].total_work([x.type for x in node.operands])
        return work
    return node.attrs.get("work", 0) if node.op.startswith(INTERNAL) else 0


def uninitialized(specs: Sequence[jax.ShapeDtypeStruct], *earlier: Array) -> Sequence[Array]:
    """Arrays that nothing is written to, and that XLA takes to be made after the earlier ones."""
    arrays: Sequence[Array] = foreign_function(doing_nothing(runnable()[0]), specs)(*earlier)
    return arrays


_PRIMITIVE.def_impl(_ordinary)
_PRIMITIVE.def_abstract_eval(_result)
ad.primitive_jvps[_PRIMITIVE] = _jvp
ad.primitive_transposes[_PRIMITIVE] = _transpose
batching.primitive_batchers[_PRIMITIVE] = _batched
mlir.register_lowering(_PRIMITIVE, _lower_ordinarily)
mlir.register_lowering(_PRIMITIVE, _lower_for_cpu, platform="cpu")
