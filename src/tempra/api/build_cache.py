"""Builds that are kept by content, so that the same build in a later process compiles nothing.

An entry is a stripped engine, and the place in the model of each weight that it lacks. Entries
are written atomically and have checksums, so processes share the folder without locks.
"""

from __future__ import annotations

import functools
import json
import logging
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from tempra.errors import EngineFileError, InputError
from tempra.precision.weights import narrowed
from tempra.program import container
from tempra.program.cache import cache_folder, mark_used
from tempra.program.engine_file import EngineFile
from tempra.program.files import write_atomically
from tempra.symbolic.dtypes import Array

if TYPE_CHECKING:
    from tempra.importer.model_file import ParsedModel

log = logging.getLogger("tempra")

LIMIT_VARIABLE, DEFAULT_MEGABYTES = "TEMPRA_BUILD_CACHE_MB", 1024
# The libraries whose releases can change what a build gives.
_LIBRARIES = ("llvmlite", "ml_dtypes", "numpy", "onnx", "onnx-ir", "triton")

PluginIdentity = Sequence[str]

__all__ = [
    "BuildCacheEntry",
    "cache_folder",
    "cache_limit",
    "cached_files",
    "recorded_warnings",
    "trim_cache",
]


class BuildCacheEntry:
    """The place of one build in the cache, whether or not it has been built yet."""

    def __init__(self, model: ParsedModel, settings: Mapping[str, Any]) -> None:
        """Raises `TypeError` if the settings are not plain data."""
        digest = xxhash.xxh3_128(_compiler_digest())
        triton = {name: x for name, x in sorted(os.environ.items()) if name.startswith("TRITON")}
        digest.update(json.dumps([settings, triton], default=_plain).encode())
        digest.update(model.proto.SerializeToString(deterministic=True))
        digest.update(_checksum(model.tensors).encode())
        self._model, self._path = model, cache_folder() / "builds" / f"{digest.hexdigest()}.build"

    def load(self) -> EngineFile | None:
        """The engine with its weights, if it is there. The build's warnings are logged again."""
        try:
            header, (stripped,) = container.unpack(memoryview(self._path.read_bytes()))
            file = EngineFile.read(stripped)
        except OSError:
            return None
        except EngineFileError as error:
            log.warning("building again, since %s is damaged: %s", self._path, error.message)
            return None
        if _any_registered(header["plugins"]):
            return None
        given = {name: self._model.tensors[number] for name, number in header["tensors"].items()}
        made = narrowed(file.durable, given)
        weights = {name: made.get(name, absent) for name, absent in file.durable.weights.items()}
        if _checksum(weights.values()) != header["weights"]:
            log.debug("building again, since the cached build's weights were not reproduced")
            return None
        mark_used(self._path)
        log.info("the build was found in the cache, as %s", self._path)
        for message in header["warnings"]:
            log.warning("%s", message)
        return replace(file, durable=replace(file.durable, weights=weights, missing=frozenset()))

    def store(
        self,
        file: EngineFile,
        weights: Mapping[str, Array],
        plugins: Sequence[PluginIdentity],
        warnings: Sequence[str],
    ) -> None:
        """`weights` are the model's own, and `plugins` those that its nodes ask for.

        A registered plugin may depend on anything in its process, so no key could describe it.
        """
        if _any_registered(plugins):
            return
        numbers = {id(tensor): number for number, tensor in enumerate(self._model.tensors)}
        header = {
            "name": self._model.name or self._model.proto.graph.name,
            "tensors": {name: numbers[id(weight)] for name, weight in weights.items()},
            "weights": _checksum(file.durable.weights.values()),
            "plugins": plugins,
            "warnings": warnings,
        }
        stripped = replace(file.durable, missing=frozenset(file.durable.weights))
        pieces = container.pack(header, [b"".join(replace(file, durable=stripped).pieces())])
        try:
            cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            write_atomically(self._path, pieces)
            mark_used(self._path)
            trim_cache(cache_limit())
        except (OSError, EngineFileError) as error:
            log.warning("the build was not cached: %s\n  set TEMPRA_CACHE_DIR elsewhere", error)


@contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """Those that this thread logs meanwhile."""
    messages: list[str] = []
    thread = threading.get_ident()

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and threading.get_ident() == thread:
            messages.append(record.getMessage())
        return True

    log.addFilter(note)  # A handler would silence Python's own, which prints by default.
    try:
        yield messages
    finally:
        log.removeFilter(note)


# The folder as a whole


@dataclass(frozen=True)
class CachedFile:
    """A build, or a program that `load` rebuilt."""

    path: Path
    bytes: int
    last_used: float  # As `time.time` gives it.

    def description(self) -> dict[str, str]:
        """Its model, precision and target, as far as it can be read."""
        try:
            header, sections = container.unpack(data := memoryview(self.path.read_bytes()))
            file = EngineFile.read(sections[0] if self.path.suffix == ".build" else data)
        except (OSError, EngineFileError):
            return {"model": "(unreadable)", "precision": "", "target": ""}
        return {
            "model": header.get("name", "(a loaded engine)"),
            "precision": file.durable.settings.precision,
            "target": file.programs[0].target.name,
        }


def cache_limit() -> int:
    """The most bytes that are kept. With 0, builds are not cached."""
    text = os.environ.get(LIMIT_VARIABLE, "").strip() or str(DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise InputError(
            f"{LIMIT_VARIABLE} must be a whole number of megabytes, not {text!r}",
            hint="0 turns the build cache off",
        )
    return int(text) * 2**20


def cached_files() -> list[CachedFile]:
    """The most recently used first."""
    folder, digest, found = cache_folder(), "[0-9a-f]" * 32, []
    for pattern in (f"builds/{digest}.build", f"programs/{digest}/*.engine"):
        for path in folder.glob(pattern):
            with suppress(FileNotFoundError):  # Another process has just removed it.
                status = path.stat()
                found.append(CachedFile(path, status.st_size, status.st_mtime))
    return sorted(found, key=lambda file: file.last_used, reverse=True)


def trim_cache(limit: int) -> list[CachedFile]:
    """Keep the most recently used files that fit in so many bytes, and give the others."""
    removed = []
    for file in cached_files():
        if limit and file.bytes <= limit:
            limit -= file.bytes
        else:
            file.path.unlink(missing_ok=True)
            removed.append(file)
    return removed


# Keys


@functools.cache
def _compiler_digest() -> bytes:
    """Tempra's source stands for its release, so that an edited checkout never finds old code."""
    import importlib.metadata  # It is slow to import, and `load` does not need it.

    digest = xxhash.xxh3_128()
    for path in sorted(Path(__file__).parents[1].rglob("*.py*")):
        if path.parent.name != "__pycache__":
            with suppress(OSError):  # Editors leave broken links as locks.
                digest.update(path.read_bytes())
    for library in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            digest.update(f"{library} {importlib.metadata.version(library)}".encode())
    return digest.digest()


def _checksum(arrays: Iterable[Array]) -> str:
    digest = xxhash.xxh3_128()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _plain(setting: object) -> object:
    if isinstance(setting, (np.ndarray, np.generic)):
        return setting.tolist()
    if isinstance(setting, Mapping):
        return dict(setting)
    raise TypeError(f"a {type(setting).__name__} is not plain data")


def _any_registered(plugins: Sequence[PluginIdentity]) -> bool:
    if not plugins:
        return False
    from tempra.plugins.registry import get_plugin_registry

    return any(get_plugin_registry().get_creator(*identity) for identity in plugins)
