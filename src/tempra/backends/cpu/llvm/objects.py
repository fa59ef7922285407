"""From LLVM IR to object code."""

from __future__ import annotations

import sys
from functools import lru_cache

import llvmlite.binding as llvm

from tempra.backends.cpu.machines import Machine


@lru_cache(maxsize=512)
def compile_object(source: str, machine: Machine) -> bytes:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    architecture, processor = ("aarch64", "generic") if machine.is_arm else ("x86_64", "x86-64")
    system = "apple-darwin" if sys.platform == "darwin" else "unknown-linux-gnu"
    triple = f"{architecture}-{system}"
    features = ",".join(f"+{feature}" for feature in machine.features)
    generator = llvm.Target.from_triple(triple).create_target_machine(
        processor, features, reloc="pic", codemodel="small"
    )
    # A context of its own, since the global one would keep every type and constant for good.
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = triple, str(generator.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        # The code is already vectorized and unrolled as far as the registers allow.
        options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
        with llvm.create_pass_builder(generator, options) as passes:
            passes.getModulePassManager().run(module, passes)
        return bytes(generator.emit_object(module))
