"""Joining a Ray, or starting one on this machine that talks to nothing else."""

from __future__ import annotations

import logging
import os
import secrets
import site
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from onnxseq.environment import Environment, restoring, set_environment
from onnxseq.errors import Error
from onnxseq.extras import require

LOCAL = "local"
# Despite its name, this is what keeps Ray on loopback on Linux too. Ray reads it on import.
_LISTENS_WIDELY = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


def import_ray(address: str) -> Any:
    """Also refuses an address that cannot work."""
    if "://" in address:
        raise Error(
            "Ray Client is not supported: run onnxseq on a machine of the cluster, "
            "with --ray auto or --ray HOST:PORT"
        )
    if address not in (LOCAL, "auto"):
        _knock(address)
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        return ray
    if address == LOCAL:
        if ray and os.environ.get(_LISTENS_WIDELY) != "0":
            raise Error(
                "ray has been imported, so a new Ray would listen on the network. "
                "Call ray.init() first to use one of your own, or leave the import to onnxseq"
            )
        os.environ[_LISTENS_WIDELY] = "0"
    return require("ray", "ray", "--ray")


@contextmanager
def connected(ray: Any, address: str) -> Iterator[Environment]:
    """Gives what workers must set in their environment. The caller's own Ray is left running."""
    if ray.is_initialized():
        yield {}
        return
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    with ExitStack() as stack:
        # Ray prints its news, such as a worker's death, where the rows may be going.
        stack.enter_context(redirect_stdout(sys.stderr))
        stack.callback(ray.shutdown)
        try:
            if address == LOCAL:
                environment = stack.enter_context(_started_here(ray, quiet))
            else:
                environment = {}
                ray.init(address, **quiet)
        except (OSError, ValueError, RuntimeError) as error:
            raise Error(f"cannot use Ray at {address}: {last_line(error)}") from None
        yield environment


def last_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[-1].strip()


@contextmanager
def _started_here(ray: Any, options: Mapping[str, Any]) -> Iterator[Environment]:
    """Even with usage statistics off, Ray asks metadata addresses which cloud this is.

    It does not if its home folder describes the cluster, so its processes get a home that does.
    """
    _settle_token()
    with TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        changes = dict.fromkeys(("HOME", "USERPROFILE"), home)
        changes |= {"PYTHONUSERBASE": site.getuserbase(), "RAY_USAGE_STATS_ENABLED": "0"}
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # For the workers' onnxruntime.
        # Ray lowers its workers' priority, and on a busy machine they then take a minute to start.
        os.environ.setdefault("RAY_worker_niceness", "0")
        with restoring(*changes) as before:
            set_environment(changes)
            # Accelerators are left out because Ray asks a metadata address about a TPU.
            ray.init(LOCAL, num_gpus=0, resources={"TPU": 0}, include_dashboard=False, **options)
        yield before


def _settle_token() -> None:
    """Ray would keep it in that short-lived home, and a later Ray of this process needs it too."""
    if {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}.isdisjoint(os.environ):
        if (usual := Path("~/.ray/auth_token").expanduser()).is_file():
            os.environ["RAY_AUTH_TOKEN_PATH"] = str(usual)
        else:
            os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)


def _knock(address: str) -> None:
    """Ray would go on trying a wrong address for many minutes."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and len(port) <= 5 and int(port) < 2**16):
        raise Error(f"--ray: expected HOST:PORT or auto, got {address}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=30).close()
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot reach Ray at {address}: {error}") from None
