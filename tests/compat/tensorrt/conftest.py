import pytest

from compat.tensorrt.client import SHAPES, Client, dense


@pytest.fixture
def client():
    (made := Client(dense())).profile(x=SHAPES)
    return made
