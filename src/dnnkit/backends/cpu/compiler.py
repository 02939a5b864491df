"""LLVM's language to an object file. This is the only module that loads the compiler."""

import functools

import llvmlite.binding as llvm

from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.targets import Target


@functools.cache
def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # ELF on every system: our own linker reads it, and it calls nothing outside itself.
    return llvm.Target.from_triple(f"{target.architecture}-unknown-linux-gnu").create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )


def _passes(target: Target) -> tuple[llvm.ModulePassManager, llvm.PassBuilder]:
    """Generators unroll and vectorise for themselves, so all that is left is to put variables in registers.

    They serve one module: a run leaves callbacks in the builder that point into its own stack frame.
    """
    manager = llvm.create_new_module_pass_manager()
    manager.add_sroa_pass()
    return manager, llvm.create_pass_builder(_machine(target), llvm.create_pipeline_tuning_options(speed_level=0))


def compile_module(source: Module) -> bytes:
    machine = _machine(source.target)
    # A shared context would keep every constant and type for the life of the process.
    with llvm.create_context() as context, llvm.parse_assembly(source.text(), context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        manager, builder = _passes(source.target)
        manager.run(module, builder)
        return machine.emit_object(module)
