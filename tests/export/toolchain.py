"""Building many exports quickly: the runtime is compiled once, and each model is linked with it."""

import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from support.cases import Case, build, f32
from tempra.export import write_project

NAME = "case"
WARNINGS = ("-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror")


def run(*command, cwd=None, status=0, **options):
    """The command's output."""
    done = subprocess.run(
        [*map(str, command)], cwd=cwd, capture_output=True, text=True, timeout=240, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def engine_for(case, device="cpu", **options):
    """One that takes any sizes."""
    free = {dim for x in case.inputs.values() for dim in x.shape if isinstance(dim, str)}
    profile = {dim: (0, case.sizes[0][dim], None) for dim in free}
    return build(case.model(), device, **{"profiles": [profile]} | options)


def all_feeds(case):
    return [case.feeds(run) for run in range(len(case.sizes))]


@dataclass
class Toolchain:
    folder: Path
    flags: tuple = ()
    compiler: str = "gcc"
    architecture: str = "x86_64"
    archive: Path = field(init=False)

    def __post_init__(self):
        engine = build(Case("Relu(x)", x=f32[1]).model(), "cpu")
        write_project(engine, self.folder, name=NAME, samples=[])
        for number, part in enumerate(("", "runtime", "runtime/*")):
            for source in self.folder.glob(f"./{part}/*.c"):
                target = f"{source.parent.name if number else 'main'}-{source.stem}.o"
                self._compile(self.folder, *WARNINGS, "-c", source, "-o", target)
        self.archive = self.folder / "runtime.a"
        objects = (x for x in self.folder.glob("*.o") if not x.name.startswith("main"))
        run("ar", "rcs", self.archive, *objects)

    def _compile(self, project, *arguments):
        includes = ("-Iinclude", "-Iruntime", "-Igenerated/cuda")
        options = ("-std=gnu11", "-D_GNU_SOURCE", "-fPIC", "-fvisibility=hidden", *self.flags)
        run(self.compiler, *options, *includes, *arguments, cwd=project)

    def link(self, project, output, *arguments):
        """A program or a library, with the export in `project`."""
        patterns = ("*.c", "cuda/*.c", f"{self.architecture}/*")
        generated = [x for pattern in patterns for x in (project / "generated").glob(pattern)]
        libraries = (self.archive, "-lm", "-ldl", "-pthread")
        self._compile(project, "-o", output, *generated, *arguments, *libraries)
        return project / output

    def checker(self, project, *arguments):
        return self.link(project, "check", self.folder / "main-check.o", *arguments)

    def shared_library(self, project):
        entries = ("tempra_open", "tempra_run", "tempra_set_input", "tempra_summarize")
        return self.link(project, "library.so", "-shared", *(f"-Wl,-u,{x}" for x in entries))

    def check_same_bits(self, engine, feeds, project):
        """Export it, and have its own test compare C's outputs with Python's."""
        write_project(engine, project, name=NAME, samples=feeds)
        plugins = project.glob("plugins/*")
        said = run(self.checker(project), "weights.bin", "samples.bin", *plugins, cwd=project)
        assert said == f"{engine.targets[0]}: the same bits\n"
