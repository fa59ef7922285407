"""The tuner's decisions, on a pretend GPU whose timings and results the tests choose."""

import json
from unittest import mock

import numpy as np
import pytest

import tempra
from support.cases import Case, assert_close, f32, onnx_runtime
from support.interpreter import InterpretedEngine
from tempra.backends.interface import Request
from tempra.runtime.execution.shapes import Sizes

CASE = Case("h = MatMul(x, w); y = Relu(h)", x=f32["S", 64], w=f32[64, 128].weight)
PROFILES = [{"S": (1, 128, 512)}]


class Bench:
    """Candidates get faster in the order that they are tried. Some give wrong results."""

    name = "pretend"

    def __init__(self, wrong=()):
        self.wrong, self.tried = wrong, []

    def sample(self, launch, binaries, sizes, result):
        self.tried.append(binaries[launch.function.binary])
        return np.full(4, np.nan if len(self.tried) - 1 in self.wrong else 1.0)

    def seconds(self, steps, placements, binaries, sizes):
        return 1 / (1 + self.tried.index(binaries[steps[0].launches[0].function.binary]))


def tuning_on(bench):
    return mock.patch("tempra.builder.pipeline.Request", lambda *given: Request(*given[:5], bench))


def built(bench, **options):
    with tuning_on(bench):
        return InterpretedEngine(CASE.model(), precision="fp16", profiles=PROFILES, **options)


def chosen(engine, size=128):
    (launch,) = Sizes({"S": size}).launches(engine.program.code.steps)
    return engine.program.code.binaries[launch.function.binary]


@pytest.mark.parametrize(("wrong", "winner"), [((), 9), ((9,), 8), ((0, 8, 9), 7)])
def test_the_fastest_candidate_that_agrees_with_most_wins(wrong, winner, caplog):
    bench = Bench(wrong)
    engine = built(bench)
    assert chosen(engine) == bench.tried[winner]
    assert ("gave other results" in caplog.text) == bool(wrong)


class Contrary(Bench):
    """The slower that a candidate is alone, the faster it makes the network."""

    def seconds(self, steps, placements, binaries, sizes):
        ranks = [self.tried.index(binaries[x.launches[0].function.binary]) for x in steps]
        return 1e-6 * (1 + ranks[0] if len(steps) == 1 else 1e3 - sum(ranks))


def test_a_tokens_product_is_chosen_by_its_time_in_the_network():
    case = Case(
        "y = MatMul(x, w); y1 = Concat<axis=0>(past, z)",
        x=f32[1, 512],
        w=f32[512, 64].weight,
        past=f32["T", 4],
        z=f32[1, 4],
    )
    bench = Contrary()
    with tuning_on(bench):
        code = InterpretedEngine(case.model(), state={"past": "y1"}).program.code
    (product,) = (step.launches[0] for step in code.steps if step.kind == "matvec")
    candidates = [x for x in bench.tried if b"evict_first" in x]
    assert len(candidates) > 4
    assert code.binaries[product.function.binary] == candidates[-1]


def test_level_zero_times_nothing():
    bench = Bench()
    built(bench, optimization_level=0)
    assert not bench.tried


def test_the_optimum_has_a_kernel_of_its_own_and_every_size_is_right():
    engine = built(Bench())
    assert chosen(engine) not in (chosen(engine, 127), chosen(engine, 129))
    for size in (1, 127, 128, 300):
        feeds = {"x": CASE.inputs["x"].draw(np.random.default_rng(0), {"S": size})}
        assert_close(engine.run(feeds), onnx_runtime(CASE.model(), feeds), is_rough=True)


def test_a_timing_cache_repeats_the_choice_and_keeps_other_entries(tmp_path):
    path, idle = tmp_path / "timings", Bench()
    path.write_bytes(b'{"format": 1, "release": "0.1.0",\r\n"seconds": {"other": 2.5}}')
    first = built(Bench((9,)), timing_cache=path)
    assert built(idle, timing_cache=path).program.code == first.program.code
    assert not idle.tried
    assert json.loads(path.read_text())["seconds"]["other"] == 2.5


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\x08\x07 a model", "timing cache"), (b'{"format": 2, "release": "7.0"}', r"Tempra 7\.0")],
)
def test_a_file_that_is_no_timing_cache_is_left_alone(content, message, tmp_path):
    (path := tmp_path / "timings").write_bytes(content)
    with pytest.raises(tempra.Error, match=message):
        built(Bench(), timing_cache=path)
    assert path.read_bytes() == content
