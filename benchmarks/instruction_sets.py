"""Our kernels on each instruction set that this processor has.

Usage: python benchmarks/instruction_sets.py [file of sentences]
"""

import os
import sys
from functools import partial
from unittest import mock

import numpy as np
from encoder_sources import in_batches, packed_file, texts_of, tokenizer_of
from results import markdown

import onnxseq
from onnxseq.checking.timing import time_interleaved
from onnxseq.runtime.backends import native

SETS = ("avx512vnni", "avx512", "avxvnni", "avx2", "neondot", "baseline")
TEXTS = 64


def measure(text=None):
    batches = in_batches(tokenizer_of("MiniLM")(texts_of(text)[0][:TEXTS])["input_ids"], 32)
    runs, names = {}, []
    for name in SETS:
        with mock.patch.dict(os.environ, ONNXSEQ_MAX_ISA=name):
            if native.kernels().instruction_set == name:
                names.append(name)
                for int8 in (False, True):
                    session = onnxseq.Session(packed_file("MiniLM", int8), "native", 1)
                    runs[name, int8] = partial(session.run, None)
    [truth] = runs["baseline", False](batches[0])
    for (name, int8), run in runs.items():
        error = np.linalg.norm(run(batches[0])[0] - truth) / np.linalg.norm(truth)
        assert error < (0.1 if int8 else 1e-5), (name, int8, error)
    seconds = time_interleaved({key: (run, batches) for key, run in runs.items()}, 10, summary=min)
    rates = {key: f"{TEXTS / len(batches) / mean:,.0f}" for key, mean in seconds.items()}
    return ["Kernels", "float32", "int8"], [[n, rates[n, False], rates[n, True]] for n in names]


if __name__ == "__main__":
    print(markdown(*measure(*sys.argv[1:])))
