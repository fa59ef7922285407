"""The types from ml_dtypes, bit for bit against that library."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest

import tempra
from support.cases import Case, Tensor, build, f32

NAMES = (
    *("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
    *("float8_e8m0fnu", "float4_e2m1fn", "int4", "uint4", "int2", "uint2"),
)
TYPES = [np.dtype(getattr(ml_dtypes, name)) for name in NAMES]
code_of = onnx.helper.np_dtype_to_tensor_dtype


def every_value(dtype):
    info = ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo
    return np.arange(2 ** info(dtype).bits).astype(f"u{dtype.itemsize}").view(dtype)


def awkward_floats(dtype):
    """Each value, each tie between two of them, the ties' neighbours, and what is out of range."""
    values = every_value(dtype).astype(np.float32)
    values = np.unique(values[np.isfinite(values)])
    ties = values[:-1] / 2 + values[1:] / 2
    near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    if "int" in dtype.name:
        return np.concatenate([values, ties, *near])
    beyond = np.float32([1.03, 1.07, 1.2, 1.6]) * values[-1]
    odd = np.float32([0, -0.0, 1e-45, np.inf, -np.inf, np.nan])
    found = np.concatenate([values, ties, *near, beyond, -beyond, odd])
    # ml_dtypes rounds subnormal floats to powers of two in a way of its own.
    return found[~((found > 0) & (found < 2.0**-126))] if "e8m0" in dtype.name else found


@pytest.mark.parametrize("dtype", TYPES, ids=NAMES)
def test_casts_are_those_of_ml_dtypes(dtype, backend):
    case = Case(
        "y0 = Cast<to=1>(narrow);"
        f'y1 = Cast<to={code_of(dtype)}, saturate=0, round_mode="nearest">(x)',
        opset=25,
        narrow=Tensor(dtype)["S"],
        x=f32["T"],
    )
    engine = build(case.model(), backend, profiles=[{"S": (0, 10**5, None), "T": (0, 10**6, None)}])
    with np.errstate(all="ignore"):
        narrow, x = every_value(dtype), awkward_floats(dtype)
        wide, rounded = engine.run({"narrow": narrow, "x": x}).values()
        assert rounded.dtype == dtype
        for got, want in ((wide, narrow), (rounded, x.astype(dtype))):
            got, want = got.astype(np.float32), want.astype(np.float32)
            np.testing.assert_array_equal(got, want)
            assert (np.signbit(got) == np.signbit(want))[~np.isnan(want)].all()


def test_casts_to_float8_saturate_by_default(backend):
    engine = build(Case("Cast<to=17>(x)", x=f32[4]).model(), backend)
    y = engine.run({"x": [1e9, -np.inf, np.nan, 0.3]})["y"]
    np.testing.assert_array_equal(y.astype(np.float32), [448, -448, np.nan, 0.3125])


def test_a_bfloat16_model_survives_its_file(tmp_path):
    bf16 = Tensor(TYPES[0])
    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=shape).astype(bf16.dtype) for shape in ((5, 40), (40, 33)))
    model = Case("h = MatMul(x, w); y = Relu(h)", x=bf16["N", 40], w=w).model()
    tempra.build(model, device="cpu").save(tmp_path / "engine")
    script = f"""
import numpy as np, tempra
y = tempra.load({str(tmp_path / "engine")!r}).run({{"x": {x.astype(float).tolist()}}})["y"]
assert y.dtype.name == "bfloat16"
np.save({str(tmp_path / "y.npy")!r}, y.astype(np.float32))"""
    subprocess.run([sys.executable, "-c", script], check=True)
    expected = np.maximum(x.astype(np.float32) @ w.astype(np.float32), 0)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, rtol=2**-8, atol=1e-6)


def test_other_engines_load_without_ml_dtypes(tmp_path):
    tempra.build(Case("Relu(x)", x=f32[2]).model(), device="cpu").save(tmp_path / "engine")
    script = f"""
import sys, tempra
tempra.load({str(tmp_path / "engine")!r}).run({{"x": [1, 2]}})
assert "ml_dtypes" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)
