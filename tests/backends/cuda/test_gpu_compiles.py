"""Each family of kernels really compiles, with no GPU, into the instructions that it should."""

import json
import re
import subprocess
import sys

import pytest

import tempra
from support.cases import Case, boolean, f32, i64
from support.decoders import decoder
from support.interpreter import InterpretedEngine
from tempra.backends.cuda.targets import architecture_of
from tempra.runtime.devices import FIRST_GPU
from tempra.runtime.execution.shapes import Sizes, check_stage

EVERY_FAMILY = Case(
    """c = Conv<pads=[1,1,1,1]>(image, dense)
    d = Conv<group=64, pads=[1,1,1,1]>(c, depthwise); y0 = Sigmoid(d)
    e = Gather(table, ids); n = LayerNormalization(e, gain); h = MatMul(n, wide)
    g = Gelu(h); q = MatMul(g, narrow)
    kt = Transpose<perm=[0,2,1]>(q); s = MatMul(q, kt); m = Where(keep, s, low)
    p = Softmax(m); y1 = MatMul(p, q)""",
    image=f32[8, 32, 56, 56],
    dense=f32[64, 32, 3, 3].weight,
    depthwise=f32[64, 1, 3, 3].weight,
    ids=i64["N", 128],
    table=f32[50, 512].weight,
    gain=f32[512].weight,
    wide=f32[512, 2048].weight,
    narrow=f32[2048, 64].weight,
    keep=boolean["N", 1, 128],
    low=-3e38,
).model()
LARGE = [{"N": (1, 64, 64)}]
PTX = """
import json, sys
from tempra.backends.cuda.triton.adapter import compile_kernel
print(json.dumps([compile_kernel(**source).asm["ptx"] for source in json.load(sys.stdin)]))
"""


def assembly(precision, monkeypatch):
    """The PTX of each step, by kind."""
    engine = InterpretedEngine(
        EVERY_FAMILY, prepares=False, precision=precision, profiles=LARGE, optimization_level=0
    )
    steps = engine.program.code.steps
    sources = json.dumps([engine.sources[step.launches[0].function.binary] for step in steps])
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    done = subprocess.run(
        [sys.executable, "-c", PTX], input=sources, capture_output=True, text=True, check=True
    )
    found = {}
    for step, text in zip(steps, json.loads(done.stdout), strict=True):
        found[step.kind] = found.get(step.kind, "") + text
    assert set(found) == {"pointwise", "reduction", "matmul", "depthwise", "attention"}
    return found


def test_fp16_uses_tensor_cores_and_tma(monkeypatch):
    ptx = assembly("fp16", monkeypatch)
    assert "wgmma" in ptx["matmul"]
    assert "cp.async.bulk.tensor" in ptx["matmul"]
    assert "setmaxnreg" in ptx["matmul"]  # of a warp-specialized product
    assert "mma" in ptx["attention"]
    assert "ld.global.v4" in ptx["reduction"]
    assert all("griddepcontrol.wait" in text for text in ptx.values())


def test_fp32_uses_tensor_cores_only_for_split_operands(monkeypatch):
    for text in assembly("fp32", monkeypatch).values():
        assert ("mma" in text) == ("cvt.rna.satfinite.tf32" in text)
        assert "tanh.approx" not in text


@pytest.mark.parametrize("target", [f"sm_{n}" for n in (75, 80, 86, 90, 100, 120)])
def test_builds_for_each_architecture_within_its_shared_memory(target):
    engine = tempra.build(
        EVERY_FAMILY, target=target, precision="fp16", profiles=LARGE, optimization_level=0
    )
    code = engine._program.code
    assert all(binary.startswith(b"\x7fELF") for binary in code.binaries)
    used = [launch.function.shared_bytes for step in code.steps for launch in step.launches]
    assert 0 < max(used) <= architecture_of(target).shared_bytes


