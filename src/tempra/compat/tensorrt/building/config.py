"""The builder's configuration, and which of its settings Tempra ignores or refuses."""

from __future__ import annotations

from typing import Any

import tempra
from tempra.compat.devices import device_memory_bytes
from tempra.compat.tensorrt.building.profiles import IOptimizationProfile
from tempra.compat.tensorrt.building.timing_cache import ITimingCache
from tempra.compat.tensorrt.foundation import enums
from tempra.compat.tensorrt.foundation.enums import BuilderFlag, Flagged, MemoryPoolType
from tempra.compat.tensorrt.foundation.metadata import DEFAULT_TACTIC_SOURCES
from tempra.compat.tensorrt.foundation.reporting import Reporter
from tempra.compat.tensorrt.foundation.unsupported import NO_DLA
from tempra.errors import EngineFileError, InputError
from tempra.tools.facades.kernels import shared_memory_bytes
from tempra.tools.facades.sizes import workspace_bytes

_NO_SAFETY = "Tempra has no safety certification"
_OWN_KERNELS = "Tempra generates all its kernels"

# TensorRT's defaults. The other pools may take the device's whole memory.
_POOL_LIMITS = {
    MemoryPoolType.DLA_MANAGED_SRAM: 0,
    MemoryPoolType.DLA_LOCAL_DRAM: 1 << 30,
    MemoryPoolType.DLA_GLOBAL_DRAM: 1 << 29,
    MemoryPoolType.TACTIC_SHARED_MEMORY: 1 << 30,
}

# The reasons for ignoring or refusing a flag that is set, or an attribute that was changed.
_IGNORED = {
    "DEBUG": "use mark_debug, or `tempra debug`",
    "SPARSE_WEIGHTS": "weights are multiplied densely",
    "MONITOR_MEMORY": "the build's memory is not traced",
    "DISABLE_COMPILATION_CACHE": "a timing cache holds no code",
    "EDITABLE_TIMING_CACHE": "its bytes are JSON, and it has no methods for editing",
    "ERROR_ON_TIMING_CACHE_MISS": "a missing timing is measured",
    "avg_timing_iterations": "Tempra chooses how often to time a kernel",
    "l2_limit_for_tiling": _OWN_KERNELS,
    "max_num_tactics": "builder_optimization_level decides how many are timed",
    "plugins_to_serialize": "an engine holds no plugin's code, so register it before loading",
    "profile_stream": "kernels are timed on a stream of Tempra's own",
    "quantization_flags": "calibration always watches the model's own tensors",
    "tactic_sources": _OWN_KERNELS,
    "tiling_optimization_level": _OWN_KERNELS,
}
_REFUSED = {
    "SAFETY_SCOPE": _NO_SAFETY,
    "DISTRIBUTIVE_INDEPENDENCE": "Tempra makes no such promise",
    "default_device_type": NO_DLA,
    "engine_capability": f"{_NO_SAFETY}, and no DLA",
    "remote_auto_tuning_config": "kernels are timed on the machine that builds",
    "runtime_platform": "Tempra runs on Linux",
}


