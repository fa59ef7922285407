"""Running an export's own test under an emulator, with an oracle's outputs as its samples."""

import os
import re
import struct
import subprocess
from pathlib import Path
from unittest import mock

import pytest

import tempra
from export.toolchain import NAME, Toolchain, all_feeds, run
from support.cases import onnx_runtime
from tempra.export.folder import write_folder
from tempra.export.project import library_files, model_name, sample_files
from tempra.export.samples import Sample

BOCHS = Path(__file__).parent / "bochs"
EMULATORS = {"avx512": "bochs", "avx512_vnni": "bochs", "neon": "qemu", "neon_dot": "qemu"}
TOLERANCES = {"float16": 1e-2, "float32": 1e-4, "float64": 1e-11}  # Integers must be equal.
# An EVEX prefix of map 2 with V' set, and the opcode of a gather or a scatter. Such code is valid.
_HIGH_INDEX = re.compile(r"\(invalid\) +; 62.2.d.[0-7][9a][0-3]")


class Emulator:
    toolchain: Toolchain

    def said(self, project):
        """The output of the project's `check`."""
        raise NotImplementedError

    def check(self, case, target, project, oracle=onnx_runtime, **options):
        """Build a case with free sizes for the target, and compare it at each of its sizes."""
        model = case.model()
        free = {dim for x in case.inputs.values() for dim in x.shape if isinstance(dim, str)}
        profile = {dim: (0, case.sizes[0][dim], None) for dim in free}
        engine = tempra.build(model, target=target, profiles=[profile], **options)
        samples = []
        for feeds in all_feeds(case)[: None if free else 1]:
            outputs = oracle(model, feeds)
            allowed = {name: TOLERANCES.get(x.dtype.name, 0) for name, x in outputs.items()}
            samples.append(Sample(feeds, outputs, allowed))
        with mock.patch("tempra.export.samples._PASSES", 1):
            files = library_files(engine, model_name(project, NAME)) | sample_files(engine, samples)
        write_folder(project, files)
        self.toolchain.checker(project, "-static")
        said = self.said(project)
        assert f"{target}: the same bits" in said or f"{target}: within tolerance" in said, said
        return engine


class Qemu(Emulator):
    def __init__(self, folder, processor="max"):
        self.processor = processor
        self.toolchain = Toolchain(folder, compiler="aarch64-linux-gnu-gcc", architecture="aarch64")

    def said(self, project):
        command = ["qemu-aarch64", "-cpu", self.processor, "check", "weights.bin", "samples.bin"]
        done = subprocess.run(command, cwd=project, capture_output=True, text=True, timeout=240)
        return done.stdout + done.stderr


class Bochs(Emulator):
    """A Tiger Lake with no operating system, which boots `bochs/monitor.c`."""

    SECTOR, MONITOR_SECTORS, CYLINDER = 512, 32, 16 * 63 * 512

    def __init__(self, folder):
        self.toolchain = Toolchain(folder)
        # The monitor must leave the program's vector registers alone.
        bare = ["-O1", "-ffreestanding", "-nostdlib", "-static", "-fno-pie", "-mgeneral-regs-only"]
        sources = [BOCHS / "boot.S", BOCHS / "monitor.c", "-T", BOCHS / "monitor.ld"]
        run("gcc", *bare, "-fno-stack-protector", *sources, "-o", folder / "monitor")
        self._monitor = (folder / "monitor").read_bytes()

    def said(self, project):
        files = [(project / name).read_bytes() for name in ("check", "weights.bin", "samples.bin")]
        parts = (_padded(x, self.SECTOR) for x in (struct.pack("<3q", *map(len, files)), *files))
        disk = _padded(self._monitor, self.MONITOR_SECTORS * self.SECTOR) + b"".join(parts)
        (project / "disk.img").write_bytes(_padded(disk, self.CYLINDER))
        done = subprocess.run(
            ["bochs-bin", "-q", "-f", BOCHS / "bochsrc"],
            input="continue\nquit\n",  # Debian's build starts in its debugger.
            cwd=project,
            env=os.environ | {"TERM": "dumb", "BXSHARE": "/usr/share/bochs"},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=120,
        )
        if _HIGH_INDEX.search(done.stdout):
            pytest.skip("Bochs 2.7 cannot decode a gather or a scatter with indices in zmm16 to 31")
        return done.stdout + done.stderr[-500:]


def _padded(data, unit):
    return data + bytes(-len(data) % unit)
