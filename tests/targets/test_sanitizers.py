"""The C export under sanitizers, on the seeded random graphs and scripts, and the hard models.

They see the runtime and the generated host code. Kernels and the thread pool are machine code
already; `tests/backends/cpu` runs those against fenced memory.
"""

from pathlib import Path

import pytest

from export.export_models import DECODER, MODELS, NETWORK, RANDOM_MODELS
from export.toolchain import NAME, WARNINGS, Toolchain, all_feeds, engine_for, run
from support import hard_models
from support.cases import build
from tempra.api.view import EngineView
from tempra.export import write_project

SANITIZERS = {"address": "address,undefined", "thread": "thread"}
CASES = MODELS | RANDOM_MODELS


@pytest.fixture(scope="session")
def toolchains(tmp_path_factory):
    flags = ("-g", "-fno-sanitize-recover=all")
    return [
        Toolchain(tmp_path_factory.mktemp(name), (f"-fsanitize={kinds}", *flags))
        for name, kinds in SANITIZERS.items()
    ]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_same_bits_and_no_report(case, toolchains, tmp_path):
    engine = engine_for(case)
    for toolchain in toolchains:
        toolchain.check_same_bits(engine, all_feeds(case), tmp_path)


@pytest.mark.parametrize("name", hard_models.CASES)
def test_hard_models(name, toolchains, tmp_path):
    case = hard_models.CASES[name](hard_models.Draw(name))
    toolchains[0].check_same_bits(build(case.model, "cpu"), case.feeds, tmp_path)


def test_many_threads_with_good_and_bad_inputs(toolchains, tmp_path):
    write_project(engine_for(NETWORK), tmp_path, name=NAME, samples=[])
    for toolchain in toolchains:
        program = toolchain.link(tmp_path, "threads", Path(__file__).with_name("threads.c"))
        assert run(program, cwd=tmp_path) == "done\n"


@pytest.mark.parametrize("skipped", [[], ["cache_in_place"]], ids=["in place", "in two buffers"])
def test_states_through_the_cpp_wrapper(skipped, toolchains, tmp_path):
    engine = engine_for(DECODER, state={"past": "y1"}, skip_rewrites=skipped)
    assert len(EngineView(engine).program.caches) == 1 - len(skipped)
    write_project(engine, tmp_path, name=NAME, samples=[])
    source = Path(__file__).with_name("states.cpp")
    for toolchain in toolchains:
        options = ("-std=c++20", *WARNINGS, *toolchain.flags, "-Iinclude")
        run("g++", *options, "-c", source, "-o", "main.o", cwd=tmp_path)
        program = toolchain.link(tmp_path, "states", "main.o", "-lstdc++")
        assert run(program, cwd=tmp_path) == "done\n"
