"""What every onnxruntime session of ours starts from. It needs no onnx, which is slow to import."""

from __future__ import annotations

import ctypes
import platform

import numpy as np
import onnxruntime

from onnxseq.errors import Error

MAX_THREADS = 4096
_FATAL_ONLY = 4


def check_threads(threads: object) -> None:
    is_count = isinstance(threads, int | np.integer) and 0 < threads <= MAX_THREADS
    if threads is not None and not is_count:
        raise Error(f"expected threads from 1 to {MAX_THREADS}, or None for all, got {threads!r}")


def new_options(threads: int | None = None) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY  # It logs each error that it also raises.
    options.intra_op_num_threads = int(threads or 0)
    return options


def return_freed_memory() -> None:
    """glibc would keep the copies that parsing made, which are as large as the model."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
