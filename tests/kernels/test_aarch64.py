"""The NEON code is compiled everywhere, and run where there are an emulator and a linker for it."""

import shutil
import subprocess
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from onnxjit.lowering.cpu import handler
from onnxjit.lowering.cpu.codegen import native
from onnxjit.lowering.cpu.codegen.isa import NEON
from tests.kernels.calling import assert_follows_rule, frame_of
from tests.kernels.drawing import KINDS, Draw
from tests.kernels.test_epilogues import ACTIVATIONS, SAMPLES, alone, assert_is_near_rule

TOOLS = ASSEMBLER, LINKER, EMULATOR = "aarch64-linux-gnu-as", "aarch64-linux-gnu-ld", "qemu-aarch64"
WITH_DOTS = replace(NEON, features=frozenset({"dotprod"}))
BASE, SIZE = 0x10000000, 2**26
needs_tools = pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason=f"needs {TOOLS}")

# A program that calls the handler on the memory that it is linked with, and prints the result.
START = """
.section .arena, "aw"; .incbin "memory"
.text; .global _start; _start:
ldr x0, ={frame}; bl {name}
mov x0, 1; ldr x1, ={result}; ldr x2, ={size}; mov x8, 64; svc 0
mov x0, 0; mov x8, 93; svc 0
"""


def with_dependencies(module):
    return {module}.union(*map(with_dependencies, module.dependencies))


def emulated(kernel, operands, folder):
    memory, used = np.full(SIZE, 0xFF, np.uint8), 0

    def allocate(shape, dtype, content=0):
        nonlocal used
        start, size = used, int(np.prod(shape)) * np.dtype(dtype).itemsize
        used += size + 64 + -size % 64
        array = memory[start : start + size].view(dtype).reshape(shape)
        array[...] = content
        return array

    def address(array):
        return array.ctypes.data - memory.ctypes.data + BASE

    generated = handler.generate(kernel, handler.Signature.of(kernel, operands))
    arguments = [allocate(x.shape, x.dtype, x) for x in operands]
    result = allocate(*kernel.result(operands))
    workspace = allocate((1, generated.workspace_bytes), np.uint8, 0xFF)
    frame, *_ = frame_of(arguments, [result, workspace], allocate, address)
    memory[:used].tofile(folder / "memory")
    places = {"frame": address(frame), "result": address(result), "size": result.nbytes}
    run = partial(subprocess.run, cwd=folder, check=True)
    run([ASSEMBLER], input=START.format(name=generated.handler.name, **places), text=True)
    objects = ["a.out"]
    for number, module in enumerate(with_dependencies(generated.handler.module)):
        objects.append(folder / f"{number}.o")
        objects[-1].write_bytes(native.object_code(module, "aarch64-unknown-linux-gnu"))
    run([LINKER, f"--section-start=.arena={BASE:#x}", "-o", "program", *objects])
    with (output := folder / "output").open("wb") as file:
        run([EMULATOR, "program"], stdout=file)
    return np.fromfile(output, result.dtype).reshape(result.shape)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.thorough
def test_it_compiles_for_macos(kind):
    kernel, operands = Draw(WITH_DOTS, 0).case(kind)
    generated = handler.generate(kernel, handler.Signature.of(kernel, operands()))
    for module in with_dependencies(generated.handler.module):
        assert native.object_code(module, "arm64-apple-macosx").startswith(b"\xcf\xfa\xed\xfe")


@needs_tools
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.thorough
def test_it_follows_the_rule(kind, tmp_path, request):
    for seed in range(-(-request.config.getoption("--kernels") // 5)):
        draw = Draw(WITH_DOTS, [KINDS.index(kind), seed])
        kernel, operands = draw.case(kind)
        first, *others = operands()
        arrays = draw.spoil(first) if seed % 2 and first.dtype.kind == "f" else first, *others
        assert_follows_rule(emulated(kernel, arrays, tmp_path), kernel, arrays)


@needs_tools
@pytest.mark.parametrize("op", ["Gelu", "Mish", "Sigmoid", "Exp", "Round"])
def test_its_functions_are_accurate(op, tmp_path):
    kernel = alone(NEON, op, ACTIVATIONS[op])
    assert_is_near_rule(emulated(kernel, [SAMPLES], tmp_path), kernel)
