"""All that we use of Ray's private parts. A test fails when one of them moves."""

from __future__ import annotations

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock


@contextmanager
def talking_to_nobody() -> Iterator[None]:
    """A Ray that starts in here listens on loopback, and has no API server.

    Even with the dashboard and usage statistics off, that server asks cloud metadata addresses
    what machine this is. No option stops that, and Ray Data does not need the server.
    """
    with (
        mock.patch("ray._private.node.Node.start_api_server"),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
    ):
        yield


def count_cpus() -> int:
    """Unlike Python, Ray knows about containers' limits."""
    return int(pkgutil.resolve_name("ray._private.utils:get_num_cpus")())
