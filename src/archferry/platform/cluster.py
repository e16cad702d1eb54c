"""The one place that starts Ray.

By default a local Ray listens on every network interface, reports its usage and probes cloud
metadata addresses. This one does none of that.
"""

import functools
import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from joblib import cpu_count


def usable_cpus() -> int:
    """The CPUs that this process may really use, after affinity and container limits."""
    return cpu_count()


@functools.cache
def _token() -> str:
    """Ray reads its token once in a process, so every local cluster of that process shares it."""
    return secrets.token_hex(32)


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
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
        with _environment(variables), mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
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
    options = {
        "num_cpus": cpus or usable_cpus(),
        "logging_level": logging.ERROR,
        "runtime_env": {"env_vars": {"HOME": str(Path.home())}},
    } | init_options
    with loopback_only() as private_home:
        try:
            with _environment(private_home):
                ray.init(address="local", include_dashboard=False, **options)
            yield
        finally:
            ray.shutdown()
