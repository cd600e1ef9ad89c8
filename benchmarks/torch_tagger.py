"""An exported PyTorch tagger against the module itself.

Both take the same padded ids and lengths, so sorting and packing are in their time.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from results import Result, show
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from workload import batch_lengths

import onnxseq
from onnxseq.checking.timing import time_interleaved

WORDS, TAGS = 5000, 17


class Tagger(nn.Module):
    def __init__(self, hidden: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORDS, hidden)
        self.lstm = nn.LSTM(hidden, hidden, layers, batch_first=True, bidirectional=True)
        self.scores = nn.Linear(2 * hidden, TAGS)

    def forward(self, words: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        packed = pack_padded_sequence(self.embedding(words), lengths, True, enforce_sorted=False)
        return self.scores(pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0])


def measure_case(hidden: int, layers: int) -> Result:
    rng = np.random.default_rng(0)
    batches = [
        (rng.integers(1, WORDS, (len(n), n.max())) * (np.arange(n.max()) < n[:, None]), n)
        for n in batch_lengths(32, most=64 if hidden == 128 else 24)
    ]
    tensors = [tuple(map(torch.from_numpy, batch)) for batch in batches]
    torch.manual_seed(0)
    module = Tagger(hidden, layers).eval()
    model = onnxseq.export(module, tensors[0])
    native, portable = (onnxseq.Session(model, name, 1) for name in ("native", "portable"))
    with torch.inference_mode():
        for session in (native, portable):
            np.testing.assert_allclose(session(*batches[1]), module(*tensors[1]), atol=1e-5)
        times = time_interleaved(
            {
                "native": (lambda batch: native(*batch), batches),
                "portable": (lambda batch: portable(*batch), batches),
                "PyTorch": (lambda batch: module(*batch), tensors),
            },
            seconds=4,
        )
    return Result(f"{layers}-layer tagger H {hidden}", times)


def measure() -> Iterator[Result]:
    torch.set_num_threads(1)
    return (measure_case(*case) for case in ((128, 1), (128, 2), (256, 1)))


if __name__ == "__main__":
    show(measure())
