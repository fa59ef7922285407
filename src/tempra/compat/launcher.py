"""The environment in which other runtimes' packages are Tempra's facades."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from tempra.tools.facades.machine import cache_folder

SHIMS = Path(__file__).with_name("shims")
ONNXRUNTIME_METADATA = SHIMS / "metadata"  # for `importlib.metadata`, where the real one is absent
PLUGIN_LIBRARIES = ("libnvinfer_plugin.so", "libnvinfer_plugin.so.10")


def environment(*, onnxruntime: bool = False) -> dict[str, str]:
    """The shims are named twice, since a child process may replace PYTHONPATH.

    In that case tempra_compat.pth, which is installed with Tempra, reads TEMPRA_COMPAT_PATH.
    """

    def joined(*folders: object) -> str:
        return os.pathsep.join(str(folder) for folder in folders if folder)

    given, shims = os.environ.get, [SHIMS / "tensorrt"]
    if onnxruntime:
        shims.append(SHIMS / "onnxruntime")
        if not find_real_onnxruntime():
            shims.append(ONNXRUNTIME_METADATA)
    return {
        **os.environ,
        "PYTHONPATH": joined(*shims, given("PYTHONPATH")),
        "TEMPRA_COMPAT_PATH": joined(*shims, given("TEMPRA_COMPAT_PATH")),
        "LD_LIBRARY_PATH": joined(_plugin_libraries(), given("LD_LIBRARY_PATH")),
        "PATH": joined(given("PATH"), Path(sys.executable).parent),
    }


def find_real_onnxruntime() -> ModuleSpec | None:
    """It is a package with a `capi`, where the shim of the same name is a single module."""
    for folder in sys.path:
        spec = PathFinder.find_spec("onnxruntime", [folder])
        if spec and spec.origin and Path(spec.origin).with_name("capi").is_dir():
            return spec
    return None


def _plugin_libraries() -> Path:
    """Clients open TensorRT's library of plugins, and call nothing in it. Ours are built in.

    So any library can stand in, and the C library is one that is loaded already.
    """
    loaded = Path("/proc/self/maps").read_text()
    library = Path(re.findall(r"/.*/libc[.-][^/]*$", loaded, re.MULTILINE)[0])
    folder = cache_folder() / "compat" / library.relative_to("/")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name in PLUGIN_LIBRARIES:
        with suppress(FileExistsError):
            (folder / name).symlink_to(library)
    return folder
