"""Weights under a budget, and the summary's account of memory."""

import dataclasses
import gc
import itertools
import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from runtime_models import LAYERS, other_weights, resident_bytes

import tempra
from support.cases import Case, build, f32
from tempra.runtime.devices import Device
from tempra.runtime.execution import streaming
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dtypes import F32

WIDE = Case(
    "; ".join(f"x{n + 1} = MatMul(x{n}, w{n})" for n in range(16)) + "; Neg(x16)",
    x0=f32["N", 1024],
    **{f"w{n}": f32[1024, 1024].between(-0.05, 0.05).weight for n in range(16)},
)


@pytest.mark.parametrize("part", [0, 0.25, 0.6])
def test_any_budget_gives_identical_results(saved, engine, part, monkeypatch):
    monkeypatch.setattr(streaming, "SEGMENT_BYTES", 2**17)
    budget = int(engine.weight_budget * part)
    streamed = tempra.load(saved, weight_budget=budget)
    assert (
        streamed.weight_budget == streamed.summary().weight_streaming_budget_v2_in_bytes == budget
    )
    assert sum(map(streaming.size_of, streamed._residency.resident)) <= budget
    assert "table" not in {x.buffer.name for x in streamed._residency.transfers[0]}
    for refits in (False, True):
        if refits:
            engine.refit(other_weights())
            streamed.refit(other_weights())
        for feeds in map(LAYERS.feeds, [0, 1, 0, 0, 2, 1]):
            np.testing.assert_equal(streamed.run(feeds), engine.run(feeds))


def test_a_program_of_several_stages_is_streamed_and_refitted(device):
    case = Case(
        """e = MatMul(x, v); all, y0 = GRU<hidden_size=96>(e, w, r); n = ArgMax<keepdims=0>(at)
        ids = Range(zero, n, one); rows = Gather(v, ids); y1 = MatMul(rows, u)""",
        x=f32["S", 2, 160],
        at=f32[9],
        v=f32[160, 128].weight,
        u=f32[128, 160].weight,
        w=f32[1, 288, 128].between(-0.1, 0.1).weight,
        r=f32[1, 288, 96].between(-0.1, 0.1).weight,
        zero=0,
        one=1,
    )
    engine = build(case.model(), device)
    streamed = tempra.load(engine.to_bytes(strip=True), weight_budget=0)
    streamed.refit(case.model())
    for feeds in map(case.feeds, [0, 1, 0, 0, 2]):
        np.testing.assert_equal(streamed.run(feeds), engine.run(feeds))


def test_the_budget_can_change_under_a_context(engine):
    context, feeds, everything = engine.context(), LAYERS.feeds(), engine.weight_budget
    expected = context.run(feeds)
    for budget, reads in [(0, 0), ("auto", everything), (1e5, 10**5), (2**40, everything)]:
        engine.weight_budget = budget
        assert engine.weight_budget == reads
        np.testing.assert_equal(context.run(feeds), expected)
    for wrong in (-1, 0.25, "half", True):
        with pytest.raises(tempra.Error, match="number of bytes"):
            engine.weight_budget = wrong


def test_an_automatic_budget_fits_the_free_memory(saved, engine, monkeypatch):
    engine.weight_budget = 0
    summary = engine.summary()
    free = summary.device_memory_size_in_bytes / 0.9 + summary.streamable_weights_size_in_bytes
    monkeypatch.setattr(Device.named(engine.device).driver, "free_bytes", lambda: int(free))
    summary = tempra.load(saved, weight_budget="auto").summary()
    budget = summary.weight_streaming_budget_v2_in_bytes
    assert budget < summary.streamable_weights_size_in_bytes
    assert budget + summary.device_memory_size_v2_in_bytes <= free


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 2), st.integers(0, 4)), max_size=20))
def test_no_transfer_overwrites_a_weight_that_is_still_needed(rows):
    firsts = itertools.accumulate(gap for _, gap, _ in rows)
    stays = [
        streaming.Transfer(Buffer(Role.PREPARED, f"t{n}", F32, 64 * size), first, first + length)
        for n, (first, (size, _, length)) in enumerate(zip(firsts, rows, strict=True))
    ]
    for earlier, later in itertools.combinations(streaming._placed(stays), 2):
        assert later.after < later.first
        assert not earlier.overlaps(later) or earlier.last <= later.after


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_budget_lowers_the_memory_in_use(device, tmp_path):
    """The GPU's free memory is shared with other processes, so a benchmark checks that."""
    build(WIDE.model(), device).save(tmp_path / "wide")
    feeds = {"x0": np.ones((1, 1024), np.float32)}
    tempra.load(tmp_path / "wide").run(feeds)
    for budget in (None, 17 * 2**20):
        gc.collect()
        before, engine = resident_bytes(), tempra.load(tmp_path / "wide", weight_budget=budget)
        engine.run(feeds)
        kept = engine.summary().weight_streaming_budget_v2_in_bytes
        assert kept == pytest.approx(budget or 2**26, rel=0.01)
        assert resident_bytes() - before == pytest.approx(kept, abs=0.05 * 2**26)
        del engine


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_context_takes_the_memory_that_the_summary_says(engine):
    feeds = {"ids": np.ones((64, 256), np.int64)}
    outputs, size = engine.run(feeds), engine.summary(1).profile_device_memory_size_v2_in_bytes
    before, context = resident_bytes(), engine.context(1)
    context.run(feeds, outputs)
    assert resident_bytes() - before == pytest.approx(size, abs=2**21 + 0.01 * size)  # a huge page


def test_a_summary_is_a_record_that_outlives_its_engine(saved):
    small, large = (tempra.load(saved).summary(profile) for profile in (0, 1))
    assert pickle.loads(pickle.dumps(small)) == small
    assert tempra.Summary(**json.loads(json.dumps(dataclasses.asdict(small)))) == small
    with pytest.raises(dataclasses.FrozenInstanceError):
        small.layer_count = 0
    most, own = small.device_memory_size_v2_in_bytes, small.profile_device_memory_size_v2_in_bytes
    assert 0 < own < most == large.profile_device_memory_size_v2_in_bytes
    assert str(small) == (
        f"g profile=0 io=3/3 layers={small.layer_count} profiles=2 memory={most} "
        f"profileMemory={own} profileTensorValues=3 diagnostics=0 RuntimeProof=False"
    )
    assert small.total_weights_size_in_bytes == sum(map(np.size, other_weights().values())) * 4 + 20
    for wrong in (-1, 0.0):
        with pytest.raises(tempra.Error, match=f"no profile {wrong}"):
            tempra.load(saved).summary(wrong)


def test_a_size_with_no_bound_is_a_diagnostic():
    summary = build(LAYERS.model(), "cpu").summary()
    assert (summary.device_memory_size_in_bytes, summary.diagnostic_count) == (0, 4)
