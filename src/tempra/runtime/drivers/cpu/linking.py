"""Linking object code into the process."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import llvmlite.binding as llvm

from tempra.errors import DeviceError

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
# There is one linker for the process, so that it is never freed before a library that it linked.
# JITLink keeps an object in one piece. The default linker may put code and its constants more than
# 2 GiB apart in a large process, and then aborts.
_LINKER = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
_numbers = itertools.count()


class LinkedCode:
    """Linked code, which stays mapped for as long as this object lives."""

    def __init__(self, binaries: Iterable[bytes], names: Iterable[str]) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for binary in binaries:
            builder.add_object_img(binary)
        for name in names:
            builder.export_symbol(name)
        try:
            self._symbols = builder.link(_LINKER, f"tempra{next(_numbers)}")
        except RuntimeError as error:
            raise DeviceError(f"the engine's code cannot be linked: {error}") from error

    def __getitem__(self, name: str) -> int:
        address: int = self._symbols[name]
        return address
