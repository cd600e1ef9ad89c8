"""Time and peak memory of `onnxseq export`, with its check, on large Torch7 and BigDL files.

Usage: python benchmarks/saved_models.py [case ...]
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from results import markdown

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.saved_writers import lua, scala, write_t7

WIDTH = 1024
USUAL = [("linears", 125), ("linears", 250), ("linears", 500), ("table", 500), ("bigdl", 500)]


def weights(*shape):
    return (np.random.default_rng(0).random(shape, np.float32) - 0.5) / 16


def write(kind, megabytes, path):
    """No file holds gradients, so all of its bytes are weights. Returns the input's shape."""
    rows = megabytes * 10**6 // 4 // WIDTH
    if kind == "table":
        write_t7(path, lua("LookupTable", weight=weights(rows, WIDTH)))
        return "int64:2x3"
    if kind == "lstms":
        layers = [
            lua("SeqLSTM", weight=weights(2 * WIDTH, 4 * WIDTH), bias=weights(4 * WIDTH))
            for _ in range(round(rows / 8 / WIDTH))
        ]
        write_t7(path, lua("Sequential", *layers))
        return f"3x2x{WIDTH}"
    matrices = [weights(WIDTH, WIDTH) for _ in range(round(rows / WIDTH))]
    if kind == "bigdl":
        path.write_bytes(scala("Sequential", *(scala("Linear", weights=[m]) for m in matrices)))
    else:
        write_t7(path, lua("Sequential", *(lua("Linear", weight=m) for m in matrices)))
    return f"2x{WIDTH}"


def measure_case(kind, megabytes, folder):
    source = folder / "model"
    # A child starts with its parent's peak, so the parent must stay small.
    with ProcessPoolExecutor(1) as pool:
        shape = pool.submit(write, kind, megabytes, source).result()
    command = ["export", source, "--shape", shape, "-o", folder / "model.onnx"]
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-m", "onnxseq", *command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    seconds, size = time.perf_counter() - start, source.stat().st_size
    if status:
        sys.exit(f"exporting {kind} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return [kind, f"{size / 1e6:.0f}", f"{seconds:.1f}", f"{peak / 1e6:.0f}", f"{peak / size:.1f}x"]


def measure(cases=USUAL):
    rows = []
    for kind, megabytes in cases:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure_case(kind, megabytes, Path(folder)))
    return ["Model", "File, MB", "Seconds", "Peak memory, MB", "Of the file"], rows


if __name__ == "__main__":
    print(markdown(*measure([(kind, 500) for kind in sys.argv[1:]] or USUAL)))
