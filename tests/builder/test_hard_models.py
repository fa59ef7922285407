"""Each of the hard models, from a file, against ONNX Runtime without its optimizations."""

import numpy as np
import onnx
import pytest

from support.cases import build, onnx_runtime
from support.hard_models import CASES, Draw


def results(name, backend, folder, **options):
    """Each output of each run of one engine, beside what it should be."""
    case = CASES[name](Draw(name))
    stored = onnx.load_from_string(case.model.SerializeToString())
    if case.reverse_nodes:
        stored.graph.node.reverse()
    path = folder / "model.onnx"
    onnx.save(stored, path, save_as_external_data=case.external_data, size_threshold=0)
    engine = build(path, backend, **options)
    for feeds in case.feeds:
        actual, expected = engine.run(feeds), onnx_runtime(case.model, feeds)
        assert list(actual) == list(expected)
        for output, want in expected.items():
            assert (output, actual[output].dtype, actual[output].shape) == (
                output,
                want.dtype,
                want.shape,
            )
            yield output, actual[output], want


@pytest.mark.parametrize("name", CASES)
def test_fp32_matches_onnx_runtime(name, backend, tmp_path):
    for output, got, want in results(name, backend, tmp_path):
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4, err_msg=output)
        else:
            np.testing.assert_array_equal(got, want, err_msg=output)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("fp16_")])
def test_fp16_stays_finite_and_close(name, backend, tmp_path):
    for output, got, want in results(name, backend, tmp_path, precision="fp16"):
        assert np.linalg.norm(got - want) <= 1e-2 * np.linalg.norm(want), output
