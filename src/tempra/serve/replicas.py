"""The same application on Ray Serve, as replicas that Ray places, watches and replaces."""

from __future__ import annotations

import logging
import math
import signal
import tempfile
import threading
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import serve
from starlette.types import ASGIApp

import tempra
from tempra import plugins
from tempra.errors import DeviceError, InputError
from tempra.host import usable_cores
from tempra.serve.clusters import ReplicaShare
from tempra.serve.frontend.http import application
from tempra.serve.frontend.server import STOP_SIGNALS
from tempra.serve.frontend.service import Service
from tempra.serve.models import ModelHost
from tempra.serve.process import Announce, address_of, free_port
from tempra.serve.proxy import proxy_environment
from tempra.serve.settings import DRAIN_SECONDS, Settings

APPLICATION = "tempra"
_LOOPBACK = ("127.0.0.1", "::1", "localhost")


@dataclass(frozen=True)
class ReplicaFiles:
    """All that a replica loads. It travels through Ray, so no disk need be shared."""

    engines: Mapping[str, ray.ObjectRef]
    plugins: Sequence[tuple[str, bytes | None]]  # A file's name and contents, or a module's name.
    options: Mapping[str, Any]  # For `tempra.load`.

    @staticmethod
    def packed(engines: Mapping[str, bytes], plugins: Sequence[str], options: dict) -> ReplicaFiles:
        sources = [(x.name, x.read_bytes() if x.is_file() else None) for x in map(Path, plugins)]
        return ReplicaFiles(
            {name: ray.put(data) for name, data in engines.items()}, sources, options
        )

    def unpacked(self, folder: Path, share: ReplicaShare) -> dict[str, tempra.Engine]:
        for number, (name, contents) in enumerate(self.plugins):
            if contents is not None:
                (path := folder / f"{number}-{name}").write_bytes(contents)
            plugins.load(name if contents is None else path)
        options = {
            **self.options,
            "device": "cuda" if share.gpus else "cpu",
            "threads": min(share.cores, usable_cores()),
        }
        return {name: tempra.load(ray.get(x), **options) for name, x in self.engines.items()}


class ServeReplica:
    def __init__(self, files: ReplicaFiles, settings: Settings, share: ReplicaShare) -> None:
        self._folder = tempfile.TemporaryDirectory()
        loaded = files.unpacked(Path(self._folder.name), share)
        name = serve.get_replica_context().replica_id.unique_id
        part = share.gpus or min(share.cores / usable_cores(), 1)
        self._models, self._settings = ModelHost(loaded, settings, name, part), settings

    def __serve_build_asgi_app__(self) -> ASGIApp:
        @asynccontextmanager
        async def lifespan(_: object) -> AsyncIterator[None]:
            yield
            await self._models.close()

        return application(Service(self._models, self._settings), lifespan)

    def batching(self) -> dict[str, str]:
        return self._models.batching


class _ApplicationLock:
    """An actor that holds a name, until the command that made it ends or is killed."""


@contextmanager
def sole_server() -> Iterator[None]:
    """A second application would have the same routes, and so replace the first."""
    options = {"name": "tempra serve", "namespace": APPLICATION, "num_cpus": 0}
    try:
        lock: Any = ray.remote(_ApplicationLock).options(**options).remote()
    except ValueError:
        raise InputError(
            "another `tempra serve` is running on this Ray cluster",
            hint="stop it first, or give all the models to one command",
        ) from None
    try:
        yield
    finally:
        ray.kill(lock)


def serve_on_ray(
    files: ReplicaFiles,
    settings: Settings,
    host: str,
    port: int,
    announce: Announce,
    *,
    replicas: int,
    share: ReplicaShare,
) -> None:
    """Serve on the cluster that this process has joined, until a stop signal."""
    _check_room(replicas, share)
    if host in _LOOPBACK or port == 0:
        port = free_port(host, port, "--port")
    quiet = {"log_level": "WARNING", "enable_access_log": False}
    has_one_proxy = host in _LOOPBACK
    variables = {
        **proxy_environment(settings),
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",  # The default of 5 fails on a busy machine.
        # A proxy that preferred its own node would leave the others idle, if it is the only one.
        "RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING": "0" if has_one_proxy else "1",
    }
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    _check_running_serve(host)
    deployment = serve.deployment(
        serve.ingress()(ServeReplica),
        num_replicas=replicas,
        ray_actor_options={"num_cpus": share.cores, "num_gpus": share.gpus},
        max_ongoing_requests=settings.max_queue,
        max_queued_requests=settings.max_queue,
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        max_constructor_retry_count=2,
        logging_config=quiet,
    )
    try:
        try:
            serve.start(
                proxy_location="HeadOnly" if has_one_proxy else "EveryNode",
                http_options={"host": host, "port": port},
                logging_config=quiet,
                controller_options={"runtime_env": {"env_vars": variables}},
            )
            handle = serve.run(deployment.bind(files, settings, share), name=APPLICATION)
        except (RuntimeError, ray.exceptions.RayError, serve.exceptions.RayServeException) as error:
            reason = str(error).rpartition("tempra.errors.")[2].strip()
            raise DeviceError(f"the replicas did not start: {reason}") from error
        stopped = threading.Event()
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: stopped.set())
        announce(f"http://{address_of(host, port)}", None, handle.batching.remote().result())
        stopped.wait()
    finally:
        serve.delete(APPLICATION)
        if not serve.status().applications:
            serve.shutdown()


def _check_running_serve(host: str) -> None:
    """A Serve that is running keeps its own port and proxies, which lack this server's limits."""
    status = serve.status()
    if status.applications.keys() == {APPLICATION}:  # A command that was killed left it behind.
        serve.shutdown()
    elif status.applications or status.proxies:
        if host in _LOOPBACK:
            raise InputError(
                "Ray Serve is already running, and its proxies may listen beyond localhost",
                hint="Stop it with `serve shutdown`, or accept its address with --host 0.0.0.0.",
            )
        logging.getLogger("tempra").warning(
            "Ray Serve is already running, so it keeps its own host, port and proxies"
        )


def _check_room(replicas: int, share: ReplicaShare) -> None:
    """Only a warning, since a cluster may grow to meet the demand."""
    have = ray.cluster_resources()
    for resource, each in [("CPU", share.cores), ("GPU", share.gpus)]:
        if replicas * each > have.get(resource, 0):
            logging.getLogger("tempra").warning(
                "%d replicas need %d %ss and the cluster has %d, so it must grow before they start",
                *(replicas, math.ceil(replicas * each), resource, have.get(resource, 0)),
            )
