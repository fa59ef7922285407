"""Checks of the plain options of `build` and `load`."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any, Literal, TypeAlias

from tempra.errors import InputError

OPTIMIZATION_LEVELS = range(6)

Budget: TypeAlias = int | Literal["auto"] | None


def checked_threads(threads: Any) -> int | None:
    if threads is None:
        return None
    if _is_whole(threads) and threads >= 1:
        return int(threads)
    raise InputError(f"threads must be a whole number from 1 up, not {threads!r}")


def checked_level(level: Any) -> int:
    if _is_whole(level) and level in OPTIMIZATION_LEVELS:
        return int(level)
    raise InputError(f"optimization_level must be from 0 to 5, not {level!r}")


def checked_budget(budget: Any) -> Budget:
    if budget is None:
        return None
    if str(budget).lower() == "auto":
        return "auto"
    is_number = isinstance(budget, Real) and not isinstance(budget, bool)
    if is_number and (budget == 0 or 1 <= budget < math.inf):  # 0.25 is not meant as bytes
        return int(budget)
    raise InputError(f'a weight budget is a number of bytes, "auto" or None, not {budget!r}')


def check_switches(**switches: Any) -> None:
    """Text is refused, since "false" would count as true."""
    for name, switch in switches.items():
        if isinstance(switch, str):
            raise InputError(f"{name} must be True or False, not the text {switch!r}")


def _is_whole(number: Any) -> bool:
    return isinstance(number, Integral) and not isinstance(number, bool)
