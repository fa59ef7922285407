import pytest

from compat.tensorrt.network.checked_network import Network


@pytest.fixture
def net():
    return Network()
