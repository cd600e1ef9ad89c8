"""Forward and backward of a BiLSTM, and a whole step of a tagger, against PyTorch's packed ones."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import peers
from results import Result, show
from workload import batch_lengths, random_batches

import onnxseq
from onnxseq import nn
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


WORK = {"BiLSTM forward and backward": layer_gradients, "Tagger's training step": tagger_step}


def comparable(result: Any) -> Any:
    packing = sys.modules["torch"].nn.utils.rnn
    is_packed = isinstance(result, packing.PackedSequence)
    return np.concatenate(packing.unpack_sequence(result)) if is_packed else result


def measure_case(name: str, hidden: int, threads: int) -> Result:
    makers, batches = WORK[name](hidden, threads)
    runs = {contender: make() for contender, make in makers.items()}
    for batch in batches[:2]:
        *ours, expected = (comparable(run(batch)) for run in runs.values())
        for result in ours:
            np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)
    times = time_interleaved({contender: (run, batches) for contender, run in runs.items()}, 4)
    return Result(f"{name} H {hidden}" + f", {threads} threads" * (threads > 1), times)


def measure() -> Iterator[Result]:
    return (
        measure_case(name, h, threads) for name in WORK for threads in (1, 2) for h in (128, 256)
    )


if __name__ == "__main__":
    show(measure())
