"""Which target a build takes. It lies here because `make test` leaves out tests/targets."""

import re
from pathlib import Path

import pytest

from tempra.backends.cpu import machines
from tempra.backends.cpu.machines import MACHINES

PAGE = Path(__file__).parents[2] / "docs" / "targets.md"
DEMOTED = {"avx512_bf16": "avx512_vnni", "avx2_vnni": "avx2"}


@pytest.mark.parametrize("name", MACHINES)
def test_a_processor_gets_its_best_target_that_has_run_somewhere(name, monkeypatch):
    features = frozenset(MACHINES[name].features)
    monkeypatch.setattr(machines, "processor_features", lambda: features)
    chosen = machines.find_target(None).name
    assert chosen == DEMOTED.get(name, name)
    row = rf"^\| `{chosen}` \|.*\| Yes \| (On hardware|Under emulation)"
    assert re.search(row, PAGE.read_text(), re.MULTILINE)