@pytest.mark.parametrize(
    ("target", "precision", "instruction"),
    [
        ("sm_80", "int8", r"IMMA\S*\.U8\.S8"),
        ("sm_89", "fp8", r"QMMA\S*\.E4M3"),
        ("sm_90", "int8", r"IGMMA\S*\.U8\.S8"),
        ("sm_90", "tf32", r"HGMMA\S*\.TF32"),
        ("sm_100", "int8", r"IMMA\S*\.U8\.S8"),
        ("sm_100", "fp16", r"\sHMMA\S*\.F32"),
        ("sm_100a", "fp16", r"UTCHMMA"),
        ("sm_120", "bf16", r"HMMA\S*\.BF16"),
    ],
)
def test_narrow_types_reach_the_tensor_cores(target, precision, instruction, tmp_path):
    model = Case("r = Relu(x); y = MatMul(r, w)", x=f32[2048, 256], w=f32[256, 512].weight).model()
    (tmp_path / "cache").write_text("TRT-8600-MinMaxCalibration\nr: 3c008912\n")
    options = {"calibration_cache": tmp_path / "cache"} if precision.endswith("8") else {}
    engine = tempra.build(
        model, target=target, precision=precision, optimization_level=0, **options
    )
    assert re.search(instruction, "".join(listings(engine, tmp_path)))


@pytest.mark.parametrize("target", ["sm_75", "sm_90"])
def test_a_token_multiplies_by_4_bit_weights_on_tensor_cores(target):
    """A kernel in Gluon that does not compile is replaced without a word."""
    engine = tempra.build(decoder("Concat"), target=target, precision="int4", optimization_level=0)
    steps = [step for step in engine._program.code.steps if step.kind == "matvec"]
    uses = {"NibbleColumns" in launch.tactic for step in steps for launch in step.launches}
    assert uses == {target != "sm_75"}


def listings(engine, folder):
    import triton

    for binary in engine._program.code.binaries:
        (folder / "kernel").write_bytes(binary)
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", folder / "kernel"]
        yield subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_tensors_past_32_bits_get_wide_indices_or_a_guard():
    model = Case("Relu(x)", x=f32["N", 2**20]).model()
    bounded = InterpretedEngine(model, profiles=[{"N": (1, 1, 2**12)}], optimization_level=0)
    assert "tl.program_id(0).to(tl.int64)" in bounded.sources[0]["text"]
    unbounded = InterpretedEngine(model, optimization_level=0)
    with pytest.raises(tempra.Error, match=r"'node0'.*64-bit indices"):
        check_stage(unbounded.program, unbounded.program.stages[0], Sizes({"N": 2**12}))


@pytest.mark.skipif(FIRST_GPU.is_usable, reason="this machine has a GPU")
def test_without_a_gpu_the_error_says_what_is_missing():
    model = Case("Relu(x)", x=f32[2]).model()
    with pytest.raises(tempra.Error, match=r"(?s)no .*GPU: NVIDIA's driver.*device=\"cpu\""):
        tempra.build(model, device="cuda")
    with pytest.raises(tempra.Error, match="built for sm_90"):
        tempra.build(model, target="sm_90").run({"x": [1, 2]})
    assert tempra.build(model).device == "cpu"


def test_no_binary_has_the_packed_additions_that_ptxas_gets_wrong(tmp_path):
    case = Case(
        "Conv<group=2, pads=[0,3,2,1], dilations=[2,3]>(x, w)",
        x=f32[2, 6, 9, 8],
        w=f32[10, 3, 3, 2].weight,
    )
    engine = tempra.build(case.model(), target="sm_90", optimization_level=0)
    for listing in listings(engine, tmp_path):
        assert "EXIT" in listing
        assert "16x2" not in listing


def test_products_keep_their_tactic_under_64_bit_offsets():
    case = Case("r = Relu(x); y = MatMul(r, w)", x=f32["N", 1024], w=f32[1024, 1024].weight)
    options = {"precision": "fp16", "profiles": [{"N": (1, 8192, 2**23)}], "optimization_level": 0}
    program = tempra.build(case.model(), target="sm_90", **options)._program
    assert program.code.steps[-1].launches[0].tactic.startswith("PingPong")
