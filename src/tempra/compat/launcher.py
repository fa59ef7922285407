"""The environment in which `import tensorrt` and `import TopsInference` give the facades."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from tempra.tools.facades.machine import cache_folder

SHIMS = Path(__file__).with_name("shims")
PLUGIN_LIBRARIES = ("libnvinfer_plugin.so", "libnvinfer_plugin.so.10")


def environment() -> dict[str, str]:
    def joined(*folders: object) -> str:
        return os.pathsep.join(str(folder) for folder in folders if folder)

    given = os.environ.get
    return {
        **os.environ,
        "PYTHONPATH": joined(SHIMS, given("PYTHONPATH")),
        "LD_LIBRARY_PATH": joined(_plugin_libraries(), given("LD_LIBRARY_PATH")),
        "PATH": joined(given("PATH"), Path(sys.executable).parent),
    }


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
