"""A tile fills every vector register, so anything else that keeps one halves a product's speed."""

import platform
import re
import shutil
import subprocess

import pytest

import tempra
from support.cases import Case, f32
from tempra.api.view import EngineView

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("objdump"), reason="needs objdump for x86"
)
# A tile's step broadcasts an element of the left operand, and multiplies the weights by it.
STEP = re.compile(r"vbroadcastss .*\(%r(?!ip|sp).*\n.*vfmadd231ps +(.*)")


@pytest.mark.parametrize("kind", ["winograd", "convolution"])
def test_the_weights_of_a_tile_are_not_spilled(kind, tmp_path):
    case = Case(
        "a = Conv<strides=[2, 2]>(x, v); b = Conv<pads=[1, 1, 1, 1]>(a, w); Relu(b)",
        x=f32["N", 32, "H", "W"], v=f32[256, 32, 3, 3].weight, w=f32[256, 256, 3, 3].weight,
    )  # fmt: skip
    profile = {"N": (1, 1, 8), "H": (8, 29, 99), "W": (8, 29, 99)}
    code = EngineView(tempra.build(case.model(), target="avx2", profiles=[profile])).program.code
    (step,) = (step for step in code.steps if step.kind == kind)
    (path := tmp_path / "kernel.o").write_bytes(code.binaries[step.launches[0].function.binary])
    listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", path], text=True)
    operands = STEP.findall(listing)
    assert operands
    assert [x for x in operands if "%rsp" in x] == []
