"""INT8 calibrators, and the data or the cache that a build gets from one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from tempra.api import Tensor
from tempra.compat.tensorrt.building.config import IBuilderConfig
from tempra.compat.tensorrt.foundation.enums import CalibrationAlgoType
from tempra.compat.tensorrt.network.definition import INetworkDefinition
from tempra.errors import InputError
from tempra.tools.facades.caches import as_file, cache_of_peaks

# For each algorithm, how its cache's first line ends, and Tempra's method.
_ALGORITHMS = (
    ("LegacyCalibration", "percentile"),
    ("EntropyCalibration", "entropy"),
    ("EntropyCalibration2", "entropy"),
    ("MinMaxCalibration", "minmax"),
)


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
    network: INetworkDefinition, config: IBuilderConfig, device: str
) -> Iterator[dict[str, Any]]:
    """Arguments for `tempra.build`. A new cache goes to the calibrator when the block ends."""
    calibrator, peaks = config.int8_calibrator, _peaks(network)
    header, _, entries = cache_of_peaks(peaks).partition(b"\n")
    if calibrator is None and not peaks:
        raise InputError(
            "BuilderFlag.INT8 needs an int8_calibrator, dynamic ranges or quantize layers"
        )
    cached = _cache_of(calibrator, config) if calibrator is not None else header
    if cached:  # later lines win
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
        header, _, entries = path.read_bytes().partition(b"\n")
    header = header.rpartition(b"-")[0] + f"-{ending}\n".encode()
    calibrator.write_calibration_cache(memoryview(header + entries))


def _cache_of(calibrator: IInt8Calibrator, config: IBuilderConfig) -> bytes:
    ending, _ = _ALGORITHMS[calibrator.get_algorithm()]
    given = calibrator.read_calibration_cache()
    text = given.encode() if isinstance(given, str) else b"" if given is None else bytes(given)
    if (text := text.strip(b"\0 \r\n")) and not text.split()[0].endswith(ending.encode()):
        config._ignore("the calibration cache", f"its first line does not end in {ending}")
        return b""
    return text


def _peaks(network: INetworkDefinition) -> dict[str, float]:
    """Of the tensors that were given a dynamic range."""
    return {x.name: max(map(abs, x.dynamic_range)) for x in network._tensors() if x.dynamic_range}


def _batches(
    calibrator: IInt8Calibrator, network: INetworkDefinition, config: IBuilderConfig, device: str
) -> Iterator[Mapping[str, np.ndarray]]:
    profile = config.get_calibration_profile() or next(iter(config._profiles), None)
    ranges = profile._for(network) if profile else {}
    inputs = network._inputs
    shapes = [ranges[x.name][1] if -1 in x.shape else x.shape for x in inputs]
    places = ["cpu" if profile and x.name in profile._values else device for x in inputs]
    while addresses := calibrator.get_batch([x.name for x in inputs]):
        if len(addresses) != len(inputs):
            raise InputError(f"get_batch gave {len(addresses)} addresses for {len(inputs)} inputs")
        yield {
            x.name: Tensor(shape, x.dtype.dtype, place, address=int(address)).numpy().copy()
            for x, shape, place, address in zip(inputs, shapes, places, addresses, strict=True)
        }
