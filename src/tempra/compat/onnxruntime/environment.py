"""What ONNX Runtime sets for a whole process, and the log of options that Tempra ignores."""

from __future__ import annotations

import logging
from typing import Any

import tempra

log = logging.getLogger("tempra")

__version__ = "1.32.0"  # the release of ONNX Runtime whose behaviour is followed

INHERITED_SEVERITY, _WARNING, _FATAL = -1, 2, 4

_default_severity = _WARNING
_logged: set[str] = set()


def ignore(option: str, severity: int = INHERITED_SEVERITY) -> None:
    """Say once that an option does nothing: quietly, if the program asked for errors only."""
    if option not in _logged:
        _logged.add(option)
        severity = _default_severity if severity == INHERITED_SEVERITY else severity
        level = logging.WARNING if severity <= _WARNING else logging.INFO
        log.log(level, "ONNX Runtime's %s has no meaning in Tempra, and is ignored", option)


def set_default_logger_severity(severity: int, /) -> None:
    global _default_severity
    if not 0 <= severity <= _FATAL:
        raise RuntimeError(
            "Invalid logging severity. 0:Verbose, 1:Info, 2:Warning, 3:Error, 4:Fatal"
        )
    _default_severity = severity


def set_default_logger_verbosity(verbosity: int, /) -> None:
    ignore("set_default_logger_verbosity")


def set_seed(seed: int, /) -> None:
    ignore("set_seed")


def set_global_thread_pool_sizes(
    intra_op_num_threads: int = 0, inter_op_num_threads: int = 0
) -> None:
    ignore("set_global_thread_pool_sizes")


class OrtArenaCfg:
    def __init__(self, *settings: Any) -> None:
        """Only `create_and_register_allocator` takes one, and ignores it."""


def create_and_register_allocator(*_: Any) -> None:
    ignore("create_and_register_allocator")


create_and_register_allocator_v2 = create_and_register_allocator


def enable_telemetry_events() -> None:
    ignore("enable_telemetry_events")


def disable_telemetry_events() -> None:
    """Tempra sends none."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: Any = None
) -> None:
    """Tempra needs none of those libraries."""


def has_collective_ops() -> bool:
    return False


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"ORT Build Info: Tempra {tempra.__version__}, standing in for {__version__}"


def print_debug_info() -> None:
    print(get_build_info(), *tempra.devices(), sep="\n")  # noqa: T201
