import itertools

import pytest

from export.c_api import CEngine
from export.toolchain import NAME, Toolchain
from tempra.export import write_project


@pytest.fixture(scope="session")
def toolchain(tmp_path_factory):
    return Toolchain(tmp_path_factory.mktemp("runtime"))


@pytest.fixture(scope="session")
def exported(toolchain, tmp_path_factory):
    """A function from an engine to its shared library and its weights."""
    numbers = itertools.count()

    def export(engine):
        project = tmp_path_factory.mktemp(f"export{next(numbers)}-")
        write_project(engine, project, name=NAME, samples=[])
        return toolchain.shared_library(project), project / "weights.bin"

    return export


@pytest.fixture(scope="session")
def opened(exported):
    return lambda engine, **options: CEngine(*exported(engine), **options)
