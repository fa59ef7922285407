"""INT8 calibrators, and the data or the cache that a build gets from one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx

from tempra.api import Tensor
from tempra.compat.tensorrt.building.config import IBuilderConfig
from tempra.compat.tensorrt.foundation.enums import CalibrationAlgoType, DataType
from tempra.compat.tensorrt.foundation.formats import in_memory_order
from tempra.compat.tensorrt.foundation.values import F32
from tempra.compat.tensorrt.network.definition import INetworkDefinition
from tempra.compat.tensorrt.network.tensors import ITensor
from tempra.errors import InputError, listed
from tempra.tools.facades.caches import as_file, cache_of_peaks, stale_weights

# For each algorithm, how its cache's first line ends, and Tempra's method.
_ALGORITHMS = (
    ("LegacyCalibration", "percentile"),
    ("EntropyCalibration", "entropy"),
    ("EntropyCalibration2", "entropy"),
    ("MinMaxCalibration", "minmax"),
)
_KEPT_TYPES = (DataType.INT32, DataType.INT64, DataType.BOOL)


class IInt8Calibrator:
    def get_algorithm(self) -> Any:
        return CalibrationAlgoType.ENTROPY_CALIBRATION_2

    def get_batch_size(self) -> int:
        return 1

    def get_batch(self, names: list[str]) -> list[int] | None:
        """The device address of each input, or None once there are no more batches."""
        raise NotImplementedError("a calibrator must define `get_batch`")

    def read_calibration_cache(self) -> Any:
        return None

    def write_calibration_cache(self, cache: memoryview) -> None:
        pass


class IInt8EntropyCalibrator2(IInt8Calibrator):
    pass


class IInt8EntropyCalibrator(IInt8Calibrator):
    def get_algorithm(self) -> Any:
        return CalibrationAlgoType.ENTROPY_CALIBRATION


class IInt8MinMaxCalibrator(IInt8Calibrator):
    def get_algorithm(self) -> Any:
        return CalibrationAlgoType.MINMAX_CALIBRATION


class IInt8LegacyCalibrator(IInt8Calibrator):
    def get_algorithm(self) -> Any:
        return CalibrationAlgoType.LEGACY_CALIBRATION


@contextmanager
def calibration(
    network: INetworkDefinition, model: onnx.ModelProto, config: IBuilderConfig, device: str
) -> Iterator[dict[str, Any]]:
    """Arguments for `tempra.build`. A new cache goes to the calibrator when the block ends."""
    calibrator, peaks = config.int8_calibrator, _peaks(network)
    header, _, entries = cache_of_peaks(peaks).partition(b"\n")
    if calibrator is None and not peaks:
        raise InputError(
            "BuilderFlag.INT8 needs an int8_calibrator, dynamic ranges or quantize layers"
        )
    cached = _cache_of(calibrator, model, config) if calibrator is not None else header
    if cached:  # The dynamic ranges come last, so they replace the cache's entries.
        with as_file(cached + b"\n" + entries) as path:
            yield {"calibration_cache": path}
        return
    if peaks:
        config._ignore("each dynamic range", "they are used with a cache, or with no calibrator")
    ending, method = _ALGORITHMS[calibrator.get_algorithm()]
    if calibrator.get_algorithm() == CalibrationAlgoType.LEGACY_CALIBRATION:
        config._ignore("the legacy calibrator's quantile and cutoff", "Tempra has its own")
    batches = _batches(calibrator, network, config, device)
    with as_file() as path:
        yield {"calibration": batches, "calibration_cache": path, "calibration_method": method}
        for _ in batches:  # The build reads none if no layer needs a range, but TensorRT reads all.
            pass
        header, _, entries = path.read_bytes().partition(b"\n")
    header = header.rpartition(b"-")[0] + f"-{ending}\n".encode()
    calibrator.write_calibration_cache(memoryview(header + entries))


def _cache_of(calibrator: IInt8Calibrator, model: onnx.ModelProto, config: IBuilderConfig) -> bytes:
    """The calibrator's cache, or nothing if it does not suit this build."""
    ending, _ = _ALGORITHMS[calibrator.get_algorithm()]
    given = calibrator.read_calibration_cache()
    text = given.encode() if isinstance(given, str) else b"" if given is None else bytes(given)
    if (text := text.strip(b"\0 \r\n")) and not text.split()[0].endswith(ending.encode()):
        config._ignore("the calibration cache", f"its first line does not end in {ending}")
        return b""
    if stale := stale_weights(text, model):
        config._ignore("the calibration cache", f"it was made for other values of {listed(stale)}")
        return b""
    return text


def _peaks(network: INetworkDefinition) -> dict[str, float]:
    """The largest magnitude of each tensor that was given a dynamic range."""
    return {x.name: max(map(abs, x.dynamic_range)) for x in network._tensors() if x.dynamic_range}


def _batches(
    calibrator: IInt8Calibrator, network: INetworkDefinition, config: IBuilderConfig, device: str
) -> Iterator[Mapping[str, np.ndarray]]:
    profile = config.get_calibration_profile() or next(iter(config._profiles), None)
    if profile:
        profile._for(network)  # This checks that each free shape has a range.
    inputs = network._inputs
    names = [x.name for x in inputs]

    def read(x: ITensor, address: int) -> np.ndarray:
        """As in TensorRT, data comes in float32 and in LINEAR, whatever the engine will take."""
        shape = profile.get_shape(x.name)[1] if profile and -1 in x.shape else x.shape
        place = "cpu" if profile and x.name in profile._values else device
        dtype = x.dtype.dtype if x.dtype in _KEPT_TYPES else F32
        array = Tensor(shape, dtype, place, address=int(address)).numpy()
        order = in_memory_order(x._format, range(array.ndim))
        return array.transpose(order).astype(x.dtype.dtype, order="C")

    if not (addresses := calibrator.get_batch(names)):
        raise InputError("the calibrator gave neither a usable cache nor a batch")
    while addresses:
        if len(addresses) != len(inputs):
            raise InputError(f"get_batch gave {len(addresses)} addresses for {len(inputs)} inputs")
        yield dict(zip(names, map(read, inputs, addresses), strict=True))
        addresses = calibrator.get_batch(names)
