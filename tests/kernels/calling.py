"""Calling a kernel as XLA does, on buffers that lie against pages which nothing may touch."""

import ctypes
import mmap
from functools import lru_cache

import jax
import numpy as np

from onnxjit.lowering.cpu import ffi, handler, pool
from onnxjit.lowering.cpu.codegen import native

_libc = ctypes.CDLL(None)


def guarded(shape, dtype, *, at_end=True):
    """An array that ends, or else starts, at such a page. It is full of NaN."""
    size, page = int(np.prod(shape)) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    inner = size + -size % page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    memory[:] = 0xFF
    for guard in (0, page + inner):
        assert _libc.mprotect(ctypes.c_void_p(memory.ctypes.data + guard), page, 0) == 0
    start = page + (inner - size) * at_end
    return memory[start : start + size].view(dtype).reshape(shape)


def frame_of(arguments, results, allocate=np.zeros, address=lambda array: array.ctypes.data):
    """XLA's call frame for these arrays, and after it all that it points to."""
    records = []

    def record(size, fields):
        records.append(words := allocate(size + 1, np.int64))
        for offset, word in fields:
            words[offset // 8] = word
        return address(words)

    def listed(items):
        return record(len(items), zip(range(0, 8 * len(items), 8), items, strict=True))

    def buffer(x):
        return record(6, [(ffi.BUFFER_DATA, address(x)), (ffi.BUFFER_DIMS, listed(x.shape))])

    groups = {ffi.FRAME_ARGUMENTS: arguments, ffi.FRAME_RESULTS: results}
    record(24, [(field, listed([*map(buffer, arrays)])) for field, arrays in groups.items()])
    return records[::-1]


def prepared(kernel, operands, threads, at_end=True):
    """A function that runs the kernel, and returns its result."""
    generated = handler.generate(kernel, handler.Signature.of(kernel, operands))
    address = native.link(generated.handler)
    pool.start_workers(kernel.isa, threads)
    arguments = [guarded(x.shape, x.dtype, at_end=at_end) for x in operands]
    for argument, operand in zip(arguments, operands, strict=True):
        argument[...] = operand
    specs = kernel.result(operands), ((threads, generated.workspace_bytes), np.uint8)
    results = [guarded(*spec, at_end=at_end) for spec in specs]
    records = frame_of(arguments, results)
    function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)

    def run(_alive=arguments):
        assert function(records[0].ctypes.data) is None
        return results[0]

    return run


def assert_follows_rule(result, kernel, operands):
    """NaN and infinities are where the rule has them, and the rest is near."""
    with jax.enable_x64(result.dtype == np.int64):
        expected = np.asarray(_ordinary(kernel)(*operands))
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    tolerance = 0 if result.dtype.kind == "i" else 1e-5 * largest
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance, err_msg=str(kernel))


@lru_cache(maxsize=1)
def _ordinary(kernel):
    return jax.jit(kernel.ordinary)
