"""The same application on Ray Serve, as replicas that Ray places, watches and replaces."""

from __future__ import annotations

import logging
import math
import signal
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import serve
from starlette.types import ASGIApp

import tempra
from tempra import plugins
from tempra.errors import DeviceError
from tempra.serve.app import Service
from tempra.serve.clusters import Share
from tempra.serve.process import DRAIN_SECONDS, STOP_SIGNALS, Announce, listen, url_of
from tempra.serve.settings import Settings

APPLICATION = "tempra"
_LOOPBACK = ("127.0.0.1", "::1", "localhost")


@dataclass(frozen=True)
class Cargo:
    """All that a replica loads. It travels through Ray, so no disk need be shared."""

    engines: Mapping[str, ray.ObjectRef]
    plugins: Sequence[tuple[str, bytes | None]]  # a file's name and contents, or a module's name
    options: Mapping[str, Any]  # for `tempra.load`

    @staticmethod
    def packed(engines: Mapping[str, bytes], plugins: Sequence[str], options: dict) -> Cargo:
        files = [(x.name, x.read_bytes() if x.is_file() else None) for x in map(Path, plugins)]
        return Cargo({name: ray.put(data) for name, data in engines.items()}, files, options)

    def unpacked(self, folder: Path, share: Share) -> dict[str, tempra.Engine]:
        for number, (name, contents) in enumerate(self.plugins):
            if contents is not None:
                (path := folder / f"{number}-{name}").write_bytes(contents)
            plugins.load(name if contents is None else path)
        options = {
            **self.options,
            "device": "cuda" if share.gpus else "cpu",
            "threads": share.cores,
        }
        return {name: tempra.load(ray.get(x), **options) for name, x in self.engines.items()}


class Replica:
    def __init__(self, cargo: Cargo, settings: Settings, share: Share) -> None:
        self._folder = tempfile.TemporaryDirectory()
        loaded = cargo.unpacked(Path(self._folder.name), share)
        self._service = Service(loaded, settings, serve.get_replica_context().replica_id.unique_id)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._service.app()

    def batching(self) -> dict[str, str]:
        return self._service.batching


def serve_on_ray(
    cargo: Cargo,
    settings: Settings,
    host: str,
    port: int,
    announce: Announce,
    *,
    replicas: int,
    share: Share,
) -> None:
    """Serve on the cluster that this process has joined, until a stop signal."""
    _check_room(replicas, share)
    if host in _LOOPBACK or port == 0:
        with listen(host, port) as listener:
            port = listener.getsockname()[1]
    quiet = {"log_level": "WARNING", "enable_access_log": False}
    has_one_proxy = host in _LOOPBACK
    variables = {
        "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "tempra.serve.proxy.middleware",
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",  # on a busy machine, 5 is too few
        # A proxy that preferred its own node would leave the others idle, if it is the only one.
        "RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING": "0" if has_one_proxy else "1",
    }
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    deployment = serve.deployment(
        serve.ingress()(Replica),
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
            handle = serve.run(deployment.bind(cargo, settings, share), name=APPLICATION)
        except (RuntimeError, ray.exceptions.RayError, serve.exceptions.RayServeException) as error:
            reason = str(error).rpartition("tempra.errors.")[2].strip()
            raise DeviceError(f"the replicas did not start: {reason}") from error
        stopped = threading.Event()
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: stopped.set())
        announce(url_of(host, port), handle.batching.remote().result())
        stopped.wait()
    finally:
        serve.delete(APPLICATION)
        if not serve.status().applications:
            serve.shutdown()


def _check_room(replicas: int, share: Share) -> None:
    """Only a warning, since a cluster may grow to meet the demand."""
    have = ray.cluster_resources()
    for resource, each in [("CPU", share.cores), ("GPU", share.gpus)]:
        if replicas * each > have.get(resource, 0):
            logging.getLogger("tempra").warning(
                "%d replicas need %d %ss and the cluster has %d, so it must grow before they start",
                *(replicas, math.ceil(replicas * each), resource, have.get(resource, 0)),
            )
