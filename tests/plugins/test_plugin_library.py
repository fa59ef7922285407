"""Plugins in shared libraries."""

import numpy as np
import pytest
from plugin_models import HERE, check_in_fresh_process, library_of

import tempra
from support.cases import Case, build, f32
from tempra import plugins

SOURCE = HERE / "sample_library.c"


def repeated(x=f32["S", "T"], attributes="times=3,"):
    return Case(f'Repeated<{attributes} plugin_version="2", plugin_namespace="c">(x)', x=x)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return library_of(SOURCE, tmp_path_factory.mktemp("c") / "repeated.so")


def test_it_is_saved_and_runs_in_a_fresh_process(library, device, tmp_path):
    plugins.load(library)
    build(repeated().model(), device).save(tmp_path / "model.engine")
    check_in_fresh_process(tmp_path, device, repeated(), lambda x: np.tile(x, (3, 1)), library)


def test_its_failures_name_the_node(library, device):
    plugins.load(library)
    with pytest.raises(tempra.Error, match=r"node0': .*create failed: it needs the integer"):
        build(repeated(attributes="").model(), device)
    with pytest.raises(tempra.Error, match=r"node0': .*describe failed: it takes a matrix"):
        build(repeated(f32["S"]).model(), device)
    context = build(repeated().model(), device).context()
    with pytest.raises(tempra.Error, match=r"node0': .*enqueue failed: thirteen rows"):
        context.run({"x": np.ones((13, 1), np.float32)})
    assert context.run({"x": np.ones((1, 1), np.float32)})["y"].tolist() == [[1]] * 3


@pytest.mark.parametrize(
    ("flag", "message"),
    [("-DABI=2", "plugin ABI 2"), ("-Dtempra_plugins=other", "does not export tempra_plugins")],
)
def test_a_library_of_another_kind_is_refused(flag, message, tmp_path):
    with pytest.raises(tempra.Error, match=f"other.so: .*{message}"):
        plugins.load(library_of(SOURCE, tmp_path / "other.so", flag))
