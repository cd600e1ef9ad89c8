"""The socket, and the server's life from start to SIGTERM."""

from __future__ import annotations

import gc
import ipaddress
import signal
import socket
from collections.abc import Callable

import uvicorn
from starlette.applications import Starlette

from onnxseq.errors import Error

_BACKLOG = 2048
# On Windows, SO_REUSEADDR would take a port that is in use, and Ctrl-Break stands for SIGTERM.
_ADDRESS_USE = getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR)
_STOP_SIGNALS = {signal.SIGTERM, getattr(signal, "SIGBREAK", signal.SIGTERM)}


def bound(host: str, port: int) -> socket.socket:
    """Before the model is built, which may take minutes. Callers are refused until `serve`."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, _ADDRESS_USE, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot listen on {host}, port {port}: {error}") from None
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def serve(app: Starlette, listener: socket.socket, on_ready: Callable[[str], object]) -> None:
    """Returns after SIGTERM, once each request that was accepted has its answer."""
    config = uvicorn.Config(
        app, log_level="warning", access_log=False, ws="none", lifespan="off", backlog=_BACKLOG
    )
    server, (host, port, *_) = uvicorn.Server(config), listener.getsockname()
    # uvicorn takes over from this handler, and calls it again when it has finished.
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    gc.freeze()  # A collection would walk every module, and hold all requests meanwhile.
    listener.listen(_BACKLOG)
    on_ready(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
    server.run([listener])
