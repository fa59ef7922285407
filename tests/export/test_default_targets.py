"""Which target a build takes. It lies here because `make test` leaves out tests/targets."""

import re
from pathlib import Path

import pytest

from tempra.backends.cpu import machines
from tempra.backends.cpu.machines import MACHINES

PAGE = Path(__file__).parents[2] / "docs" / "targets.md"


@pytest.mark.parametrize("name", MACHINES)
def test_a_processor_gets_its_best_target_and_that_has_run_somewhere(name, monkeypatch):
    features = frozenset(MACHINES[name].features)
    monkeypatch.setattr(machines, "processor_features", lambda: features)
    assert machines.find_target(None).name == name
    row = rf"^\| `{name}` \|.*\| (On hardware|Under emulation)"
    assert re.search(row, PAGE.read_text(), re.MULTILINE)
