"""Ranges from sample data, and the cache that keeps them."""

import struct
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

import tempra
from support.cases import Case, f32, renamed
from tempra.precision.calibration import cache as calibration_cache
from tempra.precision.calibration.statistics import Statistics

CASE = Case(
    "a = Mul(x, gains); h = MatMul(a, u); r = Relu(h); y = MatMul(r, v)",
    x=f32["S", 64],
    gains=np.where(np.arange(64) == 7, 30, 1).astype(np.float32),
    u=f32[64, 64].weight,
    v=f32[64, 16].weight,
)
BATCHES = [{"x": np.random.default_rng(n).normal(size=(40, 64)).astype("f4")} for n in range(3)]
DIGITS = Path(__file__).parents[2] / "examples" / "digits"


def build(**options):
    return tempra.build(CASE.model(), device="cpu", **{"precision": "int8"} | options)


def result(engine):
    return engine.run(BATCHES[0])["y"]


def statistics_of(*batches):
    statistics = Statistics("x", by_channel=False)
    for batch in batches:
        statistics.add(batch)
    return statistics


def test_each_method_finds_its_range_whatever_the_order():
    values = np.random.default_rng(0).laplace(size=10**6).astype(np.float32)
    values[-1] = -60
    growing = statistics_of(*np.array_split(values[np.argsort(abs(values))], 9))
    for statistics in (statistics_of(values), growing):
        assert statistics.range("minmax")[:3] == (60, -60, values.max())
        wanted = np.percentile(abs(values), 99.999)
        assert statistics.range("percentile").peak == pytest.approx(wanted, abs=0.05)
        assert 6 < statistics.range("entropy").peak < 16


def test_entropy_is_not_misled_by_repeated_values():
    values = np.abs(np.random.default_rng(0).normal(size=10**5)).astype(np.float32)
    spiked = np.concatenate([values, np.zeros(10**6, "f4"), np.full(10**5, 0.31, "f4")])
    assert statistics_of(spiked).range("entropy").peak > 3


def test_memory_does_not_grow_with_the_batches():
    used = []

    def batches():
        for _ in range(60):
            used.append(tracemalloc.get_traced_memory()[0])
            yield {"x": np.ones((1000, 64), np.float32)}
            if len(used) == 1:
                tracemalloc.start()
        tracemalloc.stop()

    build(calibration=batches())
    assert 0 < used[-1] < used[5] + 256_000  # which is one batch


def test_files_give_what_feeds_give(tmp_path):
    np.savez(tmp_path / "0.npz", **BATCHES[0])
    np.savez_compressed(tmp_path / "1.npz", **BATCHES[1])
    np.save(tmp_path / "2.npy", BATCHES[2]["x"])
    (tmp_path / "2.npy").rename(tmp_path / "2.NPY")
    (tmp_path / "notes.txt").write_text("not a batch")
    expected = result(build(calibration=BATCHES))
    for data in (tmp_path, sorted(map(str, tmp_path.glob("[012]*")))):
        np.testing.assert_array_equal(result(build(calibration=data)), expected)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    path = tmp_path_factory.mktemp("calibration") / "model.cache"
    path.touch()
    engine = build(calibration=iter(BATCHES), calibration_cache=path, calibration_method="MinMax")
    return path.read_text(), result(engine)


def test_the_cache_is_in_tensorrts_format(written):
    header, *lines = written[0].splitlines()
    scales = dict(line.rsplit(": ", 1) for line in lines)
    (scale,) = struct.unpack(">f", bytes.fromhex(scales["a"]))
    peak = max(np.abs(batch["x"] * CASE.tensors["gains"]).max() for batch in BATCHES)
    assert header == "TRT-101600-MinMaxCalibration"
    assert scale == pytest.approx(peak / 127, rel=1e-6)


def test_with_a_cache_no_data_is_needed(written, tmp_path):
    (tmp_path / "cache").write_text(written[0])
    np.testing.assert_array_equal(result(build(calibration_cache=tmp_path / "cache")), written[1])


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", " \n\n").encode("utf-8-sig"),
        lambda text: "\n".join(x[:-8] + x[-8:].upper() for x in text.splitlines()).encode(),
        lambda text: "\n".join(sorted(text.splitlines())).encode(),
    ],
    ids=["CRLF", "CR", "mark and blank lines", "capitals, no last line end", "sorted"],
)
def test_however_the_cache_was_saved(saved, written, tmp_path):
    (tmp_path / "cache").write_bytes(saved(written[0]))
    assert calibration_cache.read(tmp_path / "cache") == calibration_cache.from_text(written[0])


