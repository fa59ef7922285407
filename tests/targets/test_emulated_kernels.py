"""Every family of kernels at ragged sizes, in the real instructions of emulated targets."""

import numpy as np
import onnx.reference
import pytest
from cpu_harness import kinds_of_steps
from emulators import EMULATORS, Qemu
from test_cpu_few_channels import FEW_CHANNELS
from test_cpu_gathers import IN_ORDER, OTHERS
from test_cpu_kernels import EDGES, FAMILIES
from test_cpu_narrow import INTEGERS, S, U

from support.cases import Case, f16, f32, i64

KERNELS = FAMILIES | EDGES
LINES = Case(
    """y0 = CumSum(x, axis); y1, y2 = TopK(x, one); y3 = ScatterElements<reduction="add">(x, i, x)
    y4 = Erf(x); y5 = Exp(x); a = Abs(x); y6 = Log(a); y7 = Tanh(h); y8 = Sin(x)
    r = Round(x); y9 = Cast<to=3>(r); p = Relu(r); y10 = NonZero(p)
    y11 = Cos(x); y12 = Atan(x)""",
    x=f32["S", "T"],
    h=f16["S", "T"],
    i=i64["S", "T"].between(-1, 1),
    axis=1,
    one=[1],
)
SHORT_TILES = Case(
    "a = MatMul(x, u); b = Relu(a); MatMul(b, v)",
    sizes=[{"S": rows} for rows in (29, *range(14))],
    x=f32["S", 50],
    u=f32[50, 107].weight,
    v=f32[107, 107].weight,
)
OTHER_KERNELS = IN_ORDER | OTHERS | {"products of every short height": SHORT_TILES}
OTHER_KERNELS |= {name: case for name, (_, case) in FEW_CHANNELS.items()}
QUANTIZED = Case(
    """y1 = QLinearConv<pads=[1,1,1,1]>(x, step, zero, w, small, none, large, zero)
    y = QLinearMatMul(a, step, zero, v, small, none, large, zero)""",
    x=U["N", 20, "H", "W"],
    a=U["S", 100],
    w=S[21, 20, 3, 3].weight,
    v=S[100, 37].weight,
    step=0.5,
    small=0.25,
    large=256.0,
    zero=np.uint8(130),  # The reference adds it before rounding, so an odd one would move ties.
    none=np.int8(0),
)


def reference(model, feeds):
    """ONNX Runtime's sums of bytes saturate on a processor without VNNI."""
    evaluator = onnx.reference.ReferenceEvaluator(model)
    return dict(zip(evaluator.output_names, evaluator.run(None, feeds), strict=True))


# The other two targets differ from these only in their products of bytes.
@pytest.mark.parametrize("target", ["avx512", "neon"])
@pytest.mark.parametrize(("kind", "case"), KERNELS.values(), ids=KERNELS)
def test_floats(kind, case, target, emulator, tmp_path):
    engine = emulator.check(case, target, tmp_path)
    assert kind in kinds_of_steps(engine) or (kind, case) in EDGES.values()


@pytest.mark.parametrize("target", ["avx512", "neon"])
@pytest.mark.parametrize("case", OTHER_KERNELS.values(), ids=OTHER_KERNELS)
def test_gathers_transposes_and_short_tiles(case, target, emulator, tmp_path):
    emulator.check(case, target, tmp_path)


@pytest.mark.parametrize("target", EMULATORS)
def test_functions_and_serial_kernels(target, emulator, tmp_path):
    emulator.check(LINES, target, tmp_path)


@pytest.mark.parametrize("target", EMULATORS)
def test_sums_of_bytes_are_exact(target, emulator, tmp_path):
    emulator.check(INTEGERS, target, tmp_path, reference)


@pytest.mark.parametrize("target", ["avx512", "avx512_vnni", "neon_dot"])
def test_quantized_layers_are_exact(target, emulator, tmp_path):
    emulator.check(QUANTIZED, target, tmp_path, reference)


@pytest.mark.parametrize("target", ["avx512", "neon"])
def test_winograd_on_bytes_is_exact(target, emulator, tmp_path):
    case = Case("ConvInteger<pads=[1,1,0,2]>(x, w)", x=U[1, 38, 13, 14], w=S[19, 38, 3, 3].weight)
    assert "winograd" in kinds_of_steps(emulator.check(case, target, tmp_path, reference))


@pytest.mark.parametrize("target", ["avx512", "neon"])
def test_a_wrong_result_would_be_seen(target, emulator, tmp_path):
    with pytest.raises(AssertionError, match="element 0 of output 'y' is"):
        emulator.check(Case("Neg(x)", x=f32[3]), target, tmp_path, lambda _, x: {"y": x["x"]})


def test_an_arm_processor_without_sdot_is_refused(tmp_path):
    old = Qemu(tmp_path / "runtime", processor="cortex-a53")
    old.check(INTEGERS, "neon", tmp_path / "neon", reference)
    with pytest.raises(AssertionError, match="the processor lacks dotprod"):
        old.check(INTEGERS, "neon_dot", tmp_path / "dot", reference)
