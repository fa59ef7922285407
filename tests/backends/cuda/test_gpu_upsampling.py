"""A convolution after nearest upsampling runs on the small image."""

import pytest

from support.cases import Case, f32
from support.kernels import scheduled
from support.marks import on_gpus


@on_gpus
@pytest.mark.parametrize("pads", [[1, 1, 1, 1], [0, 2, 0, 0]])
def test_each_phase_is_a_convolution_of_its_own(pads, backend, monkeypatch):
    monkeypatch.setattr("tempra.backends.cuda.upsampling.LEAST_PIXELS", 0)
    case = Case(
        f"u = Resize(x, , twice); c = Conv<pads={pads}>(u, w, b); y = Relu(c)",
        x=f32["N", 8, "H", "W"],
        twice=[1.0, 1.0, 2.0, 2.0],
        w=f32[16, 8, 3, 3].weight,
        b=f32[16].weight,
        sizes=[{"N": 2, "H": 3, "W": 5}, {"N": 1, "H": 2, "W": 1}],
    )
    products = [x for x in scheduled(case, "cuda", symbolic=True) if x.operands]
    assert [x.a.shape[2] for x in products] == [2 * 2 * 8] * 4
    case.check(backend, precision="fp16")
