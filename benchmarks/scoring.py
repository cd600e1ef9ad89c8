"""`onnxseq run` on a Parquet file against `Session` on batches in memory; its memory; and Ray.

The command's time is that of a whole process, from start-up to the file on disk.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from workload import SENTENCES_OF_LENGTH

import onnxseq
from onnxseq import Ragged, nn

WORDS = 5000
CORES = len(os.sched_getaffinity(0))
# A child's ru_maxrss starts from its parent's, so the command reports its own peak.
COMMAND = """
import re, sys
from onnxseq.cli import main
status = main(sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
sys.exit(status)
"""


def measure(quick: bool = False) -> tuple[list[str], list[list[str]]]:
    count = 20_000 if quick else 1_000_000
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        layers = nn.Embedding(WORDS, 128), nn.LSTM(128, 128, bidirectional=True), nn.Linear(256, 17)
        net = nn.VariableLength(nn.Sequential(*layers))
        onnxseq.export(net, ([[1, 2], [3]],), folder / "model.onnx")
        table = sentences(count)
        rows = one_process(folder, table) + on_ray(folder, table[: count // 4], quick)
    return ["Case", "Sequences", "Seconds", "Sequences/s", "Peak MB", "Ratio"], rows


def sentences(count: int) -> pa.Table:
    rng, shares = np.random.default_rng(0), np.array(SENTENCES_OF_LENGTH) / sum(SENTENCES_OF_LENGTH)
    lengths = rng.choice(len(shares), count, p=shares)
    ids = Ragged(rng.integers(0, WORDS, lengths.sum()), lengths)
    return pa.table({"id": np.arange(count), "x": ids.to_arrow()})


def one_process(folder: Path, table: pa.Table) -> list[list[str]]:
    count, trial = len(table), table[: len(table) // 50]
    ways = list(product((64, 256, 1024), sorted({1, CORES})))
    size, callers = min(ways, key=lambda way: in_memory(folder, trial, *way))
    # A share before the command and one after it, so that a drift in the machine hits both.
    share = count // 5
    session = in_memory(folder, table[:share], size, callers)
    seconds, peak = command(folder, table, "--threads", CORES)
    session += in_memory(folder, table[-share:], size, callers)
    check(folder, table)
    small_seconds, small_peak = command(folder, table[: count // 10], "--threads", CORES)
    ratio = (count / seconds) / (2 * share / session)
    best = f"batches of {size}, {callers} caller(s) on {CORES // callers} thread(s) each"
    return [
        row(f"`Session` at its best: {best}", 2 * share, session),
        row(f"`run`, {CORES} threads", count, seconds, peak, f"{ratio:.0%} of `Session`"),
        row(
            "`run`, a tenth of the rows",
            count // 10,
            small_seconds,
            small_peak,
            f"ten times the rows take {peak / small_peak:.2f}x the memory",
        ),
    ]


def on_ray(folder: Path, table: pa.Table, quick: bool) -> list[list[str]]:
    def run(rows: pa.Table, workers: int) -> float:
        seconds, _ = command(folder, rows, "--ray", "--workers", workers, "--threads", 1)
        check(folder, rows)
        return seconds

    one, two = run(table, 1), run(table, 2)
    rows = [
        row("Ray, 1 worker", len(table), one),
        row("Ray, 2 workers", len(table), two, ratio=f"{one / two:.2f}x of 1 worker"),
    ]
    if not quick:
        idle = [run(table[:1], workers) for workers in (1, 2)]
        one, two = one - idle[0], two - idle[1]
        case = f"Ray, 2 workers, less the {idle[1]:.0f} s that one row takes"
        rows.append(row(case, len(table), two, ratio=f"{one / two:.2f}x of 1 worker, likewise"))
    return rows


def in_memory(folder: Path, table: pa.Table, size: int, callers: int) -> float:
    session = onnxseq.Session(folder / "model.onnx", threads=CORES // callers)
    batches = [Ragged.from_arrow(table["x"][at : at + size]) for at in range(0, len(table), size)]
    session(batches[0])

    def work(first: int) -> None:
        for batch in batches[first::callers]:
            session(batch)

    start = time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(work, range(callers)))
    return time.perf_counter() - start


def command(folder: Path, table: pa.Table, *flags: object) -> tuple[float, float]:
    """Seconds, and peak megabytes."""
    pq.write_table(table, folder / "in.parquet")
    (folder / "out.parquet").unlink(missing_ok=True)
    arguments = ["run", "model.onnx", "in.parquet", "-o", "out.parquet", *map(str, flags)]
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-c", COMMAND, *arguments], cwd=folder)
    return time.perf_counter() - start, int(printed.split()[-1]) / 1024


def check(folder: Path, table: pa.Table) -> None:
    """Every row's place and length, and the results of a hundred rows in each few thousand."""
    session, done = onnxseq.Session(folder / "model.onnx", threads=1), 0
    for batch in pq.ParquetFile(folder / "out.parquet").iter_batches(8192):
        given = table[done : done + len(batch)]
        assert pa.table(batch.select(["id", "x"])).equals(given)
        assert batch["y"].value_lengths().equals(batch["x"].value_lengths())
        got, expected = Ragged.from_arrow(batch["y"][:100]), session(given["x"][:100])
        np.testing.assert_allclose(got.values, expected.values, rtol=1e-5, atol=1e-5)
        done += len(batch)
    assert done == len(table)


def row(case: str, count: int, seconds: float, peak: float = 0, ratio: str = "") -> list[str]:
    speed, memory = f"{count / seconds:,.0f}", f"{peak:.0f}" if peak else ""
    return [case, f"{count:,}", f"{seconds:.1f}", speed, memory, ratio]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="few rows, only to see that it runs")
    header, rows = measure(parser.parse_args().quick)
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
