"""Seeded fuzzing of the readers that Tempra wrote, and engines from strangers."""

import contextlib
import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

import tempra
from support.cases import Case, assert_close, f32, onnx_runtime
from tempra.builder.timing_cache import timing_cache
from tempra.program import container
from tempra.program.engine_file import EngineFile

CASE = Case("MatMul(x, w)", x=f32["N", 64], w=f32[64, 16].weight)
PROFILES = [{"N": (1, 2, 3)}]
ODD = [None, -1, 0, 1, 7, 2**70, 0.5, "", "object", [], [[]], [1, 2], {}, {"N": 3}, True]


def engine_bytes(**options):
    return tempra.build(CASE.model(), device="cpu", profiles=PROFILES, **options).to_bytes()


def places(tree):
    keys = tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    for key in keys:
        yield tree, key
        yield from places(tree[key])


def test_a_strangers_code_is_never_looked_at(tmp_path):
    file = EngineFile.read(memoryview(engine_bytes()))
    programs = (replace(file.programs[0], blobs=(b"not even a program",)),)
    engine = tempra.load(b"".join(replace(file, programs=programs).pieces()), trust_code=False)
    expected = onnx_runtime(CASE.model(), CASE.feeds())
    assert_close(tempra.load(engine.to_bytes()).run(CASE.feeds()), expected)
    assert list(tmp_path.iterdir()) == []


def test_a_forged_header_with_good_checksums_is_refused_or_harmless():
    with_outlier = {"x": np.where(np.arange(64) == 7, 30.0, 1)[np.newaxis]}
    data = engine_bytes(precision="int8", calibration=[with_outlier])
    original, sections = container.unpack(memoryview(data))
    del original["sections"]
    rng, refused = random.Random(0), 0
    for _ in range(200):
        header = json.loads(json.dumps(original))
        tree, key = rng.choice(list(places(header)))
        tree[key] = rng.choice(ODD)
        try:
            engine = tempra.load(b"".join(container.pack(header, sections)), trust_code=False)
            engine.run(CASE.feeds())
        except tempra.Error:
            refused += 1
    assert refused > 60


def test_a_damaged_timing_cache_is_refused_or_unchanged(tmp_path):
    path, rng, good = tmp_path / "timings", random.Random(0), {"abc": 1.5e-6, "d": float("inf")}
    with timing_cache(path) as timings:
        timings |= good
    whole = path.read_bytes()
    for at in range(1, len(whole)):
        flipped = whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]
        for damaged in (flipped, whole[:at]):
            path.write_bytes(damaged)
            with contextlib.suppress(tempra.Error), timing_cache(path) as timings:
                assert timings == good


def test_a_cancelled_build_keeps_its_timings_and_one_with_none_writes_nothing(tmp_path):
    path = tmp_path / "timings"
    with contextlib.suppress(KeyboardInterrupt), timing_cache(path) as timings:
        timings["kernel"] = 1.0
        raise KeyboardInterrupt
    before = path.stat().st_ino
    with timing_cache(path) as timings:
        assert timings == {"kernel": 1.0}
    assert path.stat().st_ino == before


def test_builds_that_share_a_timing_cache_lose_nothing(tmp_path):
    def add(number):
        with timing_cache(tmp_path / "timings") as timings:
            timings[str(number)] = float(number)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(64)))
    with timing_cache(tmp_path / "timings") as timings:
        assert len(timings) == 64
