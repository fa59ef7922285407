"""The example with nine outputs."""

import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "nine_outputs.py"


def test_it_lists_every_output_and_checks_its_streamed_results(device, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["example", "--device", device])
    runpy.run_path(EXAMPLE, run_name="__main__")
    printed = capsys.readouterr().out
    assert "1 chances      float16[2, 4], 16 bytes" in printed
    assert "8 mean_scores  float32[4], 16 bytes" in printed
    assert printed.count("best = [") == 3
