"""The creators that this process knows, and the ways in which more are added."""

from __future__ import annotations

import importlib
import importlib.util
import logging
import os
import re
import sys
import threading
from pathlib import Path
from typing import NamedTuple

import xxhash

from tempra.errors import InputError, located
from tempra.plugins.classes import Creator
from tempra.plugins.failures import PluginError, blaming
from tempra.plugins.library import creators_in

log = logging.getLogger("tempra")

ENTRY_POINTS = "tempra.plugins"
HOW_TO_REGISTER = (
    "register it first: import the module that defines it, call tempra.plugins.load(FILE), "
    f"pass --plugins FILE_OR_MODULE, or install a package with a {ENTRY_POINTS!r} entry point"
)


class Identity(NamedTuple):
    name: str
    version: str = "1"
    namespace: str = ""

    def __str__(self) -> str:
        return f"plugin {self.name!r} (version {self.version!r}, namespace {self.namespace!r})"


class PluginRegistry:
    def __init__(self) -> None:
        self._creators: dict[Identity, Creator] = {}
        self._libraries: dict[str, list[Creator]] = {}
        # The search has its own lock: it may wait for an import that is registering a plugin.
        self._lock, self._searching = threading.RLock(), threading.RLock()
        self._has_looked_at_packages = False

    def register_creator(self, creator: Creator, plugin_namespace: str | None = None) -> bool:
        """False, with a warning, if there is one of that name, version and namespace already."""
        if not isinstance(creator, Creator) or not creator.name:
            raise InputError(f"{creator!r} is not an instance of a creator's class, with a name")
        if not creator.devices or not {*creator.devices} <= {"cpu", "cuda"}:
            raise InputError(
                f"plugin {creator.name!r} cannot have the devices {creator.devices!r}",
                hint='give a list of "cpu", "cuda" or both',
            )
        namespace = creator.plugin_namespace if plugin_namespace is None else plugin_namespace
        identity = Identity(creator.name, str(creator.plugin_version), namespace)
        with self._lock:
            if identity in self._creators:
                log.warning("%s is registered already, and the first stays", identity)
                return False
            self._creators[identity], creator.plugin_namespace = creator, namespace
        return True

    def deregister_creator(self, creator: Creator) -> bool:
        with self._lock:
            before = self._creators
            self._creators = {key: x for key, x in before.items() if x is not creator}
            return len(self._creators) < len(before)

    def get_creator(self, name: str, version: str = "1", namespace: str = "") -> Creator | None:
        if (identity := Identity(name, str(version), namespace)) not in self._creators:
            self._look_at_packages()
        return self._creators.get(identity)

    get_plugin_creator = get_creator

    @property
    def all_creators(self) -> list[Creator]:
        self._look_at_packages()
        return list(self._creators.values())

    plugin_creator_list = all_creators

    def load_library(self, path: str | os.PathLike[str]) -> list[Creator]:
        """Register the plugins of a shared library that follows tempra_plugin.h."""
        name = str(Path(path).resolve()) if Path(path).exists() else os.fspath(path)
        with self._lock, located(os.fspath(path)):
            if name not in self._libraries:
                self._libraries[name] = creators_in(name)
            for creator in self._libraries[name]:
                if creator not in self._creators.values():
                    self.register_creator(creator)
        return list(self._libraries[name])

    def library_of(self, identity: Identity) -> str | None:
        """The shared library that a registered plugin came from, unless it is written in Python."""
        creator = self._creators.get(identity)
        return next((path for path, found in self._libraries.items() if creator in found), None)

    def _look_at_packages(self) -> None:
        """Import every entry point, so that a model file cannot choose which code runs."""
        from importlib.metadata import entry_points

        with self._searching:
            is_first, self._has_looked_at_packages = not self._has_looked_at_packages, True
            for entry in entry_points(group=ENTRY_POINTS) if is_first else ():
                try:
                    with blaming(f"the entry point {entry.value!r}"):
                        entry.load()
                except PluginError as error:
                    log.warning("%s", error)


_registry = PluginRegistry()


def get_plugin_registry() -> PluginRegistry:
    return _registry


def creator_for(identity: Identity) -> Creator:
    if creator := _registry.get_creator(*identity):
        return creator
    raise PluginError(absence(identity), hint=HOW_TO_REGISTER)


def absence(identity: Identity) -> str:
    others = (
        Identity(x.name, x.plugin_version, x.plugin_namespace) for x in _registry.all_creators
    )
    near = ", ".join(str(x) for x in others if x.name.lower() == identity.name.lower())
    return f"{identity} is not registered" + (f", though there is {near}" if near else "")


def load(source: str | os.PathLike[str]) -> None:
    """Register the plugins of a Python file, a module or a shared library, by running its code."""
    name, path = os.fspath(source), Path(source)
    if re.search(r"\.so(\.\d+)*$", name):
        _registry.load_library(name)
    elif path.suffix.lower() == ".py" or path.name != name:
        with located(name):
            _run_file(path.resolve())
    else:
        with blaming(f"importing the plugins of {name!r}"):
            importlib.import_module(name)


def _run_file(path: Path) -> None:
    # Triton puts a module's name into those of its functions, so this one must be an identifier.
    if (name := f"tempra_plugins_{xxhash.xxh3_64_hexdigest(bytes(path))}") in sys.modules:
        return
    if not path.is_file() or not (spec := importlib.util.spec_from_file_location(name, path)):
        raise PluginError(
            "there is no such file of plugins", hint="name a .py file, a .so file or a module"
        )
    assert spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        with blaming("it"):
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
