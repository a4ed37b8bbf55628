"""From LLVM IR to machine code in this process. Only this file and `isa` use llvmlite."""

from __future__ import annotations

import ctypes
import threading
from functools import cache
from typing import Any

from .isa import Isa
from .module import Module

_LINKING = threading.RLock()
_linked: set[Module] = set()


def link(module: Module, symbol: str) -> int:
    """The address of one of the module's functions. The code stays until the process ends."""
    with _LINKING:
        _add(module)
        _engine().finalize_object()
        address: int = _engine().get_function_address(symbol)
        return address


def object_code(module: Module, triple: str | None = None) -> bytes:
    """The module as an object file, for this machine unless LLVM's name for another is given."""
    llvm, machine = _llvm(), _machine(module.isa, triple)
    parsed = llvm.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    # The emitter has unrolled and vectorised. What is left is to put variables in registers.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(parsed, _pass_builder(machine))
    code: bytes = machine.emit_object(parsed)
    return code


def _add(module: Module) -> None:
    if module not in _linked:
        for dependency in module.dependencies:
            _add(dependency)
        _engine().add_object_file(_llvm().ObjectFileRef.from_data(object_code(module)))
        _linked.add(module)


@cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


@cache
def _machine(isa: Isa, triple: str | None) -> Any:
    target = _llvm().Target.from_triple(triple or _llvm().get_process_triple())
    features = ",".join(f"+{name}" for name in sorted(isa.features))
    return target.create_target_machine(isa.cpu, features, opt=2, jit=True)


@cache
def _pass_builder(machine: Any) -> Any:
    return _llvm().create_pass_builder(machine, _llvm().create_pipeline_tuning_options())


@cache
def _engine() -> Any:
    llvm = _llvm()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    # Never freed, since a worker may still be in its code when the interpreter exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine
