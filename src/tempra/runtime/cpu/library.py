"""Linking object code into the process."""

from __future__ import annotations

from collections.abc import Iterable

import llvmlite.binding as llvm

from tempra.errors import DeviceError


class Library:
    """Linked code, which stays mapped for as long as this object lives."""

    def __init__(self, binaries: Iterable[bytes], names: Iterable[str]) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        builder = llvm.JITLibraryBuilder().add_current_process()
        for binary in binaries:
            builder.add_object_img(binary)
        for name in names:
            builder.export_symbol(name)
        linker = llvm.create_lljit_compiler(suppress_errors=True)
        try:
            self._symbols = builder.link(linker, "tempra")
        except RuntimeError as error:
            raise DeviceError(f"the engine's code cannot be linked: {error}") from error
        self._symbols.linker = linker  # it must be the last to go

    def __getitem__(self, name: str) -> int:
        address: int = self._symbols[name]
        return address
