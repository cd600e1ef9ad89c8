"""The command line. This file imports nothing slow, so that Ctrl-C is answered from the start."""

import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with _exiting_on_interrupt():
            from onnxseq.cli.commands import dispatch
        return dispatch(argv)
    except KeyboardInterrupt:
        return _INTERRUPTED


@contextmanager
def _exiting_on_interrupt() -> Iterator[None]:
    """A module that is loading may swallow a KeyboardInterrupt, or make another error of it."""
    is_ours = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not is_ours or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: os._exit(_INTERRUPTED))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
