"""Whatever goes wrong in a plugin's own code becomes an error of Tempra's, with its cause."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tempra.errors import Error


class PluginError(Error):
    """A plugin is missing, or failed, or broke its contract."""

    code = "plugin"


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise PluginError(f"{culprit} raised {type(error).__name__}: {error}") from error


def ask(plugin: Any, method: str, *arguments: Any) -> Any:
    with blaming(f"the plugin's {method}"):
        return getattr(plugin, method)(*arguments)


def made(plugin: Any, method: str, *arguments: Any) -> Any:
    """Call a method of a plugin that must not return None."""
    if (result := ask(plugin, method, *arguments)) is None:
        raise PluginError(f"the plugin's {method} returned None")
    return result


def tell(plugin: Any, method: str, *arguments: Any) -> None:
    """Call a method that may return a status, of which only 0 is good."""
    if type(status := ask(plugin, method, *arguments)) is int and status:
        raise PluginError(f"the plugin's {method} returned the status {status}")
