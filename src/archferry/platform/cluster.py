"""The one place that starts Ray, or joins a cluster.

By default a local Ray listens on every network interface, reports its usage and probes cloud
metadata addresses. This one does none of that.
"""

import functools
import logging
import os
import secrets
import signal
import site
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from joblib import cpu_count

from archferry.core.errors import InputError

_CONNECT_TIMEOUT_S = 5


def usable_cpus() -> int:
    """The CPUs that this process may really use, after affinity and container limits."""
    return cpu_count()


def cpus_each(workers: int, address: str | None) -> int:
    """Ray gives an actor as many threads as it has CPUs, so local workers share out the machine."""
    import ray

    return 1 if address or ray.is_initialized() else max(1, usable_cpus() // workers)


@functools.cache
def _token() -> str:
    """Ray reads its token once in a process, so every local cluster of that process shares it."""
    return secrets.token_hex(32)


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def loopback_only() -> Iterator[dict[str, str]]:
    """The settings under which local Ray processes start.

    Yields the variables that the head's processes need on top, which the caller's own code and
    the workers must not keep.
    """
    with tempfile.TemporaryDirectory(prefix="archferry-ray-") as home:
        token = Path(home) / "auth_token"
        token.touch(mode=0o600)
        token.write_text(_token())
        # No flag turns the metadata probes off. Ray skips them if this file is in its home.
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this means loopback.
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(token),
            "RAY_ENABLE_AUTO_CONNECT": "0",
            "TUNE_DISABLE_AUTO_INIT": "1",
        }
        # Imported first, so that Ray keeps the user's own settings for a later, real cluster.
        from ray._private import ray_constants

        # Ray reads the loopback variable once, on import.
        with environment(variables), mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
            yield {"HOME": home, "PYTHONUSERBASE": site.getuserbase()}


@contextmanager
def local_ray(cpus: int | None = None, **init_options: Any) -> Iterator[None]:
    """Run Ray on this machine for the length of the block, unless Ray is running already.

    It listens on loopback only and needs a token. `init_options` go to `ray.init`.
    """
    import ray

    if ray.is_initialized():
        yield
        return
    options: dict[str, Any] = {
        "num_cpus": cpus or usable_cpus(),
        "include_dashboard": False,
        "runtime_env": {"env_vars": {"HOME": str(Path.home())}},
    } | init_options
    with loopback_only() as private_home, ExitStack() as stack:
        with environment(private_home):
            stack.enter_context(_driver(address="local", **options))
        yield


@contextmanager
def loopback_cluster(**head_options: Any) -> Iterator[Any]:
    """A `ray.cluster_utils.Cluster` on this machine, to rehearse the loss of nodes on.

    Drivers that this process starts during the block can join its `address`.
    """
    from ray.cluster_utils import Cluster

    # By default Ray takes some twenty seconds to give a node up.
    checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    with loopback_only() as private_home:
        cluster = Cluster()
        try:
            with environment(private_home):
                cluster.add_node(include_dashboard=False, _system_config=checks, **head_options)
            yield cluster
        finally:
            cluster.shutdown()


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    """Be a driver of a running cluster for the length of the block, unless Ray is running."""
    import ray

    if ray.is_initialized():
        yield
        return
    remedy = "Run this on a node of the cluster, with --address auto or the head's HOST:PORT."
    host, _, port = address.rpartition(":")
    if address != "auto" and ("://" in address or not port.isdigit()):
        raise InputError(f"Cannot join {address!r}. {remedy}")
    with ExitStack() as stack:
        try:
            if address != "auto":
                # Ray would keep trying a wrong address for many minutes.
                socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
            stack.enter_context(_driver(address=address))
        except (OSError, OverflowError, ray.exceptions.RayError) as error:
            cause = " ".join(str(error).split())
            raise InputError(f"Cannot join the cluster at {address} ({cause}).\n{remedy}") from None
        yield


def ray_at(address: str | None, cpus: int | None = None) -> AbstractContextManager[None]:
    return joined_ray(address) if address else local_ray(cpus)


@contextmanager
def _driver(log_to_driver: bool = False, **options: Any) -> Iterator[None]:
    """Workers' output stays in Ray's log folder. Their errors come back with their results."""
    import ray

    on_terminate = signal.getsignal(signal.SIGTERM)
    # Whatever `log_to_driver` says, Ray prints pages about each lost worker to standard output.
    with mock.patch.object(ray._private.worker, "_worker_logs_enabled", log_to_driver):
        try:
            ray.init(log_to_driver=log_to_driver, **{"logging_level": logging.ERROR} | options)
            # Ray puts its own handler in place of the caller's.
            if callable(on_terminate) and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_terminate)
            yield
        finally:
            ray.shutdown()
