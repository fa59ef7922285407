import pytest

from tempra import plugins


@pytest.fixture(autouse=True)
def own_plugins():
    """What a test registers ends with it."""
    registry = plugins.get_plugin_registry()
    before = registry.all_creators
    yield
    for creator in registry.all_creators:
        if creator not in before:
            registry.deregister_creator(creator)
