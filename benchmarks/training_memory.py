"""The peak memory of training a tagger, each contender in a process of its own."""

from __future__ import annotations

import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from results import Table, markdown
from training import tagger_step

CONTENDERS = ("native", "portable", "PyTorch")


def megabytes(key: str) -> float:
    return int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def peak_growth(contender: str, hidden: int) -> str:
    """The peak of a process that trains the tagger, and how much of that the training added."""

    def train(width: int) -> float:
        makers, batches = tagger_step(width, 1)
        Path("/proc/self/clear_refs").write_text("5")  # Restarts the peak.
        before = megabytes("VmRSS")
        run = makers[contender]()
        for batch in batches[:16]:
            run(batch)
        return megabytes("VmHWM") - before

    train(4)  # Loads every library's code first.
    added = train(hidden)
    return f"{megabytes('VmHWM'):.0f} MB ({added:.0f})"


def measure() -> Table:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        rows = [
            [str(hidden), *(pool.submit(peak_growth, name, hidden).result() for name in CONTENDERS)]
            for hidden in (128, 256)
        ]
    return ["H", *CONTENDERS], rows


if __name__ == "__main__":
    print(markdown(*measure()))
