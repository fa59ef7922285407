"""The folder that `tempra export` writes, built as its README says."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tempra
from export.c_api import CContext, CEngine, CError
from export.export_models import NETWORK
from export.toolchain import NAME, engine_for, run
from support.cases import Case, build, f32
from tempra import plugins
from tempra.export import write_project

RELU = Case("Relu(x)", x=f32["S"])


@pytest.fixture(scope="module")
def relu():
    return engine_for(RELU)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cmake")
    onnx.save(NETWORK.model(), folder / "network.onnx")
    options = ["--device", "cpu", "--add-target", "sse4", "--add-target", "neon"]
    run(
        sys.executable,
        "-m",
        "tempra",
        "export",
        "network.onnx",
        "-o",
        "my net",
        *options,
        cwd=folder,
    )
    project = folder / "my net"
    run("cmake", "-B", "build", cwd=project)
    run("cmake", "--build", "build", cwd=project)
    return project


def test_its_own_test_passes_and_can_fail(built, tmp_path):
    said = run("ctest", "--test-dir", "build", "--verbose", cwd=built)
    assert f"{tempra.build(RELU.model(), device='cpu').targets[0]}: the same bits" in said
    assert re.search("sse4: (within tolerance|the same bits)", said)
    samples = bytearray((built / "samples.bin").read_bytes())
    samples[-8] ^= 1
    (tmp_path / "wrong.bin").write_bytes(samples)
    said = run("build/check", "weights.bin", tmp_path / "wrong.bin", cwd=built, status=1)
    assert "of output 'y1' is" in said


def test_the_library_needs_only_libc_and_shows_only_its_interface(built):
    library = built / "build/libtempra_model_my_net.so"
    needed = re.findall(r"NEEDED.*\[(.*)\.so", run("readelf", "-d", library))
    assert set(needed) <= {"libc", "libm", "libdl", "libpthread", "ld-linux-x86-64"}
    shown = {line.split()[-1] for line in run("nm", "-D", "--defined-only", library).splitlines()}
    declared = re.findall(r"TEMPRA_API .*?(tempra_\w+)\(", (built / "include/tempra.h").read_text())
    pool = (f"tempra_pool_{name}" for name in ("run", "loop", "forget"))
    assert shown == {*declared, "tempra_model_my_net", *pool}


def test_the_example_builds_against_the_installed_static_library(built):
    run("cmake", "--install", "build", "--prefix", built.parent / "usr", cwd=built)
    (listing,) = built.parent.glob("usr/lib*/pkgconfig")
    environment = os.environ | {"PKG_CONFIG_PATH": str(listing)}

    def asked(*options):
        return run("pkg-config", *options, "tempra_model_my_net", env=environment).split()

    flags = asked("--static", "--cflags", "--libs")
    run("gcc", "-static", "example.c", *flags, "-o", "build/installed", cwd=built)
    said = run(built / "build/installed", *asked("--variable=weights"), 5)
    assert "input  x: float32[S, 64]\n  output y: float32[5, 72]\n" in said


def test_the_best_target_that_the_processor_has_is_chosen(exported):
    engine = tempra.build(RELU.model(), target="avx512_bf16")
    if "avx512_bf16" in Path("/proc/cpuinfo").read_text():
        pytest.skip("this processor has every target")
    with pytest.raises(CError, match="not avx512_bf16, since the processor lacks avx"):
        CEngine(*exported(engine))
    engine.add_target("sse4")
    context = CContext(native := CEngine(*exported(engine)))
    assert native.target == "sse4"
    assert context.run({"x": np.float32([-1, 2])})["y"].tolist() == [0, 2]


def test_two_models_link_into_one_program(toolchain, relu, tmp_path):
    """Both have a kernel of the same name, for different targets."""
    write_project(relu, tmp_path / "a", name=NAME)
    write_project(tempra.build(RELU.model(), target="sse4"), tmp_path / "b", samples=[])
    other = (x for x in (tmp_path / "b/generated").rglob("*.[co]") if x.stem != "thread_pool")
    checker = toolchain.checker(tmp_path / "a", f"-I{tmp_path / 'b/include'}", *other)
    assert "the same bits" in run(checker, "weights.bin", "samples.bin", cwd=tmp_path / "a")


def test_exporting_again_replaces_only_what_an_export_wrote(relu, tmp_path):
    write_project(engine_for(Case("Neg(x)", x=f32["S"])), tmp_path)
    old_kernels = set(tmp_path.rglob("kernel_*.o"))
    (tmp_path / "notes.txt").write_text("mine")
    write_project(relu, tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert old_kernels.isdisjoint(tmp_path.rglob("kernel_*.o"))

    (tmp_path / "example.c").write_text("mine")
    with pytest.raises(tempra.Error, match=r"would destroy 'example\.c'"):
        write_project(relu, tmp_path)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/README.md").write_text("mine")
    with pytest.raises(tempra.Error, match=r"would destroy 'README\.md'"):
        write_project(relu, tmp_path / "other")
    assert [x.name for x in (tmp_path / "other").iterdir()] == ["README.md"]


def test_what_cannot_be_exported_is_refused_by_name(relu, tmp_path):
    @plugins.function("OnlyInPython")
    def only_in_python(x):
        return x

    model = Case("OnlyInPython(x)", x=f32[3]).model()
    with pytest.raises(tempra.Error, match=r"node0': plugin 'OnlyInPython' .* runs in Python"):
        write_project(build(model, "cpu"), tmp_path)
    stripped = tempra.load(engine_for(NETWORK).to_bytes(strip=True))
    with pytest.raises(tempra.Error, match="stripped, and still lacks 'v', 'w'"):
        write_project(stripped, tmp_path)
    with pytest.raises(tempra.Error, match="cannot be the name"):
        write_project(relu, tmp_path, name="a;b")
    assert not [x for x in tmp_path.iterdir() if x.name != "cache"]
