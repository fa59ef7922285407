"""`tempra cache`."""

import time
from typing import Annotated

from tempra.cli.options import Json, switch


def cache(
    *,
    clear: Annotated[bool, switch("--clear", "Delete every cached build.")] = False,
    json: Json = False,
) -> None:
    """Show the builds that are kept for later processes, or clear them."""
    from tempra.api import build_cache
    from tempra.cli.terminal import say, show_json, show_table

    removed = build_cache.trim_cache(0) if clear else []
    folder, limit = build_cache.cache_folder(), build_cache.cache_limit()
    files = build_cache.cached_files()
    total = sum(file.bytes for file in files)
    if json:
        builds = [file.description() | vars(file) for file in files]
        sizes = {"bytes": total, "limit_bytes": limit, "removed": len(removed)}
        show_json({"folder": folder, **sizes, "builds": builds})
        return
    if clear:
        say(f"Removed {len(removed)} build(s), {_megabytes(sum(x.bytes for x in removed))}")
    if files:
        rows = (
            [*file.description().values(), _megabytes(file.bytes), _date(file.last_used)]
            for file in files
        )
        show_table(["Model", "Precision", "Target", "Size", "Last used"], rows)
    room = f"of at most {_megabytes(limit)}" if limit else "and the cache is turned off"
    say(f"{folder} holds {len(files)} build(s), {_megabytes(total)} {room}")


def _megabytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