class IBuilderConfig(Reporter, Flagged):
    flags = 1 << BuilderFlag.TF32
    algorithm_selector: Any = None
    builder_optimization_level = 3
    int8_calibrator: Any = None
    profiling_verbosity = enums.ProfilingVerbosity.LAYER_NAMES_ONLY
    progress_monitor: Any = None
    # Every engine meets any value of these two.
    hardware_compatibility_level = enums.HardwareCompatibilityLevel.NONE
    max_aux_streams = -1
    # These are ignored or refused.
    avg_timing_iterations = 1
    default_device_type = enums.DeviceType.GPU
    engine_capability = enums.EngineCapability.STANDARD
    l2_limit_for_tiling = -1
    max_num_tactics = -1
    plugins_to_serialize: Any = None
    profile_stream = 0
    quantization_flags = 0
    remote_auto_tuning_config = ""
    runtime_platform = enums.RuntimePlatform.SAME_AS_BUILD
    tactic_sources = DEFAULT_TACTIC_SOURCES
    tiling_optimization_level = enums.TilingOptimizationLevel.NONE
    # As in TensorRT on a machine with no DLA, choosing a core does nothing.
    DLA_core = property(lambda self: -1, lambda self, core: None)
    max_workspace_size = property(
        lambda self: self.get_memory_pool_limit(MemoryPoolType.WORKSPACE),
        lambda self, size: self.set_memory_pool_limit(MemoryPoolType.WORKSPACE, size),
    )

    def __init__(self, builder: Reporter) -> None:
        super().__init__(builder)
        self._profiles: list[IOptimizationProfile] = []
        self._calibration_profile: IOptimizationProfile | None = None
        self._timing_cache: ITimingCache | None = None
        self._limits: dict[Any, int] = {}
        self._device_types: dict[object, Any] = {}
        # What the preview features turn on is always on in Tempra.
        self._features = {enums.PreviewFeature.PROFILE_SHARING_0806: True}

    def reset(self) -> None:
        fresh = vars(IBuilderConfig(self))
        vars(self).clear()
        vars(self).update(fresh)

    @property
    def num_optimization_profiles(self) -> int:
        return len(self._profiles)

    def add_optimization_profile(self, profile: IOptimizationProfile) -> int:
        self._profiles.append(profile)
        return len(self._profiles) - 1

    def set_calibration_profile(self, profile: IOptimizationProfile) -> bool:
        self._calibration_profile = profile
        return True

    def get_calibration_profile(self) -> IOptimizationProfile | None:
        return self._calibration_profile

    def create_timing_cache(self, serialized_timing_cache: Any) -> ITimingCache:
        """Unreadable bytes are most likely TensorRT's own cache, which must not stop a build."""
        try:
            return ITimingCache(bytes(serialized_timing_cache))
        except EngineFileError:
            self._ignore("the timing cache", "it is not Tempra's, so an empty one is started")
            return ITimingCache()

    def set_timing_cache(self, cache: ITimingCache, ignore_mismatch: bool = False) -> bool:
        self._timing_cache = cache
        return True

    def get_timing_cache(self) -> ITimingCache | None:
        return self._timing_cache

    def set_memory_pool_limit(self, pool: int, pool_size: int) -> None:
        self._limits[MemoryPoolType(pool)] = pool_size

    def get_memory_pool_limit(self, pool: int) -> int:
        limit = (_POOL_LIMITS | self._limits).get(pool)
        return device_memory_bytes() if limit is None else limit

    def set_tactic_sources(self, tactic_sources: int) -> bool:
        self.tactic_sources = tactic_sources
        return True

    def get_tactic_sources(self) -> int:
        return self.tactic_sources

    def set_preview_feature(self, feature: int, enable: bool) -> None:
        self._features[feature] = enable

    def get_preview_feature(self, feature: int) -> bool:
        return self._features.get(feature, False)

    def set_quantization_flag(self, flag: int) -> None:
        self.quantization_flags |= 1 << flag

    def clear_quantization_flag(self, flag: int) -> None:
        self.quantization_flags &= ~(1 << flag)

    def get_quantization_flag(self, flag: int) -> bool:
        return bool(self.quantization_flags >> flag & 1)

    def can_run_on_DLA(self, layer: object) -> bool:  # noqa: N802
        return False

    def set_device_type(self, layer: object, device_type: int) -> None:
        self._device_types[layer] = enums.DeviceType(device_type)

    def get_device_type(self, layer: object) -> Any:
        return self._device_types.get(layer, self.default_device_type)

    def is_device_type_set(self, layer: object) -> bool:
        return layer in self._device_types

    def reset_device_type(self, layer: object) -> None:
        self._device_types.pop(layer, None)

    def _review(self) -> None:
        """Refuse what has no meaning here, and say what will have no effect."""
        asked = {flag.name: str(flag) for flag in BuilderFlag if self.get_flag(flag)}
        for name, value in vars(self).items():
            if value != getattr(IBuilderConfig, name, value):
                asked[name] = f"{name} = {value}"
        for name in (name for name in _REFUSED if name in asked):
            raise InputError(f"{asked[name]} is refused: {_REFUSED[name]}")
        if enums.DeviceType.DLA in self._device_types.values():
            raise InputError(f"a layer's DeviceType.DLA is refused: {NO_DLA}")
        if {"STRIP_PLAN", "REFIT_INDIVIDUAL"} <= asked.keys():
            raise InputError(
                "STRIP_PLAN with REFIT_INDIVIDUAL is refused: a stripped engine lacks all weights"
            )
        for name in (name for name in _IGNORED if name in asked):
            self._ignore(asked[name], _IGNORED[name])

    def _review_limits(self, engine: tempra.Engine) -> None:
        """Say which limits the engine exceeds. The choice of kernels does not depend on them."""
        needs = {
            MemoryPoolType.WORKSPACE: workspace_bytes,
            MemoryPoolType.TACTIC_DRAM: lambda engine: engine.summary().device_memory_size_in_bytes,
            MemoryPoolType.TACTIC_SHARED_MEMORY: shared_memory_bytes,
        }
        for pool, limit in self._limits.items():
            if pool in needs and (needed := needs[pool](engine)) > limit:
                why = f"the engine needs {needed:,} bytes, and not {limit:,}"
                self._ignore(f"the limit on {pool}", why)