def test_a_cache_that_tensorrt_wrote(tmp_path):
    (tmp_path / "cache").write_text(
        "TRT-8600-EntropyCalibration2\nx: 3c008912\n"
        "(Unnamed Layer* 3) [Shuffle]_output: 7f800000\nonnx::Add_7: 0\na: 3f400000\nr: 3e800000\n"
    )
    engine = build(calibration_cache=tmp_path / "cache")
    assert engine._file.durable.settings.ranges["a"].peak == 0.75 * 127
    exact = result(build(precision="fp32"))
    assert 1e-3 < np.linalg.norm(result(engine) - exact) / np.linalg.norm(exact) < 0.1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("TRT-8600-MinMaxCalibration\nother: 3c008912\n", "lacks the tensors 'a', 'r'"),
        ("TRT-8600-MinMaxCalibration\na: 3c008912\nr 3c008912\n", "line 3 is not"),
        ("TRT-8600-MinMaxCalibration\na: 3c008912\nr: 3c00", "cut short"),
        ("TRT-8600-MinMaxCalibration\na: 3c008912\nr: 7fc00000\n", "impossible numbers for 'r'"),
        ('{"a": 0.1}', "not a calibration cache"),
        ("", "missing or empty"),
    ],
)
def test_a_bad_cache_is_refused(text, message, tmp_path):
    (tmp_path / "scales.txt").write_text(text)
    with pytest.raises(tempra.Error, match=rf"scales\.txt.*{message}"):
        build(calibration_cache=tmp_path / "scales.txt")
    assert (tmp_path / "scales.txt").read_text() == text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "need the ranges of their inputs, such as 'a'"),
        ({"calibration": []}, "gave no batches"),
        ({"calibration": [BATCHES[0], {"z": 1}]}, "batch 2: .*no input 'z'"),
        ({"calibration": [{"x": np.full((1, 64), np.nan)}]}, "batch 1: tensor 'a' .* NaN"),
        ({"calibration": BATCHES[0]["x"]}, "cannot be a ndarray"),
        ({"calibration": "missing.npz"}, "missing.npz: cannot read"),
        ({"calibration": __file__}, "not a file of NumPy arrays"),
        ({"calibration": BATCHES, "calibration_method": "best"}, "no calibration method"),
        ({"calibration": BATCHES, "precision": "fp16"}, "nothing is to be in 8 bits"),
        ({"calibration": [], "calibration_cache": "no/such"}, "there is no folder no"),
        ({"calibration": BATCHES, "calibration_cache": ""}, "must be the path of a file"),
        ({"max_error": 0.1}, "needs sample data"),
        ({"max_error": -1, "calibration": BATCHES}, "positive number"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(tempra.Error, match=message):
        build(**options)


def test_a_damaged_batch_is_named(tmp_path):
    np.savez_compressed(path := tmp_path / "batch.npz", **BATCHES[0])
    path.write_bytes(path.read_bytes()[:55] + b"\xff" * 40 + path.read_bytes()[95:])
    with pytest.raises(tempra.Error, match=r"batch\.npz: it is damaged"):
        build(calibration=path)


def test_a_cache_in_utf16_is_refused_with_the_cause(written, tmp_path):
    (tmp_path / "cache").write_text(written[0], "utf-16")
    with pytest.raises(tempra.Error, match="saved as UTF-8"):
        build(calibration_cache=tmp_path / "cache")


def test_calibrating_on_zeros_is_refused_and_writes_no_cache(tmp_path):
    zeros = [{"x": np.zeros((2, 64))}]
    with pytest.raises(tempra.Error, match="only zeros in 'a', 'r'"):
        build(calibration=zeros, calibration_cache=tmp_path / "cache")
    assert not (tmp_path / "cache").exists()
    biased = Case(
        "a = Add(x, b); y = MatMul(a, u)", x=f32["S", 64], b=f32[64].weight, u=f32[64, 64].weight
    )
    with pytest.raises(tempra.Error, match="only zeros in 'x'"):
        tempra.build(biased.model(), device="cpu", precision="int8", calibration=zeros)


def test_a_cached_range_of_zero_leaves_its_layer_in_floats(tmp_path):
    (tmp_path / "cache").write_text("TRT-8600-MinMaxCalibration\na: 0\nr: 3e800000\n")
    engine, exact = build(calibration_cache=tmp_path / "cache"), result(build(precision="fp32"))
    assert engine.layer_precisions["MatMul 'node1'"].precision == "fp16"
    assert np.linalg.norm(result(engine) - exact) / np.linalg.norm(exact) < 0.1


def test_a_cache_knows_its_weights(written, tmp_path):
    model = CASE.model()
    (weight,) = (x for x in model.graph.initializer if x.name == "u")
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * 1.01, "u"))
    options = {"device": "cpu", "precision": "int8", "calibration_cache": tmp_path / "cache"}
    (tmp_path / "cache").write_text(written[0])
    with pytest.raises(tempra.Error, match=r"cache: .*other values of the weights 'u'\n"):
        tempra.build(model, **options)
    lines = written[0].splitlines(keepends=True)
    (tmp_path / "cache").write_text("".join(x for x in lines if "(weight)" not in x))
    change = result(tempra.build(model, **options)) / 1.01 - written[1]
    assert np.linalg.norm(change) < 0.05 * np.linalg.norm(written[1])


def test_a_tensors_name_may_hold_a_line_end(written, tmp_path):
    model = renamed(CASE.model(), {"r": "r: 0\nr"})
    options = {"device": "cpu", "precision": "int8", "calibration_cache": tmp_path / "cache"}
    tempra.build(model, calibration=BATCHES, calibration_method="minmax", **options)
    np.testing.assert_array_equal(result(tempra.build(model, **options)), written[1])


def test_a_model_with_no_layers_is_not_rounded(tmp_path):
    model, x = Case("Identity(x)", x=f32[9]).model(), np.linspace(0, 1, 9, dtype=np.float32)
    options = {"calibration": [{"x": x}], "calibration_cache": tmp_path / "cache"}
    engine = tempra.build(model, device="cpu", precision="int8", **options)
    np.testing.assert_array_equal(engine.run({"x": x})["y"], x)
    assert (tmp_path / "cache").read_text().startswith("TRT-")


def test_the_digits_model_keeps_its_accuracy():
    with np.load(DIGITS / "held_out.npz") as held_out:
        images, labels = held_out["images"], held_out["labels"]

    def accuracy(**options):
        engine = tempra.build(DIGITS / "digits.onnx", device="cpu", **options)
        assert options.get("precision", "fp32") in {
            x.precision for x in engine.layer_precisions.values()
        }
        return np.mean(engine.run({"image": images[60:]})["logits"].argmax(1) == labels[60:])

    assert accuracy(precision="int8", calibration=[{"image": images[:60]}]) >= accuracy() - 0.005
