"""The builder's configuration, and which of its settings Tempra ignores or refuses."""

from __future__ import annotations

from typing import Any

from tempra.compat.tensorrt.building.profiles import IOptimizationProfile
from tempra.compat.tensorrt.building.timing_cache import ITimingCache
from tempra.compat.tensorrt.foundation import enums
from tempra.compat.tensorrt.foundation.enums import BuilderFlag, Flagged, MemoryPoolType
from tempra.compat.tensorrt.foundation.reporting import Reporter
from tempra.errors import EngineFileError, InputError

NO_DLA = "Tempra runs on CPUs and GPUs, and has no DLA"
_NO_SAFETY = "Tempra has no safety certification"
_OWN_KERNELS = "Tempra generates all its kernels"
_NO_LIMIT = 1 << 48

# Each applies once the flag is set, or the attribute is no longer at its default.
_IGNORED = {
    "DEBUG": "use mark_debug, or `tempra debug`",
    "GPU_FALLBACK": NO_DLA,
    "SPARSE_WEIGHTS": "weights are multiplied densely",
    "MONITOR_MEMORY": "the build's memory is not traced",
    "DISABLE_COMPILATION_CACHE": "a timing cache holds no code",
    "EDITABLE_TIMING_CACHE": "its bytes are JSON, and it has no methods for editing",
    "ERROR_ON_TIMING_CACHE_MISS": "a missing timing is measured",
    "avg_timing_iterations": "Tempra chooses how often to time a kernel",
    "max_num_tactics": "builder_optimization_level decides how many are timed",
    "max_workspace_size": "kernels need no workspace to choose among",
    "plugins_to_serialize": "an engine holds no plugin's code, so register it before loading",
    "profile_stream": "kernels are timed on a stream of Tempra's own",
    "quantization_flags": "calibration always watches the model's own tensors",
    "tactic_sources": _OWN_KERNELS,
    "tiling_optimization_level": _OWN_KERNELS,
}
_REFUSED = {
    "SAFETY_SCOPE": _NO_SAFETY,
    "DISTRIBUTIVE_INDEPENDENCE": "Tempra makes no such promise",
    "DLA_core": NO_DLA,
    "default_device_type": NO_DLA,
    "engine_capability": f"{_NO_SAFETY}, and no DLA",
    "runtime_platform": "Tempra runs on Linux",
}


class IBuilderConfig(Reporter, Flagged):
    flags = 1 << BuilderFlag.TF32
    algorithm_selector: Any = None
    builder_optimization_level = 3
    int8_calibrator: Any = None
    profiling_verbosity = enums.ProfilingVerbosity.LAYER_NAMES_ONLY
    progress_monitor: Any = None
    # These hold whatever they are set to.
    hardware_compatibility_level = enums.HardwareCompatibilityLevel.NONE
    max_aux_streams = -1
    # These are ignored or refused.
    avg_timing_iterations = 1
    default_device_type = enums.DeviceType.GPU
    DLA_core = -1
    engine_capability = enums.EngineCapability.STANDARD
    max_num_tactics = -1
    max_workspace_size = 0
    plugins_to_serialize: Any = None
    profile_stream = 0
    quantization_flags = 0
    runtime_platform = enums.RuntimePlatform.SAME_AS_BUILD
    tactic_sources = 0
    tiling_optimization_level = enums.TilingOptimizationLevel.NONE

    def __init__(self, builder: Reporter) -> None:
        super().__init__(builder)
        self._profiles: list[IOptimizationProfile] = []
        self._calibration_profile: IOptimizationProfile | None = None
        self._timing_cache: ITimingCache | None = None
        self._limits: dict[Any, int] = {}
        self._features: dict[int, bool] = {}  # none of which changes anything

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
        """A deployment's old file is most likely TensorRT's, and should not stop it."""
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
        return self._limits.get(pool, _NO_LIMIT)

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
        if device_type == enums.DeviceType.DLA:
            self.default_device_type = device_type

    def _review(self) -> None:
        """Refuse what has no meaning here, and say what will have no effect."""
        asked = {flag.name: str(flag) for flag in BuilderFlag if self.get_flag(flag)}
        for name, value in vars(self).items():
            if value != getattr(IBuilderConfig, name, value):
                asked[name] = f"{name} = {value}"
        for name in (name for name in _REFUSED if name in asked):
            raise InputError(f"{asked[name]} is refused: {_REFUSED[name]}")
        if {"STRIP_PLAN", "REFIT_INDIVIDUAL"} <= asked.keys():
            raise InputError(
                "STRIP_PLAN with REFIT_INDIVIDUAL is refused: a stripped engine lacks all weights"
            )
        for name in (name for name in _IGNORED if name in asked):
            self._ignore(asked[name], _IGNORED[name])
        for pool in self._limits:
            self._ignore(f"the limit on {pool}", "the choice of kernels does not depend on it")
