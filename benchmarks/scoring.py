"""`onnxseq run` on a Parquet file against `Session` on batches in memory; its memory; and Ray.

The command's time is that of a whole process, from start-up to the file on disk. Workers are
compared after start-up, by the times at which their parts appear.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from workload import SENTENCES_OF_LENGTH

import onnxseq
from onnxseq import Ragged, nn

WORDS, ROUNDS = 5000, 3
CORES = len(os.sched_getaffinity(0))
# A child's ru_maxrss starts from its parent's, so the command reports its own peak.
COMMAND = """
import re, sys, time
from onnxseq.cli import main
status = main(sys.argv[1:])
print(time.process_time(), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
sys.exit(status)
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    own_seconds: float  # of processor time, without Ray's processes


def measure(quick: bool = False) -> tuple[list[str], list[list[str]]]:
    count = 100_000 if quick else 1_000_000
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_tagger(folder / "model.onnx")
        table = sentences(count)
        rows = one_process(folder, table) + on_ray(folder, table[:160_000])
    return ["Case", "Sequences", "Seconds", "Sequences/s", "Peak MB", "Ratio"], rows


def save_tagger(path: Path) -> None:
    layers = nn.Embedding(WORDS, 128), nn.LSTM(128, 128, bidirectional=True), nn.Linear(256, 17)
    onnxseq.export(nn.VariableLength(nn.Sequential(*layers)), ([[1, 2], [3]],), path)


def sentences(count: int) -> pa.Table:
    rng, shares = np.random.default_rng(0), np.array(SENTENCES_OF_LENGTH) / sum(SENTENCES_OF_LENGTH)
    lengths = rng.choice(len(shares), count, p=shares)
    ids = Ragged(rng.integers(0, WORDS, lengths.sum()), lengths)
    return pa.table({"id": np.arange(count), "x": ids.to_arrow()})


def one_process(folder: Path, table: pa.Table) -> list[list[str]]:
    count, trial = len(table), table[: len(table) // 50]
    ways = list(product((64, 256, 1024), sorted({1, CORES})))
    # In turns, or one busy moment on the host would pick a slow way, and flatter the command.
    trials = [[in_memory(folder, trial, *way) for way in ways] for _ in range(2 * ROUNDS)]
    size, callers = ways[np.min(trials, axis=0).argmin()]
    # A share before the command and one after it, so that a drift in the machine hits both.
    share = count // 5
    session = in_memory(folder, table[:share], size, callers)
    seconds, peak, _ = command(folder, table, "out.parquet", "--threads", CORES)
    session += in_memory(folder, table[-share:], size, callers)
    check(folder, "out.parquet", table)
    tenth = table[: count // 10]
    small_seconds, small_peak, _ = command(folder, tenth, "out.parquet", "--threads", CORES)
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


def on_ray(folder: Path, table: pa.Table) -> list[list[str]]:
    """The four cases take turns, and each counts at its best."""
    rounds = []
    for _ in range(ROUNDS):
        alone, (one, _) = apart(folder, table, 1), with_workers(folder, table, 1)
        (two, large), both = with_workers(folder, table, 2), apart(folder, table, 2)
        rounds.append((alone, both, one, two))
    count, (alone, both, one, two) = len(table), np.max(rounds, axis=0)
    _, small = with_workers(folder, table[: count // 5], 2)
    driver = f"the driver computes for {large.own_seconds:.1f} s"
    return [
        row("1 process on 1 core, after start-up", count, count / alone),
        row("2 such processes", count, count / both, ratio=f"{both / alone:.2f}x of 1 process"),
        row("Ray, 1 worker, after start-up", count, count / one),
        row("Ray, 2 workers", count, count / two, ratio=f"{two / one:.2f}x of 1 worker"),
        row("Ray, 2 workers, with start-up", count, large.seconds, large.megabytes, driver),
        row(
            "The same, a fifth of the rows",
            count // 5,
            small.seconds,
            small.megabytes,
            f"the driver computes for {small.own_seconds:.1f} s",
        ),
    ]


def with_workers(folder: Path, table: pa.Table, workers: int) -> tuple[float, Cost]:
    cost = command(folder, table, "ray/", "--ray", "--workers", workers, "--threads", 1)
    check(folder, "ray/", table)
    return steady_rate(folder, "ray/"), cost


def apart(folder: Path, table: pa.Table, processes: int) -> float:
    """Each has a core, and its share of the rows."""
    share, outputs = len(table) // processes, [f"apart-{index}/" for index in range(processes)]

    def work(index: int) -> None:
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[index % CORES]])
        command(folder, table.slice(index * share, share), outputs[index], "--threads", 1)

    with ThreadPoolExecutor(processes) as pool:
        list(pool.map(work, range(processes)))
    return steady_rate(folder, *outputs)


def steady_rate(folder: Path, *outputs: str) -> float:
    """Rows a second, from when all workers have started until the first runs out of parts."""
    parts = [part for output in outputs for part in (folder / output).glob("part-*")]
    written = sorted((part.stat().st_mtime, pq.read_metadata(part).num_rows) for part in parts)
    times, rows = np.array(written).T
    middle = slice(len(parts) // 6, -2)
    return np.polyfit(times[middle] - times[0], np.cumsum(rows)[middle], 1)[0]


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


def command(folder: Path, table: pa.Table, output: str, *flags: object) -> Cost:
    source = f"for-{output.strip('/')}.parquet"
    pq.write_table(table, folder / source)
    shutil.rmtree(folder / output, ignore_errors=True)
    arguments = ["run", "model.onnx", source, "-o", output, *map(str, flags)]
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-c", COMMAND, *arguments], cwd=folder)
    own_seconds, kilobytes = map(float, printed.split()[-2:])
    return Cost(time.perf_counter() - start, kilobytes / 1024, own_seconds)


def check(folder: Path, output: str, table: pa.Table) -> None:
    """Every row's place and length, and the results of a hundred rows in each few thousand."""
    session, done = onnxseq.Session(folder / "model.onnx", threads=1), 0
    files = sorted((folder / output).glob("part-*")) or [folder / output]
    for batch in (batch for file in files for batch in pq.ParquetFile(file).iter_batches(8192)):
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
