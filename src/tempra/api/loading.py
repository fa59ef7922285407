"""`tempra.load`, which rebuilds an engine whose programs do not fit this machine or release."""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from pathlib import Path

import platformdirs
import xxhash

from tempra._version import __version__
from tempra.api.building import target_of
from tempra.api.engine import Engine, check_threads
from tempra.errors import EngineFileError, InputError, located
from tempra.plan.container import MAGIC, map_file, write_atomically
from tempra.plan.engine_file import EngineFile, StoredProgram
from tempra.plan.program import ABI
from tempra.runtime.devices import CPU, FIRST_GPU, Device

log = logging.getLogger("tempra")


def load(
    engine: str | os.PathLike[str] | bytes, *, device: str | None = None, threads: int | None = None
) -> Engine:
    """Open a saved engine, from a path or from bytes. It holds native code: load only trusted ones.

    If it has no program for this machine and release, one is built from the model inside it, and
    kept in the user's cache folder (or in `TEMPRA_CACHE_DIR`) for the next time.

    Args:
        engine: A path, or the bytes of the file.
        device: By default, the kind that the engine was built for, or else the CPU.
        threads: The most CPU threads that one run uses.
    """
    check_threads(threads)
    file = _read(engine)
    was_for_gpu = file.programs[0].target.device == "cuda"
    place = FIRST_GPU if was_for_gpu and device is None and FIRST_GPU.is_usable else CPU
    if device is not None and (place := Device.named(device)).kind == "cuda":
        place.gpu_target()
    if (stored := _fitting(file, place)) is None:
        file = _with_program_for(file, place)
        stored = file.programs[-1]
    return Engine(file, stored.decoded(), place, threads)


def is_engine(path: str | os.PathLike[str]) -> bool:
    try:
        return map_file(path)[: len(MAGIC)] == MAGIC
    except EngineFileError:
        return False


def _read(engine: str | os.PathLike[str] | bytes) -> EngineFile:
    if isinstance(engine, (bytes, bytearray, memoryview)):
        return EngineFile.read(memoryview(bytes(engine)))
    if not isinstance(engine, (str, os.PathLike)):
        raise InputError(f"an engine is loaded from a path or bytes, not a {type(engine).__name__}")
    with located(str(engine)):
        return EngineFile.read(map_file(engine))


def _fitting(file: EngineFile, device: Device) -> StoredProgram | None:
    return next((p for p in file.programs if p.abi == ABI and device.runs(p.target)), None)


def _with_program_for(file: EngineFile, device: Device) -> EngineFile:
    """The file with one more program, from the cache or else newly built."""
    folder = _cache_folder(file)
    for path in sorted(folder.glob("*.engine")):
        try:
            if cached := _fitting(_read(path), device):
                return replace(file, programs=(*file.programs, cached))
        except EngineFileError as error:
            log.warning("ignoring a cached program: %s", error.message)

    from tempra.builder.pipeline import compile_program

    target = target_of(device)
    has = ", ".join(f"{p.target.name} (ABI {p.abi})" for p in file.programs)
    log.warning(
        "the engine has programs for %s; rebuilding it for %s (ABI %d)", has, target.name, ABI
    )
    _, program = compile_program(file.durable, target, device.ordinal, {}, None, narrows=False)
    stored = StoredProgram.of(program)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        alone = EngineFile(replace(file.durable, model=b"", weights={}), (stored,))
        write_atomically(folder / f"{target.name}.engine", alone.pieces())
    except (OSError, EngineFileError) as error:
        log.warning("the rebuilt program was not cached: %s", error)
    return replace(file, programs=(*file.programs, stored))


def _cache_folder(file: EngineFile) -> Path:
    """Named by everything that a program depends on, apart from its target."""
    digest = xxhash.xxh3_128(f"{__version__} {ABI}".encode())
    for piece in EngineFile(file.durable, ()).pieces():
        digest.update(piece)
    root = os.environ.get("TEMPRA_CACHE_DIR") or platformdirs.user_cache_dir("tempra")
    return Path(root, "programs", digest.hexdigest())
