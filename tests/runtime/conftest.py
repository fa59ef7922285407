import pytest
from runtime_models import LAYERS, PROFILES

import tempra


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param not in {x.name.partition(":")[0] for x in tempra.devices()}:
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture(scope="session")
def saved(device, tmp_path_factory):
    path = tmp_path_factory.mktemp("runtime") / "layers.engine"
    tempra.build(LAYERS.model(), device=device, profiles=PROFILES, optimization_level=0).save(path)
    return path


@pytest.fixture
def engine(saved):
    return tempra.load(saved)
