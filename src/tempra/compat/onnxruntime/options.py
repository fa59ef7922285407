"""`SessionOptions` and `RunOptions`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from tempra.compat.onnxruntime.enums import ExecutionMode, ExecutionOrder, GraphOptimizationLevel
from tempra.compat.onnxruntime.environment import INHERITED_SEVERITY, ignore
from tempra.compat.onnxruntime.errors import Fail
from tempra.compat.onnxruntime.values import OrtValue

DATA_FOLDER = "session.model_external_initializers_file_folder_path"

# Tempra always does what these entries ask for.
_MET = {"session.disable_cpu_ep_fallback", DATA_FOLDER}


def _ignored(default: Any) -> Any:
    """An option that means nothing to Tempra, and is logged if it is changed."""
    return field(default=default, metadata={"is_ignored": True})


@dataclass(slots=True, weakref_slot=True, eq=False, kw_only=True)
class SessionOptions:
    intra_op_num_threads: int = 0
    optimized_model_filepath: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    log_severity_level: int = INHERITED_SEVERITY
    log_verbosity_level: int = _ignored(0)
    logid: str = _ignored("")
    graph_optimization_level: int = _ignored(GraphOptimizationLevel.ORT_ENABLE_ALL)
    execution_mode: int = _ignored(ExecutionMode.ORT_SEQUENTIAL)
    execution_order: int = _ignored(ExecutionOrder.DEFAULT)
    inter_op_num_threads: int = _ignored(0)
    enable_cpu_mem_arena: bool = _ignored(True)
    enable_mem_pattern: bool = _ignored(True)
    enable_mem_reuse: bool = _ignored(True)
    use_deterministic_compute: bool = _ignored(False)
    use_per_session_threads: bool = _ignored(True)

    _entries: dict[str, str] = field(default_factory=dict)
    _providers: list[tuple[str, dict[str, str]]] = field(default_factory=list)
    _sizes_by_name: dict[str, int] = field(default_factory=dict)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict)
    _initializers: dict[str, OrtValue] = field(default_factory=dict)
    _files: dict[str, memoryview] = field(default_factory=dict)
    _is_cancelled: bool = False

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        return _entry("SessionOptions", self._entries, key)

    def add_provider(self, name: str, options: Mapping[str, str], /) -> None:
        self._providers.append((name, dict(options)))

    def has_providers(self) -> bool:
        return bool(self._providers)

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        self._sizes_by_name[name] = int(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        self._sizes_by_denotation[denotation.lower()] = int(size)

    def add_initializer(self, name: str, value: OrtValue, /) -> None:
        self._initializers[name] = value

    def add_external_initializers(self, names: list[str], values: list[OrtValue], /) -> None:
        self._initializers.update(zip(names, values, strict=True))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._files[name] = memoryview(buffer).cast("B")[:length]

    def register_custom_ops_library(self, path: str, /) -> None:
        """A model that needs one of the library's operators is refused, by the node's name."""
        ignore("register_custom_ops_library", self.log_severity_level)

    def set_provider_selection_policy(self, policy: Any, /) -> None:
        ignore("set_provider_selection_policy", self.log_severity_level)

    def set_load_cancellation_flag(self, is_cancelled: bool, /) -> None:
        self._is_cancelled = is_cancelled


@dataclass(slots=True, weakref_slot=True, eq=False, kw_only=True)
class RunOptions:
    terminate: bool = False
    log_severity_level: int = INHERITED_SEVERITY
    log_verbosity_level: int = _ignored(0)
    logid: str = _ignored("")
    only_execute_path_to_fetches: bool = _ignored(False)

    _entries: dict[str, str] = field(default_factory=dict)

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str, /) -> str:
        return _entry("RunOptions", self._entries, key)


def log_ignored(options: SessionOptions | RunOptions) -> None:
    changed = (
        x.name for x in fields(options) if x.metadata and getattr(options, x.name) != x.default
    )
    for name in (*changed, *(key for key in options._entries if key not in _MET)):
        ignore(f"option {name}", options.log_severity_level)


def check_run_options(options: RunOptions) -> None:
    log_ignored(options)
    if options.terminate:
        raise Fail("Exiting due to terminate flag being set to true.")


def _entry(owner: str, entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"{owner} does not have configuration with key: {key}")
    return entries[key]
