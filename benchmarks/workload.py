"""Batches with the sentence lengths of real English text.

The histogram counts the test set of Universal Dependencies English EWT, annotated by that
treebank's authors (© The Board of Trustees of The Leland Stanford Junior University, CC BY-SA 4.0).
"""

from __future__ import annotations

import platform
import re
from pathlib import Path

import numpy as np
import onnxruntime

from onnxseq.runtime.backends import native

# fmt: off
SENTENCES_OF_LENGTH = [
    0, 151, 138, 154, 99, 101, 116, 111, 125, 79, 90, 78, 62, 75, 60, 60, 52, 46, 43, 42, 33, 30,
    31, 20, 29, 27, 26, 18, 17, 21, 14, 13, 10, 8, 10, 9, 6, 7, 5, 3, 4, 4, 7, 8, 3, 2, 6, 1, 2, 4,
    1, 0, 2, 1, 4, 0, 0, 3, 0, 0, 0, 0, 0, 1, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 1, 0, 0, 0, 0, 1,
]
# fmt: on


def batch_lengths(batch: int, order: str = "shuffled", most: int = 64) -> list[np.ndarray]:
    """At most `most` batches, spread over the data set. `order`: shuffled, sorted or equal."""
    lengths = np.repeat(np.arange(len(SENTENCES_OF_LENGTH)), SENTENCES_OF_LENGTH)
    if order == "shuffled":
        np.random.default_rng(0).shuffle(lengths)
    elif order == "equal":
        lengths = np.full_like(lengths, round(lengths.mean()))
    batches = list(lengths[: len(lengths) // batch * batch].reshape(-1, batch))
    stride = -(-len(batches) // most)
    return batches[stride // 2 :: stride]


def random_batches(lengths: list[np.ndarray], features: int) -> list[list[np.ndarray]]:
    rng = np.random.default_rng(1)
    return [[rng.standard_normal((n, features), np.float32) for n in batch] for batch in lengths]


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    # A virtual machine may give only the brand as its model's name.
    found = re.search(r"cpu family\s*: (\d+).*?model name\s*: ([^\n]*)", text, re.S)
    processor = f"{found[2]} (family {found[1]})" if found else platform.machine()
    return (
        f"{processor}, "
        f"{native.kernels().instruction_set} kernels, onnxruntime {onnxruntime.__version__}"
    )
