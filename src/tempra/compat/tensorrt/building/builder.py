"""The builder: from a network and a configuration to the arguments of `tempra.build`."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from typing import Any

import onnx
import onnx_ir as ir

import tempra
from tempra.compat.devices import current_device
from tempra.compat.tensorrt.building.algorithms import consult
from tempra.compat.tensorrt.building.calibration import calibration
from tempra.compat.tensorrt.building.config import IBuilderConfig
from tempra.compat.tensorrt.building.profiles import IOptimizationProfile
from tempra.compat.tensorrt.building.progress import monitored
from tempra.compat.tensorrt.execution.engine import ICudaEngine
from tempra.compat.tensorrt.execution.runtime import EngineMaker
from tempra.compat.tensorrt.foundation.enums import (
    BuilderFlag,
    DataType,
    LayerType,
    NetworkDefinitionCreationFlag,
    TensorFormat,
    TensorLocation,
)
from tempra.compat.tensorrt.foundation.metadata import EngineMetadata
from tempra.compat.tensorrt.foundation.reporting import IgnoredSetting, failing_with
from tempra.compat.tensorrt.foundation.streams import IStreamWriter, write_all
from tempra.compat.tensorrt.foundation.values import IHostMemory
from tempra.compat.tensorrt.network.definition import INetworkDefinition
from tempra.compat.tensorrt.network.onnx_writer import OnnxWriter
from tempra.errors import InputError
from tempra.tools.facades.nodes import label

_PRECISIONS = {DataType.FLOAT: "fp32", DataType.HALF: "fp16", DataType.BF16: "bf16"}
_REDUCED = (BuilderFlag.FP16, BuilderFlag.BF16, BuilderFlag.INT8, BuilderFlag.FP8)
_ONLY_BY_LAYERS = (BuilderFlag.FP8, BuilderFlag.INT4, BuilderFlag.FP4)


class Builder(EngineMaker):
    max_batch_size = IgnoredSetting(1, "there are no implicit batches, so give a profile")

    max_DLA_batch_size = 0  # noqa: N815
    # Where these are false, clients silently build in FP32 what their user wanted smaller. Tempra
    # builds both on any device, and warns of one that the hardware lacks.
    platform_has_fast_fp16 = platform_has_fast_int8 = True

    @property
    def platform_has_tf32(self) -> bool:
        return current_device() != "cpu"

    def reset(self) -> None:
        for name in ("error_recorder", "gpu_allocator", "max_threads"):
            vars(self).pop(name, None)

    def create_network(self, flags: int = 0) -> INetworkDefinition:
        return INetworkDefinition(self, flags)

    def create_builder_config(self) -> IBuilderConfig:
        return IBuilderConfig(self)

    def create_optimization_profile(self) -> IOptimizationProfile:
        return IOptimizationProfile()

    @failing_with(None)
    def build_serialized_network(
        self, network: INetworkDefinition, config: IBuilderConfig, kernel_text: object = None
    ) -> IHostMemory:
        if kernel_text is not None:
            self._ignore("kernel_text", "it is for safety-certified engines")
        strip = config.get_flag(BuilderFlag.STRIP_PLAN)
        return IHostMemory(self._built(network, config).to_bytes(strip=strip))

    @failing_with(False)
    def build_serialized_network_to_stream(
        self, network: INetworkDefinition, config: IBuilderConfig, writer: IStreamWriter
    ) -> bool:
        if (plan := self.build_serialized_network(network, config)) is not None:
            write_all(writer, plan)
        return plan is not None

    @failing_with(False)
    def is_network_supported(self, network: INetworkDefinition, config: IBuilderConfig) -> bool:
        """Check the settings and import the network, without compiling it."""
        config._review()
        _review_tensors(network)
        _profiles(network, config)
        _model_of(network, config)[1].inference.finish()
        return True

    @failing_with(None)
    def build_engine_with_config(
        self, network: INetworkDefinition, config: IBuilderConfig
    ) -> ICudaEngine:
        engine = self._built(network, config)
        if config.get_flag(BuilderFlag.STRIP_PLAN):
            engine = tempra.load(engine.to_bytes(strip=True), device=engine.device)
        return ICudaEngine(self, engine, self.gpu_allocator)

    build_engine = build_engine_with_config

    def _built(self, network: INetworkDefinition, config: IBuilderConfig) -> tempra.Engine:
        config._review()
        _review_tensors(network)
        device = current_device()
        profiles = _profiles(network, config)
        with ExitStack() as stack:
            stack.enter_context(self._relaying())
            model, writer = _model_of(network, config)
            precision = _precision(network, config, device)
            options: dict[str, Any] = {
                "progress": stack.enter_context(monitored(config.progress_monitor))
            }
            if precision == "int8":
                options |= stack.enter_context(calibration(network, model, config, device))
            if config._timing_cache and not config.get_flag(BuilderFlag.DISABLE_TIMING_CACHE):
                options["timing_cache"] = stack.enter_context(config._timing_cache._as_file())
            engine = tempra.build(
                model,
                device=device,
                precision=precision,
                precision_overrides=_overrides(writer, precision, config),
                profiles=profiles,
                optimization_level=_level(config, device),
                **options,
            )
        config._review_limits(engine)
        if config.algorithm_selector is not None:
            rejects_empty = config.get_flag(BuilderFlag.REJECT_EMPTY_ALGORITHMS)
            consult(config.algorithm_selector, engine, rejects_empty)
        return engine


def _profiles(network: INetworkDefinition, config: IBuilderConfig) -> list[dict[str, Any]]:
    return [x._for(network) for x in config._profiles or [IOptimizationProfile()]]


def _review_tensors(network: INetworkDefinition) -> None:
    """Refuse what cannot be built, and say what will have no effect."""
    if not network._outputs:
        raise InputError("the network has no outputs", hint="call mark_output")
    ends = [*network._inputs, *dict.fromkeys([*network._outputs, *network._debug])]
    if repeated := [name for name, count in Counter(x.name for x in ends).items() if count > 1]:
        raise InputError(f"{repeated[0]!r} names more than one of the inputs and outputs")
    for x in ends:
        if x._format is None:
            raise InputError(
                f"the formats of {x.name!r} are refused: Tempra has LINEAR, HWC and DHWC"
            )
        if x.location == TensorLocation.HOST and not x.is_shape_tensor:
            network._ignore(f"the location of {x.name!r}", "only shape inputs lie on the host")
    for x in network._tensors():
        if x._dtype is not None and x not in ends:
            network._ignore(
                f"the type of {x.name!r}", "it is not an input or an output, so cast it"
            )


def _model_of(
    network: INetworkDefinition, config: IBuilderConfig
) -> tuple[onnx.ModelProto, OnnxWriter]:
    hidden, writer = [x for x in network._debug if x not in network._outputs], OnnxWriter(network)
    model = writer.model([*network._outputs, *hidden])
    shape_inputs = {
        x.name: [profile.get_shape_input(x.name) for profile in config._profiles]
        for x in network._inputs
        if any(x.name in profile._values for profile in config._profiles)
    }
    debug, extra = ([x.name for x in tensors] for tensors in (network._debug, hidden))
    ends = [*network._inputs, *network._outputs, *hidden]
    updates = (
        x for x in network._outputs if x._layer and x._layer._type == LayerType.KV_CACHE_UPDATE
    )
    caches = {x.name: x._layer._sources()[0] for x in updates if x._layer}
    metadata = EngineMetadata(
        *(config.profiling_verbosity, debug, extra, shape_inputs, writer.roles),
        formats={x.name: x._format for x in ends if x._format != TensorFormat.LINEAR},
        aliases={name: cache.name for name, cache in caches.items() if cache.is_network_input},
        debugs_unfused=network._debugs_unfused,
        tactic_sources=config.tactic_sources,
        hardware_compatibility=config.hardware_compatibility_level,
    )
    model.metadata_props.update(metadata.as_metadata())
    return ir.to_proto(model), writer


def _precision(network: INetworkDefinition, config: IBuilderConfig, device: str) -> str:
    """As in TensorRT, only quantize layers give FP8, and they also switch calibration off."""
    reduced = [flag for flag in _REDUCED if config.get_flag(flag)]
    if reduced and network.get_flag(NetworkDefinitionCreationFlag.STRONGLY_TYPED):
        raise InputError(f"a strongly typed network takes no {reduced[0]}")
    is_quantized = any(x._type == LayerType.DEQUANTIZE for x in network._layers)
    for flag in _ONLY_BY_LAYERS:
        if config.get_flag(flag) and not is_quantized:
            config._ignore(str(flag), "the network has no quantize layers")
    if BuilderFlag.INT8 in reduced and not is_quantized:
        return "int8"
    if config.int8_calibrator is not None or any(x.dynamic_range for x in network._tensors()):
        config._ignore("calibration", "it needs BuilderFlag.INT8, and no quantize layers")
    if BuilderFlag.FP16 in reduced:
        if BuilderFlag.BF16 in reduced:
            config._ignore("BuilderFlag.BF16", "FP16 is set too, and one precision is chosen")
        return "fp16"
    if BuilderFlag.BF16 in reduced:
        return "bf16"
    return "tf32" if config.get_flag(BuilderFlag.TF32) and device != "cpu" else "fp32"


def _overrides(writer: OnnxWriter, precision: str, config: IBuilderConfig) -> dict[str, str] | None:
    overrides: dict[str, str] = {}
    possible = _PRECISIONS | ({DataType.INT8: "int8"} if precision == "int8" else {})
    for layer, nodes in writer.nodes.items():
        if layer._precision in possible:
            overrides |= dict.fromkeys(map(label, nodes), possible[layer._precision])
        elif layer._precision in (DataType.INT8, DataType.FP8):
            config._ignore(f"the precision of layer {layer.name!r}", "nothing is calibrated for it")
        # An output type that repeats the layer's precision asks for nothing more.
        if not layer.TYPED_BY_OUTPUT and {*layer._output_types.values()} - {layer._precision}:
            config._ignore(f"the output type of layer {layer.name!r}", "set its precision, or cast")
    return overrides or None


def _level(config: IBuilderConfig, device: str) -> int:
    if config.algorithm_selector is None:
        return config.builder_optimization_level
    if device != "cpu" and config.builder_optimization_level:
        config._ignore(
            "builder_optimization_level",
            "with an algorithm selector no kernel is timed, so that every build chooses alike; "
            "a timing cache repeats a tuned build",
        )
    return 0
