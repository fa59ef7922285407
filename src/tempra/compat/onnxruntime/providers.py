"""Execution providers and their options, as a device and the keywords of a build."""

from __future__ import annotations

import importlib.util
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tempra.compat.onnxruntime.environment import ignore
from tempra.compat.onnxruntime.errors import EPFail, InvalidArgument
from tempra.errors import DeviceError, install
from tempra.tools.facades.machine import check_gpu

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
_ON_GPU = (CUDA, TENSORRT, "NvTensorRTRTXExecutionProvider")
_BOUNDS = ("min", "opt", "max")

Providers = dict[str, dict[str, str]]  # the options of each, in order of preference


@dataclass(frozen=True)
class ProviderSettings:
    """What the first of a session's providers asks for."""

    device: str = "cpu"
    stream: int = 0  # of the CUDA work that a run must follow
    build_options: dict[str, Any] = field(default_factory=dict)


def get_all_providers() -> list[str]:
    return [TENSORRT, CUDA, CPU]


def get_available_providers() -> list[str]:
    return [CPU] if _gpu_fault() else [CUDA, TENSORRT, CPU]


def get_device() -> str:
    return "CPU" if _gpu_fault() else "GPU"


def requested(providers: Sequence[Any], options: Sequence[Any] | None) -> Providers:
    """From either way of writing them: names beside a list of options, or names and pairs."""
    entries = [providers] if isinstance(providers, str) else list(providers)
    if options is not None:
        if len(options) != len(entries):
            raise ValueError("'providers' and 'provider_options' should be the same length")
        entries = list(zip(entries, options, strict=True))
    found: Providers = {}
    for entry in entries:
        match (entry, {}) if isinstance(entry, str) else entry:
            case (str(name), dict(settings)):
                found.setdefault(name, {str(key): str(x) for key, x in settings.items()})
            case _:
                raise ValueError("'providers' values must be strings or (string, dict) tuples")
    return found


def usable(wanted: Providers) -> Providers:
    """Those that this machine has, and the CPU. It replaces a GPU only if the program lists it."""
    found: Providers = {}
    for name, options in wanted.items():
        if name == CPU:
            found[name] = options
        elif name not in _ON_GPU:
            _warn_of_missing(name, "Tempra runs on CPUs and NVIDIA GPUs")
        elif not (fault := _gpu_fault()):
            found[name] = {"device_id": "0"} | options
        elif CPU in wanted:
            _warn_of_missing(name, fault.message)
        else:
            hint = f"{fault.hint}; or list {CPU} too, to allow the CPU".removeprefix("; or ")
            raise EPFail(f"{name} cannot be used: {fault.message}", hint=hint)
    return found if CPU in found else found | {CPU: {}}


def settings_of(providers: Providers, severity: int) -> ProviderSettings:
    name, given = next(iter(providers.items()))
    unread = dict(given)
    try:
        settings = ProviderSettings() if name == CPU else _gpu_settings(unread)
    except ValueError as error:
        raise InvalidArgument(f"cannot read the options of {name}: {error}") from error
    for key in unread:
        ignore(f"provider option {key}", severity)
    return settings


def _gpu_settings(unread: dict[str, str]) -> ProviderSettings:
    """Takes out of `unread` the options that it honours."""

    def is_on(key: str, default: str = "0") -> bool:
        return unread.pop(key, default).lower() in ("1", "true")

    # ONNX Runtime's GPU providers also multiply in TF32 unless they are told not to.
    flags = {
        "fp16": is_on("trt_fp16_enable"),
        "bf16": is_on("trt_bf16_enable"),
        "tf32": is_on("use_tf32", "1"),
    }
    build: dict[str, Any] = {"precision": next(filter(flags.get, flags), "fp32")}
    # A quantized model has its own 8-bit layers. Any other needs a table of TensorRT's kind.
    if is_on("trt_int8_enable") and is_on("trt_int8_use_native_calibration_table"):
        folder = unread.pop("trt_engine_cache_path", "")
        table = Path(folder, unread.pop("trt_int8_calibration_table_name", ""))
        build |= {"precision": "int8", "calibration_cache": table}
    if level := unread.pop("trt_builder_optimization_level", ""):
        build["optimization_level"] = int(level)
    if profiles := _profiles(*(unread.pop(f"trt_profile_{x}_shapes", "") for x in _BOUNDS)):
        build["profiles"] = profiles
    unread.pop("has_user_compute_stream", None)
    stream = int(unread.pop("user_compute_stream", "0") or "0", 0)
    return ProviderSettings(f"cuda:{int(unread.pop('device_id'))}", stream, build)


def _profiles(*bounds: str) -> list[dict[str, Any]]:
    """Each bound is like "ids:1x8,mask:1x8". An input that is named again starts a new profile."""
    lows, optima, highs = map(_shapes, bounds)
    if not lows.keys() == optima.keys() == highs.keys():
        raise ValueError("the min, opt and max shapes must name the same inputs")
    by_input = (zip(lows[name], optima[name], highs[name], strict=True) for name in lows)
    return [dict(zip(lows, spans, strict=True)) for spans in zip(*by_input, strict=True)]


def _shapes(text: str) -> dict[str, list[tuple[int, ...]]]:
    shapes = defaultdict(list)
    for entry in filter(None, text.split(",")):
        name, _, sizes = entry.strip().rpartition(":")
        shapes[name].append(tuple(map(int, sizes.split("x"))))
    return shapes


def _gpu_fault() -> DeviceError | None:
    try:
        check_gpu()
    except DeviceError as error:
        return error
    if not importlib.util.find_spec("triton"):
        return DeviceError("building for a GPU needs the package triton", hint=install("cuda"))
    return None


def _warn_of_missing(name: str, reason: str) -> None:
    message = f"Specified provider {name!r} is not in available provider names: {reason}"
    warnings.warn(message, stacklevel=2)
