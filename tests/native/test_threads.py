"""Eight threads that share a session get the bits that one thread gets."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
from support import numbers, sequences

import onnxseq
from onnxseq import nn

THREADS, WIDTH = 8, 32
LAYERS = {
    "recurrences": lambda: nn.Sequential(
        nn.LSTM(WIDTH, 48, proj_size=16, bidirectional=True), nn.GRU(32, 40), nn.RNN(40, WIDTH)
    ),
    "encoder": lambda: nn.Sequential(
        *(nn.LayerNorm(WIDTH), nn.SelfAttention(WIDTH, 4)),
        *(nn.Linear(WIDTH, 200), nn.ReLU(), nn.Linear(200, WIDTH)),
    ),
    "one position": lambda: nn.Sequential(nn.SelfAttention(WIDTH, 4), nn.Last()),
}


@pytest.mark.parametrize("backend", ["native", "portable"])
@pytest.mark.parametrize(
    ("name", "form"),
    [
        (name, form)
        for name in ("recurrences", "encoder")
        for form in ("forward", "gradient", "int8")
    ]
    + [("one position", "forward")],
)
def test_eight_threads_on_one_session(name, form, backend, rng):
    example = (sequences([2, 1], WIDTH),)
    model = onnxseq.export(nn.VariableLength(LAYERS[name]()), example, int8=form == "int8")
    # Each thread has a batch of its own, or one that read another's memory would not show.
    batches = []
    for index in range(THREADS):
        lengths = rng.integers(0, 30, 4 + 2 * index)
        batches.append({"x": numbers(rng, (lengths.sum(), WIDTH)), "x_lengths": lengths})
    if form == "gradient":
        model = onnxseq.grad(model)
        batches = [feeds | {"y_grad": numbers(rng, feeds["x"].shape)} for feeds in batches]
    alone, shared = (onnxseq.Session(model, backend, threads=count) for count in (1, 2))
    expected = [alone.run(None, feeds) for feeds in batches]
    together = Barrier(THREADS)

    def serve(feeds):
        together.wait()
        return [shared.run(None, feeds) for _ in range(5)]

    with ThreadPoolExecutor(THREADS) as pool:
        for runs, wanted in zip(pool.map(serve, batches), expected, strict=True):
            for results in runs:
                for result, array in zip(results, wanted, strict=True):
                    np.testing.assert_array_equal(result, array)
