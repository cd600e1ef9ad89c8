"""Forward and backward of a BiLSTM, and a whole step of a tagger, against PyTorch's packed ones."""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import peers
from workload import batch_lengths, machine, random_batches

import onnxseq
from onnxseq import nn
from onnxseq.checking.report import table
from onnxseq.checking.timing import time_interleaved

VOCABULARY, TAGS = 5000, 17
Work = tuple[dict[str, Callable[[], Callable[[Any], Any]]], list[Any]]


def import_torch(threads: int) -> Any:
    """Late, so that it is not in the memory of a process that measures ours."""
    import torch

    torch.set_num_threads(threads)
    return torch


def layer_gradients(hidden: int, threads: int) -> Work:
    """Each contender returns the input's gradient, and also computes those of the weights."""
    lengths = batch_lengths(32, most=2048 // hidden)
    layer = nn.LSTM(hidden, hidden, bidirectional=True, seed=0)
    batches = [
        (x, np.ones((sum(map(len, x)), 2 * hidden), "f")) for x in random_batches(lengths, hidden)
    ]
    model = onnxseq.export(nn.VariableLength(layer), (batches[0][0],))
    model = onnxseq.grad(model, ["x", *layer.weights()])

    def ours(backend: str) -> Callable[[Any], Any]:
        session = onnxseq.Session(model, backend, threads)
        return lambda b: session(b[0], onnxseq.Ragged(b[1], [len(x) for x in b[0]])).inputs.values

    def theirs() -> Callable[[Any], Any]:
        torch = import_torch(threads)
        module = peers.torch_layer("LSTM", layer.weights())

        def run(batch: Any) -> Any:
            packed = torch.nn.utils.rnn.pack_sequence(
                [torch.from_numpy(x) for x in batch[0]], enforce_sorted=False
            )
            module.zero_grad()
            packed.data.requires_grad_()
            module(packed)[0].data.backward(torch.from_numpy(batch[1]))
            return packed._replace(data=packed.data.grad)

        return run

    return {
        "native": lambda: ours("native"),
        "portable": lambda: ours("portable"),
        "PyTorch": theirs,
    }, batches


def tagger_step(hidden: int, threads: int) -> Work:
    """Embedding, BiLSTM, Linear, cross-entropy and AdamW. Each contender returns the loss."""
    rng = np.random.default_rng(0)
    batches = [
        tuple([rng.integers(0, limit, n) for n in lengths] for limit in (VOCABULARY, TAGS))
        for lengths in batch_lengths(32, most=2048 // hidden)
    ]
    parts = (
        nn.Embedding(VOCABULARY, hidden),
        nn.LSTM(hidden, hidden, bidirectional=True),
        nn.Linear(2 * hidden, TAGS),
    )
    model = onnxseq.export(nn.VariableLength(nn.Sequential(*parts)), (batches[0][0],))

    def ours(backend: str) -> Callable[[Any], Any]:
        trainer = onnxseq.Trainer(model, backend=backend, threads=threads)
        return lambda batch: trainer.step(*batch)

    def theirs() -> Callable[[Any], Any]:
        torch = import_torch(threads)
        lstm = peers.torch_layer("LSTM", parts[1].weights())
        table, *head = (
            torch.tensor(w, requires_grad=True) for p in parts[::2] for w in p.weights().values()
        )
        optimizer = torch.optim.AdamW([table, *head, *lstm.parameters()], fused=True)
        functional = torch.nn.functional

        def run(batch: Any) -> float:
            pairs = [torch.from_numpy(np.stack(pair, 1)) for pair in zip(*batch, strict=True)]
            packed = torch.nn.utils.rnn.pack_sequence(pairs, enforce_sorted=False)
            encoded, _ = lstm(packed._replace(data=functional.embedding(packed.data[:, 0], table)))
            loss = functional.cross_entropy(
                functional.linear(encoded.data, *head), packed.data[:, 1]
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.item()

        return run

    return {
        "native": lambda: ours("native"),
        "portable": lambda: ours("portable"),
        "PyTorch": theirs,
    }, batches


WORK = {"forward and backward": layer_gradients, "tagger step": tagger_step}


def comparable(result: Any) -> Any:
    packing = sys.modules["torch"].nn.utils.rnn
    is_packed = isinstance(result, packing.PackedSequence)
    return np.concatenate(packing.unpack_sequence(result)) if is_packed else result


def time_row(name: str, hidden: int, threads: int, seconds: float) -> list[object]:
    makers, batches = WORK[name](hidden, threads)
    runs = {contender: make() for contender, make in makers.items()}
    for batch in batches[:2]:
        *ours, expected = (comparable(run(batch)) for run in runs.values())
        for result in ours:
            np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)
    times = time_interleaved(
        {contender: (run, batches) for contender, run in runs.items()}, seconds
    )
    ratios = [f"{times['PyTorch'] / times[backend]:.2f}x" for backend in ("native", "portable")]
    return [name, hidden, threads, f"{times['PyTorch'] * 1e3:.1f}", *ratios]


def peak_growth(contender: str, hidden: int) -> str:
    """The peak of a process that trains the tagger, and how much of that the training added."""

    def megabytes(key: str) -> float:
        return int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3.0, help="for each case, at least")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--memory-of", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.memory_of:
        return print(peak_growth(options.memory_of[0], int(options.memory_of[1])))
    rows = [
        time_row(n, h, t, options.seconds)
        for n in WORK
        for t in options.threads
        for h in (128, 256)
    ]
    print(f"{machine()}, PyTorch {version('torch')}\n")
    print(table(["work", "H", "threads", "PyTorch ms", "native", "portable"], rows), end="\n\n")
    command, contenders = (
        [sys.executable, __file__, "--memory-of"],
        ["native", "portable", "PyTorch"],
    )
    peaks = [
        [
            h,
            *(
                subprocess.check_output([*command, c, str(h)], text=True).strip()
                for c in contenders
            ),
        ]
        for h in (128, 256)
    ]
    return print(table(["H", *contenders], peaks))


if __name__ == "__main__":
    main()
