"""ModernBERT-base on 8,192 tokens. Each contender has a process, for its peak memory."""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
from encoder_sources import packed_from
from modern_sources import file_of
from results import markdown

import onnxseq

STEPS = 8192


def run_once(path, backend):
    session = onnxseq.Session(path, backend, 1)
    ids = np.random.default_rng(0).integers(1000, 30000, (1, STEPS))
    session.run(None, {"input_ids": ids[:, :16], "attention_mask": np.ones_like(ids[:, :16])})
    began = time.perf_counter()
    [y] = session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return y, seconds, peak * (1 if sys.platform == "darwin" else 1024)


def measure():
    source, rows = file_of("ModernBERT-base"), []
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        exact, int8 = (pool.submit(packed_from, source, flag).result() for flag in (False, True))
        truth, their_seconds, their_peak = pool.submit(run_once, source, "portable").result()
        rows.append(["onnxruntime", f"{their_seconds:.1f}", f"{their_peak / 1e9:.2f} GB"])
        for name, *way in (
            ("onnxseq", exact, "native"),
            ("onnxseq, int8", int8, "native"),
            ("Our file on stock onnxruntime", exact, "portable"),
        ):
            y, seconds, peak = pool.submit(run_once, *way).result()
            np.testing.assert_allclose(y, truth, 1e-4, 0.2 if "int8" in name else 1e-4)
            time_cell = f"{seconds:.1f}, {their_seconds / seconds:.1f}x as fast"
            rows.append([name, time_cell, f"{peak / 1e9:.2f} GB, {peak / their_peak:.0%}"])
    return ["Runtime", "Seconds", "Peak memory"], rows


if __name__ == "__main__":
    print(markdown(*measure()))
