import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Builds compile in processes of their own, so in this one Triton only ever interprets.
os.environ["TRITON_INTERPRET"] = "1"
# Tests must exercise the compiler. Those of the build cache turn it on for themselves.
os.environ["TEMPRA_BUILD_CACHE_MB"] = "0"

pytest.register_assert_rewrite("support")

from tempra.runtime.devices import FIRST_GPU  # noqa: E402


def pytest_addoption(parser):
    text = "run the GPU tests with the kernels of an older card, such as sm_80"
    parser.addoption("--as-gpu", metavar="TARGET", help=text)


def pytest_configure(config):
    if name := config.getoption("--as-gpu"):
        from support.older_gpus import pretend_to_be

        pretend_to_be(name)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not FIRST_GPU.is_usable:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TEMPRA_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(params=["cpu", "interpreted", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    """Where to run: "interpreted" is the GPU's kernels under Triton's interpreter."""
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
