"""`tempra serve`."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from tempra.cli.groups import flag, given, with_groups
from tempra.cli.options import Building, Json, Loading, byte_count, option
from tempra.errors import InputError
from tempra.host import usable_cores
from tempra.tools.extras import require

if TYPE_CHECKING:
    from tempra.serve.process import Announce
    from tempra.serve.settings import Settings

_PRIVATE = "local"


@dataclass(frozen=True)
class Serving:
    token: Annotated[
        str | None,
        option(
            "TEXT",
            "Require this bearer token. TEMPRA_TOKEN keeps it out of the list of processes.",
        ),
    ] = None
    max_batch: Annotated[
        int | None,
        option("N", "Join up to N samples. Default: the profile's maximum, or 64.", min=1),
    ] = None
    max_wait_ms: Annotated[
        float | None,
        option("MS", "How long a request may wait for others. Default: 0.", min=0, max=60_000),
    ] = None
    batch_dimension: Annotated[
        str | None,
        option("NAME", "Declare that samples along this dimension are independent."),
    ] = None
    max_queue: Annotated[
        int | None, option("N", "Answer 503 when N requests wait. Default: 256.", min=1)
    ] = None
    max_body: Annotated[
        int | None, option("BYTES", "Answer 413 above this. Default: 64M.", parser=byte_count)
    ] = None
    max_in_flight: Annotated[
        int | None,
        option(
            "BYTES",
            "Answer 503 to a large request while others hold this much. Default: 256M.",
            parser=byte_count,
        ),
    ] = None
    max_memory: Annotated[
        int | None,
        option(
            "BYTES",
            "Refuse a request whose run needs more. Default: half of what is free, split "
            "between the models.",
            parser=byte_count,
        ),
    ] = None
    transfer_timeout: Annotated[
        float | None,
        option(
            "SECONDS",
            "The time that a client has to send a request, or take an answer. Default: 60.",
            min=0.1,
            max=86_400,
        ),
    ] = None


@dataclass(frozen=True)
class FrontEnds:
    workers: Annotated[
        int | None,
        option("N", "Processes that handle requests, all for the same engines. Default: 1.", min=1),
    ] = None
    grpc_port: Annotated[
        int | None, option("N", "Also serve gRPC, on this port. 0 takes any.", min=0, max=65535)
    ] = None


@dataclass(frozen=True)
class Replicating:
    ray: Annotated[
        str | None,
        option("[ADDRESS]", "Run on Ray Serve: the cluster at HOST:PORT, or a new local one."),
    ] = None
    replicas: Annotated[int | None, option("N", "With --ray. Default: 1.", min=1)] = None
    gpus_per_replica: Annotated[
        float | None,
        option(
            "SHARE", "With --ray and --device cuda: 1 (the default), or a part.", min=0.01, max=1
        ),
    ] = None


class ServeCommand(TyperCommand):
    """Typer has no option whose value may be left out, so a bare --ray is given one."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        filled = [
            f"--ray={_PRIVATE}"
            if word == "--ray" and not re.fullmatch(r"auto|local|\S+:\d+", after)
            else word
            for word, after in zip(args, [*args[1:], ""], strict=False)
        ]
        return super().parse_args(ctx, filled)


@with_groups
def serve(
    sources: Annotated[
        list[Path],
        typer.Argument(
            metavar="MODEL_OR_ENGINE...",
            exists=True,
            dir_okay=False,
            help="Each is served under its file's stem.",
        ),
    ],
    *,
    host: Annotated[str, option("ADDRESS", "Default: 127.0.0.1.")] = "127.0.0.1",
    port: Annotated[int, option("N", "Default: 8000. 0 takes any.", min=0, max=65535)] = 8000,
    serving: Serving,
    front_ends: FrontEnds,
    replicating: Replicating,
    loading: Loading,
    building: Building,
    json: Json = False,
) -> None:
    """Serve over HTTP and gRPC, with the Open Inference Protocol (KServe v2)."""
    extra = "serve" if replicating.ray is None else "ray"
    require(extra, "starlette", "uvicorn", "uvloop", "httptools", "pydantic", "prometheus_client")
    if front_ends.grpc_port is not None:
        require(extra, "grpc")
    from tempra.cli.session import Session
    from tempra.cli.terminal import say, show_json
    from tempra.serve.process import serve_here

    def announce(url: str, grpc: str | None, batching: Mapping[str, str]) -> None:
        if json:
            show_json({"url": url, "grpc": grpc, "models": batching}, indent=None)
            return
        for name, how in batching.items():
            say(f"{name}: {how}")
        say(f"Listening on {url}" + (f", and for gRPC on {grpc}" if grpc else ""))

    named, settings = _by_stem(sources), _settings(serving)
    if replicating.ray is not None:
        if idle := [*given(front_ends)]:
            raise InputError(
                f"{flag(idle[0])} does not work with --ray, whose proxies take the requests",
                hint="leave out one of the two",
            )
        _on_ray(named, settings, host, port, announce, replicating, loading, building)
    elif idle := [*given(replicating)]:
        raise InputError(f"{flag(idle[0])} needs --ray")
    else:
        engines = {name: Session(path, loading, building).runnable for name, path in named.items()}
        serve_here(engines, settings, host, port, announce, **given(front_ends))


def _settings(serving: Serving) -> "Settings":
    from tempra.serve.settings import Settings

    # A secret from a file often ends in a line break.
    token = os.environ.get("TEMPRA_TOKEN") if serving.token is None else serving.token
    if token is not None and not (token := token.strip()):
        raise InputError("the token is empty", hint="give one, or unset it to serve without any")
    return Settings(**given(replace(serving, token=token)))


def _on_ray(
    sources: Mapping[str, Path],
    settings: "Settings",
    host: str,
    port: int,
    announce: "Announce",
    replicating: Replicating,
    loading: Loading,
    building: Building,
) -> None:
    require("ray", "ray", "fastapi")
    from tempra.cli.session import Session, load_options
    from tempra.serve.clusters import ReplicaShare, joined_ray, private_ray

    address, replicas = str(replicating.ray), replicating.replicas or 1
    options, gpus = load_options(loading), replicating.gpus_per_replica
    device = options.pop("device", "cuda" if gpus else "cpu").lower()
    if device not in ("cpu", "cuda") or (gpus and device == "cpu"):
        raise InputError(
            f"replicas cannot run on {device!r} with these options",
            hint="give --device cuda for a GPU each, which Ray picks, or --device cpu",
        )
    is_private = address == _PRIVATE
    even_share = max(usable_cores() // replicas, 1) if is_private else 1
    share = ReplicaShare(options.pop("threads", even_share), (gpus or 1) if device == "cuda" else 0)
    engines = {
        name: Session(path, replace(loading, device=device), building).to_bytes()
        for name, path in sources.items()
    }
    with private_ray(share, replicas) if is_private else joined_ray(address):
        from tempra.serve.replicas import ReplicaFiles, serve_on_ray, sole_server

        with sole_server():
            files = ReplicaFiles.packed(engines, loading.plugins or (), options)
            serve_on_ray(files, settings, host, port, announce, replicas=replicas, share=share)


def _by_stem(sources: Sequence[Path]) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for path in sources:
        if named.setdefault(path.stem, path) is not path:
            raise InputError(
                f"{named[path.stem]} and {path} would both be served as {path.stem!r}",
                hint="rename one of them",
            )
    return named
