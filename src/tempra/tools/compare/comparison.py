"""How far some outputs are from others."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from tempra.api import Engine
from tempra.api.view import EngineView
from tempra.symbolic.dtypes import Array, DType, is_float

# Several times the worst error of a sound build of a deep network.
DEFAULT_RTOL = {
    "fp32": 1e-4,
    "tf32": 2e-2,
    "fp16": 3e-2,
    "bf16": 0.15,
    "int8": 0.3,
    "fp8": 0.3,
    "int4": 0.6,
}
MASK_MAGNITUDE = 1e30  # Such numbers stand for infinity, and say nothing of a tensor's scale.

_PRECISION_OF = {"float16": "fp16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class Tolerances:
    """An element passes if |actual - expected| <= atol + rtol * |expected|.

    Each mapping is by output, with None for all the others. By default `rtol` follows the precision
    and `atol` is `rtol` times the expected tensor's root mean square. Integers must be equal.
    """

    precision: str = "fp32"
    rtol: Mapping[str | None, float] = field(default_factory=dict)
    atol: Mapping[str | None, float] = field(default_factory=dict)

    def of(self, name: str, dtype: DType, expected: Array) -> tuple[float, float]:
        if not is_float(dtype):
            return self.rtol.get(name, 0.0), self.atol.get(name, 0.0)
        precisions = self.precision, _PRECISION_OF.get(dtype.name, "fp32")
        rtol = self.rtol.get(name, self.rtol.get(None, max(DEFAULT_RTOL[x] for x in precisions)))
        ordinary = expected[np.abs(expected) < MASK_MAGNITUDE]
        scale = float(np.sqrt(np.square(ordinary).mean())) if ordinary.size else 0.0
        return rtol, self.atol.get(name, self.atol.get(None, rtol * scale))


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    actual: float
    expected: float


@dataclass(frozen=True)
class Difference:
    name: str
    passed: bool
    problem: str = ""  # why the two cannot be compared at all
    elements: int = 0
    mismatches: int = 0
    rtol: float = 0
    atol: float = 0
    largest_error: float = 0
    worst: Element | None = None  # the furthest outside its tolerance
    passing_atol: float = 0  # with rtol as it is; infinite if none would do
    passing_rtol: float = 0  # with atol as it is
    nans: tuple[int, int] = (0, 0)  # actual, expected
    infinities: tuple[int, int] = (0, 0)


def loosest(engines: Iterable[Engine]) -> str:
    """The least exact precision that any layer of some engines has."""
    settings = [EngineView(engine).settings for engine in engines]
    layers = (layer.precision for x in settings for layer in x.layers.values())
    return max(
        [*(x.precision for x in settings), *layers], key=lambda name: DEFAULT_RTOL.get(name, 0)
    )


def compare(
    actual: Mapping[str, Array], expected: Mapping[str, Array], tolerances: Tolerances
) -> list[Difference]:
    """Each actual output against its namesake. NaN equals NaN, and is counted."""
    return [
        difference(name, tensor, expected[name], tolerances)
        if name in expected
        else Difference(name, False, "the reference has no such output")
        for name, tensor in actual.items()
    ]


def difference(name: str, actual: Array, expected: Array, tolerances: Tolerances) -> Difference:
    if actual.shape != expected.shape:
        return Difference(name, False, f"its shape is {[*actual.shape]}, not {[*expected.shape]}")
    if actual.size == 0:
        return Difference(name, True)
    got, wanted = actual.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    rtol, atol = tolerances.of(name, actual.dtype, wanted)
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.abs(got - wanted), nan=np.inf, posinf=np.inf)
        errors[(got == wanted) | (np.isnan(got) & np.isnan(wanted))] = 0
        if not is_float(actual.dtype) and not is_float(
            expected.dtype
        ):  # Doubles are exact to 2^53.
            errors = np.maximum(errors, (actual != expected).ravel())
        magnitudes = np.nan_to_num(np.abs(wanted), nan=0, posinf=0)
        excess = errors - rtol * magnitudes
        ratios = np.where(errors > atol, (errors - atol) / magnitudes, 0)
    worst, mismatches = int(excess.argmax()), int((excess > atol).sum())
    index = tuple(map(int, np.unravel_index(worst, actual.shape)))
    number = float if is_float(actual.dtype) or is_float(expected.dtype) else int
    return Difference(
        name,
        passed=mismatches == 0,
        elements=actual.size,
        mismatches=mismatches,
        rtol=rtol,
        atol=atol,
        largest_error=float(errors.max()),
        worst=Element(index, number(actual[index]), number(expected[index])),
        passing_atol=_rounded_up(max(float(excess[worst]), 0)),
        passing_rtol=_rounded_up(float(ratios.max())),
        nans=(int(np.isnan(got).sum()), int(np.isnan(wanted).sum())),
        infinities=(int(np.isinf(got).sum()), int(np.isinf(wanted).sum())),
    )


def _rounded_up(tolerance: float) -> float:
    """To three digits, so that it still passes when it is typed in."""
    return float(f"{tolerance * 1.006:.3g}")
