"""ONNX Runtime as the judge of Tempra's outputs."""

import math
from pathlib import Path

import numpy as np

from benchmarks.models.model import Tensors

TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2, "int8": 0.08, "fp8": 0.15}


class Reference:
    def __init__(
        self, path: Path, threads: int, *, spins: bool = False, optimized: bool = True
    ) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spins)))
        if not optimized:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def run(self, feeds: Tensors) -> Tensors:
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, feeds), strict=True))


def worst_error(actual: Tensors, expected: Tensors) -> float:
    """The largest relative L2 error of any output; infinite if one holds a NaN."""
    if (found := _signature(actual)) != (wanted := _signature(expected)):
        raise ValueError(f"the outputs are {found}, but ONNX Runtime's are {wanted}")
    return max(relative_error(actual[name], expected[name]) for name in expected)


def check_close(actual: Tensors, expected: Tensors, precision: str = "fp32") -> None:
    if (error := worst_error(actual, expected)) > TOLERANCES[precision]:
        raise SystemExit(f"the outputs are wrong: relative error {error:.1e}")


def _signature(tensors: Tensors) -> list[str]:
    return [f"{name}: {array.dtype}{list(array.shape)}" for name, array in tensors.items()]


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    # Plain sums, as np.linalg.norm would wake BLAS's threads beside the ones being timed.
    expected = expected.astype(np.float64)
    error = math.sqrt(np.square(actual - expected).sum() / np.square(expected).sum())
    return math.inf if math.isnan(error) else error
