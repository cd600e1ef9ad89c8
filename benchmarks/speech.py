"""A packed Conformer against onnxruntime on its source, on clips of 2 to 20 seconds.

The encoder has the sizes of Conformer-S, and random weights.
"""

import functools
import sys
from pathlib import Path

import numpy as np
from results import Result, show

import onnxseq
from onnxseq.checking.timing import time_interleaved

sys.path.append(str(Path(__file__).parent.parent / "tests"))

BATCH, BANDS, FRAMES_PER_SECOND = 32, 80, 100
SMALL = {"layers": 16, "bands": BANDS, "width": 144, "heads": 4, "kernel": 31}
# name: how positions enter the attention
CASES = {"Conformer, relative positions": "padded", "Conformer, no relative positions": "none"}


def transcribe(attention):
    from support import conformers

    source = conformers.exported(conformers.Conformer(attention=attention, **SMALL), "torchscript")
    sessions = {
        "native": onnxseq.Session(onnxseq.pack(source), "native", 1),
        "onnxruntime": onnxseq.Session(source, "portable", 1),
    }
    runs = {name: functools.partial(session.run, None) for name, session in sessions.items()}
    seconds = np.random.default_rng(0).permutation(np.linspace(2, 20, BATCH))
    feeds = conformers.clips((seconds * FRAMES_PER_SECOND).astype(int).tolist(), BANDS)
    expected, counts = runs["onnxruntime"](feeds)
    real = np.arange(expected.shape[1]) < counts[:, np.newaxis]
    got = runs["native"](feeds)[0]
    np.testing.assert_allclose(got[real], expected[real], rtol=1e-4, atol=1e-4)
    return time_interleaved({name: (run, [feeds]) for name, run in runs.items()})


def measure():
    for name, attention in CASES.items():
        yield Result(name, transcribe(attention))


if __name__ == "__main__":
    show(measure())
