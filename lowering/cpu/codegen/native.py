"""From LLVM IR to machine code in this process. Only this file and `isa` use llvmlite."""

import ctypes
import threading
from collections import defaultdict
from concurrent.futures import Executor, Future
from functools import cache
from typing import Any

from .isa import Isa
from .module import Module, Symbol, digest
from .persistent import cached

_LINKING = threading.RLock()
_linked: set[Module] = set()
_compiling: dict[Module, Future[bytes]] = {}
# Those that no thread is using. LLVM lets only one at a time use each.
_machines = defaultdict[tuple[Isa, str | None], list[Any]](list)


@cache
def link(function: Symbol) -> int:
    """Its address. The code stays until the process ends."""
    with _LINKING:
        _add(function.module)
        _engine().finalize_object()
        address: int = _engine().get_function_address(function.name)
        return address


def address_of_function(function: Any) -> int:
    """That of one that ctypes has found."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def compile_ahead(module: Module, threads: Executor) -> None:
    """Start making the machine code, so that `link` will find it ready."""
    with _LINKING:
        for dependency in module.dependencies:
            compile_ahead(dependency, threads)
        # No thread can start once the interpreter is exiting.
        if not (module in _linked or module in _compiling) and threading.main_thread().is_alive():
            _compiling[module] = threads.submit(object_code, module)


def object_code(module: Module, triple: str | None = None) -> bytes:
    """The module as an object file, for this machine unless LLVM's name for another is given."""

    def make() -> bytes:
        return _emitted(_optimized(module, triple), module.isa, triple)

    if module.holds_addresses:
        return make()
    target = triple or _llvm().get_process_triple(), module.isa.cpu, module.isa.full_name
    return cached(f"onnxjit-{digest(module, target, _llvm().llvm_version_info)}", make)


def assembly(module: Module) -> str:
    return str(_machine(module.isa, None).emit_assembly(_optimized(module, None)))


def _optimized(module: Module, triple: str | None) -> Any:
    llvm, (machine, builder) = _llvm(), _pass_builder(module.isa, triple)
    parsed = llvm.parse_assembly(str(module), llvm.create_context())
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    # The emitter has unrolled and vectorised. What is left is to put variables in registers.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(parsed, builder)
    return parsed


def _emitted(parsed: Any, isa: Isa, triple: str | None) -> bytes:
    try:
        machine = _machines[isa, triple].pop()
    except IndexError:
        machine = _machine(isa, triple)
    code = _emit_unlocked(machine, parsed)
    _machines[isa, triple].append(machine)
    return code


def _emit_unlocked(machine: Any, parsed: Any) -> bytes:
    """llvmlite holds one lock around every call, which a module of its own context does not need.

    The way past it is not public. Should that go, modules are compiled one at a time.
    """
    ffi = _llvm().ffi
    emit = getattr(getattr(ffi.lib, "LLVMPY_TargetMachineEmitToMemory", None), "_cfn", None)
    if emit is None:
        return bytes(machine.emit_object(parsed))
    with ffi.OutputString() as error:
        if not (buffer := emit(machine, parsed, True, error)):
            raise RuntimeError(str(error))
    code = ctypes.string_at(
        ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
    )
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


def _add(module: Module) -> None:
    if module not in _linked:
        for dependency in module.dependencies:
            _add(dependency)
        ahead = _compiling.pop(module, None)
        code = object_code(module) if ahead is None else ahead.result()
        _engine().add_object_file(_llvm().ObjectFileRef.from_data(code))
        _linked.add(module)


@cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


def _machine(isa: Isa, triple: str | None) -> Any:
    if triple:
        _llvm().initialize_all_targets()
        _llvm().initialize_all_asmprinters()
    target = _llvm().Target.from_triple(triple or _llvm().get_process_triple())
    features = ",".join(f"+{name}" for name in sorted(isa.features))
    return target.create_target_machine(isa.cpu, features, opt=2, jit=True)


@cache
def _pass_builder(isa: Isa, triple: str | None) -> tuple[Any, Any]:
    machine = _machine(isa, triple)
    return machine, _llvm().create_pass_builder(machine, _llvm().create_pipeline_tuning_options())


@cache
def _engine() -> Any:
    llvm = _llvm()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    # Never freed, since a worker may still be in its code when the interpreter exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine
