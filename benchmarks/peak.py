"""The core's peak, as one more contender: it does a batch's multiply-adds and nothing else."""

from __future__ import annotations

import ctypes
import functools
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

_FLAGS = {
    **dict.fromkeys(("avx512", "avx512vnni"), ("-DLANES=16", "-mavx512f", "-mfma")),
    **dict.fromkeys(("avx2", "avxvnni"), ("-DLANES=8", "-mavx2", "-mfma")),
    **dict.fromkeys(("baseline", "neondot"), ("-DLANES=4",)),
}


@functools.cache
def multiply_adds(instruction_set: str) -> Callable[[int], float]:
    flags = ["-O3", "-ffp-contract=fast", *_FLAGS[instruction_set]]
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".cpp"), Path(folder, "peak.so")
        compiler = os.environ.get("CXX", "c++")
        subprocess.run([compiler, *flags, "-shared", "-fPIC", source, "-o", library], check=True)
        function = ctypes.CDLL(str(library)).multiply_adds
    function.argtypes, function.restype = [ctypes.c_long, ctypes.c_float], ctypes.c_float
    return lambda count: function(count, 0.5)
