"""One bidirectional layer against onnxruntime, PyTorch and OpenVINO.

Every contender starts from a list of arrays, so packing or padding is in its time.
Usage: python benchmarks/recurrent.py [part of a case's name ...]
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import peak
import peers
import torch
from results import Result, at_their_best, show
from workload import batch_lengths, random_batches

import onnxseq
from onnxseq import nn
from onnxseq.checking.timing import time_interleaved
from onnxseq.runtime.backends import native

Runs = dict[str, Callable[[Any], Any]]


class Case(NamedTuple):
    cell: str
    hidden: int
    batch: int = 32
    order: str = "shuffled"
    threads: int = 1
    int8: bool = False

    def __str__(self) -> str:
        notes = {
            self.order: self.order != "shuffled",
            f"{self.threads} threads": self.threads > 1,
            "int8": self.int8,
        }
        name = f"Bi{self.cell} H {self.hidden}, batch {self.batch}"
        return ", ".join([name, *(note for note, holds in notes.items() if holds)])


def cases() -> list[Case]:
    cells, sizes = ("LSTM", "GRU"), (128, 256, 512)
    main = [Case(cell, hidden, batch) for batch in (32, 128) for cell in cells for hidden in sizes]
    return [
        *main,
        *(Case("LSTM", hidden, order=order) for order in ("sorted", "equal") for hidden in sizes),
        *(Case(cell, hidden, threads=2) for cell in cells for hidden in sizes),
        *(Case(cell, hidden, batch=1) for cell in cells for hidden in sizes),
        *(Case(cell, hidden, int8=True) for cell in cells for hidden in sizes),
    ]


def as_steps(result: Any) -> np.ndarray:
    if isinstance(result, torch.nn.utils.rnn.PackedSequence):
        result = torch.nn.utils.rnn.unpack_sequence(result)
    steps = (np.stack(y, 1) if isinstance(y, tuple) else np.asarray(y) for y in result)
    return np.concatenate([y.reshape(len(y), -1) for y in steps])


def float_contenders(case: Case, model: Any, weights: dict[str, np.ndarray]) -> Runs:
    standard = peers.standard_layer(case.cell, weights)
    padded = peers.padded(peers.plain_session(standard, case.threads))
    module = peers.torch_layer(case.cell, weights)
    runs = {
        "native": onnxseq.Session(model, "native", case.threads),
        "portable": onnxseq.Session(model, "portable", case.threads),
        "onnxruntime": padded,
        "PyTorch: packed": peers.torch_packed(module),
        "OpenVINO: two passes": peers.openvino_two_passes(case.cell, weights, case.threads),
    }
    if case.batch == 1 or case.order == "equal":  # With no padding, a plain tensor is right too.
        runs["PyTorch: plain"] = peers.torch_plain(module)
        runs["OpenVINO: plain"] = peers.openvino_plain(case.cell, weights, case.threads)
    elif case.order == "shuffled":
        runs["4 buckets"] = peers.bucketed(padded)
    if case.threads > 1:
        runs["one thread"] = onnxseq.Session(model, "native", 1)
    return runs


def int8_contenders(case: Case, model: Any, weights: dict[str, np.ndarray]) -> Runs:
    """onnxruntime has no int8 GRU, so it runs that in float32."""
    quantised, standard = onnxseq.export(model, int8=True), peers.standard_layer(case.cell, weights)
    if case.cell == "LSTM":
        standard = peers.dynamically_quantised(standard)
    padded = peers.padded(peers.plain_session(standard, 1))
    return {
        "native": onnxseq.Session(quantised, "native", 1),
        "portable": onnxseq.Session(quantised, "portable", 1),
        "onnxruntime": padded,
        "4 buckets": peers.bucketed(padded),
        "float32": onnxseq.Session(model, "native", 1),
    }


def side_by_side(run: Callable[[Any], Any], batches: list[Any]) -> None:
    """Two callers that share no work, which is the most that a second core can give."""
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: deque(map(run, batches), maxlen=0), range(2)))


def measure_case(case: Case) -> Result:
    # The share of padding varies by batch, so the main cases take many.
    is_main = case == Case(case.cell, case.hidden)
    sentences = (2**18 if is_main else 2**17 if case.batch > 32 else 2**16) // case.hidden
    lengths = batch_lengths(case.batch, case.order, max(sentences // case.batch, 4))
    batches = random_batches(lengths, case.hidden)
    layer = getattr(nn, case.cell)(case.hidden, case.hidden, bidirectional=True, seed=0)
    model, weights = onnxseq.export(nn.VariableLength(layer), (batches[0],)), layer.weights()
    torch.set_num_threads(case.threads)
    runs = (int8_contenders if case.int8 else float_contenders)(case, model, weights)

    exact = as_steps(peers.torch_packed(peers.torch_layer(case.cell, weights))(batches[0]))
    for name, run in runs.items():
        got = as_steps(run(batches[0]))
        if case.int8:
            assert np.linalg.norm(got - exact) < 0.05 * np.linalg.norm(exact), name
        else:
            np.testing.assert_allclose(got, exact, atol=1e-5, err_msg=name)

    if case.threads == 1 and not case.int8:
        per_step = weights["W_l0"].size + weights["R_l0"].size
        at_peak = peak.multiply_adds(native.kernels().instruction_set)
        runs["peak"] = lambda batch: at_peak(sum(map(len, batch)) * per_step)
    contenders = {name: (run, batches) for name, run in runs.items()}
    if case.threads > 1:
        contenders["two callers"] = (partial(side_by_side, runs["one thread"]), [batches])
    seconds = at_their_best(time_interleaved(contenders, 15 if is_main else 5))
    if case.threads > 1:
        seconds["two callers"] /= 2 * len(batches)
    return Result(str(case), seconds)


def measure(only: Sequence[str] = ()) -> Iterator[Result]:
    chosen = [case for case in cases() if not only or any(text in str(case) for text in only)]
    return map(measure_case, chosen)


if __name__ == "__main__":
    show(measure(sys.argv[1:]))
