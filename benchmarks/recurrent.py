"""One bidirectional layer against onnxruntime and PyTorch.

Every contender starts from a list of arrays, so packing or padding is in its time.
"""

from __future__ import annotations

import argparse
from typing import Any, NamedTuple

import numpy as np
import peers
import torch
from tqdm import tqdm
from workload import batch_lengths, machine, random_batches

import onnxseq
from onnxseq import nn
from onnxseq.checking.report import table
from onnxseq.checking.timing import time_interleaved


class Case(NamedTuple):
    cell: str
    hidden: int
    batch: int = 32
    order: str = "shuffled"
    threads: int = 1

    def __str__(self) -> str:
        threads = f", {self.threads} threads" if self.threads > 1 else ""
        return f"{self.cell} H {self.hidden}, batch {self.batch}, {self.order}{threads}"


CASES = [
    *(Case("LSTM", hidden) for hidden in (64, 128, 256, 512)),
    *(Case("GRU", hidden) for hidden in (128, 256)),
    *(Case("LSTM", hidden, batch=1) for hidden in (128, 256)),
    *(Case("LSTM", hidden, threads=2) for hidden in (128, 256)),
    *(Case("LSTM", hidden, order=order) for order in ("sorted", "equal") for hidden in (128, 256)),
]


def as_steps(result: Any) -> np.ndarray:
    if isinstance(result, torch.nn.utils.rnn.PackedSequence):
        result = [y.numpy() for y in torch.nn.utils.rnn.unpack_sequence(result)]
    return np.concatenate([y.reshape(len(y), -1) for y in result])


def measure(case: Case, seconds: float) -> list[str]:
    most = {512: 8, 256: 32}.get(case.hidden, 64) if case.batch > 1 else 512
    batches = random_batches(batch_lengths(case.batch, case.order, most), case.hidden)
    layer = getattr(nn, case.cell)(case.hidden, case.hidden, bidirectional=True, seed=0)
    model = onnxseq.export(nn.VariableLength(layer), (batches[0],))
    torch.set_num_threads(case.threads)
    standard = peers.plain_session(peers.standard_layer(case.cell, layer.weights()), case.threads)
    contenders = {
        "native": onnxseq.Session(model, "native", case.threads),
        "portable": onnxseq.Session(model, "portable", case.threads),
        "padded": peers.padded(standard),
        "PyTorch": peers.torch_packed(peers.torch_layer(case.cell, layer.weights())),
    }
    if case.batch > 1:
        contenders["buckets"] = peers.bucketed(peers.padded(standard))
    expected = as_steps(contenders["padded"](batches[0]))
    for run in contenders.values():
        np.testing.assert_allclose(as_steps(run(batches[0])), expected, atol=1e-5)

    times = time_interleaved({name: (run, batches) for name, run in contenders.items()}, seconds)
    steps = np.mean([sum(map(len, batch)) for batch in batches])
    flops = 2 * steps * (layer.weights()["W_l0"].size + layer.weights()["R_l0"].size)
    ours = times["native"]
    return [
        str(case),
        f"{ours * 1e3:.2f}",
        f"{flops / ours / 1e9:.0f}",
        *(
            f"{times[p] / ours:.2f}x" if p in times else "-"
            for p in ("padded", "buckets", "PyTorch")
        ),
        f"{times['padded'] / times['portable']:.2f}x",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the cases whose description has any of these")
    parser.add_argument("--seconds", type=float, default=4.0, help="for each case, at least")
    options = parser.parse_args()
    cases = [c for c in CASES if not options.only or any(text in str(c) for text in options.only)]
    rows = [measure(case, options.seconds) for case in tqdm(cases, disable=None, leave=False)]
    header = [
        "case",
        "native ms",
        "GFLOP/s",
        "vs padded",
        "vs 4 buckets",
        "vs PyTorch",
        "portable vs padded",
    ]
    print(f"{machine()}, PyTorch {torch.__version__}\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
