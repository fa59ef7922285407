"""Taking the place of the package `onnxruntime`, and reaching the real one from behind it."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import logging
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from tempra.compat.launcher import ONNXRUNTIME_METADATA, find_real_onnxruntime
from tempra.compat.onnxruntime import errors
from tempra.errors import InputError, listed
from tempra.errors import install as how_to_install

log = logging.getLogger("tempra")

_PACKAGE, _CAPI = "onnxruntime", "onnxruntime.capi"
# Programs import the exception types, and sometimes the classes, from these.
_INNER = ("onnxruntime_pybind11_state", "_pybind_state", "onnxruntime_inference_collection")
_REPLACED = (_PACKAGE, _CAPI, *(f"{_CAPI}.{name}" for name in _INNER))

_lock = threading.RLock()
_real: dict[str, ModuleType] = {}  # the replaced modules, once the real package has been imported


def install() -> None:
    """From now on, `import onnxruntime` in this process gives Tempra's stand-in.

    Call it before importing the libraries that should use it. The real package's tools, such as
    `onnxruntime.quantization`, can still be imported if it is installed.
    """
    with _lock:
        if _is_installed():
            return
        if _CAPI in sys.modules:
            _real.update({name: sys.modules[name] for name in _REPLACED})
            _warn_of_earlier_importers()
        if not (spec := find_real_onnxruntime()):
            sys.path.append(str(ONNXRUNTIME_METADATA))
        sys.modules.update(_stand_ins(spec))
        for name, module in list(sys.modules.items()):
            parent, _, child = name.rpartition(".")
            if parent in _REPLACED:
                setattr(sys.modules[parent], child, module)


def real_package() -> Any:
    """Microsoft's own `onnxruntime`, whether or not the stand-in has taken its name."""
    with _lock:
        if _PACKAGE in _real:
            return _real[_PACKAGE]
        if not (spec := find_real_onnxruntime()):
            message = "this needs the real package onnxruntime, which is not installed"
            raise InputError(message, hint=how_to_install("compare"))
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        if not _is_installed():
            return importlib.import_module(_PACKAGE)
        # Its modules import each other by their full names, so they need those names meanwhile.
        stand_ins = {name: sys.modules.pop(name) for name in _REPLACED if name in sys.modules}
        try:
            assert spec.loader
            sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[_PACKAGE])
            _real.update({name: sys.modules[name] for name in _REPLACED})
        finally:
            sys.modules.update(stand_ins)
        return _real[_PACKAGE]


def _is_installed() -> bool:
    return hasattr(sys.modules.get(_PACKAGE), "__tempra_real_package__")


def _stand_ins(real: ModuleSpec | None) -> dict[str, ModuleType]:
    facade = importlib.import_module("tempra.compat.onnxruntime")
    names = {name: getattr(facade, name) for name in facade.__all__}
    exceptions = {kind.__name__: kind for kind in errors.StatusError.__subclasses__()}
    folders = list(real.submodule_search_locations or ()) if real else []
    capi = PathFinder.find_spec(_CAPI, folders)
    package = _module(_PACKAGE, names | {"__tempra_real_package__": real_package}, folders)
    package.__file__ = real.origin if real else facade.__file__
    modules = [
        package,
        _module(_CAPI, {}, list(capi.submodule_search_locations or ()) if capi else []),
        *(_module(f"{_CAPI}.{name}", names | exceptions, None) for name in _INNER),
    ]
    return {module.__name__: module for module in modules}


def _module(name: str, contents: Mapping[str, Any], folders: Sequence[str] | None) -> ModuleType:
    """With `folders` it is a package, whose other submodules are the real ones in those."""
    spec = ModuleSpec(name, None)
    spec.submodule_search_locations = None if folders is None else list(folders)
    module = importlib.util.module_from_spec(spec)
    vars(module).update(contents, __getattr__=functools.partial(_missing, name))
    return module


def _missing(module: str, name: str) -> Any:
    """The quantizer's native functions come from the real package. Sessions never do."""
    is_native = module.endswith("_state") and name.islower() and not name.startswith("_")
    if is_native and find_real_onnxruntime():
        real_package()
        return getattr(_real[module], name)
    raise AttributeError(f"Tempra's stand-in for {module} has no {name!r}")


def _warn_of_earlier_importers() -> None:
    real = _real[_PACKAGE]
    holders = {
        name.partition(".")[0]
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType
        and any(x is real or x is real.InferenceSession for x in list(vars(module).values()))
    }
    if earlier := sorted(holders - {_PACKAGE}):
        message = (
            "%s imported the real onnxruntime before install() was called, and will go on using it"
        )
        log.warning(message, listed(earlier))
