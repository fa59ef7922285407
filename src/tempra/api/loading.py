"""`tempra.load`, which rebuilds an engine whose programs do not fit this machine or release."""

from __future__ import annotations

import os
from dataclasses import replace

from tempra.api import programs
from tempra.api.engine import Engine
from tempra.api.options import Budget, check_switches, checked_budget, checked_threads
from tempra.errors import EngineFileError, InputError, located
from tempra.program.container import check_magic, has_magic
from tempra.program.engine_file import EngineFile
from tempra.program.files import read_snapshot, read_start
from tempra.runtime.devices import CPU, FIRST_GPU, Device
from tempra.runtime.forks import fork_barrier
from tempra.runtime.recorder import recorded


@recorded
def load(
    engine: str | os.PathLike[str] | bytes,
    *,
    device: str | None = None,
    threads: int | None = None,
    weight_budget: Budget = None,
    rebuild: bool = True,
    trust_code: bool = True,
) -> Engine:
    """Open a saved engine, from a path or from bytes. It holds native code: load only trusted ones.

    If it has no program for this machine and release, one is built from the model inside it, and
    kept in the user's cache folder (or in `TEMPRA_CACHE_DIR`) for the next time.

    The engine does not depend on its file, which may be changed or deleted afterwards.

    Args:
        engine: A path, or the bytes of the file.
        device: By default, a GPU if the engine was built for one and this machine has one that
            Tempra can use. If a GPU is there and is not used, a warning says why.
        threads: The most CPU threads that one run uses.
        weight_budget: The most bytes of weights to keep on the device, or "auto" for as many as
            fit. The others are streamed in each run. By default, all are kept.
        rebuild: If false, it is an error that no program in the file fits.
        trust_code: If false, the file's programs and the cache are ignored, and one is built.
    """
    check_switches(rebuild=rebuild, trust_code=trust_code)
    threads, budget = checked_threads(threads), checked_budget(weight_budget)
    file = read_file(engine)
    place = _default_device(file, rebuild) if device is None else Device.named(device)
    _ = place.driver  # If the device cannot be used, this says why.
    if not trust_code:
        if not rebuild:
            raise InputError("trust_code=False leaves no program to run unless rebuild=True")
        stored = programs.compiled(file, programs.target_of(place), place)
        file = replace(file, programs=(stored,))
    elif (fitting := programs.fitting(file, place)) is not None:
        stored = fitting
    else:
        if not rebuild:
            raise EngineFileError(
                programs.misfit(file, place),
                hint="load it with rebuild=True, or add that target with engine.add_target",
            )
        stored = programs.rebuilt(file, place)
        file = replace(file, programs=(*file.programs, stored))
    with fork_barrier:
        program = stored.decoded()
    return Engine(file, program, place, threads, budget)


def is_engine(path: str | os.PathLike[str]) -> bool:
    return has_magic(read_start(path))


def read_file(engine: str | os.PathLike[str] | bytes) -> EngineFile:
    if isinstance(engine, (bytes, bytearray, memoryview)):
        return EngineFile.read(memoryview(bytes(engine)))
    if not isinstance(engine, (str, os.PathLike)):
        raise InputError(f"an engine is loaded from a path or bytes, not a {type(engine).__name__}")
    with located(str(engine)):
        if start := read_start(engine):  # A large file of another kind is not copied first.
            check_magic(start)
        return EngineFile.read(read_snapshot(engine))


def _default_device(file: EngineFile, rebuild: bool) -> Device:
    """As for a build, except that an engine which was first built for the CPU is not moved."""
    if programs.fitting(file, FIRST_GPU):
        return FIRST_GPU
    if file.programs[0].target.device == CPU.kind:
        programs.warn_of_unused_gpu(
            'the engine was built for the CPU\n  to move it, load it with device="cuda"'
        )
        return CPU
    # With no rebuild, the error that follows names the target that the GPU needs.
    return FIRST_GPU if not rebuild and FIRST_GPU.is_usable else programs.default_device()
