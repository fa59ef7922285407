"""The packages that only some commands need."""

import importlib.util

from tempra.errors import InputError, install


def require(extra: str, *packages: str) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise InputError(
            f"this needs the package {missing[0]}, which is not installed", hint=install(extra)
        )
