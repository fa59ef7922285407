import numpy as np
import pytest
from cli_models import NETWORK, X

import tempra
from support.commands import model_of, write_model


@pytest.fixture(scope="session")
def network_engine():
    profiles = [{"batch": (1, 4, 8)}, {"batch": (16, 16, 32)}]
    return tempra.build(model_of(NETWORK), device="cpu", profiles=profiles)


@pytest.fixture
def folder(tmp_path, monkeypatch, network_engine):
    """The working folder, with a model, its engine and inputs for them."""
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "net.onnx", NETWORK)
    network_engine.save("net.engine")
    np.savez("x.npz", x=X)
    return tmp_path
