"""`tempra bench`: what it counts and reports. No test here asks for any speed."""

import json
import threading
from dataclasses import replace
from itertools import pairwise

import pytest
from cli_models import NETWORK

from support.commands import report_of, text_of, write_model
from tempra.tools.bench import profiling
from tempra.tools.bench.timing import Spread, TimingPlan, race

QUICK = ("--duration=0", "--warm-up=0")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_report_with_kernels_a_trace_and_a_peer(folder, device):
    options = ["--iterations=40", "--streams=2", "--against=onnxruntime", "--trace=trace.json"]
    report = report_of("bench", "net.onnx", "--device", device, "--shapes=x:7x3", *QUICK, *options)

    assert (report["runs"], report["peer"]["runs"], report["sizes"]) == (40, 40, {"batch": 7})
    assert report["peer"]["agrees"]
    for times in [report["latency"], report["peer"]["latency"], *report["parts"].values()]:
        ordered = [times[name] for name in ("min", "median", "p90", "p95", "p99", "max")]
        assert 0 <= ordered[0] <= times["mean"] and ordered == sorted(ordered)  # noqa: PT018
    assert report["parts"]["compute"]["min"] > 0 < report["parts"]["enqueue"]["min"]
    assert (report["parts"]["copies"]["min"] > 0) == (device == "cuda")

    first, *_, last = kernels = report["kernels"]
    assert (first["nodes"], first["flops"]) == (["MatMul 'widen'", "Add 'shift'"], 2 * 7 * 3 * 2)
    assert (last["nodes"], last["bytes"]) == (["Abs 'size'"], 2 * 7 * 3 * 4)
    assert first["gflops_per_second"] == pytest.approx(first["flops"] / first["microseconds"] / 1e3)
    assert sum(kernel["share"] for kernel in kernels) == pytest.approx(1)

    events = [
        x for x in json.loads((folder / "trace.json").read_text())["traceEvents"] if "dur" in x
    ]
    assert [event["args"]["nodes"] for event in events] == [kernel["nodes"] for kernel in kernels]
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(events))


def test_the_text_says_when_a_rival_disagrees(folder):
    write_model("other.onnx", NETWORK.replace("Abs", "Neg"))
    text = text_of("bench", "net.engine", *QUICK, "--profile", "--against=other.onnx")
    assert {"latency", "enqueue", "copies", "compute", "p99", "GFLOP/s"} <= {*text.split()}
    assert "OUTPUTS DIFFER" in text


def test_the_profile_lists_the_slowest_kernel_first(folder, monkeypatch):
    measure = profiling.profile_kernels

    def with_planted_times(*arguments):
        kernels, events = measure(*arguments)
        planted = zip(kernels, [20.0, 100.0, 3.0], strict=True)
        return [replace(kernel, microseconds=time) for kernel, time in planted], events

    monkeypatch.setattr(profiling, "profile_kernels", with_planted_times)
    write_model(
        "three.onnx",
        """g (float[4, 2] x) => (float[4, 2] y) <float[2, 2] w = {1, 2, 3, 4}>
        { [first] a = MatMul(x, w)  [second] b = MatMul(a, w)  [third] y = MatMul(b, w) }""",
    )
    command = ["bench", "three.onnx", "--device=cpu", *QUICK, "--profile"]
    rows = [line.split() for line in text_of(*command).splitlines() if "MatMul '" in line]
    assert [row[-1] for row in rows] == ["'second'", "'first'", "'third'"]
    assert [x["microseconds"] for x in report_of(*command)["kernels"]] == [20, 100, 3]


def test_kernels_in_a_loop_are_added_up(folder):
    write_model(
        "scan.onnx",
        """g (float[4] start, float[6, 4] rows) => (float[4] y)
        { y = Scan<num_scan_inputs = 1, body = step (float[4] a, float[4] b) => (float[4] c)
          { [grow] c = Mul(a, b) }>(start, rows) }""",
    )
    kernels = report_of("bench", "scan.onnx", "--device=cpu", *QUICK, "--profile")["kernels"]
    assert [(x["calls"], x["flops"]) for x in kernels if "Mul 'grow'" in x["nodes"]] == [(6, 24)]


def test_streams_call_at_the_same_time():
    meeting = threading.Barrier(3, timeout=30)
    (speed,) = race([meeting.wait], TimingPlan(0, 0, iterations=30, streams=3), lambda *_: None)
    assert speed.runs == 30


def test_percentiles():
    spread = Spread.of([n / 1e3 for n in range(101)])
    assert [*vars(spread).values()] == pytest.approx([0, 50, 50, 90, 95, 99, 100])


def test_an_interruption_stops_every_stream():
    def call():
        if threading.current_thread().name.endswith("_0"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        race([call], TimingPlan(warm_up=3600, streams=2), lambda *_: None)
