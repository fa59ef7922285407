"""`make test-targets` runs these tests, and `make test` does not."""

import sys
from pathlib import Path

import pytest

# The tables of cases are those of the quick tests, whose modules import their neighbours.
sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("backends/cpu", "importer")]

from emulators import EMULATORS, Bochs, Qemu


@pytest.fixture(scope="session")
def bochs(tmp_path_factory):
    return Bochs(tmp_path_factory.mktemp("bochs"))


@pytest.fixture(scope="session")
def qemu(tmp_path_factory):
    return Qemu(tmp_path_factory.mktemp("qemu"))


@pytest.fixture
def emulator(request, target):
    return request.getfixturevalue(EMULATORS[target])
