"""What a loaded encoder adds to a process that has its libraries already."""

import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from encoder_sources import packed_file, padded
from results import markdown

import onnxseq
from onnxseq import nn


def resident():
    return 1024 * int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def growth(path, small):
    onnxseq.Session(small, "native", 1)([[1.0]])
    before, session = resident(), onnxseq.Session(path, "native", 1)
    session.run(None, padded([list(range(1000, 1016))] * 4))
    added = resident() - before
    return f"{added / 1e6:.0f} MB, {added / path.stat().st_size:.2f}x its file"


def measure():
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        small = Path(folder, "small.onnx")
        onnxseq.export(nn.Linear(1, 1), ([[1.0]],), small)
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            for name in ("MiniLM", "BERT-base"):
                paths = (packed_file(name, int8) for int8 in (False, True))
                rows.append([name, *(pool.submit(growth, path, small).result() for path in paths)])
    return ["Model", "float32", "int8"], rows


if __name__ == "__main__":
    print(markdown(*measure()))
