"""Optimization profiles as the command line spells them: `batch=1:8:64,sequence=128`."""

import re
from collections.abc import Mapping

from tempra.errors import InputError

# Greedy, so that a name may itself hold colons and equals signs.
_ENTRY = re.compile(r"(?P<name>.+)=(?P<sizes>\d+|\d+:\d+:\d+)")


def parse_profile(text: str) -> dict[str, tuple[int, int, int]]:
    profile = {}
    for entry in text.split(","):
        match = _ENTRY.fullmatch(entry.strip())
        if match is None:
            raise InputError(
                f"cannot read {entry!r} in --range",
                hint="write NAME=MIN:OPT:MAX or NAME=SIZE, as in batch=1:8:64,sequence=128",
            )
        name, sizes = match["name"], [int(size) for size in match["sizes"].split(":")]
        if name in profile:
            raise InputError(
                f"{name!r} appears twice in one --range",
                hint="repeat --range for a second profile",
            )
        smallest, optimum, largest = sizes if len(sizes) == 3 else sizes * 3
        profile[name] = (smallest, optimum, largest)
    return profile


def describe_profile(profile: Mapping[str, tuple[int, int, int | None]]) -> str:
    return ", ".join(
        f"{name} {smallest} {'or more' if largest is None else f'to {largest}'} (best at {optimum})"
        for name, (smallest, optimum, largest) in profile.items()
    )
