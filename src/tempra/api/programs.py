"""An engine file's programs: which one suits a machine, and compiling another from the model."""

from __future__ import annotations

import importlib.util
import logging
from dataclasses import replace
from pathlib import Path

import xxhash

from tempra._version import __version__
from tempra.errors import EngineFileError, Error, install, located
from tempra.program.cache import cache_folder, mark_used
from tempra.program.engine_file import EngineFile, StoredProgram
from tempra.program.files import read_snapshot, write_atomically
from tempra.program.records import ABI, Target
from tempra.runtime.devices import CPU, FIRST_GPU, Device, is_gpu_present

log = logging.getLogger("tempra")

_reasons_given: set[str] = set()


def current(file: EngineFile) -> list[StoredProgram]:
    return [stored for stored in file.programs if stored.abi == ABI]


def fitting(file: EngineFile, device: Device) -> StoredProgram | None:
    """Of those that the device runs, the one that uses the most of its features."""
    runnable = (stored for stored in current(file) if device.runs(stored.target))
    return max(runnable, key=lambda stored: len(stored.target.features), default=None)


def target_of(device: Device, name: str | None = None) -> Target:
    """The target of that name, or else the one that suits the device best."""
    from tempra.backends import backend_for

    name = device.driver.target_name if name is None else _spelled(name)
    return backend_for(device.kind).find_target(name)


def default_device() -> Device:
    """The first GPU, if Tempra can compile for it and run on it, and otherwise the CPU."""
    try:
        target_of(FIRST_GPU)
    except Error as error:
        warn_of_unused_gpu(str(error))
        return CPU
    if importlib.util.find_spec("triton"):
        return FIRST_GPU
    warn_of_unused_gpu(f"compiling for it needs the package triton\n  {install('cuda')}")
    return CPU


def warn_of_unused_gpu(reason: str) -> None:
    """Say why the CPU was chosen, if the machine has a GPU. Each reason is given once."""
    if reason not in _reasons_given and is_gpu_present():
        _reasons_given.add(reason)
        log.warning("this machine has a GPU, but Tempra is using the CPU: %s", reason)


def device_for(target: str) -> Device:
    return FIRST_GPU if _spelled(target).startswith("sm") else CPU


def with_target(file: EngineFile, name: str) -> EngineFile:
    target = target_of(device := device_for(name), str(name))
    if any(stored.target == target for stored in current(file)):
        return file
    return replace(file, programs=(*file.programs, compiled(file, target, device)))


def rebuilt(file: EngineFile, device: Device) -> StoredProgram:
    """A program for the device, from the cache or else newly built."""
    folder = _folder_for(file)
    for path in _cached_in(folder):
        try:
            with located(str(path)):
                if cached := fitting(EngineFile.read(read_snapshot(path)), device):
                    mark_used(path)
                    return cached
        except EngineFileError as error:
            log.warning("ignoring a cached program: %s", error.message)
    log.warning("%s; rebuilding it", misfit(file, device))
    stored = compiled(file, target_of(device), device)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        alone = EngineFile(replace(file.durable, model=b"", weights={}), (stored,))
        write_atomically(path := folder / f"{stored.target.name}.engine", alone.pieces())
        mark_used(path)
    except (OSError, EngineFileError) as error:
        log.warning("the rebuilt program was not cached: %s", error)
    return stored


def misfit(file: EngineFile, device: Device) -> str:
    has = ", ".join(f"{stored.target.name} (ABI {stored.abi})" for stored in file.programs)
    needs = device.driver.target_name or target_of(device).name
    return f"the engine has programs for {has}, but {device} needs {needs} (ABI {ABI})"


def compiled(file: EngineFile, target: Target, device: Device) -> StoredProgram:
    from tempra.builder.pipeline import compile_program

    timer = device.ordinal if device.runs(target) else None
    _, program = compile_program(file.durable, target, timer, {}, None, narrows=False)
    return StoredProgram.of(program)


def _spelled(target: object) -> str:
    return str(target).strip().lower()


def _cached_in(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if path.suffix == ".engine")
    except OSError:  # nothing has been cached, or this user may not look
        return []


def _folder_for(file: EngineFile) -> Path:
    """Named by everything that a program depends on, apart from its target."""
    digest = xxhash.xxh3_128(f"{__version__} {ABI}".encode())
    for piece in EngineFile(file.durable, ()).pieces():
        digest.update(piece)
    return cache_folder() / "programs" / digest.hexdigest()
