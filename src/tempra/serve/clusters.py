"""The Ray cluster to serve on: one that is running, or one for this process alone."""

from __future__ import annotations

import logging
import os
import site
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from tempra.errors import InputError

_CONNECT_SECONDS = 5
# Ray looks for any of these whose count it is not given, and may ask a cloud's metadata server.
OTHER_ACCELERATORS = (
    "FURIOSA",
    "HPU",
    "MBLT",
    "MLU",
    "NPU",
    "RBLN",
    "TPU",
    "TTNPU",
    "neuron_cores",
)


@dataclass(frozen=True)
class ReplicaShare:
    """What each replica reserves: cores, and a GPU or a part of one."""

    cores: int
    gpus: float


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    try:
        if address != "auto":  # Ray itself would go on trying for minutes.
            head = urlsplit(address if "://" in address else f"//{address}")
            socket.create_connection((head.hostname, head.port or 0), _CONNECT_SECONDS).close()
        import ray

        ray.init(address, logging_level=logging.WARNING, log_to_driver=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot join a Ray cluster at {address!r}: {error}",
            hint="give the head's HOST:PORT, or a bare --ray to start a local one",
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def private_ray(share: ReplicaShare, replicas: int) -> Iterator[str]:
    """Start a cluster that listens only on localhost and contacts nothing, and give its address.

    Ray reads the environment once, so it must not have been imported yet.
    Even with usage statistics off, Ray asks the metadata servers of three clouds where it runs,
    unless its home folder has a cluster's configuration. So it gets a home of its own.
    """
    before = os.environ.copy()
    with tempfile.TemporaryDirectory(prefix="tempra-ray-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.update(
            HOME=home,
            PYTHONUSERBASE=site.getuserbase(),  # Packages may live under the real home.
            RAY_worker_niceness="0",  # By default, replicas yield to every other process.
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On any system, this means loopback only.
        )
        import ray

        try:
            ray.init(
                "local",
                num_cpus=share.cores * replicas,
                num_gpus=None if share.gpus else 0,
                resources=dict.fromkeys(OTHER_ACCELERATORS, 0),
                include_dashboard=False,
                logging_level=logging.WARNING,
                log_to_driver=False,
            )
            yield ray.get_runtime_context().gcs_address
        finally:
            ray.shutdown()
            os.environ.clear()
            os.environ.update(before)
